"""The trained networks and the test drops that come with the package."""

from pathlib import Path

from advmimo.errors import choose
from advmimo.io import load_model
from advmimo.models.joint import Joint
from advmimo.tasks.power.dataset import Dataset, load_dataset
from advmimo.tasks.power.settings import HIDDEN_WIDTHS, PRECODERS

FOLDER = Path(__file__).parent / "data"


def load_networks(arch: str = "model2", precoder: str = "mr") -> Joint:
    """Loads the trained networks that ship for the default `System`, one for each cell.

    Args:
        arch: model1 (the small one) or model2.
        precoder: mr or mmmse: the precoder whose optimal powers they learned.

    Returns:
        A `Joint` from `[n, 40]`, as `to_inputs` gives it, to `[n, 4, 6]`: each cell's five powers
        in mW, and their sum. Attack `list(networks)` to give each cell a perturbation of its own.

    Example:
        >>> from advmimo.tasks import power
        >>> drops = power.load_test_drops()
        >>> x = power.to_inputs(drops.positions_m[:3], drops.system)
        >>> power.load_networks("model1")(x).shape
        torch.Size([3, 4, 6])
    """
    arch, precoder = choose("arch", arch, HIDDEN_WIDTHS), choose("precoder", precoder, PRECODERS)
    model = load_model(FOLDER / f"{arch}_{precoder}.safetensors")
    assert isinstance(model, Joint)
    return model


def load_test_drops() -> Dataset:
    """Loads the drops that ship for testing, on which no shipped network was trained.

    Returns:
        1,200 drops of the default `System`, with their optimal powers and their gains.
    """
    return load_dataset(FOLDER / "test_drops.safetensors")
