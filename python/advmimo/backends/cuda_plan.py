"""How the CUDA whole loop would run a job, and whether cuBLAS should. It needs only shapes."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import ModuleType
from typing import NamedTuple, cast

import torch

from advmimo.arrays import can_read
from advmimo.backends import extensions
from advmimo.backends.extensions import CudaKernels, GpuLimits, Tiling
from advmimo.backends.lowering import Group
from advmimo.backends.search import Search
from advmimo.graph.ops.base import Unsupported
from advmimo.graph.ops.dense import Dense
from advmimo.graph.rounding import operand_error

# The estimate is rough, and only the whole loop gains from rows that stop early.
_LEAST_GAIN = 1.25
# Autograd's memory grows with rows × activations, and the whole loop's does not.
_MOST_AUTOGRAD_BYTES = 2**31
_keeps_loop: ContextVar[bool] = ContextVar("keeps_whole_loop", default=False)

_Chain = tuple[tuple[int, int, str], ...]


class Workload(NamedTuple):
    """All of an attack that its plan depends on."""

    groups: tuple[tuple[_Chain, ...], ...]
    """Each group's networks, as each layer's outputs, inputs and activation."""
    rows: int
    momentum: bool = False
    is_l2: bool = False
    tf32: bool = False
    """Torch's settings let cuBLAS round its operands for the tensor cores."""

    @classmethod
    def of(cls, groups: Sequence[Group], search: Search) -> "Workload":
        """The workload of a search.

        Args:
            groups: Of dense layers.
            search: On the device where it would run.

        Returns:
            Their shapes, with torch's present setting for TF32.
        """
        x = search.region.centre
        chains = tuple(
            tuple(map(_chain, cast(list[list[Dense]], group.networks))) for group in groups
        )
        is_l2, tf32 = search.region.norm == "l2", operand_error(x.device) > 0
        return cls(chains, x.shape[0], search.decay is not None, is_l2, tf32)

    def autograd_bytes(self) -> int:
        """About what autograd would keep of the largest group: two float32 for each neuron."""
        neurons = (sum(layer[0] for chain in group for layer in chain) for group in self.groups)
        return 8 * self.rows * max(neurons)


class Launch(NamedTuple):
    """One launch of the whole-loop kernel."""

    tiling: Tiling
    blocks: int
    step_seconds: float
    """By the estimate in csrc/cuda/estimate.cpp."""


class Plan(NamedTuple):
    """The whole loop's launches, beside its rival: eager autograd on cuBLAS, and the step."""

    launches: tuple[Launch, ...]
    """None at all if some network does not fit on chip."""
    cublas_step_seconds: float

    @property
    def cublas_gain(self) -> float:
        """The rival's estimated speed over the whole loop's; 0 if there are no launches."""
        return sum(launch.step_seconds for launch in self.launches) / self.cublas_step_seconds


@functools.lru_cache(maxsize=64)
def plan(module: ModuleType, workload: Workload, limits: GpuLimits) -> Plan:
    """Plans an attack for a GPU, which need not be there.

    Args:
        module: The CUDA kernels, `advmimo._cuda`.
        workload: The attack's shapes.
        limits: The GPU's.

    Returns:
        The launches that the kernel would make, and the estimated seconds of a step.
    """
    launches, cublas_seconds = module.plan_loop(workload, limits)
    return Plan(tuple(Launch(Tiling(*each), *rest) for each, *rest in launches), cublas_seconds)


def refuse_if_slower(groups: Sequence[Group], search: Search) -> None:
    """Leaves a job on a GPU to cuBLAS, where the estimate says that this clearly wins.

    Args:
        groups: What the whole loop would run, on any device.
        search: Its search.

    Raises:
        Unsupported: With the estimated gain.
    """
    if torch.compiler.is_compiling():
        return  # Only the whole loop stays in the graph.
    x = search.region.centre
    kernels = extensions.load(x.device)
    if not isinstance(kernels, CudaKernels) or _keeps_loop.get():
        return
    if search.schedule and not can_read(search.schedule.scales):
        return  # Autograd's loop would read the schedule on the host.
    workload = Workload.of(groups, search)
    gain = plan(kernels.module, workload, kernels.limits()).cublas_gain
    if gain >= _LEAST_GAIN and workload.autograd_bytes() <= _MOST_AUTOGRAD_BYTES:
        raise Unsupported(f"cuBLAS is estimated to be {gain:.1f} times as fast")


def keep_whole_loop() -> AbstractContextManager[None]:
    """Inside the block the estimate decides nothing, so no row's bits depend on their number."""
    return extensions.holding(_keeps_loop, True)


def _chain(layers: list[Dense]) -> _Chain:
    return tuple(
        (each.weight.shape[0], each.weight.shape[1], each.activation.name) for each in layers
    )
