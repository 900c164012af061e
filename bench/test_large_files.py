"""Memory for a file as large as RadioML 2018's are, and in its layout."""

import json
import sys

import h5py
import numpy as np
import pytest

from memory import run_apart
from tests.docs.inputs import signals_example
from tests.outside import reference_data

FILE_BYTES, MOST_BYTES = 5 * 10**9, 10**9
COMMAND = """
import atexit, runpy, sys, memory
atexit.register(lambda: print(memory.peak(), file=sys.stderr))
runpy.run_module("advmimo_cli", run_name="__main__")
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture(scope="module")
def model():
    return reference_data("networks/modulation/resnet.h5")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """The example's signals, each repeated in its place, so still sorted by class and SNR."""
    small, large = (tmp_path_factory.mktemp("radioml") / name for name in ("small.h5", "large.h5"))
    signals_example()["write_modulations"](small)
    try:
        with h5py.File(small) as source, h5py.File(large, "w") as file:
            copies = -(-FILE_BYTES // source["X"].nbytes)
            for name, rows in source.items():
                dataset = file.create_dataset(
                    name, (len(rows) * copies, *rows.shape[1:]), rows.dtype
                )
                for at, row in enumerate(rows):
                    dataset[at * copies : (at + 1) * copies] = np.repeat(row[None], copies, 0)
        yield large
    finally:
        large.unlink(missing_ok=True)


@pytest.mark.parametrize("options", ["", " --by Z"])
def test_a_thousand_rows(model, large, record, options):
    line = f"attack --task classify --attack pgd --eps -30dB --samples 1000 --json{options}"
    files = ["--model", model, "--data", f"{large}:X", "--data", f"{large}:Y"]
    done = run_apart(COMMAND, *line.split(), *files)
    assert json.loads(done.stdout)["settings"]["samples"] == 1000
    peak = int(done.stderr.split()[-1])
    record(f"1,000 rows of a 5 GB file{options}", f"{peak / 1e6:.0f} MB", "aim: under 1000 MB")
    assert peak < MOST_BYTES
