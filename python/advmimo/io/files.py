"""Atomic writes, and the versioned safetensors container that every stored format uses."""

import codecs
import errno
import hashlib
import json
import os
import re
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
from advmimo.runtime.interrupts import interruptible, uninterrupted

PathLike = str | os.PathLike[str]
SUFFIX = ".safetensors"
_HEADER_KEY = "advmimo"
# How files begin that took the place of the real one on its way here.
_STAND_INS = {
    rb"version https://(git-lfs|hawser)": ("a Git LFS pointer", "fetch that with `git lfs pull`"),
    rb"/annex/objects/": ("a git-annex pointer", "fetch it with `git annex get`"),
    rb"<!doctype html|<html": ("a web page", "download the raw file"),
}
# Unlike a seek to a place that a damaged header names, these say nothing of a file's content.
_SYSTEM_FAULTS = {
    errno.EACCES,
    errno.EAGAIN,
    errno.EIO,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOENT,
    errno.ENOMEM,
    errno.EPERM,
    errno.ESTALE,
    errno.ETIMEDOUT,
}


class DamagedFileError(InputError):
    """The file could be read, and its content is not what it should be."""


def check_readable(path: PathLike) -> Path:
    """Names the cause if the file is missing, forbidden, or only a pointer to the real one."""
    path = Path(path)
    if not path.is_file():
        raise InputError(f"{path}: {'not a file' if path.exists() else 'no such file'}")
    try:
        with path.open("rb") as file:
            start = file.read(256).removeprefix(codecs.BOM_UTF8).lstrip().lower()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from error
    for pattern, (stand_in, remedy) in _STAND_INS.items():
        if re.match(pattern, start):
            raise InputError(f"{path} is {stand_in}, not the file itself; {remedy}")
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
    with uninterrupted():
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
    """Turns whatever a parser raises into an error that names the file and the cause.

    Ctrl-C, a fault of the system and a pointer to the real file are never called damage.
    """
    with interruptible():
        try:
            yield
        except Exception as error:
            if Path(path).is_file():
                check_readable(path)
            if isinstance(error, AdvmimoError):
                # A reader may call another on the same file.
                raise InputError(f"{path}: {str(error).removeprefix(f'{path}: ')}") from error
            if isinstance(error, MemoryError) or "allocate memory" in str(error):
                raise InputError(f"{path}: cannot be read (out of memory)") from error
            if isinstance(error, OSError) and error.errno in _SYSTEM_FAULTS:
                raise InputError(f"{path}: cannot be read ({error.strerror})") from error
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise DamagedFileError(f"{path}: damaged, or not a valid {kind} ({cause})") from error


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
        packed = {
            name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, tensor in tensors.items()
        }
        # safetensors has complex numbers only in its latest versions, and of one width.
        if pairs := [name for name, tensor in packed.items() if tensor.is_complex()]:
            packed |= {name: torch.view_as_real(packed[name].resolve_conj()) for name in pairs}
            header = {**header, "complex": pairs}
        text = json.dumps({"format": self.kind, "format_version": self.version, **header})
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
            tensors = {name: file.get_tensor(name).clone() for name in names}
            pairs = header.pop("complex", ())
            yield header, tensors | {name: torch.view_as_complex(tensors[name]) for name in pairs}


def partial_folder(out: Path, settings: Mapping[str, Any]) -> Path:
    """Where the unfinished work for `out` is kept; other settings get another folder."""
    return out.with_name(f"{out.stem}.{fingerprint(settings)[:8]}.partial")


def fingerprint(settings: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:24]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
