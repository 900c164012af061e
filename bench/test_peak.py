"""How near PGD comes to the machine's peak, through the public call."""

import os
from functools import partial

import pytest
import torch
from torch import nn

import fma_peak
from advmimo import attacks
from advmimo.objectives import SquaredError
from advmimo.tasks import power
from advmimo.tasks.beam.networks import new_networks
from peers import OBJECTIVE
from timing import fastest, threads

MANY_ROWS = 5_000 if os.environ.get("ADVMIMO_REHEARSAL") else 500_000
# The aim in % of the peak, the rounds at 500 rows, and the steps at many.
CASES = {"model1": (80, 100, 40), "model2": (90, 12, 4), "beam": (90, 12, 2)}


@pytest.fixture(scope="module")
def against_peak(record, tmp_path_factory):
    """`against_peak(title, FLOP/s, aim)` is recorded at the end, as a share of the highest peak.

    A virtual machine's cores can halve in speed for seconds, so the peak is sampled throughout.
    """
    measure, peaks, speeds = fma_peak.build(tmp_path_factory.mktemp("peak")), [], []

    def add(*speed):
        speeds.append(speed)
        peaks.extend(measure(torch.get_num_threads()) for _ in range(10))

    yield add
    record("FMA peak", f"{max(peaks) / 1e9:.0f} GFLOP/s", "")
    for title, speed, aim in speeds:
        measured = f"{100 * speed / max(peaks):.1f}%, {speed / 1e9:.0f} GFLOP/s"
        record(f"{title}: share of the peak", measured, f"aim: {aim}%")


def case(name, rows, whole):
    """The model, rows and objective; unless `whole`, for one cell or base station."""
    generator = torch.Generator().manual_seed(0)
    if name == "beam":
        # Untrained, since full work takes the same time with any weights.
        model = new_networks(
            2 if whole else 1, inputs=256, beams=512, batch_norm=False, generator=generator
        )
        target = torch.rand(rows if whole else 1, len(model), 512, generator=generator)
        return model, torch.randn(rows, 256, generator=generator).mul_(0.2), SquaredError(target)
    positions = power.draw_positions(power.System(), 500, generator)
    x = power.to_inputs(positions, power.System()).repeat(rows // 500, 1)
    return list(power.load_networks(name))[: 4 if whole else 1], x, OBJECTIVE


def operations(model, rows, steps):
    """A multiply and an add for each weight, in each step's two passes and the last verdict."""
    layers = [part for network in model for part in network.modules()]
    weights = sum(layer.weight.numel() for layer in layers if isinstance(layer, nn.Linear))
    return 2 * weights * rows * (2 * steps + 1)


@pytest.mark.parametrize("name", CASES)
def test_500_rows(record, against_peak, name):
    (aim, rounds, _), (model, x, objective) = CASES[name], case(name, 500, whole=True)

    def attack(count):
        with threads(count):
            return attacks.pgd(model, x, objective, eps=0.2)

    counts = sorted({1, 2, torch.get_num_threads()})
    results, times = zip(
        *fastest(*(partial(attack, n) for n in counts), rounds=rounds), strict=True
    )
    assert all(r.kernel == "loop" and torch.equal(r.x_adv, results[0].x_adv) for r in results)
    seconds = times[counts.index(torch.get_num_threads())]
    against_peak(f"{name}, 500 rows", operations(model, 500, 40) / seconds, aim)
    record(f"{name}, 500 rows: a second thread", f"{times[0] / times[1]:.2f}x", "aim: 1.8x")


@pytest.mark.parametrize("name", CASES)
def test_many_rows(against_peak, name):
    (aim, _, steps), (model, x, objective) = CASES[name], case(name, MANY_ROWS, whole=False)
    attack = attacks.PGD(eps=0.2, steps=steps)
    ((result, seconds),) = fastest(lambda: attack(model, x, objective), rounds=2)
    assert result.kernel == "loop"
    speed = operations(model, len(x), steps) / seconds
    against_peak(f"{name}, {len(x):,} rows, {steps} steps", speed, aim)
