"""One entry for every kind of model file."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from advmimo.errors import InputError
from advmimo.io.checkpoints import Checkpoint, load_checkpoint, read_info
from advmimo.io.container import is_own_file
from advmimo.io.files import SUFFIX, PathLike, check_readable
from advmimo.io.limits import check_stored_size
from advmimo.io.onnx import load_onnx
from advmimo.io.state_dicts import (
    Factories,
    Factory,
    is_safetensors,
    is_torch_file,
    load_state_dict,
)
from advmimo.live import Live
from advmimo.models.origin import origin_of
from advmimo.models.widths import input_width

_WEIGHTS_ALONE = (".pt", ".pth", ".ckpt", ".bin", ".pkl")


def holds_weights_alone(path: PathLike) -> bool:
    """Whether it is a state dict, which says nothing of its architecture."""
    path = check_readable(path)
    return is_torch_file(path) or (is_safetensors(path) and not is_own_file(path))


def recorded_in(path: PathLike) -> dict[str, Any]:
    """The `info` of a checkpoint, on disk or in memory; any other model file has none."""
    if isinstance(path, Live):
        return origin_of(path.value)
    path = check_readable(path)
    if is_torch_file(path) or not is_safetensors(path):
        return {}
    check_stored_size(path)
    return read_info(path) if is_own_file(path) else {}


def read_model(
    path: PathLike, model_class: Factories = None, known: Sequence[Factory] = ()
) -> Checkpoint:
    """The model in a file, fit for a task's float32 rows, with what the file says about it."""
    return for_float32(_read(path, model_class, known))


def for_float32(file: Checkpoint) -> Checkpoint:
    """Its weights are cast in place, unless the model casts its input to them."""
    is_float32 = all(each.dtype == torch.float32 for each in file.model.parameters())
    if not is_float32 and not _casts_its_input(file.model):
        file.model.float()
    return file


@torch.no_grad()
def _casts_its_input(model: nn.Module) -> bool:
    try:
        with torch.random.fork_rng([]):
            model(torch.zeros(2, input_width(model), dtype=torch.float32))
    except (RuntimeError, ValueError):
        return False
    return True


def _read(path: PathLike, model_class: Factories, known: Sequence[Factory] = ()) -> Checkpoint:
    path = check_readable(path)
    suffix = path.suffix.lower()
    # torch.save takes any name, and people give it every suffix or none.
    if is_torch_file(path):
        return Checkpoint(load_state_dict(path, model_class), {})
    if is_safetensors(path):
        check_stored_size(path)
        if is_own_file(path):
            return load_checkpoint(path, model_class, known=known)
        return Checkpoint(load_state_dict(path, model_class), {})
    if suffix == ".onnx":
        return Checkpoint(load_onnx(path), {})
    if suffix in (".h5", ".hdf5", ".keras", ".json"):
        from advmimo.io.keras import load_keras  # h5py is slow to import

        return Checkpoint(load_keras(path), {})
    if suffix in _WEIGHTS_ALONE or model_class:
        return Checkpoint(load_state_dict(path, model_class), {})
    raise InputError(
        f"{path}: not a kind of model file that advmimo reads ({SUFFIX}, .h5, .keras, .onnx, "
        "or torch weights under any name)"
    )


def load_model(path: PathLike, model_class: Factories = None) -> nn.Module:
    """Reads a checkpoint, or a Keras, ONNX or torch file, as a torch module.

    No code from the file is run. Keras need not be installed; ONNX needs the `onnx` extra. Keras
    and ONNX networks are float32, whatever width of float the file has.

    Args:
        path: A checkpoint, a `.keras`, `.h5` or `.onnx` file, or a torch state dict under any name.
        model_class: What makes the module: a callable with no arguments, or its name as
            "package.module:factory". A state dict needs it, and so does a checkpoint of a module
            that is no graph; give a list if that one's networks differ.

    Returns:
        The module, in eval mode. A checkpoint with a network for each cell gives a `Joint`, and
        `list(model)` is then the networks.

    Raises:
        InputError: The file is damaged, holds pickled objects, has a layer that is not supported,
            or needs another `model_class`.

    Example:
        >>> import torch
        >>> from advmimo import io
        >>> torch.save(torch.nn.Linear(4, 2).state_dict(), "weights.pt")
        >>> io.load_model("weights.pt", model_class=lambda: torch.nn.Linear(4, 2))
        Linear(in_features=4, out_features=2, bias=True)
    """
    return _read(path, model_class).model
