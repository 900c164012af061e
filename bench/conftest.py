"""Prints each measure beside its aim and the saved run. Run on an idle machine: `pytest bench/`."""

import numpy as np
import pytest
import torch

import saved_run
from advmimo.io import load_model
from tests.outside import reference_data

_LINES = []


def pytest_addoption(parser):
    parser.addoption(
        "--save-run", action="store_true", help=f"write this run to bench/{saved_run.PATH.name}"
    )


@pytest.fixture(scope="session")
def record():
    """`record(name, measured, aim)` adds a line to the closing table."""
    return lambda *line: _LINES.append(line)


@pytest.fixture(scope="session")
def published():
    """`published(precoder)` gives the four published networks, frozen, and their 500 drops."""
    folder = reference_data("power")

    def load(precoder):
        paths = [folder / f"keras/ORIG_NN_{precoder}_maxprod_cell_{cell}.h5" for cell in "1234"]
        networks = [load_model(path).requires_grad_(False) for path in paths]
        return networks, torch.from_numpy(np.load(folder / "drops.npz")["x"])

    return load


def pytest_terminal_summary(terminalreporter, config):
    if not _LINES:
        return
    terminalreporter.section("measured, beside the saved run and the aims")
    for line in saved_run.compare(_LINES):
        terminalreporter.line(line)
    if config.getoption("--save-run", False):
        saved_run.save(_LINES)
        terminalreporter.line(f"Saved to {saved_run.PATH}")
