"""How long a user waits."""

import subprocess
import sys

import pytest

from advmimo.tasks import power


def test_simulator(benchmark, record):
    """Starting the processes is part of the time."""
    benchmark.group = "simulator, 1,000 drops, both precoders, 100 realisations"
    dataset = benchmark.pedantic(power.simulate, (1000,), rounds=1)
    assert len(dataset) == 1000
    record("simulator", f"{1000 / benchmark.stats['median']:.1f} drops/s", "aim: 25 on 2 cores")


@pytest.mark.parametrize(
    ("line", "aim_s"), [("--help", 0.5), ("attack --task power --eps 0.2", 10)]
)
def test_command(benchmark, record, line, aim_s):
    benchmark.group, benchmark.name = "commands", line
    command = [sys.executable, "-m", "advmimo_cli", *line.split()]
    done = benchmark.pedantic(subprocess.run, (command,), {"capture_output": True}, rounds=5)
    assert done.returncode == 0
    record(f"advmimo {line}", f"{benchmark.stats['median']:.2f} s", f"aim: {aim_s} s")
