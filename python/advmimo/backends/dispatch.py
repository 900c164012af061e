"""Choosing the fastest path that computes the same search."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from advmimo.backends import autograd_loop, cuda_plan, extensions, loop_operator, native, reference
from advmimo.backends.extensions import constant_when_compiled, has_cpu_kernels
from advmimo.backends.lowering import Group, NoProgram, lower_groups
from advmimo.backends.packing import packed_model, packed_search
from advmimo.backends.pass_kernel import pass_models
from advmimo.backends.program.compiled import Program
from advmimo.backends.search import Outcome, Search, check_values, row_chunks
from advmimo.errors import BackendError
from advmimo.graph.ops.base import Unsupported
from advmimo.models.isolation import Model, eager
from advmimo.objectives import Objective
from advmimo.threats.noisy import Noisy
from advmimo.threats.region import Operand, Region

Backend = Literal["auto", "native", "torch"]
Kernel = Literal["loop", "pass", "step"]
BACKENDS = ("auto", "native", "torch")


class Run(NamedTuple):
    outcome: Outcome
    backend: str
    kernel: Kernel | None
    discrete: bool = False
    """A model rounds, compares or detaches, so that its gradient may mislead."""
    reason: str | None = None
    """Why the whole-loop kernel did not run, unless the caller asked for torch."""

    def unguided(self) -> Tensor:
        """Bool `[models, n]`: the unbroken rows whose gradient was missing, or may have misled."""
        return ~self.outcome.success & (self.outcome.stuck | self.discrete)


def run_search(
    models: Sequence[Model], objectives: Sequence[Objective], search: Search, backend: Backend
) -> Run:
    """Attacks each model with its objective."""
    region = search.region
    x = region.centre
    fused = backend != "torch" and _has_kernels(x.device, x.dtype, backend == "native")
    can_pass = fused
    if not fused:
        reason = None if backend == "torch" else _why_no_kernel(region)
    elif region.to_inputs is not None and isinstance(region.to_inputs.threat, Noisy):
        reason = "the attack averages over the model's noise"
    elif region.to_inputs is not None:
        reason = "the threat maps its variable to the model's input"
    elif region.chance is not None:
        reason = "one perturbation is fitted to many rows"
    elif region.is_complex:
        reason, can_pass = "the model's input is complex", False
    elif region.fixed_inputs and search.decay is not None:
        reason = "its momentum would count the gradient of the fixed inputs"
    else:
        try:
            outcome = _lowered_loop(models, objectives, search, backend == "auto")
            return Run(not_stuck_if_frozen(outcome, region.eps), x.device.type, "loop")
        except (Unsupported, native.LoopRefusedError) as error:
            # The loop below names a bad weight, and runs any model that has none.
            reason, can_pass = str(error), not isinstance(error, NoProgram)
    return eager(_through_autograd)(
        models, objectives, search, backend if fused else "torch", can_pass
    )._replace(reason=reason)


def _through_autograd(
    models: Sequence[Model],
    objectives: Sequence[Objective],
    search: Search,
    backend: Backend,
    can_pass: bool,
) -> Run:
    region, device = search.region, search.region.centre.device
    fused = backend != "torch"
    # The step kernel has no other norm.
    kernel: Kernel | None = "step" if fused and region.norm == "linf" else None
    step = native.sign_step if kernel else reference.sign_step
    has_box_kernel = kernel and has_cpu_kernels(device) and region.centre.dtype == torch.float32
    limits = native.limits if has_box_kernel else reference.limits
    with fastest(models, objectives, region, backend if can_pass else "torch") as running:
        kernel = kernel if running is models else "pass"
        outcome, discrete = autograd_loop.attack_loop(running, objectives, search, step, limits)
    outcome = not_stuck_if_frozen(outcome, region.eps)
    return Run(outcome, device.type if kernel else "torch", kernel, discrete)


@contextmanager
def fastest(
    models: Sequence[Model], objectives: Sequence[Objective], region: Region, backend: Backend
) -> Iterator[Sequence[Model]]:
    """For autograd, inside the block: the pass kernel's stand-ins, or else `models` itself."""
    x = region.centre
    with ExitStack() as stack:
        if backend != "torch" and x.dtype in native.STEP_DTYPES and has_cpu_kernels(x.device):
            with suppress(Unsupported):
                stand_ins = pass_models(models, objectives, region, backend == "auto")
                models = stack.enter_context(stand_ins)
        yield models


def _why_no_kernel(region: Region) -> str:
    x = region.centre
    if x.dtype not in native.STEP_DTYPES:
        return f"the kernels do not take {x.dtype}"
    return f"there are no kernels for the device {x.device.type}"


def not_stuck_if_frozen(outcome: Outcome, eps: Operand) -> Outcome:
    """A row with no budget has nowhere to go, which is no failure of the attack."""
    if isinstance(eps, Tensor):
        return outcome._replace(stuck=outcome.stuck & eps.any(1))
    return outcome if eps else outcome._replace(stuck=torch.zeros_like(outcome.stuck))


@constant_when_compiled
def _has_kernels(device: torch.device, dtype: torch.dtype, required: bool) -> bool:
    if required:
        extensions.kernels(device)
        if dtype not in native.STEP_DTYPES:
            raise BackendError(f"the kernels take float32 or float64, not {dtype}")
    return dtype in native.STEP_DTYPES and not isinstance(extensions.load(device), str)


def _lowered_loop(
    models: Sequence[Model], objectives: Sequence[Objective], search: Search, only_if_faster: bool
) -> Outcome:
    x, row_shape, fixed = search.region.centre, search.region.row_shape, search.region.fixed_inputs
    if fixed is None:
        groups = lower_groups(models, objectives, x, row_shape, only_if_faster)
        if only_if_faster:
            cuda_plan.refuse_if_slower(groups, search)
        return _whole_loop(groups, search)
    if not x.is_cpu:
        raise Unsupported("the CUDA kernels take no fixed inputs")
    packed = [packed_model(each, fixed, row_shape) for each in models]
    outcome = _lowered_loop(packed, objectives, packed_search(search, fixed), only_if_faster)
    return outcome._replace(points=outcome.points[..., : x.shape[1]].contiguous())


def _whole_loop(groups: Sequence[Group], search: Search) -> Outcome:
    if search.region.centre.dtype == torch.float32:
        return _launch(groups, search)
    check_values(search)
    chunks = row_chunks(search)
    if len(chunks) == 1:
        return _launch_rounded(groups, search)
    whole = native.new_outcome(search.region.centre, len(groups))
    for rows, part in chunks:
        own = [g._replace(data=g.data[rows]) if len(g.data) > 1 else g for g in groups]
        found = _launch_rounded(own, part)
        whole.points[:, rows], whole.value[:, rows], whole.success[:, rows] = found[:3]
        whole.stuck[:, rows] = found.stuck
        whole.broken.add_(found.broken)
    return whole


def _launch_rounded(groups: Sequence[Group], search: Search) -> Outcome:
    """Float64 rows, as NumPy gives them, for a float32 model: searches the box's float32 points."""
    if search.region.norm == "l2":
        return _launch(groups, search)  # The kernel keeps a ball in float64 anyway.
    centre = search.region.centre
    rounded, (low, high) = centre.float(), search.region.box(torch.float32)
    start: Tensor | None = None if search.start is None else search.start.float()
    box = search.region._replace(centre=rounded, eps=math.inf, low=low, high=high)
    outcome = _launch(groups, search._replace(region=box, start=start))
    return outcome._replace(points=torch.where(outcome.points == rounded, centre, outcome.points))


def _launch(groups: Sequence[Group], search: Search) -> Outcome:
    if not torch.compiler.is_compiling():
        return native.attack_loop(groups, search)
    is_dense = not isinstance(groups[0].networks[0], Program)
    return (loop_operator.attack_loop if is_dense else eager(native.attack_loop))(groups, search)
