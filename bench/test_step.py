"""The step kernel against torch's own operations."""

from functools import partial

import pytest
import torch

from advmimo.backends import native, reference
from timing import fastest

ROWS, CHANNELS, LENGTH = 500, 2, 128


@pytest.mark.parametrize("rows", [1, ROWS])
def test_step_alone(record, rows):
    x, gradient = torch.randn(2, rows, CHANNELS * LENGTH)
    iterate = reference.Iterate(x, x - 0.1, x + 0.1, 0.01, None, 0.0, 1.0, False)
    case = iterate, torch.zeros(rows), gradient
    (_, ours), (_, theirs) = fastest(
        partial(native.sign_step, *case), partial(reference.sign_step, *case), rounds=100
    )
    record(f"the step alone, {rows} x {x.shape[1]}: against torch", f"{theirs / ours:.2f}x", "")
