"""Declaring a task's settings: dataclass fields that the CLI turns into options."""

from dataclasses import field
from typing import TypeVar

T = TypeVar("T")


def setting(default: T, description: str) -> T:
    """A dataclass field, with the text that `--help` shows for it."""
    return field(default=default, metadata={"help": description})
