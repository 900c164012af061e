"""A value of a graph, seen as an expression in earlier ones."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from advmimo.graph.core import Graph
from advmimo.graph.ops import arithmetic
from advmimo.graph.ops.base import Op, Shape

# Exporters write two or three in a row; a bound keeps the search linear in the graph's size.
_MOST_FACTORS = 4


def is_close(first: float, second: float) -> bool:
    """Up to the rounding of a few constants to float32."""
    return math.isclose(first, second, rel_tol=2e-7)


@dataclass(frozen=True)
class Term:
    graph: Graph = field(compare=False)
    value: int
    shared: set[int] = field(default_factory=set, compare=False)
    """The values that several nodes read."""

    @property
    def op(self) -> Any:
        """None for the graph's input."""
        return self.graph.nodes[self.value - 1].op if self.value else None

    @property
    def inputs(self) -> list["Term"]:
        return [replace(self, value=each) for each in self.graph.nodes[self.value - 1].inputs]

    @property
    def shape(self) -> Shape:
        return self.graph.shape(self.value)

    @property
    def is_shared(self) -> bool:
        return self.value in self.shared

    def of(self, kind: type[Op]) -> "Term | None":
        """Its input, if its op is of this kind."""
        return self.inputs[0] if type(self.op) is kind else None

    def pairs(self, kind: type[Op]) -> list[list["Term"]]:
        """Its two inputs, in their order and then swapped, if its op is of this kind."""
        return [self.inputs, self.inputs[::-1]] if type(self.op) is kind else []

    def unscaled(self) -> tuple[float, "Term"]:
        """A number other than 0, and the term that it multiplies."""
        factor, term = 1.0, self
        for _ in range(_MOST_FACTORS):
            inner = term.of(arithmetic.MultiplyByConstant) or term.of(arithmetic.DivideByConstant)
            if not (inner and isinstance(number := term.op.other, float) and number):
                break
            factor *= number if type(term.op) is arithmetic.MultiplyByConstant else 1 / number
            term = inner
        return factor, term

    def unshifted(self) -> tuple[float, "Term"]:
        """A number, and the term that it is added to."""
        if (inner := self.of(arithmetic.AddConstant)) and isinstance(self.op.other, float):
            return self.op.other, inner
        return 0.0, self

    def multiple_of(self, x: "Term") -> float:
        """The number that it multiplies `x` by; 0 if it is no multiple."""
        factor, base = self.unscaled()
        return factor if base == x else 0.0
