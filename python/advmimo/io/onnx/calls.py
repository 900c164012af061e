"""A node with its inputs, and the registry of conversions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from advmimo.graph.ops.base import Shape
from advmimo.io.limits import MAX_LAYERS
from advmimo.io.onnx.builder import Builder
from advmimo.io.onnx.values import Condition, Refusal, Rows, Value

Result = Value | Condition


@dataclass(frozen=True)
class Call:
    builder: Builder
    kind: str
    opset: int
    inputs: Sequence[Result | None]
    """None for one that is left out."""
    options: dict[str, Any]
    outputs: Sequence[str]

    def has(self, place: int) -> bool:
        return place < len(self.inputs) and self.inputs[place] is not None

    def value(self, place: int = 0) -> Value:
        x = self.inputs[place] if self.has(place) else None
        if isinstance(x, Condition):
            raise Refusal(f"on the result of {x.kind}")
        if x is None:
            raise Refusal(f"without its input {place}")
        return x

    def values(self) -> list[Value]:
        return [self.value(place) for place in range(len(self.inputs))]

    def rows(self, place: int = 0) -> Rows:
        return self.builder.computed(self.value(place))

    def shape(self, place: int = 0) -> Shape:
        return self.builder.shape(self.value(place))

    def constant(self, place: int) -> Tensor:
        if not isinstance(x := self.value(place), Tensor):
            raise Refusal(f"with a computed input {place}")
        return x

    def setting(self, name: str, place: int, default: Any = None) -> Any:
        """Numbers that early opsets have as an attribute, and later ones as an input."""
        if not self.has(place):
            return self.options.get(name, default)
        if (given := self.constant(place)).numel() > MAX_LAYERS:
            raise Refusal(f"with {given.numel():,} numbers for its {name}")
        return given.flatten().tolist()

    def number(self, name: str, place: int, default: float) -> float:
        """A `setting` of one number."""
        given = self.setting(name, place, default)
        (number,) = given if isinstance(given, list) else [given]
        return float(number)

    def axis(self, default: int) -> int:
        return self.axes([self.options.get("axis", default)])[0]

    def axes(self, given: Sequence[int], added: int = 0) -> list[int]:
        """Of its first input with `added` more axes, counted from the front."""
        rank = len(self.value().shape) + added
        if not all(-rank <= axis < rank for axis in given):
            raise Refusal(f"with the axes {list(given)} of {rank}")
        return [axis % rank for axis in given]

    def choice(self, name: str, *allowed: Any) -> Any:
        """An attribute that must be one of these; the first is its default."""
        if (given := self.options.get(name, allowed[0])) not in allowed:
            raise Refusal(f"with {name}={given!r}")
        return given


Convert = Callable[[Call], Result | Sequence[Result | None]]
"""Gives the node's first output, or a list in which None is an output that cannot be had."""


class Conversion(NamedTuple):
    convert: Convert
    options: frozenset[str]
    """The attributes that it follows, or that change no output. Any other is refused."""


CONVERSIONS: dict[str, Conversion] = {}
"""By the node's type, after its domain if that is not the standard one."""


def converts(*kinds: str, options: str = "") -> Callable[[Convert], Convert]:
    """Registers the conversion of these nodes; `options` names their attributes, between spaces."""

    def register(convert: Convert) -> Convert:
        known = frozenset((*options.split(), "broadcast", "consumed_inputs"))
        CONVERSIONS.update(dict.fromkeys(kinds, Conversion(convert, known)))
        return convert

    return register
