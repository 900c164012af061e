"""The plans for an H100, and when they leave a job to cuBLAS. They need the module, but no GPU."""

from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from advmimo import Joint
from advmimo.backends import cuda_plan, extensions
from advmimo.backends.cuda_plan import Workload
from advmimo.backends.extensions import GpuLimits
from advmimo.backends.lowering import lower_groups
from advmimo.backends.search import Search
from advmimo.graph.ops.base import Unsupported
from advmimo.objectives import SumAbove
from advmimo.threats.region import Region
from tests.support import mlp

module = pytest.importorskip("advmimo._cuda", reason="the CUDA kernels were not built")
H100 = GpuLimits(shared_bytes=227 * 1024, multiprocessors=132)


def chain(*widths):
    return tuple((outputs, inputs, "relu") for inputs, outputs in pairwise(widths))


MODEL_1 = ((chain(40, 64, 32, 32, 32, 5, 6),),) * 4
MODEL_2 = ((chain(40, 512, 256, 128, 128, 5, 6),),) * 4
BEAM = ((chain(*[256] * 5, 512),) * 2,)
WIDE = ((chain(*[2048] * 4, 10),),)
PAPERS = pytest.mark.parametrize("groups", [MODEL_1, MODEL_2, BEAM], ids=["1", "2", "beam"])


def plan(groups, rows, limits=H100, **options):
    return cuda_plan.plan(module, Workload(groups, rows, **options), limits)


@pytest.mark.parametrize("is_l2", [False, True])
@pytest.mark.parametrize(("groups", "rows"), [(BEAM, 1000), (MODEL_2, 500)], ids=["beam", "2"])
def test_the_plan_fills_the_device(groups, rows, is_l2):
    (launch,) = plan(groups, rows, is_l2=is_l2).launches
    assert 0.94 * H100.multiprocessors <= launch.blocks <= H100.multiprocessors
    # No plan could give its busiest multiprocessor fewer rows.
    assert launch.tiling.rows == -(-rows * len(groups) // H100.multiprocessors)


@PAPERS
@pytest.mark.parametrize("rows", [1, 500, 1000, 35_000, 250_000])
def test_the_papers_networks_keep_the_whole_loop(groups, rows):
    assert 0 < plan(groups, rows).cublas_gain < 1


@PAPERS
@pytest.mark.parametrize("rows", [1, 1000, 250_000])
def test_no_estimate_beats_the_peak(groups, rows):
    weights = sum(o * i for group in groups for layers in group for o, i, _ in layers)
    least = 4 * rows * weights / 67e12  # Forward and back, at an H100's float32 peak.
    found = plan(groups, rows)
    assert found.launches[0].step_seconds > least
    assert found.cublas_step_seconds > least


def test_cublas_gains_from_wide_layers_and_from_tf32():
    assert plan(WIDE, 1).cublas_gain > plan(WIDE, 35_000).cublas_gain > 1.5
    assert plan(MODEL_2, 35_000, tf32=True).cublas_gain > 1.25


def test_what_does_not_fit_has_no_launch_and_a_long_list_has_several():
    assert plan(((chain(6, 9000, 2),),), 3).launches == ()
    assert len(plan(MODEL_1 * 4, 3).launches) == 2
    assert plan(BEAM, 0).cublas_gain == 0


@pytest.fixture
def decide():
    """Whether `auto` would leave that many rows of a model to cuBLAS, on an H100."""
    stand_in = SimpleNamespace(limits=lambda index: H100)
    kernels = extensions.CudaKernels(stand_in, 0)
    kernels.module = module

    def leaves(model, width, rows):
        x = torch.zeros(1, width).expand(rows, width)
        groups = lower_groups([model], [SumAbove(0.0)], x, (width,))
        search = Search(Region(x, 0.1))
        with mock.patch.object(extensions, "load", return_value=kernels):
            try:
                cuda_plan.refuse_if_slower(groups, search)
            except Unsupported:
                return True
        return False

    return leaves


def test_autos_choice(decide):
    wide, beam = mlp(2048, 2048, 10), Joint([mlp(*[256] * 5, 512)] * 2)
    assert decide(wide, 2048, 1)
    assert decide(wide, 2048, 35_000)
    assert not decide(wide, 2048, 500_000), "autograd would keep 8 GB"
    assert not decide(beam, 256, 1000)
    with cuda_plan.keep_whole_loop():
        assert not decide(wide, 2048, 1)


def test_autos_choice_follows_torchs_precision(decide):
    model = mlp(512, 512, 512, 10)
    assert not decide(model, 512, 35_000)
    with mock.patch.object(cuda_plan, "operand_error", return_value=2**-10):
        assert decide(model, 512, 35_000)
