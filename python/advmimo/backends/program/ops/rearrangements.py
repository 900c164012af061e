"""Ops that only move numbers. Each is run on the offsets, and only a join needs instructions."""

from dataclasses import replace

import numpy as np
import torch

from advmimo.backends.program.instructions import Kind, Offsets
from advmimo.backends.program.layout import Value, Writer, layout_like
from advmimo.backends.program.ops.registry import write
from advmimo.graph.ops.activations import Identity
from advmimo.graph.ops.base import Shape
from advmimo.graph.ops.layout import Concatenate, Dropout, Pad, Permute, Rearrangement, Reshape


@write.register
def _unchanged(op: Identity | Dropout, writer: Writer, shape: Shape, x: Value) -> Value:
    return x


@write.register
def _rearrangement(op: Rearrangement, writer: Writer, shape: Shape, x: Value) -> Value:
    is_whole = x.is_whole and isinstance(op, Reshape | Permute)
    return Value(x.buffer, _moved(op, x.offsets), is_whole, x.fill)


@write.register
def pad(op: Pad, writer: Writer, shape: Shape, x: Value) -> Value:
    if not any(op.sides):
        return x
    x = writer.filled(x, op.value)
    fill = op.value if op.mode == "constant" else x.fill
    return Value(x.buffer, _moved(replace(op, value=-1), x.offsets), False, fill)


@write.register
def concatenate(op: Concatenate, writer: Writer, shape: Shape, *inputs: Value) -> Value:
    """Each input is gathered into its part of the result, on top of those before it."""
    layout, joined = layout_like(inputs[0], shape), None
    for index, x in enumerate(map(writer.filled, inputs)):
        parts = [np.full_like(each.offsets, -1) for each in inputs]
        parts[index] = x.offsets
        windows = np.concatenate(parts, op.axis)[..., None]
        joined = writer.pool(
            Kind.GATHER, x.buffer, windows, layout, addend=joined and joined.buffer
        )
    assert joined is not None
    return joined


def _moved(op: Rearrangement, offsets: Offsets) -> Offsets:
    return op.forward(torch.from_numpy(offsets[None].copy()))[0].numpy()
