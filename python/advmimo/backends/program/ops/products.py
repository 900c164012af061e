"""Dense layers and convolutions."""

import math

import numpy as np
from torch import Tensor

from advmimo.backends.program.instructions import Axis, Kind, Offsets, Product
from advmimo.backends.program.layout import Value, Writer, as_constants, channels_last, row_major
from advmimo.backends.program.ops.rearrangements import pad
from advmimo.backends.program.ops.registry import write
from advmimo.graph.ops.base import Shape
from advmimo.graph.ops.convolution import Convolution, TransposedConvolution
from advmimo.graph.ops.dense import Linear


@write.register
def _linear(op: Linear, writer: Writer, shape: Shape, x: Value) -> Value:
    x, pixels = writer.arranged(x, row_major(x.offsets.shape)), math.prod(shape[:-1])
    product = Product(op.weight, (Axis(), Axis(pixels, pixels)))
    return _multiply(writer, x, product, op.bias, row_major(shape))


@write.register
def _convolution(op: Convolution, writer: Writer, shape: Shape, x: Value) -> Value:
    padding = [before for before, _ in op.sides]
    if op.padding_mode != "zeros":
        x, padding = pad(op.pad, writer, shape, x), [0] * op.rank
    x, margins = _without_zero_margins(x)
    x = writer.arranged(x, channels_last(x.offsets.shape))
    sizes = x.offsets.shape[1:], shape[1:], op.kernel_size
    axes = map(Axis, *sizes, op.stride, op.dilation, map(sum, zip(padding, margins, strict=True)))
    *_, down, across = Axis(), *axes
    product = Product(op.weight, (down, across), op.groups)
    return _multiply(writer, x, product, op.bias, channels_last(shape))


@write.register
def _transposed(op: TransposedConvolution, writer: Writer, shape: Shape, x: Value) -> Value:
    x = writer.arranged(x, channels_last(x.offsets.shape))
    sizes = shape[1:], x.offsets.shape[1:], op.kernel_size
    *_, down, across = Axis(), *map(Axis, *sizes, op.stride, op.dilation, op.padding)
    product = Product(op.weight, (down, across), op.groups, transposed=True)
    return _multiply(writer, x, product, op.bias, channels_last(shape))


def _multiply(
    writer: Writer, x: Value, product: Product, bias: Tensor | None, layout: Offsets
) -> Value:
    shift = None if bias is None else as_constants(bias)
    return writer.write(Kind.PRODUCT, x.buffer, layout, product=product, shift=shift)


def _without_zero_margins(x: Value) -> tuple[Value, list[int]]:
    """A convolution pads for nothing. Gives how much was cut off before each spatial axis."""
    if x.fill != 0 or x.offsets.max() < 0:
        return x, [0] * (x.offsets.ndim - 1)
    kept = [slice(int(at.min()), int(at.max()) + 1) for at in np.nonzero(x.offsets.max(0) >= 0)]
    return x._replace(offsets=x.offsets[:, *kept]), [each.start for each in kept]
