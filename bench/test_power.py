"""The attack on sum SE, whose objective is written in torch, on the pass kernel."""

from functools import partial

import pytest

from advmimo import attacks
from advmimo.tasks.power import PowerTask, load_networks
from advmimo.tasks.protocol import Sampling
from timing import fastest


@pytest.mark.parametrize("threat", ["shared", "per_cell", "offset"])
def test_aim_at_sum_se(record, threat):
    model = load_networks("model2", "mr")
    test_set = PowerTask(aim="sum_se", threat=threat).test_set(model, Sampling())
    (aim,) = test_set.search_aims(model)
    pgd = partial(attacks.pgd, aim.model, test_set.x, aim.objective, eps=0.2, threat=aim.threat)
    (found, ours), (same, theirs) = fastest(pgd, partial(pgd, backend="torch"), rounds=3)
    assert found.kernel == "pass"
    assert float(found.value.mean()) == pytest.approx(float(same.value.mean()), abs=0.01)
    record(f"PGD-40 on sum SE, Model 2, {threat}: against torch", f"{theirs / ours:.2f}x", "")
