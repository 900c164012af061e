"""What a model's checkpoint says of it, kept with the model wherever that is passed."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

_ATTRIBUTE = "_advmimo_origin"


def keep_origin(model: nn.Module, info: dict[str, Any]) -> None:
    """An attribute, because it must follow the model into copies and to workers."""
    setattr(model, _ATTRIBUTE, info)


def origin_of(model: nn.Module) -> dict[str, Any]:
    """The `info` of the checkpoint that `model` came from; empty if there was none."""
    return getattr(model, _ATTRIBUTE, {})


def earlier_trainings(bases: Iterable[nn.Module]) -> list[dict[str, Any]]:
    """What is recorded of the data of each training that went into these models' weights."""
    known = [info for info in map(origin_of, bases) if was_trained_here(info)]
    return [
        {"settings": each["settings"], "data": each["data"], "defenses": each.get("defenses", [])}
        for info in known
        for each in (info, *info.get("earlier", ()))
    ]


def network_names(files: Sequence[tuple[Path, nn.Module]]) -> list[str]:
    """For messages: one for each network of some files, which may hold several."""
    return [
        f"{path}" + f" (network {index + 1})" * isinstance(model, nn.ModuleList)
        for path, model in files
        for index in range(len(model) if isinstance(model, nn.ModuleList) else 1)
    ]


def was_trained_here(info: Mapping[str, Any]) -> bool:
    """Whether advmimo trained the weights, and did not only add a layer to someone's networks."""
    return "recipe" in info
