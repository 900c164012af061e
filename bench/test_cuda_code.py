"""The share of multiply-adds in the CUDA kernel's inner loops, from its machine code for sm_90.

It needs nvcc, CMake, Ninja and pybind11 to build this checkout's module, and no GPU.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from itertools import product
from pathlib import Path

import pytest
import torch

from advmimo.backends import cuda_plan
from advmimo.backends.extensions import GpuLimits
from advmimo.backends.lowering import lower_groups
from advmimo.backends.search import Search
from advmimo.objectives import SumAbove
from advmimo.tasks import power
from advmimo.tasks.beam.networks import new_networks
from advmimo.threats.region import Region

AIM = 0.7
H100 = GpuLimits(shared_bytes=227 * 1024, multiprocessors=132)
ROWS = sorted({round(1.1**exponent) for exponent in range(140)})
# The wheels of the `bench` extra put cuobjdump and nvdisasm in the first folder.
TOOLS = f"{sysconfig.get_path('platlib')}/nvidia/cu13/bin{os.pathsep}{os.environ['PATH']}"
MISSING = [name for name in ("nvcc", "cuobjdump", "nvdisasm") if not shutil.which(name, path=TOOLS)]
pytestmark = pytest.mark.skipif(bool(MISSING), reason=f"needs {', '.join(MISSING)}")


def run(*command, path=os.environ["PATH"]):
    environment = os.environ | {"PATH": path}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    """Built with the project's own flags, under which a register spill is an error."""
    build = tmp_path_factory.mktemp("cuda")
    options = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CUDA_ARCHITECTURES": "90-real",
        "CMAKE_CXX_FLAGS_RELEASE": "-O0",
        "ADVMIMO_CUDA": "ON",
        "ADVMIMO_WERROR": "ON",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pytest.importorskip("pybind11").get_cmake_dir(),
    }
    definitions = [f"-D{name}={value}" for name, value in options.items()]
    run("cmake", "-S", Path(__file__).parents[1], "-B", build, "-G", "Ninja", *definitions)
    run("cmake", "--build", build, "--target", "_cuda")
    (path,) = build.glob("csrc/cuda/_cuda.*.so")
    built = importlib.util.module_from_spec(importlib.util.spec_from_file_location("_cuda", path))
    built.__spec__.loader.exec_module(built)
    return built


@pytest.fixture(scope="module")
def counts(module):
    """For the rows of each tile: the multiply-adds and all instructions of its worst product."""
    listing = run(
        "cuobjdump", "--dump-sass", "--gpu-architecture=sm_90", module.__file__, path=TOOLS
    )
    found = {}
    for function in listing.split("Function : ")[1:]:
        if tile := re.match(r"\w*loop_kernelILi(\d+)E", function):
            loops = list(product_loops(function))
            assert len(loops) == 3, "forward, backward, and backward to the input"
            found[int(tile[1])] = min(loops, key=lambda loop: loop[0] / loop[1])
    return found


def product_loops(function):
    """The counts of each innermost loop that reads weights, which alone come by 16 cached bytes."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(.*?);", function)
    code = {int(address, 16): text for address, text in lines}
    jumps = ((re.match(r"BRA.*0x([0-9a-f]+)", text), at) for at, text in code.items())
    loops = [(int(jump[1], 16), at) for jump, at in jumps if jump and int(jump[1], 16) < at]
    for first, last in loops:
        if any(first <= begin and end < last for begin, end in loops):
            continue
        body = [text.split()[0] for at, text in code.items() if first <= at <= last]
        if "LDG.E.128.CONSTANT" in body:
            yield body.count("FFMA"), len(body)


def workload(name):
    if name == "beam":
        models, width = [new_networks(2, 256, 512, False, torch.Generator()).eval()], 256
    else:
        models, width = list(power.load_networks(name)), 40
    x = torch.zeros(1, width)
    groups = lower_groups(models, [SumAbove(0.0)] * len(models), x, (width,))
    return cuda_plan.Workload.of(groups, Search(Region(x, 0.1)))


@pytest.mark.parametrize("name", ["model2", "beam"])
def test_inner_loops_are_mostly_multiply_adds(record, module, counts, name):
    base, tiles = workload(name), set()
    for rows, momentum, is_l2 in product(ROWS, (False, True), (False, True)):
        varied = base._replace(rows=rows, momentum=momentum, is_l2=is_l2)
        (launch,) = cuda_plan.plan(module, varied, H100).launches
        tiles.add(launch.tiling.rows)
    for rows in sorted(tiles):
        products, total = counts[rows]
        title = f"sm_90, {name}, tiles of {rows} rows: multiply-adds"
        record(title, f"{products / total:.0%} ({products} of {total})", f"aim: {AIM:.0%}")
    assert min(counts[rows][0] / counts[rows][1] for rows in tiles) >= AIM


def test_the_beam_network_fills_an_h100(record, module):
    (launch,) = cuda_plan.plan(module, workload("beam")._replace(rows=1000), H100).launches
    busy = min(launch.blocks, H100.multiprocessors)
    record("beam, 1,000 rows: multiprocessors with a block", f"{busy}", "of 132")
    assert busy >= 0.94 * H100.multiprocessors
