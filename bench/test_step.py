"""The step kernel against torch's own operations, on a convolutional model."""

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
    results, times = {}, {}
    for backend in ("torch", "auto") * 4:
        attack = attacks.PGD(eps=0.1, steps=20, backend=backend)
        results[backend], seconds = fastest(lambda attack=attack: attack(*case), rounds=1)
        times[backend] = min(seconds, times.get(backend, seconds))
    assert results["auto"].kernel == "step"
    assert results["auto"].value.mean() == pytest.approx(results["torch"].value.mean(), rel=1e-4)
    ratio = times["torch"] / times["auto"]
    record("convolutional model: auto's step kernel against torch", f"{ratio:.2f}x", "aim: 1x")


@pytest.mark.parametrize("rows", [1, ROWS])
def test_step_alone(record, rows):
    x, gradient = torch.randn(2, rows, CHANNELS * LENGTH)
    iterate = reference.Iterate(x, x - 0.1, x + 0.1, 0.01, None, 0.0, 1.0, False)
    case = iterate, torch.zeros(rows), gradient
    ours, theirs = (
        fastest(lambda step=step: step(*case), rounds=100)[1]
        for step in (native.sign_step, reference.sign_step)
    )
    record(f"the step alone, {rows} x {x.shape[1]}: against torch", f"{theirs / ours:.2f}x", "")
