"""How long jobs report their progress."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with what is being done, the units finished and the units in all."""


def silent(label: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""
