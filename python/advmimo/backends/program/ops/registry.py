"""`write(op, writer, shape, *inputs)` adds an op's instructions, and returns its value."""

from functools import singledispatch

from advmimo.backends.program.layout import Value, Writer
from advmimo.graph.ops.base import Op, Shape, Unsupported


def refuse(op: Op, writer: Writer, shape: Shape, *inputs: Value) -> Value:
    raise Unsupported(f"its {type(op).__name__} has no kernel")


write = singledispatch(refuse)
