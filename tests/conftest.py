import json
import os
import shlex
from contextlib import nullcontext

import hypothesis
import pytest
import torch
from hypothesis.internal.conjecture import providers

from advmimo import backends
from advmimo_cli.main import main
from tests import outside
from tests.support import AttackPath
from tests.targets import TARGETS

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[
        hypothesis.HealthCheck.function_scoped_fixture,
        hypothesis.HealthCheck.too_slow,
    ],
)
hypothesis.settings.load_profile("seeded")
# Hypothesis also draws the literals of every module that has been imported, so its examples would
# depend on which tests a process ran before. It has no setting for that.
providers._get_local_constants = lambda: providers._local_constants


def pytest_configure(config):
    # The workers inherit this. Torch's idle threads spin, and would slow the other workers.
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")


KERNEL_PATHS = [AttackPath(kernel, target) for target in TARGETS for kernel in ("loop", "step")]
KERNEL_PATHS += [AttackPath("pass", target) for target in TARGETS[:1]]


def _activated(path):
    with path.target.active() if path.target else nullcontext():
        yield path


@pytest.fixture(params=[AttackPath(None, None), *KERNEL_PATHS], ids=str)
def path(request):
    """Every way that this machine can run an attack."""
    yield from _activated(request.param)


@pytest.fixture(params=KERNEL_PATHS, ids=str)
def kernel(request):
    yield from _activated(request.param)


@pytest.fixture(params=[path for path in KERNEL_PATHS if path.kernel == "loop"], ids=str)
def loop(request):
    yield from _activated(request.param)


@pytest.fixture(params=[each for each in TARGETS if each.threaded], ids=lambda each: each.name)
def cpu_target(request):
    with request.param.active():
        yield request.param


@pytest.fixture
def needs_kernels():
    if not backends.instruction_sets():
        pytest.skip("the CPU kernels were not built")


@pytest.fixture(scope="session")
def reference_data():
    return outside.reference_data()


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """A command line, in an empty folder. It gives the output, the JSON, or the error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def command(line, status=0):
        exit_status, captured = main(shlex.split(line)), capsys.readouterr()
        assert exit_status == status, captured.err
        if status:
            return captured.err
        return json.loads(captured.out) if "--json" in line else captured.out

    return command


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("ADVMIMO_CACHE", str(tmp_path / "cache"))
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
