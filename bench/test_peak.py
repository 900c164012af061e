"""How near PGD comes to the machine's peak, through the public call."""

import os

import pytest
import torch
from torch import nn

import fma_peak
from advmimo import attacks
from advmimo.objectives import SquaredError
from advmimo.tasks import power
from advmimo.tasks.beam.networks import new_networks
from peers import OBJECTIVE
from timing import fastest, threads, timed

MANY_ROWS = 5_000 if os.environ.get("ADVMIMO_REHEARSAL") else 500_000
# The aim in % of the peak, the rounds at 500 rows, and the steps at many.
CASES = {"model1": (80, 60, 40), "model2": (90, 4, 2), "beam": (90, 4, 2)}


@pytest.fixture(scope="module")
def peak(record, tmp_path_factory):
    """FLOP/s on all of torch's threads."""
    measure = fma_peak.build(tmp_path_factory.mktemp("peak"))
    record("FMA peak, one thread", f"{measure(1) / 1e9:.1f} GFLOP/s", "")
    everything = measure(torch.get_num_threads())
    record("FMA peak, all threads", f"{everything / 1e9:.1f} GFLOP/s", "")
    return everything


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


def record_share(record, title, speed, peak, aim):
    measured = f"{100 * speed / peak:.1f}%, {speed / 1e9:.0f} GFLOP/s"
    record(f"{title}: share of the peak", measured, f"aim: {aim}%")


@pytest.mark.parametrize("name", CASES)
def test_500_rows(record, peak, name):
    (aim, rounds, _), (model, x, objective) = CASES[name], case(name, 500, whole=True)

    def attack():
        return attacks.pgd(model, x, objective, eps=0.2)

    times, results = {}, []
    for count in sorted({1, 2, torch.get_num_threads()}):
        with threads(count):
            result, times[count] = fastest(attack, rounds)
        results.append(result)
    assert all(each.kernel == "loop" and torch.equal(each.x_adv, result.x_adv) for each in results)
    speed = operations(model, 500, 40) / times[torch.get_num_threads()]
    record_share(record, f"{name}, 500 rows", speed, peak, aim)
    record(f"{name}, 500 rows: a second thread", f"{times[1] / times[2]:.2f}x", "aim: 1.8x")


@pytest.mark.parametrize("name", CASES)
def test_many_rows(record, peak, name):
    (aim, _, steps), (model, x, objective) = CASES[name], case(name, MANY_ROWS, whole=False)
    result, seconds = timed(lambda: attacks.pgd(model, x, objective, eps=0.2, steps=steps))
    assert result.kernel == "loop"
    speed = operations(model, len(x), steps) / seconds
    record_share(record, f"{name}, {len(x):,} rows, {steps} steps", speed, peak, aim)
