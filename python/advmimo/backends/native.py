"""The calls into the whole-loop and step kernels, on a CPU or a GPU."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from advmimo.arrays import can_read
from advmimo.backends import extensions
from advmimo.backends.extensions import Status
from advmimo.backends.lowering import Group
from advmimo.backends.pointers import Pointers
from advmimo.backends.program.compiled import Program
from advmimo.backends.reference import Iterate, Limits
from advmimo.backends.search import Outcome, Search, check_values, has_conditions
from advmimo.errors import InputError
from advmimo.objectives import is_broken
from advmimo.threats.region import Operand, round_down

STEP_DTYPES = {torch.float32: "step_float32", torch.float64: "step_float64"}
_REFUSALS = {
    Status.NOT_FINITE: "a weight of the model is NaN or infinite",
    Status.DOES_NOT_FIT: "the model does not fit on chip; attack it outside torch.compile",
}
# As `Norm` and `Float64Rows` in csrc/common/job.h have them.
_NORMS = ("linf", "l2")
_NO_FLOAT64_ROWS: tuple[object, ...] = (0, 0, 0, (0, 0, 0, 0.0), (0, 0, 0, 0.0))
_Table = list[tuple[object, ...]]


class LoopRefusedError(InputError):
    """The whole-loop kernel will not run these networks; autograd may."""


def attack_loop(groups: Sequence[Group], search: Search) -> Outcome:
    """The whole attack in one launch. The region's centre is float32, or under L2 float64 too."""
    x, _, low, high = search.region[:4]
    device = x.device
    kernels = extensions.kernels(device)
    # The kernels check x and the weights themselves.
    if has_conditions(search):
        check_values(search)
    pointers = Pointers(device, torch.float32)
    shape = rows, width = x.shape
    scales, restarts, coarse_restarts = search.schedule or (None, None, False)
    scales = None if scales is None else _beside(scales, x)
    start = pointers.readable(search.start, (len(groups), rows, width), x.dtype)
    # On the CPU a row's start is read before its result is written, so one array serves both.
    reusable = search.start is not None and x.is_cpu and search.start.data_ptr() == start
    outcome = new_outcome(x, len(groups), search.start if reusable and rows else None)
    results, float64_rows = tuple(map(Tensor.data_ptr, outcome)), _NO_FLOAT64_ROWS
    if x.dtype == torch.float64:
        bounds = (pointers.operand(bound, shape, x.dtype) for bound in (low, high))
        float64_rows = (pointers.address(x), start, results[0], *bounds)
        start, results = 0, (0, *results[1:])
    job = (
        pointers.readable(x),
        start,
        rows,
        width,
        search.steps,
        *_limit_operands(search, pointers, shape),
        search.decay or 0.0,
        search.decay is not None,
        search.early_stop,
        coarse_restarts,
        pointers.readable(scales, (search.steps,)),
        pointers.readable(restarts),
        _NORMS.index(search.region.norm),
        *float64_rows,
        search.points_only,
        search.coarse,
    )
    function, *tables = _tables(groups, pointers, rows, width)
    status = kernels.call(function, *tables, job, results)
    if status != Status.DONE:
        check_values(search)
        raise LoopRefusedError(_REFUSALS[status])
    return outcome


def limits(search: Search) -> Limits:
    """The fused twin of `reference.limits`, for a box of float32 rows on the CPU."""
    x = search.region.centre
    pointers = Pointers(x.device, torch.float32)
    low, high, step_size = arrays = [torch.empty_like(x) for _ in Limits._fields]
    given = pointers.readable(x), *x.shape, *_limit_operands(search, pointers, x.shape)
    is_rounded = extensions.kernels(x.device).call("boxes", (*given, *map(Tensor.data_ptr, arrays)))
    # One number for all spares every step an array.
    is_one = not is_rounded and not isinstance(search.step_size, Tensor)
    return Limits(low, high, search.step_size if is_one else step_size)


def sign_step(iterate: Iterate, value: Tensor, gradient: Tensor | None) -> Tensor:
    """The fused twin of `reference.sign_step`."""
    x = iterate.x
    threshold = iterate.threshold
    if value.dtype != x.dtype:
        # The verdict belongs to the value's own precision.
        value, threshold = is_broken(value, threshold), 0.5
    pointers = Pointers(x.device, x.dtype)
    broken = torch.zeros((), dtype=torch.int64, device=x.device)
    job = (
        pointers.writable(x, x.shape),
        pointers.readable(gradient, x.shape),
        pointers.writable(iterate.momentum, x.shape),
        pointers.readable(iterate.low, x.shape),
        pointers.readable(iterate.high, x.shape),
        pointers.readable(value, x.shape[:1]),
        broken.data_ptr(),
        *x.shape,
        pointers.operand(iterate.step_size, x.shape),
        iterate.decay,
        threshold,
        iterate.early_stop,
    )
    extensions.kernels(x.device).call(STEP_DTYPES[x.dtype], job)
    return broken


def new_outcome(x: Tensor, groups: int, x_adv: Tensor | None = None) -> Outcome:
    rows, width = x.shape
    return Outcome(
        x.new_empty(groups, rows, width) if x_adv is None else x_adv,
        x.new_empty(groups, rows, dtype=torch.float32),
        x.new_empty(groups, rows, dtype=torch.bool),
        x.new_zeros(groups, dtype=torch.int64),
        x.new_empty(groups, rows, dtype=torch.bool),
    )


def _beside(scales: Tensor, x: Tensor) -> Tensor:
    """A schedule's scales, which may be on the host for autograd's sake, on x's device."""
    if scales.device == x.device or can_read(x):
        return scales.to(x.device)
    # A CUDA graph can capture a fill, but no copy from the host.
    return torch.stack([x.new_full((), scale, dtype=scales.dtype) for scale in scales.tolist()])


def _tables(groups: Sequence[Group], pointers: Pointers, rows: int, width: int) -> tuple[Any, ...]:
    """The kernel's name, the programs or each `Layer` and `Network`, and each `Group`."""
    layer_table: _Table = []
    networks: list[object] = []
    group_table: _Table = []
    # A graph has checked the shapes of its weights, and folding their dtype and device.
    address = pointers.address
    for members, objective, data, threshold in groups:
        first, size = len(networks), len(members)
        for network in members:
            if isinstance(network, Program):
                networks.append(network.packed)
                outputs = math.prod(network.output_shape)
                continue
            shift = pointers.readable(network[0].input_shift, (width,))
            networks.append((shift, len(layer_table), len(network)))
            for layer in network:
                weight, bias, activation = layer.weight, layer.bias, layer.activation
                outputs, inputs = weight.shape
                addresses = address(weight), 0 if bias is None else address(bias)
                layer_table.append(
                    (*addresses, inputs, outputs, activation.name, activation.parameter)
                )
        operand = pointers.operand(data, (rows, size * outputs))
        group_table.append((first, size, outputs, objective, operand, threshold))
    if layer_table:
        return "attack_loop", layer_table, networks, group_table
    return "attack_programs", networks, group_table


def _limit_operands(search: Search, pointers: Pointers, shape: Sequence[int]) -> tuple[object, ...]:
    region = search.region
    return (
        pointers.operand(region.eps, shape, torch.float64),
        pointers.operand(_rounded_inward(region.low, -1), shape),
        pointers.operand(_rounded_inward(region.high, 1), shape),
        pointers.operand(search.step_size, shape),
    )


def _rounded_inward(bound: Operand, side: int) -> Operand:
    if isinstance(bound, Tensor):
        return side * round_down(side * bound, torch.float32)
    if math.isinf(bound):
        return bound
    exact = torch.tensor(side * bound, dtype=torch.float64, device="cpu")
    return side * round_down(exact, torch.float32).item()
