"""Atomic writes, and the versioned safetensors container that every stored format uses."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from advmimo.errors import AdvmimoError, InputError

PathLike = str | os.PathLike[str]
SUFFIX = ".safetensors"
_HEADER_KEY = "advmimo"


def check_readable(path: PathLike) -> Path:
    path = Path(path)
    if not path.is_file():
        raise InputError(f"{path}: {'not a file' if path.exists() else 'no such file'}")
    return path


def check_destination(path: PathLike, *, overwrite: bool, suffix: str = SUFFIX) -> Path:
    """Fails before a long job, not after it, if its result could not be stored at `path`."""
    path = Path(path)
    if path.suffix.lower() != suffix:
        raise InputError(f"{path}: the name must end in {suffix}")
    if path.is_dir():
        raise InputError(f"{path} is a folder")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists; choose another name, or overwrite it with --overwrite")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{path}: cannot write in {folder}")
    return path


def claim_folder(path: PathLike, purpose: str, names: Iterable[str]) -> Path:
    """Marks a folder as one in which `names` may be replaced, unless the user has some there."""
    path = Path(path)
    mark = path / f".advmimo-{purpose}"
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is not a folder")
    for name in () if mark.exists() else names:
        if (path / name).exists():
            raise InputError(
                f"{path / name} exists, and is not a {purpose}'s; choose another folder"
            )
    path.mkdir(parents=True, exist_ok=True)
    mark.touch()
    return path


def write_atomically(path: PathLike, content: bytes) -> None:
    """Whatever happens midway, `path` holds either its old content or the new."""
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def parsing(path: PathLike, kind: str) -> Iterator[None]:
    """Turns whatever a parser raises on a file's content into an error that names the file."""
    try:
        yield
    except AdvmimoError as error:
        raise InputError(f"{path}: {error}") from error
    except Exception as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{path}: damaged, or not a valid {kind} ({cause})") from error


def is_own_file(path: PathLike) -> bool:
    """Of a safetensors file: whether advmimo wrote it."""
    with parsing(path, "safetensors file"), safetensors.safe_open(path, "pt") as file:
        return _HEADER_KEY in (file.metadata() or {})


@dataclass(frozen=True)
class Format:
    """A kind of file: tensors, and a JSON header that names the kind and its version."""

    kind: str
    version: int

    def write(
        self, path: PathLike, header: Mapping[str, Any], tensors: Mapping[str, Tensor]
    ) -> None:
        text = json.dumps({"format": self.kind, "format_version": self.version, **header})
        packed = {
            name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, tensor in tensors.items()
        }
        write_atomically(path, safetensors.torch.save(packed, {_HEADER_KEY: text}))

    @contextmanager
    def read(self, path: PathLike) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
        """Gives the header and the tensors; errors in the `with` block are blamed on the file."""
        check_readable(path)
        with parsing(path, self.kind), safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if _HEADER_KEY not in metadata:
                raise InputError(f"not a {self.kind} that advmimo wrote")
            header = json.loads(metadata[_HEADER_KEY])
            if header["format"] != self.kind:
                raise InputError(f"holds a {header['format']}, not a {self.kind}")
            if header["format_version"] > self.version:
                raise InputError(f"has format version {header['format_version']}; upgrade advmimo")
            # Copies, because a mapped file that is rewritten would change them underfoot.
            names = file.keys()
            yield header, {name: file.get_tensor(name).clone() for name in names}


def partial_folder(out: Path, settings: Mapping[str, Any]) -> Path:
    """Where the unfinished work for `out` is kept; other settings get another folder."""
    return out.with_name(f"{out.stem}.{fingerprint(settings)[:8]}.partial")


def fingerprint(settings: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:24]
