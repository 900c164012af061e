"""The tutorials run, and are stored with the outputs of one whole run.

`pytest -m tutorial tests/docs` runs them; their own assertions check what their text claims. After
a change, store new outputs with `jupyter execute --inplace docs/tutorials/NAME.ipynb`.
"""

import json
import re
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "docs/tutorials"
MOST_BYTES = 300_000
MOST_SECONDS_A_CELL = 180

pytestmark = pytest.mark.parametrize("name", ["power", "over_the_air", "own_network"])


def check_outputs(notebook):
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert not [each for each in outputs if "traceback" in each or each.get("name") == "stderr"]
    assert any("image/png" in each.get("data", {}) for each in outputs)
    for output in outputs:
        text = "".join(output.get("text") or output["data"]["text/plain"])
        assert not re.search(r"(?<![\w/])/\w+/|\b[A-Z]:\\", text), "a path of this machine"


def test_is_stored_with_its_outputs(name):
    file = FOLDER / f"{name}.ipynb"
    check_outputs(json.loads(file.read_text("utf-8")))
    assert file.stat().st_size < MOST_BYTES


@pytest.mark.tutorial
def test_runs(name, tmp_path, monkeypatch):
    import nbclient  # Only the docs extra has these.
    import nbformat

    monkeypatch.delenv("MPLBACKEND", raising=False)  # It would keep the figures out of the cells.
    folder = tmp_path / "empty"
    folder.mkdir()
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
    check_outputs(nbclient.execute(notebook, cwd=str(folder), timeout=MOST_SECONDS_A_CELL))
    assert not list(folder.iterdir())
