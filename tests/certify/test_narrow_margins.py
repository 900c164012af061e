"""A row that only the kernel's own rounding keeps from a proof still gets one."""

import pytest
import torch

from advmimo import certify
from advmimo.objectives import SumAbove
from advmimo.tasks import power


@pytest.mark.usefixtures("needs_kernels")
@pytest.mark.parametrize("moving", [2, 40])
def test_the_default_proves_what_float64_does(moving):
    network = next(iter(power.load_networks("model2", "mr")))
    x = power.to_inputs(power.load_test_drops().positions_m[:1], power.System())
    eps, powers = 1e-5 * (torch.arange(40) < moving), slice(0, 5)
    in_float64, on_kernel = (
        certify.upper_bound(network, x, SumAbove(0, powers), eps=eps, time_limit_s=0, backend=each)
        for each in ("torch", "native")
    )
    assert in_float64 < on_kernel
    between = SumAbove(float(0.9 * in_float64 + 0.1 * on_kernel), powers)
    assert certify.verify(network, x, between, eps=eps).safe.all()
