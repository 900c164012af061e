"""A trained network's architecture, with weights that have learnt nothing."""

import math

import torch
from torch import nn

from advmimo.errors import InputError
from advmimo.graph.ops.arithmetic import AddConstant, SubtractConstant
from advmimo.graph.ops.base import OpModule
from advmimo.io.state_dicts import made_by
from advmimo.models.origin import class_of
from advmimo.models.state import copied, is_own_class, state_of


def renewed(network: nn.Module, private: bool) -> nn.Module:
    """A copy with new weights from the global generator. Frozen weights and constants stay.

    Those may have come from the first training's data, so a `private` one may not have them.
    """
    return _renew(copied(network).cpu(), "", private)


@torch.no_grad()
def _renew(module: nn.Module, path: str, private: bool) -> nn.Module:
    if name := class_of(module):
        return made_by(name, seeded=True).float()
    if is_own_class(module):
        raise InputError(
            f"new weights for a {type(module).__name__} must come from its own code; leave out "
            "--from-scratch and --model, or give --model-class"
        )
    for name, child in module.named_children():
        setattr(module, name, _renew(child, f"{path}{name}.", private))
    own = dict(module.named_parameters(recurse=False))
    reset = getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))
    if reset and all(weight.requires_grad for weight in own.values()):
        if getattr(module, "track_running_stats", False):
            module.num_batches_tracked = torch.tensor(0)  # A trace does not see it.
        reset()
        return module
    for name, tensor in state_of(module).tensors.items():
        if name in own and tensor.requires_grad:
            _draw(tensor, is_added="bias" in name or _adds(module))
        elif private and "." not in name and not _is_pattern(tensor):
            raise InputError(
                f"differential privacy would be void: the network's fixed {path + name!r} may "
                "come from its first training's data; give the architecture with --model-class"
            )
    return module


def _is_pattern(values: torch.Tensor) -> bool:
    """Whole numbers, as a mask, a reordering or a change of unit has, and no statistic."""
    return not values.is_complex() and bool((values == values.double().round()).all())


def _adds(module: nn.Module) -> bool:
    return isinstance(module, OpModule) and isinstance(module.op(), AddConstant | SubtractConstant)


def _draw(weight: torch.Tensor, is_added: bool) -> None:
    if is_added or weight.ndim < 2:
        weight.fill_(0 if is_added else 1)
    else:
        nn.init.kaiming_uniform_(weight, math.sqrt(5))
