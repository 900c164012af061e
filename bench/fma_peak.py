"""The float32 peak of this machine, from a loop that shares no code with the kernels."""

import ctypes
import os
import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from advmimo import backends
from timing import timed

_FLAGS = {
    "avx512": "-DVECTOR_BYTES=64 -DCHAINS=24 -mavx512f",
    "avx2": "-DVECTOR_BYTES=32 -DCHAINS=12 -mavx2 -mfma",
    "baseline": f"-DVECTOR_BYTES=16 -DCHAINS={12 if platform.machine() == 'x86_64' else 24}",
}
_LOOP_ROUNDS = 50_000_000  # about 0.1 s


def build(folder):
    """Compiles the loop for the widest instruction set; `peak(threads)` runs it, for FLOP/s."""
    source, library = Path(__file__).with_suffix(".cpp"), Path(folder, "fma_peak.so")
    flags = f"-std=c++17 -O2 -ffp-contract=fast {_FLAGS[backends.instruction_sets()[0]]}".split()
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, *flags, "-shared", "-fPIC", source, "-o", library], check=True)
    loop = ctypes.CDLL(str(library)).multiply_adds
    loop.restype = ctypes.c_double

    def run(_):
        return loop(ctypes.c_long(_LOOP_ROUNDS), (ctypes.c_float * 3)(0.5, 1.0, 1.0))

    def peak(threads):
        with ThreadPoolExecutor(threads) as pool:
            operations, seconds = timed(lambda: sum(pool.map(run, range(threads))))
        return operations / seconds

    return peak
