"""The published networks and data, which are not in the repository."""

import os
from pathlib import Path

import pytest


def reference_data(path=""):
    """That path within ADVMIMO_REFERENCE_DATA. Without the variable, the caller is skipped."""
    if not os.environ.get("ADVMIMO_REFERENCE_DATA"):
        pytest.skip("ADVMIMO_REFERENCE_DATA is not set")
    return Path(os.environ["ADVMIMO_REFERENCE_DATA"], path).absolute()
