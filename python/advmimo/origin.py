"""What a model's checkpoint says of it, kept with the model wherever that is passed."""

from typing import Any

from torch import nn

_ATTRIBUTE = "_advmimo_origin"


def keep_origin(model: nn.Module, info: dict[str, Any]) -> None:
    """An attribute, because it must follow the model into copies and to workers."""
    setattr(model, _ATTRIBUTE, info)


def origin_of(model: nn.Module) -> dict[str, Any]:
    """The `info` of the checkpoint that `model` came from; empty if there was none."""
    return getattr(model, _ATTRIBUTE, {})


def was_trained_here(info: dict[str, Any]) -> bool:
    """Whether advmimo trained the weights, and did not only add a layer to someone's networks."""
    return "recipe" in info
