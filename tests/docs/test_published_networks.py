"""classify.md's first commands give its table on the published networks, not only on stand-ins."""

import shutil

import pytest

from tests.docs.inputs import signals_example
from tests.docs.pages import BLOCKS, ROOT
from tests.docs.shell import commands, run_advmimo

PAGE = "docs/classify.md"

pytestmark = [pytest.mark.shell, pytest.mark.usefixtures("readers_folder")]


def rows_of_command_with(model):
    block = next(each for each in BLOCKS if each.page == PAGE)
    outcome = run_advmimo(next(words for words in commands(block) if model in words))
    assert not outcome.status, str(outcome)
    return outcome.rows


def shown(row_title):
    lines = (ROOT / PAGE).read_text("utf-8").replace("−", "-").splitlines()
    cells = next(line for line in lines if line.startswith(f"| {row_title}")).split("|")[2:]
    return [float(cell) for cell in cells if cell.strip()]


def test_csinet(reference_data):
    for suffix in "h5", "json":
        shutil.copy(reference_data / f"networks/csinet/channels_first.{suffix}", f"csinet.{suffix}")
    signals_example()["write_channels"]("csi.npy")
    rows = rows_of_command_with("csinet.h5")
    found = [rows[0]["clean_nmse_db"], *(row["nmse_db"] for row in rows)]
    assert found == pytest.approx(shown("CsiNet"), abs=0.05)


def test_resnet(reference_data):
    shutil.copy(reference_data / "networks/modulation/resnet.h5", "resnet.h5")
    signals_example()["write_modulations"]("signals.h5")
    rows = rows_of_command_with("resnet.h5")
    found = [rows[0]["clean_accuracy"], *(row["accuracy"] for row in rows)]
    assert [100 * share for share in found] == pytest.approx(shown("A RadioML"), abs=1)
