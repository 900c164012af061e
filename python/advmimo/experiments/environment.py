"""The software and hardware that a result came from."""

import platform

import torch

from advmimo import backends
from advmimo.results.rows import Row
from advmimo.version import __version__


def environment() -> Row:
    return {
        "advmimo": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "platform": f"{platform.system()} {platform.machine()}",
        "threads": torch.get_num_threads(),
        "backends": {
            status.name: {"available": status.available, "detail": status.detail}
            for status in backends.available()
        },
    }
