"""The default networks, which ship so that a first run does not wait for their training."""

from pathlib import Path

from advmimo.settings import names_with, stored_names
from advmimo.tasks.beam.settings import Settings

FILE = Path(__file__).with_name("trained") / "street.safetensors"


def pretrained_file(settings: Settings) -> Path | None:
    """The checkpoint, unless a setting that could change the weights is not at its default."""
    deciding, default = (
        set(stored_names(Settings)) - set(names_with(Settings, "scoring")),
        Settings(),
    )
    is_default = all(getattr(settings, name) == getattr(default, name) for name in deciding)
    return FILE if is_default else None
