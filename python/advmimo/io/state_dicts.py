"""Weights that torch saved, for an architecture that the user's own code makes."""

import pickle
import re
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from advmimo.errors import InputError
from advmimo.io.files import SUFFIX, check_readable, parsing
from advmimo.io.limits import check_unpacked_size
from advmimo.models.origin import keep_class
from advmimo.runtime.importing import import_named

Factory = Callable[[], nn.Module] | str
Factories = Factory | Sequence[Factory] | None
_RESAVE = (
    "it holds pickled objects, which could run code. Where you trust it, save its weights alone: "
    'torch.save(torch.load(FILE, weights_only=False).state_dict(), "weights.pt"); '
    "of a dictionary, save only the entry that holds the weights"
)
# A zip whose first entry is the pickle, or the number that began a file before torch 1.6.
_TORCH_START = re.compile(
    rb"PK\x03\x04.{26}[^/]*/data\.pkl|\x80.{,10}\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19",
    re.DOTALL,
)


def is_torch_file(path: Path) -> bool:
    """Whether `torch.save` wrote it, by its content."""
    return bool(_TORCH_START.match(_start(path)))


def is_safetensors(path: Path) -> bool:
    """By its name, or by the length of a JSON header and its first brace."""
    return path.suffix.lower() == SUFFIX or _start(path)[4:9] == b"\0\0\0\0{"


def _start(path: Path) -> bytes:
    with parsing(path, "model file"), path.open("rb") as file:
        return file.read(512)


def as_factories(given: Factories) -> list[Factory]:
    return list(
        dict.fromkeys([given] if isinstance(given, str) or callable(given) else given or ())
    )


def made_by(factory: Factory, *, seeded: bool = False) -> nn.Module:
    """It leaves the global generator as it was, unless the caller has `seeded` that for it."""
    with torch.random.fork_rng([]):
        make = import_named(factory) if isinstance(factory, str) else factory
    with torch.random.fork_rng([], enabled=not seeded):
        try:
            model = make()
        except TypeError as error:
            raise InputError(
                f"{factory} must make the model with no arguments ({error})"
            ) from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{factory} gave a {type(model).__name__}, not an nn.Module")
    keep_class(model, factory if isinstance(factory, str) else None)
    return model


def load_state_dict(path: Path, model_class: Factories) -> nn.Module:
    """Of several factories, the one that the weights fit."""
    factories = as_factories(model_class)
    with parsing(check_readable(path), "file of torch weights"):
        state = _read(path)
        if not factories:
            raise InputError("it holds weights alone; give --model-class package.module:factory")
    fitting, misfits = {}, []
    for factory in factories:
        model = made_by(factory)
        try:
            model.load_state_dict(_unwrapped(state, model.state_dict()))
            fitting[str(factory)] = model
        except RuntimeError as error:
            misfits.append(str(error))
    if not fitting:
        raise InputError(f"{path}: its weights do not fit the model: {' '.join(misfits)}")
    if len(fitting) > 1:
        raise InputError(
            f"{path}: its weights fit {' and '.join(fitting)}; give a --model-class for each file "
            "of weights, in order"
        )
    return fitting.popitem()[1].eval()


def _read(path: Path) -> Mapping[str, Any]:
    if is_safetensors(path):
        state: Any = safetensors.torch.load_file(path)
    else:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                check_unpacked_size(sum(entry.file_size for entry in archive.infolist()), path)
                if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                    raise InputError(
                        _RESAVE.replace("load(FILE, weights_only=False)", "jit.load(FILE)")
                    )
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            if "Unsupported global" in str(error) or "unsupported GLOBAL" in str(error):
                raise InputError(_RESAVE) from error
            raise InputError("damaged, or not a file of torch weights") from error
    if not isinstance(state, Mapping):
        raise InputError(f"it holds a {type(state).__name__}, not a state dict")
    # Training scripts often keep the weights beside the optimiser's state.
    for key in ("state_dict", "model_state_dict", "model_state", "model", "net", "weights"):
        if isinstance(state.get(key), Mapping):
            state = state[key]
    return dict(state)


def _unwrapped(state: Mapping[str, Any], expected: Collection[str]) -> Mapping[str, Any]:
    """Wrappers for several GPUs, torch.compile, Opacus and Lightning each add a prefix."""
    inner = state
    while inner.keys() != set(expected):
        splits = [str(name).partition(".") for name in inner]
        if len({prefix for prefix, _, _ in splits}) != 1 or not all(rest for _, _, rest in splits):
            return state
        inner = {rest: value for (_, _, rest), value in zip(splits, inner.values(), strict=True)}
    return inner
