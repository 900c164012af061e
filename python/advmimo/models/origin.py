"""What a model's checkpoint says of it, kept with the model wherever that is passed."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from advmimo.models.noise import without_noise

_ATTRIBUTE = "_advmimo_origin"
_CLASS, _STANDS_IN_FOR = "_advmimo_class", "_advmimo_stands_in_for"


def keep_origin(model: nn.Module, info: dict[str, Any]) -> None:
    """An attribute, because it must follow the model into copies and to workers."""
    setattr(without_noise(model), _ATTRIBUTE, info)


def origin_of(model: nn.Module) -> dict[str, Any]:
    """The `info` of the checkpoint that `model` came from; empty if there was none."""
    return getattr(without_noise(model), _ATTRIBUTE, {})


def keep_class(module: nn.Module, name: str | None, stands_in: bool = False) -> None:
    """The `--model-class` that made it; or for which it `stands_in`, but trains otherwise."""
    if name is not None:
        vars(module)[_STANDS_IN_FOR if stands_in else _CLASS] = name


def class_of(module: nn.Module) -> str | None:
    """Only ever a name that the user gave."""
    return vars(module).get(_CLASS)


def classes_stood_in_for(model: nn.Module) -> list[str]:
    """Names from a file, which are only for messages."""
    return sorted({vars(each).get(_STANDS_IN_FOR, "") for each in model.modules()} - {""})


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


def is_private(model: nn.Module) -> bool:
    """Whether it was trained with differential privacy."""
    return bool(origin_of(model).get("privacy"))
