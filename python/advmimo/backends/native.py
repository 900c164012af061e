"""The calls into the compiled kernels: this checks tensors, allocates, and passes pointers."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.backends import extensions
from advmimo.backends.extensions import Status
from advmimo.backends.lowering import Group
from advmimo.backends.reference import Iterate
from advmimo.backends.search import Operand, Outcome, Search, check_values, round_down
from advmimo.errors import BackendError, InputError
from advmimo.objectives import is_broken

STEP_DTYPES = {torch.float32: "step_float32", torch.float64: "step_float64"}
_REFUSALS = {
    Status.WEIGHT_NOT_FINITE: "a weight of the model is NaN or infinite",
    Status.DOES_NOT_FIT: "the model does not fit on chip; attack it outside torch.compile",
}


class LoopRefusedError(InputError):
    """The whole-loop kernel will not run these networks; autograd may."""


class _LoopCall(NamedTuple):
    """A search and its groups, in the flat lists that a torch operator can take."""

    x: Tensor
    start: Tensor | None
    operands: list[Tensor | None]
    """eps, low, high and step_size; where one is None, its entry in `constants` holds."""
    constants: list[float]
    steps: int
    decay: float | None
    early_stop: bool
    coarse_restarts: bool
    scales: Tensor | None
    restarts: Tensor | None
    # For each layer:
    weights: list[Tensor]
    biases: list[Tensor | None]
    activations: list[int]
    parameters: list[float]
    # For each network:
    input_shifts: list[Tensor | None]
    depths: list[int]
    # For each group:
    sizes: list[int]
    objectives: list[int]
    data: list[Tensor]
    thresholds: list[float]


def attack_loop(groups: Sequence[Group], search: Search) -> Outcome:
    """The whole attack in one launch. `search.x` is float32."""
    networks = [network for group in groups for network in group.networks]
    layers = [layer for network in networks for layer in network.layers]
    operands = (search.eps, search.low, search.high, search.step_size)
    call = _LoopCall(
        x=search.x,
        start=search.start,
        operands=[value if isinstance(value, Tensor) else None for value in operands],
        constants=[0.0 if isinstance(value, Tensor) else value for value in operands],
        steps=search.steps,
        decay=search.decay,
        early_stop=search.early_stop,
        coarse_restarts=search.schedule is not None and search.schedule.coarse_restarts,
        scales=None if search.schedule is None else search.schedule.scales,
        restarts=None if search.schedule is None else search.schedule.restarts,
        weights=[layer.weight for layer in layers],
        biases=[layer.bias for layer in layers],
        activations=[layer.activation.value for layer in layers],
        parameters=[layer.parameter for layer in layers],
        input_shifts=[network.input_shift for network in networks],
        depths=[len(network.layers) for network in networks],
        sizes=[len(group.networks) for group in groups],
        objectives=[group.objective.value for group in groups],
        data=[group.data for group in groups],
        thresholds=[group.threshold for group in groups],
    )
    if torch.compiler.is_compiling():
        with torch.no_grad():
            return Outcome(*torch.ops.advmimo.attack_loop(*call))
    return _launch_loop(call)


def sign_step(iterate: Iterate, value: Tensor, gradient: Tensor | None) -> Tensor:
    """The fused twin of `reference.sign_step`."""
    x = iterate.x
    threshold = iterate.threshold
    if value.dtype != x.dtype:
        # The verdict belongs to the value's own precision.
        value, threshold = is_broken(value, threshold), 0.5
    pointers = _Pointers(x.device, x.dtype)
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


def _launch_loop(call: _LoopCall) -> Outcome:
    x = call.x
    eps, low, high, step_size = (
        constant if tensor is None else tensor
        for tensor, constant in zip(call.operands, call.constants, strict=True)
    )
    kernels = extensions.kernels(x.device)
    weights = [] if kernels.checks_weights else [*call.weights, *call.biases, *call.input_shifts]
    values = Search(x, None, eps, low, high, step_size, call.steps, None, False)
    if not check_values(values, [weight for weight in weights if weight is not None]):
        raise LoopRefusedError(_REFUSALS[Status.WEIGHT_NOT_FINITE])
    pointers = _Pointers(x.device, torch.float32)
    rows, width = x.shape
    layers = [
        (
            pointers.readable(weight),
            pointers.readable(bias, weight.shape[:1]),
            weight.shape[1],
            weight.shape[0],
            activation,
            parameter,
        )
        for weight, bias, activation, parameter in zip(
            call.weights, call.biases, call.activations, call.parameters, strict=True
        )
    ]
    networks = [
        (pointers.readable(shift, (width,)), end - depth, depth)
        for shift, depth, end in zip(
            call.input_shifts, call.depths, accumulate(call.depths), strict=True
        )
    ]
    groups = []
    for index, end in enumerate(accumulate(call.sizes)):
        size, (_, first_layer, depth) = call.sizes[index], networks[end - 1]
        outputs = layers[first_layer + depth - 1][3]
        data = pointers.operand(call.data[index], (rows, size * outputs))
        groups.append(
            (end - size, size, outputs, call.objectives[index], data, call.thresholds[index])
        )
    search = (
        pointers.readable(x),
        pointers.readable(call.start, (len(groups), rows, width)),
        rows,
        width,
        call.steps,
        pointers.operand(eps, x.shape, torch.float64),
        pointers.operand(_rounded_inward(low, -1), x.shape),
        pointers.operand(_rounded_inward(high, 1), x.shape),
        pointers.operand(step_size, x.shape),
        call.decay or 0.0,
        call.decay is not None,
        call.early_stop,
        call.coarse_restarts,
        pointers.readable(call.scales, (call.steps,)),
        pointers.readable(call.restarts),
    )
    outcome = _new_outcome(call)
    results = tuple(tensor.data_ptr() for tensor in outcome)
    status = kernels.call("attack_loop", layers, networks, groups, search, results)
    if status != Status.DONE:
        raise LoopRefusedError(_REFUSALS[status])
    return outcome


def _new_outcome(call: _LoopCall) -> Outcome:
    x, groups = call.x, len(call.sizes)
    return Outcome(
        x.new_empty(groups, *x.shape),
        x.new_empty(groups, x.shape[0]),
        x.new_empty(groups, x.shape[0], dtype=torch.bool),
        x.new_zeros(groups, dtype=torch.int64),
    )


def _rounded_inward(bound: Operand, side: int) -> Operand:
    if isinstance(bound, Tensor):
        return side * round_down(side * bound, torch.float32)
    if math.isinf(bound):
        return bound
    exact = torch.tensor(side * bound, dtype=torch.float64, device="cpu")
    return side * round_down(exact, torch.float32).item()


class _Pointers:
    """Gives the addresses of checked tensors, and keeps alive any copy that it had to make."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._kept: list[Tensor] = []

    def readable(
        self,
        tensor: Tensor | None,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
    ) -> int:
        if tensor is None:
            return 0
        if tensor.device != self._device or (shape is not None and tensor.shape != shape):
            raise BackendError(
                f"a kernel needs shape {shape} on {self._device}, "
                f"not {list(tensor.shape)} on {tensor.device}"
            )
        dtype = dtype or self._dtype
        if tensor.dtype != dtype or not tensor.is_contiguous() or tensor.is_neg():
            tensor = tensor.detach().to(dtype).resolve_neg().contiguous()
            self._kept.append(tensor)
        return tensor.data_ptr()

    def writable(self, tensor: Tensor | None, shape: Sequence[int]) -> int:
        address = self.readable(tensor, shape)
        if tensor is not None and address != tensor.data_ptr():
            raise BackendError(f"a kernel writes only to contiguous {self._dtype} tensors")
        return address

    def operand(
        self, operand: Operand, shape: Sequence[int], dtype: torch.dtype | None = None
    ) -> tuple[int, int, int, float]:
        """The fields of the kernels' `Operand`."""
        if not isinstance(operand, Tensor):
            return 0, 0, 0, operand
        rows, width = operand.shape
        own_shape = (1 if rows == 1 else shape[0], 1 if width == 1 else shape[1])
        address = self.readable(operand, own_shape, dtype)
        self._kept.append(operand)
        return address, 0 if rows == 1 else width, 0 if width == 1 else 1, 0.0


# Eager calls skip the operator: its first use loads torch's compiler, which takes seconds.
_LIBRARY = torch.library.Library("advmimo", "DEF")
_LIBRARY.define(
    "attack_loop(Tensor x, Tensor? start, Tensor?[] operands, float[] constants, int steps, "
    "float? decay, bool early_stop, bool coarse_restarts, Tensor? scales, Tensor? restarts, "
    "Tensor[] weights, Tensor?[] biases, int[] activations, "
    "float[] parameters, Tensor?[] input_shifts, int[] depths, int[] sizes, int[] objectives, "
    "Tensor[] data, float[] thresholds) -> (Tensor, Tensor, Tensor, Tensor)"
)
_LIBRARY.impl(
    "attack_loop", lambda *fields: _launch_loop(_LoopCall(*fields)), "CompositeExplicitAutograd"
)
_LIBRARY.impl("attack_loop", lambda *fields: _new_outcome(_LoopCall(*fields)), "Meta")
