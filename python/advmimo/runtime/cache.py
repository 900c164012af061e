"""Where results that can be made again are kept."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

CACHE_VARIABLE = "ADVMIMO_CACHE"
_LOG = logging.getLogger(__name__)


def cache_folder() -> Path:
    if os.environ.get(CACHE_VARIABLE):
        return Path(os.environ[CACHE_VARIABLE])
    import platformdirs  # only here, so that a bare compute node can do without it

    return platformdirs.user_cache_path("advmimo")


@contextmanager
def cached_file(name: str) -> Iterator[Path]:
    """The path of a file in the cache, which no other process makes or changes meanwhile.

    A cache that cannot be written still lends what it has, and what is made then is not kept.
    """
    folder = cache_folder()
    with ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # An earlier run's lock file can be writable in a folder that is not.
            tempfile.TemporaryFile(dir=folder).close()
            held.enter_context(FileLock(folder / f"{name}.lock"))
            path = folder / name
        except OSError as error:
            _LOG.warning("Cannot write to the cache %s (%s).", folder, error.strerror)
            path = Path(held.enter_context(tempfile.TemporaryDirectory())) / name
            with suppress(OSError):
                shutil.copyfile(folder / name, path)
        yield path
