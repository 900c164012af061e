"""The float32 peak of this machine, from a loop that shares no code with the kernels."""

import ctypes
import os
import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from advmimo import backends

_FLAGS = {
    "avx512": "-DVECTOR_BYTES=64 -DCHAINS=24 -mavx512f",
    "avx2": "-DVECTOR_BYTES=32 -DCHAINS=12 -mavx2 -mfma",
    "baseline": f"-DVECTOR_BYTES=16 -DCHAINS={12 if platform.machine() == 'x86_64' else 24}",
}


def build(folder):
    """`multiply_adds(operations, threads)` on the widest instruction set; it gives its count."""
    source, library = Path(__file__).with_suffix(".cpp"), Path(folder, "fma_peak.so")
    flags = f"-std=c++17 -O2 -ffp-contract=fast {_FLAGS[backends.instruction_sets()[0]]}".split()
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, *flags, "-shared", "-fPIC", source, "-o", library], check=True)
    loop = ctypes.CDLL(str(library)).multiply_adds
    loop.restype = ctypes.c_double

    def run(rounds):
        return loop(ctypes.c_long(rounds), (ctypes.c_float * 3)(0.5, 1.0, 1.0))

    def multiply_adds(operations, threads):
        rounds = round(operations / threads / run(1))
        with ThreadPoolExecutor(threads) as pool:
            return sum(pool.map(run, [rounds] * threads))

    return multiply_adds
