"""The instructions of each op. Importing a family enters it in `write`."""

from advmimo.backends.program.ops import elementwise, pooling, products, rearrangements
from advmimo.backends.program.ops.registry import refuse, write

__all__ = ["elementwise", "pooling", "products", "rearrangements", "refuse", "write"]
