"""Any file: reading it with errors that name the cause, writing it atomically, and its digest."""

import codecs
import errno
import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from advmimo.errors import AdvmimoError, InputError
from advmimo.runtime.interrupts import interruptible, uninterrupted

PathLike = str | os.PathLike[str]
SUFFIX = ".safetensors"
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


def fingerprint(settings: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:24]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
