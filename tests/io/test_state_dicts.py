"""Weights alone, known by their content."""

import csv
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from advmimo import InputError
from advmimo.io import load_model, save_checkpoint
from tests.support import mlp

WRITERS = {
    "zip": torch.save,
    "before torch 1.6": lambda *given: torch.save(*given, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save_file,
}


@pytest.mark.parametrize("name", ["best", "net_lr0.01", "weights.h5"])
@pytest.mark.parametrize("writer", WRITERS)
def test_the_name_does_not_matter(tmp_path, name, writer):
    model, x = mlp(4, 5, 3), torch.randn(6, 4)
    WRITERS[writer](model.state_dict(), tmp_path / name)
    assert torch.equal(load_model(tmp_path / name, lambda: mlp(4, 5, 3))(x), model(x))
    with pytest.raises(InputError, match="holds weights alone; give --model-class"):
        load_model(tmp_path / name)


def test_a_checkpoint_may_lose_its_suffix_and_other_files_are_named(tmp_path):
    model, x = mlp(4, 3), torch.randn(6, 4)
    save_checkpoint(tmp_path / "m.safetensors", model)
    path = (tmp_path / "m.safetensors").rename(tmp_path / "m")
    assert torch.equal(load_model(path)(x), model(x))
    path.write_text("epoch,loss\n")
    with pytest.raises(InputError, match="not a kind of model file"):
        load_model(path)


def test_no_code_runs_from_a_file_with_no_suffix(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"0.weight": Touches()}, tmp_path / "m")
    for factory in (None, lambda: mlp(4, 3)):
        with pytest.raises(InputError, match="could run code"):
            load_model(tmp_path / "m", factory)
    assert not (tmp_path / "ran").exists()


class Drone(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer_1, self.layer_2, self.layer_3, self.layer_out = mlp(2, 512, 512, 512, 65)[::2]

    def forward(self, x):
        for layer in (self.layer_1, self.layer_2, self.layer_3):
            x = layer(x).relu()
        return self.layer_out(x)


def test_the_published_drone_network_has_its_accuracy(reference_data):
    folder = reference_data / "networks/drone"
    with (folder / "scenario23_pos_beam_test.csv").open() as file:
        rows = list(csv.reader(file))[1:101]
    x = torch.tensor([json.loads(row[-2]) for row in rows])
    best = load_model(folder / "2-layer_nn_beam_pred", Drone)(x).argmax(1)
    assert (best == torch.tensor([int(row[-1]) for row in rows])).sum() == 54
