"""Activations and arithmetic, which leave a value's layout as it is."""

from typing import Any

import numpy as np

from advmimo.backends.program.instructions import Buffer, Ending, Kind, bits
from advmimo.backends.program.layout import Value, Writer, as_constants, layout_like
from advmimo.backends.program.ops.registry import write
from advmimo.graph.ops import activations, arithmetic
from advmimo.graph.ops.base import Shape, Unsupported
from advmimo.graph.ops.normalisation import BatchNorm


def _with_slopes(kind: Kind, writer: Writer, x: Value, **fields: Any) -> Value:
    return writer.elementwise(kind, x, saved=Buffer(x.offsets.size), **fields)


@write.register
def _activation(op: activations.Activation, writer: Writer, shape: Shape, x: Value) -> Value:
    return _with_slopes(Kind.ACTIVATE, writer, x, activation=op.name, parameter=op.parameter)


@write.register
def _rectifier(
    op: activations.ReLU | activations.LeakyReLU, writer: Writer, shape: Shape, x: Value
) -> Value:
    saved = bits(x.offsets.size)
    return writer.elementwise(
        Kind.MAP, x, ending=Ending.RECTIFY, saved=saved, parameter=op.parameter
    )


@write.register
def _prelu(op: activations.PReLU, writer: Writer, shape: Shape, x: Value) -> Value:
    x = writer.whole(x)
    leaks = x.in_buffer_order(op.slopes(len(shape)))
    return _with_slopes(
        Kind.ACTIVATE, writer, x, activation=activations.LeakyReLU.name, scale=leaks
    )


@write.register
def _clamp(op: activations.Clamp, writer: Writer, shape: Shape, x: Value) -> Value:
    kind = Kind.CLAMP if op.passes_at_limits else Kind.HARD_CLAMP
    return _with_slopes(kind, writer, x, parameter=op.low, second_parameter=op.high)


@write.register
def _constant(op: arithmetic.Constant, writer: Writer, shape: Shape, x: Value) -> Value:
    zeros = Value(x.buffer, np.full(shape, -1, np.int32), is_whole=False, fill=0)
    return writer.affine(zeros, shift=op.value)


@write.register
def _add_constant(op: arithmetic.AddConstant, writer: Writer, shape: Shape, x: Value) -> Value:
    return writer.affine(x, shift=op.other)


@write.register
def _subtract_constant(
    op: arithmetic.SubtractConstant, writer: Writer, shape: Shape, x: Value
) -> Value:
    return writer.affine(x, centre=op.other)


@write.register
def _multiply_by_constant(
    op: arithmetic.MultiplyByConstant, writer: Writer, shape: Shape, x: Value
) -> Value:
    return writer.affine(x, scale=op.other)


@write.register
def _divide_by_constant(
    op: arithmetic.DivideByConstant, writer: Writer, shape: Shape, x: Value
) -> Value:
    return writer.affine(x, scale=1 / as_constants(op.other))


@write.register
def _affine(op: arithmetic.Affine, writer: Writer, shape: Shape, x: Value) -> Value:
    return writer.affine(x, op.scale, op.shift, op.centre)


@write.register
def _batch_norm(op: BatchNorm, writer: Writer, shape: Shape, x: Value) -> Value:
    if op.running_mean is None or op.running_var is None:
        raise Unsupported("its BatchNorm takes statistics from the batch")
    gain = 1 if op.weight is None else as_constants(op.weight)
    scale = gain / np.sqrt(as_constants(op.running_var) + op.eps)
    return writer.affine_by_channel(x, scale, op.bias, op.running_mean)


def _alike(writer: Writer, shape: Shape, first: Value, second: Value) -> tuple[Value, Value]:
    """Both in one layout, if possible in one that either has already."""
    ready = (
        each.offsets for each in (first, second) if each.is_whole and each.offsets.shape == shape
    )
    layout = next(ready, None)
    layout = layout_like(first, shape) if layout is None else layout
    return writer.arranged(first, layout), writer.arranged(second, layout)


@write.register
def _add(
    op: arithmetic.Add | arithmetic.Subtract,
    writer: Writer,
    shape: Shape,
    first: Value,
    second: Value,
) -> Value:
    second = writer.affine(second, -1.0) if isinstance(op, arithmetic.Subtract) else second
    first, second = _alike(writer, shape, first, second)
    return writer.elementwise(Kind.MAP, second, addend=first.buffer)


@write.register
def _multiply(
    op: arithmetic.Multiply | arithmetic.Divide,
    writer: Writer,
    shape: Shape,
    first: Value,
    second: Value,
) -> Value:
    if isinstance(op, arithmetic.Divide):
        name = activations.Reciprocal.name
        second = _with_slopes(Kind.ACTIVATE, writer, second, activation=name, is_divisor=True)
    first, second = _alike(writer, shape, first, second)
    return writer.elementwise(Kind.MAP, first, ending=Ending.TIMES, saved=second.buffer)
