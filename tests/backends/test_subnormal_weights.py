"""The CPU's attack kernels take subnormal weights as 0, and the bounds allow for that."""

import copy

import pytest
import torch
from torch import nn

from advmimo import attacks, certify
from advmimo.objectives import SumAbove
from tests.support import Foreign

SUBNORMAL, SMALLEST_NORMAL, LARGE = 2.0**-127, 2.0**-126, 2.0**80
TOTAL = SumAbove(1e30)
LAYERS = {
    "dense": (lambda: nn.Linear(128, 128, bias=False), (128,)),
    "convolution": (lambda: nn.Conv1d(8, 8, 3, bias=False), (8, 9)),
}


def after_a_relu(kind, weight):
    """On rows so large that each term shows, and with so few ReLUs on that products skip."""
    make, shape = LAYERS[kind]
    first, last = make(), make()
    nn.init.constant_(first.weight, -1.0).data[0] = 1
    nn.init.constant_(last.weight, weight)
    return nn.Sequential(first, nn.ReLU(), last, nn.Flatten()), torch.full((200, *shape), LARGE)


@pytest.mark.parametrize("kernel", ["loop", "pass"])
@pytest.mark.parametrize("kind", LAYERS)
def test_only_subnormal_weights_count_as_zero(cpu_target, kind, kernel):
    def attacked(weight):
        model, x = after_a_relu(kind, weight)
        objective = TOTAL if kernel == "loop" else Foreign(TOTAL)
        found = attacks.pgd(model, x, objective, eps=LARGE / 4, steps=3, backend="native")
        assert found.kernel == kernel
        return found, TOTAL(copy.deepcopy(model).double()(found.x_adv.double()))

    flushed, exact = attacked(SUBNORMAL)
    assert flushed.stuck.all()
    assert not flushed.value.any()
    assert exact.all()
    kept, exact = attacked(SMALLEST_NORMAL)
    assert not kept.stuck.any()
    torch.testing.assert_close(kept.value.double(), exact, rtol=1e-5, atol=0)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_bound_holds_with_them_and_without(kind, sign, backend):
    model, x = after_a_relu(kind, sign * SUBNORMAL)
    bound = certify.upper_bound(model, x[:2], TOTAL, eps=0.0, time_limit_s=0, backend=backend)
    assert bound.isfinite().all()
    assert (bound >= TOTAL(model.double()(x[:2].double())).clamp_min(0)).all()
