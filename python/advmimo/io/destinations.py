"""A place for a job's result, which no other job takes while this one runs."""

import itertools
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from advmimo.errors import InputError
from advmimo.io.files import SUFFIX, PathLike, fingerprint
from advmimo.runtime.interrupts import uninterrupted


class Destination:
    """From `reserved`."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self._overwrite, self._found = path, overwrite, _state(path)

    def store(self, write: Callable[[Path], object]) -> None:
        """Gives `path` the file that `write` makes under the name that it is called with.

        A file that another program has put there meanwhile stays, and this one is kept beside it.
        """
        target = self.path.resolve()
        draft = target.with_name(f".{uuid.uuid4().hex}.tmp{self.path.suffix}")
        with uninterrupted():
            try:
                write(draft)
            except OSError as error:
                raise OSError(error.errno, error.strerror or str(error), str(self.path)) from error
            if not self._overwrite and _state(target) not in (None, self._found):
                raise InputError(
                    f"{self.path} was written by another program during this run, and stays; "
                    f"this run's result is in {draft.rename(spare_name(target, 'new'))}"
                )
            draft.replace(target)


@contextmanager
def reserved(
    path: PathLike, *, overwrite: bool, extend: bool = False, suffix: str = SUFFIX
) -> Iterator[Destination]:
    """Fails before a long job if its result could not be stored, or another job is making it.

    With `extend`, the job replaces the file that is there now by one that holds it.
    """
    path = check_destination(path, overwrite=True, suffix=suffix)
    with sole_writer(path):
        check_destination(path, overwrite=overwrite or extend, suffix=suffix)
        yield Destination(path, overwrite)


@contextmanager
def sole_writer(path: Path, rival: str = "run") -> Iterator[None]:
    """Refuses every other writer of `path`. The system frees the lock of a process that dies."""
    target = path.resolve()
    lock_file = target.with_name(f".{target.name[:200]}.lock")
    with ExitStack() as held:
        with uninterrupted():
            for folder in reversed(target.parents):
                if not folder.exists():
                    folder.mkdir(exist_ok=True)
                    held.callback(_remove, folder.rmdir)
            try:
                held.enter_context(FileLock(lock_file, blocking=False, thread_local=False))
            except Timeout:
                raise InputError(
                    f"another {rival} is writing {path}; wait for it, or choose another name"
                ) from None
            held.callback(_remove, lock_file.unlink)
        try:
            yield
        finally:
            with uninterrupted():
                held.close()


def spare_name(path: Path, note: str) -> Path:
    """A name beside `path` that is not taken, such as `model.new-1.safetensors`."""
    names = (path.with_name(f"{path.stem}.{note}-{n}{path.suffix}") for n in itertools.count(1))
    return next(name for name in names if not name.exists())


def _state(path: Path) -> tuple[int, int] | None:
    if not path.exists():
        return None
    facts = path.stat()
    return facts.st_size, facts.st_mtime_ns


def _remove(removal: Callable[[], None]) -> None:
    """A folder that holds something stays."""
    with suppress(OSError):
        removal()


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


def partial_folder(out: Path, settings: Mapping[str, Any]) -> Path:
    """Where the unfinished work for `out` is kept; other settings get another folder."""
    return out.with_name(f"{out.stem}.{fingerprint(settings)[:8]}.partial")
