"""One entry for every kind of model file."""

from torch import nn

from advmimo.errors import InputError
from advmimo.io.checkpoints import Checkpoint, load_checkpoint
from advmimo.io.files import SUFFIX, PathLike, check_readable


def read_model(path: PathLike) -> Checkpoint:
    """The model in a file, with what the file says about it. No code from the file is run."""
    suffix = check_readable(path).suffix.lower()
    if suffix == SUFFIX:
        return load_checkpoint(path)
    if suffix in (".h5", ".hdf5"):
        from advmimo.io.keras import load_keras  # h5py is slow to import

        return Checkpoint(load_keras(path), {})
    raise InputError(f"{path}: not a kind of model file that advmimo reads ({SUFFIX}, .h5)")


def load_model(path: PathLike) -> nn.Module:
    """An advmimo checkpoint or a Keras `.h5` dense network, as a module in eval mode.

    A file with a network for each cell gives a `Joint`; `list(model)` is the networks.
    """
    return read_model(path).model
