"""Refusing a file by what it declares, before any of it is unpacked."""

from pathlib import Path

from advmimo.errors import InputError
from advmimo.io.files import PathLike

MAX_PARAMETERS = 2**28
MAX_LAYERS = 10_000
MAX_BYTES = 2**32
MAX_EXPANSION = 100
# Up to this size any file unpacks in a moment, however well it was compressed.
_ALWAYS_FINE_BYTES = 2**27


def check_model_size(layers: int = 0, parameters: int = 0) -> None:
    if layers > MAX_LAYERS:
        raise InputError(f"has {layers:,} layers; the limit is {MAX_LAYERS:,}")
    if parameters > MAX_PARAMETERS:
        raise InputError(f"has {parameters:,} parameters; the limit is {MAX_PARAMETERS:,}")


def check_unpacked_size(declared: int, path: PathLike) -> None:
    if declared > MAX_BYTES:
        raise InputError(f"it unpacks to {declared:,} bytes; the limit is {MAX_BYTES:,}")
    if declared > max(_ALWAYS_FINE_BYTES, MAX_EXPANSION * Path(path).stat().st_size):
        raise InputError(
            f"it unpacks to {declared:,} bytes; the limit is {MAX_EXPANSION} times its own size"
        )
