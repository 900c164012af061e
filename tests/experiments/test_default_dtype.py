"""Under torch.set_default_dtype(torch.float64), a run trains and finds what it otherwise does."""

import pytest
import torch

from advmimo.io import load_model
from advmimo.tasks import beam

SMALL = {"rows": "40-44", "antennas_y": 4, "antennas_z": 2, "used_subcarriers": 8}
BEAM = "--task beam " + " ".join(f"--{k.replace('_', '-')} {v}" for k, v in SMALL.items())


def under_both_defaults(work):
    usual = work("usual")
    torch.set_default_dtype(torch.float64)
    try:
        return usual, work("wide")
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "options", ["--arch model1 --antennas 4 --samples 3", f"{BEAM} --recipe paper --batch-size 16"]
)
def test_training_gives_the_same_weights(run, options):
    def train(name):
        run(f"train {options} --steps 2 --out {name}.safetensors")
        return load_model(f"{name}.safetensors").state_dict()

    torch.testing.assert_close(*under_both_defaults(train))


def test_the_beam_tasks_noisy_pilots_are_the_same():
    usual, wide = under_both_defaults(lambda _: beam.BeamTask(**SMALL).users.inputs)
    torch.testing.assert_close(usual, wide, rtol=0, atol=0)


def test_published_networks_give_the_same_rate(run, reference_data):
    stem = reference_data / "power/keras/ORIG_NN_MR_maxprod_cell"
    models = " ".join(f"--model {stem}_{cell}.h5" for cell in "1234")
    command = f"attack {models} --samples 5 --attack pgd --json"
    usual, wide = under_both_defaults(lambda _: run(command)["rows"][0]["success_rate"])
    assert usual == wide > 0
