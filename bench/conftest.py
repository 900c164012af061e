"""Prints each measure beside its aim. Run on an idle machine: `pytest bench/`."""

import pytest

_LINES = []


@pytest.fixture(scope="session")
def record():
    """`record(name, measured, aim)` adds a line to the closing table."""
    return lambda *line: _LINES.append(line)


def pytest_terminal_summary(terminalreporter):
    if _LINES:
        terminalreporter.section("measured, beside the aims")
        width = max(len(name) for name, _, _ in _LINES)
        for name, measured, aim in _LINES:
            terminalreporter.line(f"{name:<{width}}  {measured:>16}  {aim}")
