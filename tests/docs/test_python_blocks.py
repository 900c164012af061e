"""Each page's Python blocks run in order, as in one notebook, and print what they should."""

import doctest
import sys
from types import ModuleType
from unittest import mock

import pytest
import torch

from advmimo.experiments import parse_study
from advmimo.graph.ops.base import OPS, OPS_BY_FUNCTION, OPS_BY_LAYER
from tests.docs.matching import first_missing
from tests.docs.pages import BLOCKS, FILES, by_page
from tests.docs.python_checks import CHECKS

PYTHON = [block for block in BLOCKS if block.language == "python" and block.runs]
PAGES = by_page(PYTHON)
_AS_DOCTEST = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def checks_of(block):
    return [check for check in CHECKS if check.piece in block.code]


@pytest.fixture(autouse=True)
def _own_ops():
    """An op that a page defines is forgotten after it."""
    with mock.patch.dict(OPS), mock.patch.dict(OPS_BY_LAYER), mock.patch.dict(OPS_BY_FUNCTION):
        yield


@pytest.mark.parametrize("page", PAGES)
def test_page(page, readers_folder, capsys, monkeypatch):
    for name, text in FILES.items():
        (readers_folder / name).write_text(text, "utf-8")
    variables = ModuleType("example")
    monkeypatch.setitem(sys.modules, variables.__name__, variables)  # where dataclasses look
    for block in PAGES[page]:
        torch.manual_seed(0)
        for check in checks_of(block):
            vars(variables).update(check.given())
        exec(compile("\n" * block.line + block.code, page, "exec"), vars(variables))
        printed = capsys.readouterr().out
        if block.shown:
            is_as_shown = doctest.OutputChecker().check_output(block.shown, printed, _AS_DOCTEST)
            assert is_as_shown, f"{block} prints:\n{printed}"
        expected = "\n".join(check.expected(variables) for check in checks_of(block))
        assert bool(printed) == bool(block.shown or expected), f"{block} prints:\n{printed}"
        assert not first_missing(expected, printed), f"{block} prints:\n{printed}"


def test_every_block_is_checked_or_marked():
    unchecked = [
        str(block)
        for block in PYTHON
        if not (block.shown or checks_of(block) or "assert " in block.code)
    ]
    assert not unchecked, "show what these print, or add to python_checks.py"


def test_every_check_has_a_block():
    assert not [check.piece for check in CHECKS if all(check.piece not in b.code for b in PYTHON)]


def test_example_study():
    assert len(parse_study(FILES["study.toml"]).points) == 16
