"""The step kernel against torch's own operations, on a convolutional model."""

from functools import partial

import pytest
import torch
from torch import nn

from advmimo import attacks
from advmimo.backends import native, reference
from advmimo.objectives import SumAbove
from timing import fastest

ROWS, CHANNELS, LENGTH = 500, 2, 128


def test_convolutional_model(record):
    torch.manual_seed(0)
    layers = nn.Conv1d(CHANNELS, 16, 5), nn.ReLU(), nn.Conv1d(16, 16, 5, stride=2), nn.ReLU()
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, 4))
    case = model.eval(), torch.randn(ROWS, CHANNELS, LENGTH), SumAbove(0.0)
    (ours, our_s), (theirs, their_s) = fastest(
        *(partial(attacks.PGD(eps=0.1, steps=10, backend=b), *case) for b in ("auto", "torch")),
        rounds=40,
    )
    assert ours.kernel == "step"
    assert ours.value.mean().item() == pytest.approx(theirs.value.mean().item(), rel=1e-4)
    ratio = their_s / our_s
    record("convolutional model: auto's step kernel against torch", f"{ratio:.2f}x", "aim: 1x")


@pytest.mark.parametrize("rows", [1, ROWS])
def test_step_alone(record, rows):
    x, gradient = torch.randn(2, rows, CHANNELS * LENGTH)
    iterate = reference.Iterate(x, x - 0.1, x + 0.1, 0.01, None, 0.0, 1.0, False)
    case = iterate, torch.zeros(rows), gradient
    (_, ours), (_, theirs) = fastest(
        partial(native.sign_step, *case), partial(reference.sign_step, *case), rounds=100
    )
    record(f"the step alone, {rows} x {x.shape[1]}: against torch", f"{theirs / ours:.2f}x", "")
