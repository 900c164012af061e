"""From modules and objectives to what the whole-loop kernel runs, if that is the same function.

Nothing of a model is cached: each call reads the structure and the weights as they are now.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from advmimo.backends.isolation import Model, SwitchOnCall
from advmimo.backends.layers import Activation, Folder, Network, NotDense, ObjectiveKind
from advmimo.backends.tracing import trace
from advmimo.errors import InputError
from advmimo.models.joint import Joint
from advmimo.models.layers import Affine
from advmimo.objectives import ChoiceCost, Objective, SquaredError, SumAbove

_PLAIN_ENDS = {int, type(None)}
# A stand-in takes no memory, however many rows it has.
_OTHER_BATCH_SIZES = (1, 2, 3, 2**20)


class Group(NamedTuple):
    """Networks that meet one perturbation, and what it is to maximise."""

    networks: list[Network]
    objective: ObjectiveKind
    data: Tensor
    """The weight, target or cost of each output, `[n or 1, networks * outputs]`."""
    threshold: float


def lower_group(
    model: Model, objective: Objective, x: Tensor, row_shape: Sequence[int]
) -> Group | None:
    """None if the kernel cannot run this model and objective on the flat rows `x`."""
    if type(objective) not in (SumAbove, SquaredError, ChoiceCost):
        return None
    try:
        networks = _lower_model(model, (x.shape[0], *row_shape), x.device, torch.float32)
    except NotDense:
        return None
    width = networks[0].layers[-1].weight.shape[0]
    threshold = math.inf if objective.threshold is None else float(objective.threshold)
    if isinstance(objective, SumAbove):
        weights = _sum_weights(objective, len(networks), width, x)
        return Group(networks, ObjectiveKind.SUM, weights, threshold)
    assert isinstance(objective, (SquaredError, ChoiceCost))
    shape = (len(x), len(networks), width) if type(model) is Joint else (len(x), width)
    data = objective.data_for(shape, networks[0].layers[0].weight)
    data = (data[:1] if data.stride(0) == 0 else data).flatten(1)
    is_error = isinstance(objective, SquaredError)
    kind = ObjectiveKind.SQUARED_ERROR if is_error else ObjectiveKind.CHOICE_COST
    return Group(networks, kind, data, threshold)


def _sum_weights(objective: SumAbove, networks: int, width: int, x: Tensor) -> Tensor:
    """Float32 `[1, networks * width]`, only to be read."""
    chosen = slice(None) if objective.outputs is None else objective.outputs
    if type(chosen) is slice and x.is_cpu and not torch.compiler.is_compiling():
        ends = chosen.start, chosen.stop, chosen.step
        if _PLAIN_ENDS.issuperset(map(type, ends)):
            return _slice_weights(*ends, networks, width)
    return objective.weights((networks, width), x.new_empty(0, dtype=torch.float32)).view(1, -1)


# Making this small tensor would be a tenth of a short call.
@functools.lru_cache(maxsize=64)
def _slice_weights(
    start: int | None, stop: int | None, step: int | None, networks: int, width: int
) -> Tensor:
    like = torch.empty(0, dtype=torch.float32, device="cpu")
    return SumAbove(0.0, slice(start, stop, step)).weights((networks, width), like).view(1, -1)


def dense_networks(
    model: Model, shape: Sequence[int], device: torch.device, dtype: torch.dtype
) -> list[Network]:
    """A `Joint`'s networks, or the model's one, for inputs of `shape`; else an error.

    They are what the model does to a row in a batch of any size.
    """
    try:
        networks = _lower_model(model, (shape[0] or 1, *shape[1:]), device, dtype)
    except NotDense as error:
        raise InputError(f"the model is not a dense network: {error}") from error
    for rows in _OTHER_BATCH_SIZES:
        try:
            others = _lower_model(model, (rows, *shape[1:]), device, dtype)
        except NotDense:
            others = []
        if not _are_equal(networks, others):
            raise InputError(
                f"the model is another function for a batch of {rows:,} than for one of "
                f"{shape[0] or 1:,}: it depends on the batch's size or on earlier calls"
            )
    return networks


def _are_equal(one: object, other: object) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        same_shape = one.shape == other.shape
        return one is other or (same_shape and torch.allclose(one, other, 0, 0, equal_nan=True))
    if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    return type(one) is type(other) and one == other


def _lower_model(
    model: Model, shape: Sequence[int], device: torch.device, dtype: torch.dtype
) -> list[Network]:
    if not isinstance(model, nn.Module):
        raise NotDense(f"{getattr(model, '__name__', type(model).__name__)} is no nn.Module")
    if _has_global_hooks() or torch.is_autocast_enabled(device.type):
        raise NotDense("a global hook or autocast is active")
    members = list(model) if type(model) is Joint and _is_untouched(model) else [model]
    networks = []
    for member in members:
        folder = Folder(shape[1:], device, dtype)
        _fold(member, folder, shape[0])
        networks.append(folder.finish())
        if folder.changes_input and len(networks) < len(members):
            raise NotDense("a network of its Joint changes x in place before the next one reads it")
    if len(networks) > 1 and len({network.layers[-1].weight.shape[0] for network in networks}) > 1:
        raise NotDense("the networks of its Joint differ in their outputs")
    return networks


def _fold(module: nn.Module, folder: Folder, rows: int) -> None:
    kind = type(module)
    if not _is_untouched(module):
        raise NotDense(f"its {kind.__name__} has a hook, or a method that was replaced")
    is_standard = _FORWARDS.get(kind) is kind.forward
    if is_standard and kind is nn.Sequential:
        for child in module._modules.values():
            assert child is not None
            _fold(child, folder, rows)
        return
    try:
        if is_standard:
            _STANDARD[kind](module, folder)
        elif all(_is_untouched(part) and not _is_opaque(part) for part in module.modules()):
            trace(module, folder, rows)
        else:
            raise NotDense("it has a hook, compiled code or a parametrised weight")
    except NotDense as error:
        cause = f"; {error}" if error.args else ""
        raise NotDense(f"its {kind.__name__} is not supported here{cause}") from error


def _linear(layer: nn.Linear, folder: Folder) -> None:
    # `layer.weight` finds a parameter only after a failed look-up, which takes a microsecond.
    own = layer._parameters
    weight = own.get("weight")
    if weight is not None and "bias" in own:
        folder.linear(weight, own["bias"])
    else:
        folder.linear(layer.weight, layer.bias)


def _rectifier(layer: nn.Module, folder: Folder, kind: Activation, parameter: float) -> None:
    if layer.inplace:
        folder.note_in_place()
    folder.activation(kind, parameter)


def _affine(layer: Affine, folder: Folder) -> None:
    folder.shift(layer.centre, -1)
    folder.scale(layer.scale)
    folder.shift(layer.shift)


# Exact types only: a subclass may do anything, so it is traced like any other module.
_STANDARD: dict[type[nn.Module], Callable[[Any, Folder], None]] = {
    nn.Linear: _linear,
    nn.ELU: lambda m, folder: _rectifier(m, folder, Activation.ELU, m.alpha),
    nn.ReLU: lambda m, folder: _rectifier(m, folder, Activation.RELU, 0.0),
    nn.LeakyReLU: lambda m, folder: _rectifier(m, folder, Activation.LEAKY_RELU, m.negative_slope),
    nn.Tanh: lambda m, folder: folder.activation(Activation.TANH),
    nn.Sigmoid: lambda m, folder: folder.activation(Activation.SIGMOID),
    nn.BatchNorm1d: lambda m, folder: folder.batch_norm(
        m.running_mean, m.running_var, m.weight, m.bias, m.eps
    ),
    Affine: _affine,
    nn.Dropout: lambda m, folder: None,
    nn.Identity: lambda m, folder: None,
}
_READ_DIRECTLY: list[type[nn.Module]] = [nn.Sequential, *_STANDARD]
# A standard layer whose class has been given another `forward` is traced too.
_FORWARDS = {
    kind: kind.forward
    for kind in _READ_DIRECTLY
    if getattr(kind.forward, "__globals__", {}).get("__name__") == kind.__module__
}


def _is_untouched(module: nn.Module) -> bool:
    """No hook, which the kernel would not call, and no `forward` or way to eval mode replaced."""
    own = module.__dict__
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in own
        or "train" in own
        or "eval" in own
    )


def _is_opaque(module: nn.Module) -> bool:
    """Compiled code, whose operations a trace would not see, or a parametrised weight."""
    compiled = isinstance(module, torch.jit.ScriptModule) or hasattr(module, "_orig_mod")
    compiled = compiled or module._compiled_call_impl is not None
    return compiled or nn.utils.parametrize.is_parametrized(module)


def _has_global_hooks() -> bool:
    # Another thread's attack on a plain callable must not change the path of this one.
    before = torch_module._global_forward_pre_hooks
    return bool(
        torch_module._global_forward_hooks
        or (before and any(type(hook) is not SwitchOnCall for hook in list(before.values())))
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )
