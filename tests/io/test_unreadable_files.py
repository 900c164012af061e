"""A file that cannot be read is called damaged only if it is."""

import errno
import os

import pytest
import safetensors
from torch import nn

from advmimo import InputError
from advmimo.experiments import load_results, load_study
from advmimo.io import load_checkpoint, load_model, save_checkpoint
from advmimo.io.files import DamagedFileError, parsing
from advmimo.tasks import beam, power
from tests.io.support import POINTER

READERS = [
    *((load_model, suffix) for suffix in (".h5", ".keras", ".onnx", ".pt", ".safetensors")),
    (power.load_dataset, ".safetensors"),
    (beam.load_scenario, ".safetensors"),
    (load_results, ".json"),
    (load_study, ".toml"),
]


@pytest.mark.parametrize(("read", "suffix"), READERS)
@pytest.mark.parametrize(
    ("content", "cause"),
    [(POINTER, "git lfs pull"), ("\n\n<!DOCTYPE html>\n<html lang='en'>", "a web page")],
    ids=["pointer", "page"],
)
def test_stand_in_for_a_file_is_named(tmp_path, read, suffix, content, cause):
    path = tmp_path / f"file{suffix}"
    path.write_text(content)
    with pytest.raises(InputError, match=cause) as refusal:
        read(path)
    assert "damaged" not in str(refusal.value)


def test_pointer_is_named_whatever_the_parser_made_of_it(tmp_path):
    (tmp_path / "rays.mat").write_text(POINTER)
    with pytest.raises(InputError, match="Git LFS"), parsing(tmp_path / "rays.mat", "MATLAB file"):
        raise ValueError("Unknown mat file type")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(OSError(errno.EIO, os.strerror(errno.EIO)), os.strerror(errno.EIO)), (MemoryError, "memory")],
)
def test_fault_of_the_system_is_not_damage(tmp_path, monkeypatch, fault, cause):
    def fail(*_):
        raise fault

    save_checkpoint(tmp_path / "m.safetensors", nn.Sequential(nn.Linear(2, 2)))
    monkeypatch.setattr(safetensors, "safe_open", fail)
    with pytest.raises(InputError, match=cause) as refusal:
        load_checkpoint(tmp_path / "m.safetensors")
    assert not isinstance(refusal.value, DamagedFileError)
