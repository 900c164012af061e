"""Results as flat records, and as text."""

from collections.abc import Sequence
from typing import Any, NamedTuple

Row = dict[str, Any]
"""A flat record of numbers, lists of numbers and text."""


class Summary(NamedTuple):
    """Results as text, for a report to lay out."""

    above: Sequence[str]
    headers: Sequence[str]
    sections: Sequence[Sequence[Sequence[str]]]
    """Groups of table rows."""
    below: Sequence[str] = ()
