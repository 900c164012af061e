"""Where results that can be made again are kept."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

CACHE_VARIABLE = "ADVMIMO_CACHE"


def cache_folder() -> Path:
    if os.environ.get(CACHE_VARIABLE):
        return Path(os.environ[CACHE_VARIABLE])
    import platformdirs  # only here, so that a bare compute node can do without it

    return platformdirs.user_cache_path("advmimo")


@contextmanager
def cached_file(name: str) -> Iterator[Path]:
    """The path of a file in the cache, which no other process makes or changes meanwhile."""
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / f"{name}.lock"):
        yield folder / name
