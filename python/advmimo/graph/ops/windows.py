"""What convolutions and pooling share: a window that slides along a row's last axes."""

import math
from numbers import Integral
from typing import Any, ClassVar

from advmimo.graph.ops.base import Op, Shape, Unsupported

Sides = tuple[tuple[int, int], ...]
"""The padding before and after each spatial axis."""

_LEAST = {
    **dict.fromkeys(("kernel_size", "stride", "dilation", "output_size"), 1),
    **dict.fromkeys(("padding", "output_padding"), 0),
}


class Windowed(Op):
    """On rows `[channels, *spatial]`. As in torch, one number given for a size serves all axes."""

    rank: ClassVar[int]
    """The number of spatial axes."""

    def __post_init__(self) -> None:
        for name in self.field_names:
            if name in _LEAST:
                setattr(self, name, self._per_axis(name, getattr(self, name)))

    def _per_axis(self, name: str, given: Any) -> Shape | str:
        sizes = tuple(given) if isinstance(given, tuple | list) else (given,)
        sizes = sizes * self.rank if len(sizes) == 1 else sizes
        are_sizes = all(isinstance(n, Integral) and _LEAST[name] <= int(n) < 2**31 for n in sizes)
        if len(sizes) != self.rank or not are_sizes:
            raise Unsupported(f"the {name} of a {self.name} layer cannot be {given!r}")
        return tuple(map(int, sizes))

    def spatial(self, row: Shape) -> Shape:
        """The sizes after the channels."""
        if len(row) != self.rank + 1:
            raise Unsupported(
                f"a {self.name} layer takes rows of {self.rank + 1} axes, not of shape {list(row)}"
            )
        return row[1:]

    def result(self, row: Shape, channels: int, sizes: list[int]) -> Shape:
        """The output's shape, unless it is empty."""
        if min(sizes) < 1:
            raise Unsupported(
                f"rows of shape {list(row)} are too small for the window of a {self.name} layer"
            )
        return (channels, *sizes)


def positions(
    size: int, sides: tuple[int, int], width: int, stride: int, dilation: int, ceil: bool = False
) -> int:
    """How many windows fit an axis. With `ceil` the last may overhang, if it starts on the data."""
    room = size + sum(sides) - dilation * (width - 1) - 1
    count = (room + (stride - 1) * ceil) // stride + 1
    return count - (ceil and (count - 1) * stride >= size + sides[0])


def padded_count(row: Shape, sides: Sides) -> int:
    """The numbers in a padded copy of the row; 0 if it needs none."""
    sizes = (size + sum(pair) for size, pair in zip(row[1:], sides, strict=True))
    return row[0] * math.prod(sizes) if any(map(any, sides)) else 0
