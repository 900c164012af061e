"""Every tiling of the whole-loop kernel, on a GPU or under emulation."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from advmimo import Joint, attacks
from advmimo.backends.extensions import Tiling, use_tiling
from advmimo.objectives import ChoiceCost, SquaredError, SumAbove
from tests.support import Foreign, mlp, share_close
from tests.targets import EMULATION, GPUS, ORDERS

pytestmark = pytest.mark.skipif(not GPUS, reason="needs a GPU, or the emulation of .ci/sanitize")
emulated_only = pytest.mark.skipif(not EMULATION, reason="needs the emulation of .ci/sanitize")
KIB = 1024
TILINGS = [
    None,
    Tiling(rows=4, warps=2, slopes_on_chip=True, iterate_on_chip=True),
    Tiling(rows=8, warps=8, slopes_on_chip=False, iterate_on_chip=True),
    Tiling(rows=16, warps=3, slopes_on_chip=True, iterate_on_chip=False),
    Tiling(rows=32, warps=1, slopes_on_chip=False, iterate_on_chip=False),
    Tiling(rows=32, warps=8, slopes_on_chip=True, iterate_on_chip=True),
    Tiling(rows=64, warps=4, slopes_on_chip=False, iterate_on_chip=False),
]
BARRIERS = [
    (path.name, number)
    for path in sorted((Path(__file__).parents[2] / "csrc/cuda").glob("*.cuh"))
    for number, line in enumerate(path.read_text().splitlines(), start=1)
    if re.search(r"__syncthreads\w*\(", line)
]


def gpu(caps=(0, 0), order="ascending"):
    return replace(GPUS[0], caps=caps, **({"order": order} if EMULATION else {})).active()


def case(widths):
    """A pair of networks, one with a shifted input, and 70 rows, so that every tile is ragged."""
    torch.manual_seed(0)
    shifted = nn.Sequential(nn.BatchNorm1d(widths[0]), *mlp(*widths), nn.Tanh())
    shifted[0].running_mean.normal_()
    cost = ChoiceCost(torch.rand(70, 2, widths[-1]), threshold=1.2)
    return Joint([mlp(*widths), shifted]), torch.randn(70, widths[0]), cost


def attack(model, x, objective, **options):
    return attacks.mi_fgsm(model, x, objective, eps=0.3, steps=2, early_stop=True, **options)


WIDTHS = [(9, 40, 3), (21, 128, 70, 5), (13, 270, 38, 7)]


def test_every_tiling_and_order_gives_the_same_bits():
    if EMULATION:
        EMULATION.emulation_kernels_run()
    for widths in WIDTHS:
        results = []
        for index, tiling in enumerate(TILINGS):
            # With one multiprocessor, a block takes several tiles.
            with gpu((0, index % 2), ORDERS[index % 3]), use_tiling(tiling):
                arguments = case(widths)
                results.append(attack(*arguments))
        twin = attack(*arguments, backend="torch")
        assert share_close(results[0].value, twin.value) > 0.97
        assert 0 < results[0].broken < 70
        for result in results:
            assert result.kernel == "loop"
            assert torch.equal(result.x_adv, results[0].x_adv)
            assert torch.equal(result.value, results[0].value)
            assert result.broken == result.success.sum()
    if EMULATION:
        tile_sizes = {tiling.rows for tiling in TILINGS if tiling}
        assert EMULATION.emulation_kernels_run() == len(tile_sizes) + 1, "with the packing kernel"


@pytest.mark.parametrize("shared_kib", [99, 163, 227], ids=["sm_86", "sm_80", "sm_90"])
@pytest.mark.parametrize("widths", [(40, 512, 256, 128, 128, 5, 6), (*[256] * 5, 512)])
def test_the_papers_networks_fit_on_every_gpu(shared_kib, widths):
    with gpu((shared_kib * KIB, 0)):
        result = attacks.fgsm(mlp(*widths), torch.randn(2, widths[0]), SumAbove(0.0), eps=0.1)
    assert result.kernel == "loop"


def test_what_does_not_fit_takes_the_step_kernel():
    with gpu():
        x = torch.randn(3, 6)
        for model in (mlp(6, 9000, 2), mlp(*[6] * 90), Joint([mlp(6, 2)] * 30)):
            result = attacks.fgsm(model, x, SquaredError(1.0), eps=0.1)
            twin = attacks.fgsm(model, x, SquaredError(1.0), eps=0.1, backend="torch")
            assert result.kernel == "step"
            assert torch.equal(result.x_adv, twin.x_adv)


@emulated_only
@pytest.mark.parametrize(("file", "line"), BARRIERS)
def test_a_missing_barrier_shows(file, line):
    """Without this, agreement between the orders would prove nothing."""

    def outcomes():
        for order in ORDERS:
            with gpu((0, 1), order), use_tiling(Tiling(16, 4, True, True)):
                model, x, cost = case((21, 40, 9))
                flat_at_zero = nn.Sequential(nn.Linear(21, 40, bias=False), nn.ReLU())
                wide_rows = torch.randn(2, 600)
                results = (
                    attack(model, x, cost),
                    attack(flat_at_zero, torch.zeros_like(x), SumAbove(1e9)),
                    attack(torch.sin, wide_rows, Foreign(SumAbove(1e9))),
                )
            yield [field for result in results for field in (result.x_adv, result.broken)]

    expected = next(outcomes())
    EMULATION.emulation_skip_barrier(file.encode(), line)
    try:
        assert not all(all(map(torch.equal, outcome, expected)) for outcome in outcomes())
    finally:
        EMULATION.emulation_skip_barrier(b"", 0)
