"""How long a user waits."""

import subprocess
import sys

import pytest

from advmimo.tasks import power


def test_simulator(benchmark, record):
    benchmark.group = "simulator, 100 drops, both precoders, 100 realisations"
    dataset = benchmark.pedantic(power.simulate, (100,), rounds=3)
    assert len(dataset) == 100
    record("simulator", f"{100 / benchmark.stats['median']:.1f} drops/s", "aim: 12 on 2 cores")


@pytest.mark.parametrize(
    ("line", "aim_s"), [("--help", 0.5), ("attack --task power --eps 0.2", 10)]
)
def test_command(benchmark, record, line, aim_s):
    benchmark.group, benchmark.name = "commands", line
    command = [sys.executable, "-m", "advmimo_cli", *line.split()]
    done = benchmark.pedantic(subprocess.run, (command,), {"capture_output": True}, rounds=5)
    assert done.returncode == 0
    record(f"advmimo {line}", f"{benchmark.stats['median']:.2f} s", f"aim: {aim_s} s")
