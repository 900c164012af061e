"""The trained networks and the test drops that come with the package."""

from pathlib import Path

from advmimo.errors import choose
from advmimo.io import load_model
from advmimo.models.joint import Joint
from advmimo.tasks.power.dataset import Dataset, load_dataset
from advmimo.tasks.power.settings import HIDDEN_WIDTHS, PRECODERS

FOLDER = Path(__file__).parent / "data"


def load_networks(arch: str = "model2", precoder: str = "mr") -> Joint:
    """A network for each cell of the default system; attack `list(networks)`."""
    arch, precoder = choose("arch", arch, HIDDEN_WIDTHS), choose("precoder", precoder, PRECODERS)
    model = load_model(FOLDER / f"{arch}_{precoder}.safetensors")
    assert isinstance(model, Joint)
    return model


def load_test_drops() -> Dataset:
    """Drops of the default system, with their gains, that no shipped network was trained on."""
    return load_dataset(FOLDER / "test_drops.safetensors")
