"""One entry for every kind of model file."""

from torch import nn

from advmimo.errors import InputError
from advmimo.io.checkpoints import Checkpoint, load_checkpoint
from advmimo.io.files import SUFFIX, PathLike, check_readable, is_own_file
from advmimo.io.onnx_files import load_onnx
from advmimo.io.state_dicts import Factory, load_state_dict

_WEIGHTS_ALONE = (".pt", ".pth", ".ckpt", ".bin", ".pkl", SUFFIX)


def read_model(path: PathLike, model_class: Factory | None = None) -> Checkpoint:
    """The model in a file, with what the file says about it. No code from the file is run."""
    path = check_readable(path)
    suffix = path.suffix.lower()
    if suffix == SUFFIX and is_own_file(path):
        return load_checkpoint(path)
    if suffix in _WEIGHTS_ALONE:
        return Checkpoint(load_state_dict(path, model_class), {})
    if suffix == ".onnx":
        return Checkpoint(load_onnx(path), {})
    if suffix in (".h5", ".hdf5", ".keras"):
        from advmimo.io import keras  # h5py is slow to import

        return Checkpoint((keras.load_archive if suffix == ".keras" else keras.load_h5)(path), {})
    raise InputError(
        f"{path}: not a kind of model file that advmimo reads ({SUFFIX}, .h5, .keras, .onnx, .pt)"
    )


def load_model(path: PathLike, model_class: Factory | None = None) -> nn.Module:
    """A checkpoint, or a Keras, ONNX or torch file, as a module in eval mode.

    Weights alone need `model_class`: a callable, or "package.module:factory", that makes the model.
    A checkpoint with a network for each cell gives a `Joint`; `list(model)` is the networks.
    """
    return read_model(path, model_class).model
