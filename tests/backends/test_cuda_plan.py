"""Every tiling of the whole-loop kernel, on a GPU or under emulation."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from advmimo import Joint, attacks
from advmimo.backends.cuda_plan import keep_whole_loop
from advmimo.backends.extensions import Tiling, use_tiling
from advmimo.objectives import ChoiceCost, CrossEntropy, Margin, SquaredError, SumAbove
from tests.support import Foreign, linear, mlp, seeded, share_close
from tests.targets import EMULATION, GPUS, ORDERS

pytestmark = pytest.mark.skipif(not GPUS, reason="needs a GPU, or the emulation of .ci/sanitize")
emulated_only = pytest.mark.skipif(not EMULATION, reason="needs the emulation of .ci/sanitize")
KIB = 1024
TARGETED = partial(Margin, targeted=True)
TILINGS = [
    None,
    Tiling(rows=4, warps=2, slopes_on_chip=True, iterate_on_chip=True),
    Tiling(rows=8, warps=8, slopes_on_chip=False, iterate_on_chip=True),
    Tiling(rows=16, warps=3, slopes_on_chip=True, iterate_on_chip=False),
    Tiling(rows=32, warps=1, slopes_on_chip=False, iterate_on_chip=False),
    Tiling(rows=32, warps=8, slopes_on_chip=True, iterate_on_chip=True),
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


@pytest.mark.parametrize(
    ("make", "norm", "dtype"),
    [
        (partial(CrossEntropy, threshold=3.0), "linf", torch.float32),
        (Margin, "l2", torch.float32),
        (TARGETED, "l2", torch.float64),
    ],
    ids=["cross-entropy", "l2-margin", "l2-float64-targeted"],
)
def test_every_tiling_gives_the_same_bits_with_labels_and_l2(make, norm, dtype):
    results = []
    for index, tiling in enumerate(TILINGS):
        with gpu((0, index % 2), ORDERS[index % 3]), use_tiling(tiling):
            torch.manual_seed(0)
            models, x = [mlp(21, 40, 19), mlp(21, 19)], 3 * torch.randn(37, 21, dtype=dtype)
            # A target is not the class that leads.
            labels = models[0](x.float()).topk(2).indices[:, int(make is TARGETED)]
            arguments = models, x, make(labels)
            results.append(attack(*arguments, norm=norm))
    twin = attack(*arguments, norm=norm, backend="torch")
    assert share_close(results[0].value, twin.value) > 0.97
    assert share_close(results[0].x_adv, twin.x_adv) > 0.97
    for result in results:
        assert result.kernel == "loop"
        assert torch.equal(result.x_adv, results[0].x_adv)
        assert torch.equal(result.value, results[0].value)


@pytest.mark.parametrize("rivals", [(1, 2), (3, 11), (9, 2), (17, 9, 16)])
def test_of_tied_rivals_the_first_leads(rivals):
    """Whether one thread of the row's team has them, or several."""
    with gpu():
        x = -torch.ones(1, 19).index_fill(1, torch.tensor(rivals), 0.5)
        result = attacks.fgsm(linear(torch.eye(19)), x, Margin(0), eps=0.25)
    assert result.kernel == "loop"
    assert (result.x_adv - x).nonzero()[:, 1].tolist() == [0, min(rivals)]


def test_float64_rows_in_more_groups_than_a_launch_holds():
    with gpu():
        case = [mlp(5, 3) for _ in range(14)], torch.randn(3, 5).double(), Margin(1)
        options = {"eps": 0.2, "steps": 1, "random_start": True, "norm": "l2"}
        result = attacks.pgd(*case, generator=seeded(), **options)
        twin = attacks.pgd(*case, generator=seeded(), backend="torch", **options)
    assert result.kernel == "loop"
    assert torch.allclose(result.x_adv, twin.x_adv, atol=1e-5)


def test_auto_leaves_one_row_of_a_wide_network_to_cublas():
    with gpu():
        case = mlp(1024, 1024, 3), torch.randn(1, 1024), SumAbove(0.0)
        chosen = attacks.fgsm(*case, eps=0.1)
        forced = attacks.fgsm(*case, eps=0.1, backend="native")
        with keep_whole_loop():
            kept = attacks.pgd(*case, eps=0.1, steps=0)
    assert (chosen.kernel, forced.kernel, kept.kernel) == ("step", "loop", "loop")
    assert "cuBLAS is estimated" in chosen.reason
    assert share_close(chosen.x_adv, forced.x_adv) > 0.99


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
                    attack(model, x[:16], SumAbove(1e9), norm="l2"),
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
