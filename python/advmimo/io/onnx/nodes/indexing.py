"""Reading and assigning at constant indices, as torch writes `x[:, [0, 2]]` and `y[:, 0] = x`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from advmimo.io.onnx import moves
from advmimo.io.onnx.builder import Builder, extent, resized
from advmimo.io.onnx.calls import Call, converts
from advmimo.io.onnx.nodes.arithmetic import combined
from advmimo.io.onnx.values import BatchAxis, MixesRows, Refusal, Rows, Value


@converts("GatherND", options="batch_dims")
def _gather_nd(call: Call) -> Value:
    call.choice("batch_dims", 0)
    indices = call.constant(1)
    call.builder.allowance.spend(extent((*indices.shape[:-1], *call.shape()[indices.shape[-1] :])))
    return _rearranged(call.builder, [call.value()], lambda x: x[indices.unbind(-1)])


@converts("GatherElements", options="axis")
def _gather_elements(call: Call) -> Value:
    axis, indices = _along_axis(call)
    return _rearranged(call.builder, [call.value()], lambda x: x.gather(axis, indices))


@converts("ScatterND", "ScatterElements", options="axis reduction")
def _scatter(call: Call) -> Value:
    def assigned(x: Tensor, updates: Tensor) -> Tensor:
        if call.kind == "ScatterND":
            return x.index_put(call.constant(1).unbind(-1), updates)
        return x.scatter(*_along_axis(call), updates)

    call.choice("reduction", "none")
    indices = call.constant(1)
    if call.kind == "ScatterND":
        wanted = (*indices.shape[:-1], *call.shape()[indices.shape[-1] :])
        if call.shape(2) != wanted:
            raise Refusal(f"with updates of shape {list(call.shape(2))}, not {list(wanted)},")
    return _rearranged(call.builder, [call.value(), call.value(2)], assigned)


def _along_axis(call: Call) -> tuple[int, Tensor]:
    axis, indices = call.axis(0), call.constant(1)
    return axis, torch.where(indices < 0, indices + call.shape()[axis], indices)


def _rearranged(builder: Builder, inputs: Sequence[Value], move: Callable[..., Tensor]) -> Value:
    """`move` only moves numbers, so running it on their places shows where each comes from."""
    computed = [x for x in inputs if isinstance(x, Rows)]
    if not computed:
        return move(*inputs)
    builder.allowance.spend(4 * sum(extent(builder.shape(x)) for x in inputs))
    builder.saw_batch_size, count, marks = True, 0, []
    for x in inputs:
        marks.append(_marks(builder, x, count))
        count += math.prod(x.shape) * isinstance(x, Rows)
    places, owners, constants = (move(*own) for own in zip(*marks, strict=True))
    batch = _batch_axis(builder, places, owners) if any(x.batch for x in computed) else None
    shape = resized(tuple(places.shape), batch.axis, 1) if batch else tuple(places.shape)
    # In one flat row, with a 0 at the end for the places of constants.
    flat = [Rows(x.value, (1, math.prod(x.shape)), None) for x in computed]
    source = moves.joined(builder, flat, 1)
    source = moves.padded(builder, source, [(0, int((places < 0).any()))], 0.0)
    of_one_row = places.narrow(batch.axis, 0, 1) if batch else places
    taken = builder.computed(moves.taken(builder, source, 1, of_one_row.flatten()))
    result = replace(taken, shape=shape, batch=batch)
    return combined(builder, "Add", result, constants) if constants.any() else result


def _marks(builder: Builder, x: Value, start: int) -> Sequence[Tensor]:
    """For each number: its place in its row, counted from `start`; that row; and its constant.

    The first two are -1 where it has none, and the last is 0.
    """
    none = torch.full(builder.shape(x), -1)
    if isinstance(x, Tensor):
        return none, none, x.float()
    places, owners = start + torch.arange(math.prod(x.shape)), none
    if x.batch:
        step = x.batch.inner * math.prod(x.shape[x.batch.axis + 1 :])
        rows = torch.arange(builder.batch_size)[:, None]
        places, owners = torch.broadcast_tensors(places.view(-1, 1, step), rows)
    zeros = torch.zeros(none.shape, dtype=torch.float32)
    return places.reshape(none.shape), owners.reshape(none.shape), zeros


def _batch_axis(builder: Builder, places: Tensor, owners: Tensor) -> BatchAxis:
    """The axis along which each row has its own numbers, from the same places as every other."""
    for axis, size in enumerate(places.shape):
        if size == builder.batch_size:
            own, owner = places.movedim(axis, -1), owners.movedim(axis, -1)
            if (own == own[..., :1]).all() and ((owner == torch.arange(size)) | (owner < 0)).all():
                return BatchAxis(axis)
    raise MixesRows
