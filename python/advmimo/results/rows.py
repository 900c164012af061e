"""The stored form of results."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

Row = dict[str, Any]
"""A flat record of numbers, lists of numbers and text."""


def rounded(values: "Tensor") -> list[Any]:
    """As nested lists, with the three decimals that a map needs."""
    return values.double().round(decimals=3).tolist()
