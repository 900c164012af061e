"""How `certify` joins attacks, bounds and the search's points, and shares its time."""

import json
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from advmimo import certify
from advmimo.experiments import CertifyRun, parse_study, run_certify, run_sweep, verdicts
from advmimo.experiments.certify_run import certify_model
from advmimo.io import save_checkpoint
from advmimo.objectives import SumAbove
from advmimo.tasks import SimpleTask, power
from advmimo.training import Records
from tests.support import linear

NEEDLE = torch.tensor([0.31, -0.22, 0.13, 0.27])


@dataclass(frozen=True, kw_only=True)
class AtZero(SimpleTask):
    name = "zero"

    def draw(self, count, generator):
        return Records(torch.zeros(count, 4), torch.zeros(count, 1))

    def training_objective(self, targets):
        return SumAbove(0.5)


def needle():
    """0, but within 0.01 of `NEEDLE`."""
    sides = linear(torch.cat([torch.eye(4), -torch.eye(4)]).tolist())
    sides.bias.data = torch.cat([-NEEDLE, NEEDLE])
    return nn.Sequential(sides, nn.ReLU(), linear([[-100.0] * 8], 1.0), nn.ReLU(), linear([[1.0]]))


def test_a_point_of_the_search_is_broken_and_kept_at_every_larger_budget():
    model, run = needle(), CertifyRun(eps=[0.2, 0.4, 0.5], samples=1, time_limit_s=0)
    assert not any(row["success_rate"] for row in certify_model(run, AtZero(), model).rows)
    found = certify_model(replace(run, time_limit_s=30), AtZero(), model, keep_inputs=True)
    shares = [(row["success_rate"], row["certified_rate"]) for row in found.rows]
    assert shares == [(0, 1), (1, 0), (1, 0)]
    assert (found.inputs["x_adv"][1:] - NEEDLE).abs().max() < 0.01


def test_no_budget_starves_and_spare_time_goes_to_the_rest(monkeypatch):
    clock, spent, verify = SimpleNamespace(now=0.0), [], certify.verify

    def slow(*arguments, threat, time_limit_s, **options):
        """It takes all of its time; but at the second budget 1 s, in which it proves the row."""
        found = verify(*arguments, threat=threat, time_limit_s=0)
        is_quick = threat.eps == 0.5 and time_limit_s > 0
        if time_limit_s:
            spent.append((threat.eps, time_limit_s))
            clock.now += 1 if is_quick else time_limit_s
        return replace(found, bound=found.bound * (not is_quick))

    monkeypatch.setattr(certify, "verify", slow)
    monkeypatch.setattr(verdicts, "time", SimpleNamespace(monotonic=lambda: clock.now))
    run = CertifyRun(eps=[0.4, 0.5, 0.6, 0.7], samples=1, time_limit_s=40)
    rows = certify_model(run, AtZero(), needle()).rows
    assert spent == [(0.4, 10), (0.5, 10), (0.6, 14.5), (0.7, 14.5)]
    assert [row["certified_rate"] for row in rows] == [1, 1, 0, 0]


def test_a_study_certifies_each_norm_and_says_which(tmp_path):
    save_checkpoint(tmp_path / "sum.safetensors", linear([[1.0] * 4]))
    study = f"""
        task = "{__name__}:AtZero"
        model = "{tmp_path / "sum.safetensors"}"
        attack = "certify"
        norm = ["linf", "l2"]
        eps = 0.2
        samples = 2
    """
    run_sweep(parse_study(study), tmp_path / "out")
    rows = json.loads((tmp_path / "out/results.json").read_text())["rows"]
    # The sum reaches 0.8 in the box, and 0.4 in the ball.
    assert {row["norm"]: row["certified_rate"] for row in rows} == {"linf": 0, "l2": 1}


def certified(eps, **settings):
    run = CertifyRun(task_settings={"arch": "model1", **settings}, eps=eps, samples=6)
    return run_certify(replace(run, time_limit_s=30), keep_inputs=True)


@pytest.mark.slow
def test_offsets_within_the_cells_are_decided_as_on_a_grid():
    found = certified("29m", threat="offset", stay_in_cell=True)
    (row,), x, threat = found.rows, found.inputs["x"], found.task.threat_model
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 41)] * 2) * row["eps"]
    lies = threat.inputs(x.repeat(len(grid), 1), grid.repeat_interleave(6, 0))
    sums = power.load_networks("model1", "mr")(lies)[..., :5].sum(2).unflatten(0, (-1, 6))
    broken = float((sums.amax(0) > 500).double().mean())
    assert broken > 0
    assert (row["success_rate"], row["certified_rate"]) == pytest.approx((broken, 1 - broken))


@pytest.mark.slow
def test_one_lie_for_all_cells_breaks_no_more_than_a_lie_each_and_has_its_proofs():
    shared, apart = (certified("3m", threat=each, precoder="mmmse") for each in ("shared", "auto"))
    assert shared.inputs["x_adv"].shape == (1, 6, 40)
    assert shared.rows[0]["certified_rate"] == apart.rows[0]["certified_rate"]
    # Each drop that some lie breaks is broken by the one lie too.
    over = [(each.inputs["powers_mw_adv"][0].sum(2) > 500).sum(1) for each in (shared, apart)]
    assert over[1].any()
    assert ((over[1] > 0) <= over[0]).all()
    assert (over[0] <= over[1]).all()
