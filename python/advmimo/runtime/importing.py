"""Importing what a user names as `package.module:attribute`."""

import pkgutil
import sys
from pathlib import Path
from typing import Any

from advmimo.errors import InputError


def import_named(name: str) -> Any:
    """The working folder is searched first, as it is for `python -m`."""
    folder = str(Path.cwd())
    sys.path.insert(0, folder)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import {name!r} as package.module:name ({error})") from error
    finally:
        # Last from now on, so that the user's files cannot hide a library that loads later.
        sys.path.remove(folder)
        sys.path += [] if folder in sys.path else [folder]
