"""A graph made ready for the CPU kernels."""

from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from advmimo.backends import extensions
from advmimo.backends.extensions import CPU
from advmimo.backends.program.adjoint import adjoint
from advmimo.backends.program.allocation import allocate
from advmimo.backends.program.fusion import fused
from advmimo.backends.program.instructions import Buffer, Ending, Instruction, Product
from advmimo.backends.program.translation import translate
from advmimo.graph.core import Graph
from advmimo.graph.folding import check_weights
from advmimo.graph.ops.base import Unsupported

# Each thread holds these for a vector of rows, in up to 64 bytes each.
MOST_LIVE_NUMBERS = 2**23


class Program:
    """The graph's weights as they are now, packed for the instruction set in use.

    Raises `Unsupported`, with the reason, for a graph that the kernels cannot run.
    """

    @np.errstate(all="ignore")
    def __init__(self, graph: Graph) -> None:
        self.input_shape, self.output_shape = graph.input_shape, graph.shape()
        self.kernels = extensions.kernels(CPU)
        check_weights(graph, CPU, torch.float32)
        # A product's adjoint needs its factors apart, so only a rectifier ends one going forward.
        forward = fused(translate(graph, self.kernels.module.activations), (Ending.RECTIFY,))
        backward = fused(adjoint(forward), (Ending.RECTIFY_BACKWARD, Ending.TIMES))
        sizes = allocate(forward, backward)
        if sum(sizes) > MOST_LIVE_NUMBERS:
            raise Unsupported(f"a row of it needs over {MOST_LIVE_NUMBERS:,} numbers at once")
        self._arrays: list[NDArray[Any]] = []
        ends = forward.source, forward.result, backward.source, backward.result
        header = len(forward.instructions), ends[0].size, ends[1].size, *sizes, *_places(*ends)
        instructions = [*map(self._fields, forward.instructions + backward.instructions)]
        self.packed = self.kernels.call("pack_program", instructions, header)
        if not self.packed.finite:
            raise Unsupported("a weight or a constant of it is NaN or infinite")

    def _fields(self, step: Instruction) -> tuple[object, ...]:
        """In the order of csrc/cpu/graph/arguments.h."""
        return (
            step.kind,
            step.ending,
            *_places(step.source, step.result, step.addend, step.saved, step.other),
            step.result.size,
            self._address(step.table, np.int32),
            *((0, 0) if step.table is None else step.table.shape),
            *(self._address(each, np.float32) for each in (step.centre, step.scale, step.shift)),
            step.activation,
            step.parameter,
            step.second_parameter,
            step.product and self._product_fields(step.product),
        )

    def _product_fields(self, product: Product) -> tuple[object, ...]:
        gains = (product.source_gain, product.result_gain)[:: -1 if product.transposed else 1]
        return (
            self._address(product.weight.numpy(force=True), np.float32),
            *(self._address(gain, np.float64) for gain in gains),
            *product.channels,
            product.groups,
            product.transposed,
            *product.axes[0],
            *product.axes[1],
        )

    def _address(self, array: NDArray[Any] | None, dtype: DTypeLike) -> int:
        if array is None:
            return 0
        self._arrays.append(np.ascontiguousarray(array, dtype))
        return self._arrays[-1].ctypes.data


def _places(*buffers: Buffer | None) -> list[int]:
    return [
        part for each in buffers for part in ((each.offset, each.on_tape) if each else (-1, False))
    ]
