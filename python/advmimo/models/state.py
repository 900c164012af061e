"""All that a module holds beside its code: to copy it, to store it and to put it back."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from advmimo.errors import InputError

M = TypeVar("M", bound=nn.Module)
_NUMBERS = (bool, int, float)


class State(NamedTuple):
    """By dotted names. Beside the `state_dict`, it has what a forward may read or count in."""

    tensors: Mapping[str, Tensor]
    numbers: Mapping[str, float]
    """The plain attributes of the user's own classes."""


def copied(module: M) -> M:
    """A deep copy, also of a module that has kept an activation or a derived weight."""
    kept = (value for _, _, value in _attributes(module) if isinstance(value, Tensor))
    try:
        return copy.deepcopy(module, {id(v): v.detach().clone() for v in kept if not v.is_leaf})
    except (RuntimeError, TypeError) as error:
        raise InputError(f"the {type(module).__name__} cannot be copied: {error}") from error


def state_of(module: nn.Module) -> State:
    """Its own tensors, not copies. What no file can hold is refused by name."""
    tensors = module.state_dict(keep_vars=True)
    for name, value in tensors.items():
        if not _is_plain(value):
            raise InputError(f"a checkpoint cannot hold {name!r}, which is no dense tensor")
    numbers = {}
    for name, owner, value in _attributes(module):
        if _is_plain(value):
            tensors.setdefault(name, value)
        elif type(value) in _NUMBERS and is_own_class(owner) and name.split(".")[-1] != "training":
            numbers[name] = value
    return State(tensors, numbers)


def put_state(module: nn.Module, state: State) -> None:
    """Copies it in; an attribute that the module lacks is left out. Raises if it does not fit."""
    stored = module.state_dict()
    module.load_state_dict({name: state.tensors[name] for name in stored})
    device = next((each.device for each in stored.values()), None)
    for name, owner, own in list(_attributes(module)):
        if name in state.numbers and type(own) in _NUMBERS:
            setattr(owner, name.split(".")[-1], state.numbers[name])
        elif name in state.tensors and name not in stored and isinstance(own, Tensor | None):
            value = state.tensors[name].detach().to(getattr(own, "device", device), copy=True)
            setattr(owner, name.split(".")[-1], value)


def within(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Those whose names begin so, by the rest of their names."""
    return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}


def _attributes(module: nn.Module) -> Iterator[tuple[str, nn.Module, Any]]:
    for prefix, owner in module.named_modules():
        for name, value in (*vars(owner).items(), *owner._buffers.items()):
            yield f"{prefix}.{name}".removeprefix("."), owner, value


def _is_plain(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized


def is_own_class(module: nn.Module) -> bool:
    """The user's, and no layer of torch's or advmimo's."""
    return not type(module).__module__.startswith(("torch.", "advmimo."))
