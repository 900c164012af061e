"""A study whose data are parts of files."""

import json

import h5py
import numpy as np

from advmimo.experiments import parse_study
from advmimo.experiments.sweeps import sources
from advmimo.experiments.withholding import WITHHELD, without_paths
from advmimo.tasks import task_class

STUDY = """
task = "classify"
data = [["d.h5:train/X", "d.h5:train/{labels}"]]
by = "{by}"
eps = 0.1
"""


def write(folder, seed=0):
    rng = np.random.default_rng(seed)
    with h5py.File(folder / "d.h5", "w") as file:
        file["train/X"] = rng.normal(size=(40, 4))
        for name in ("Y", "other", "snr"):
            file[f"train/{name}"] = rng.integers(3, size=40)


def key(folder, labels="Y", by="snr"):
    study = parse_study(STUDY.format(labels=labels, by=by), folder)
    return sources.Sources(study).run_key(study.points[0])


def test_a_key_follows_the_content_and_the_part_but_not_the_folder(tmp_path):
    (first := tmp_path / "first").mkdir()
    write(first)
    keys = [key(first), key(first, labels="other"), key(first, by="d.h5:train/other")]
    moved = first.rename(tmp_path / "moved")
    assert key(moved) == keys[0]
    write(moved, seed=1)
    assert len({*keys, key(moved)}) == 4


def test_a_large_file_is_not_read_for_its_key(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_MOST_DIGESTED_BYTES", 100)
    monkeypatch.setattr(sources, "file_digest", None)
    write(tmp_path)
    before = key(tmp_path)
    assert key(tmp_path) == before
    write(tmp_path, seed=1)
    assert key(tmp_path) != before


def test_a_source_is_withheld_and_a_bare_column_is_not():
    settings = {"data": ["ward.h5:X", "ward.h5:Y"], "by": "snr", "split_by": "ward.csv:drive"}
    kept = without_paths(task_class("classify"), settings)
    assert "ward" not in json.dumps(kept)
    assert (kept["by"], kept["split_by"]) == ("snr", WITHHELD)
