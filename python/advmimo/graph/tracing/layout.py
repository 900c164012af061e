"""Functions that reshape, reorder, cut and join tensors."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, SupportsIndex, cast

import torch
from torch import Tensor

from advmimo.graph.ops.base import ALONG_THE_BATCH, Shape, Unsupported
from advmimo.graph.ops.layout import Concatenate, Flip, Permute, Repeat, Reshape, Slice, Take
from advmimo.graph.tracing.recording import Traced, dim_of
from advmimo.graph.tracing.rules import Dims, Operand, first_traced, listed, rule, traced


@rule("contiguous", "positive", takes_joined=True)
def _same(x: Traced, memory_format: object = None) -> Traced:
    return x


@rule("clone", takes_joined=True)
def _clone(x: Traced, memory_format: object = None) -> Traced:
    return x.copy()


@rule("detach", "data", takes_joined=True)
def _detached(x: Traced) -> Traced:
    """Its shape may still be asked for."""
    return x.copy().unreadable("it calls detach")


def _converted(name: str, x: Traced, *args: Any, **kwargs: Any) -> Traced:
    args = tuple(each.stand_in() if isinstance(each, Traced) else each for each in args)
    before = x.stand_in().new_empty(0)
    after = getattr(before, name)(*args, **kwargs)
    if (after.dtype, after.device) != (before.dtype, before.device):
        raise Unsupported(f"it converts to {after.dtype} on {after.device}")
    return x


def reshaped(x: Traced, shape: Sequence[int], likely: int | None = None) -> Traced:
    """The batch's axis goes where as many numbers lie before it. With one row that may be any of
    several places, and is then `likely`, or else as near as can be to where it was."""
    rows, before = x.recording.rows, math.prod(x.row[: x.batch])
    likely = x.batch if likely is None else likely
    places = [
        dim
        for dim, size in enumerate(shape)
        if math.prod(shape[:dim]) == before and (size == rows or (rows and size % rows == 0))
    ]
    if not places:
        raise Unsupported(f"it reshapes {list(x.shape)} to {list(shape)}, across the batch's axis")
    at = min(places, key=lambda dim: (shape[dim] != rows, abs(dim - likely)))
    joined = [shape[at] // rows] if shape[at] != rows else []
    return x.view(_with_row(x, (*shape[:at], *joined, *shape[at + 1 :])), at, bool(joined))


def _with_row(x: Traced, row: Shape) -> int:
    graph, value = x.recording.graph, x.value
    if value and type(graph.nodes[value - 1].op) is Reshape:
        (value,) = graph.nodes[value - 1].inputs
    return value if graph.shape(value) == row else x.recording.add(Reshape(row), value)


def _reshaping(name: str, x: Traced, *args: Any, **kwargs: Any) -> Traced:
    result = getattr(x.stand_in(), name)(*args, **kwargs)
    if result.dtype != x.recording.dtype:
        raise Unsupported(f"it reads its numbers as {result.dtype}")
    return reshaped(x, result.shape)


@rule("view_as", "reshape_as", takes_joined=True)
def _reshape_as(x: Traced, other: Operand) -> Traced:
    return _reshaping("reshape", x, other.shape)


@rule("unsqueeze", takes_joined=True)
def unsqueezed(x: Traced, dim: int) -> Traced:
    shape, dim = x.shape, dim_of(dim, x.ndim + 1)
    return reshaped(x, (*shape[:dim], 1, *shape[dim:]), x.batch + (dim <= x.batch))


@rule("squeeze", takes_joined=True)
def squeezed(x: Traced, *dims: Dims, dim: Dims | None = None) -> Traced:
    shape, given = x.shape, dims if dim is None else (dim,)
    chosen = [dim_of(each, x.ndim) for each in listed(given)] if given else range(x.ndim)
    kept = [at for at, size in enumerate(shape) if size != 1 or at not in chosen]
    return reshaped(x, [shape[at] for at in kept], sum(at < x.batch for at in kept))


def with_ndim(x: Traced, ndim: int) -> Traced:
    """With axes of size 1 in front, as broadcasting adds them."""
    added = ndim - x.ndim
    return reshaped(x, (1,) * added + x.shape, x.batch + added) if added else x


@rule("permute")
def _permuted(x: Traced, *order: Dims, dims: Dims | None = None) -> Traced:
    sources = [dim_of(dim, x.ndim) for dim in listed(order if dims is None else dims)]
    if sorted(sources) != list(range(x.ndim)):
        raise Unsupported(f"it puts {x.ndim} axes in the order {sources}")
    axes, batch = [x.axis(dim) for dim in sources if dim != x.batch], sources.index(x.batch)
    if axes == sorted(axes):
        return x.view(x.value, batch)
    return x.then(Permute(tuple(axes)), batch=batch)


@rule("transpose", "swapaxes", "swapdims")
def transposed(x: Traced, dim0: int, dim1: int) -> Traced:
    order = list(range(x.ndim))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permuted(x, order)


@rule("movedim", "moveaxis")
def _moved(x: Traced, source: Dims, destination: Dims) -> Traced:
    # An empty tensor whose sizes name its axes.
    named = torch.empty(tuple(range(x.ndim)))
    return _permuted(x, named.movedim(listed(source), listed(destination)).shape)


rule("t", "T")(lambda x: _permuted(x, list(reversed(range(x.ndim)))))
rule("mT")(lambda x: transposed(x, -2, -1))


@rule("__getitem__")
def _indexed(x: Traced, index: object) -> Traced:
    items = list(index) if isinstance(index, tuple) else [index]
    if sum(isinstance(item, (list, tuple, range)) or _has_axes(item) for item in items) > 1:
        raise Unsupported("it indexes with several lists or tensors at once")
    left, dim = x.ndim - sum(item is not None and item is not ... for item in items), 0
    for item in items:
        if item is ...:
            dim, left = dim + left, 0
        elif item is None:
            x, dim = unsqueezed(x, dim), dim + 1
        elif isinstance(item, slice):
            x, dim = _sliced(x, dim, item), dim + 1
        elif _has_axes(item) or not isinstance(item, SupportsIndex):
            x, dim = _taken(x, dim, item), dim + 1
        elif isinstance(item, bool) or getattr(item, "dtype", None) in (torch.bool, torch.uint8):
            raise Unsupported("it indexes with a truth value")
        else:
            x = _selected(x, dim, int(item))
    return x


@rule("setitem")
def _with_part(x: Operand, index: object, value: Operand | float) -> Traced:
    """Takes each number from a row of `x` or from one of `value`, laid end to end."""
    like = first_traced([x, value])
    x = traced(x, like, 0)
    part = _indexed(x, index)
    if not isinstance(value, Traced):
        value = torch.as_tensor(value).to(x.recording.blank).expand(part.shape)
    elif value.memory is x.memory:
        raise Unsupported("it copies within a tensor, in place")
    else:
        value = expanded(value, part.shape)
    count, rows = math.prod(x.row), x.recording.rows
    sources = torch.arange(count, device=x.recording.device)
    places = sources.view(1, *x.row)[cast(Any, index)].flatten().clone()
    if part.batch or len(places.unique()) != math.prod(part.row):
        raise Unsupported("it stores to a place twice, or along the batch's axis")
    sources[places] = count + torch.arange(len(places), device=places.device)
    flat = [reshaped(each, (rows, math.prod(each.row))) for each in (x, traced(value, x, 0))]
    return reshaped(_taken(_concatenated(flat, 1), 1, sources), x.shape)


def _has_axes(item: object) -> bool:
    return bool(getattr(item, "ndim", 0))


def _sliced(x: Traced, dim: int, part: slice) -> Traced:
    size = x.shape[dim]
    start, stop, step = part.indices(size)
    if range(start, stop, step) == range(size):
        return x
    return x.then(Slice(x.axis(dim), start, stop, step))


@rule("narrow")
def narrowed(x: Traced, dim: int, start: int, length: int) -> Traced:
    first = dim_of(start, x.shape[dim])
    return _sliced(x, dim, slice(first, first + length))


@rule("select")
def _selected(x: Traced, dim: int, index: int) -> Traced:
    x.axis(dim)  # A batch of one row must not lose its axis either.
    return squeezed(narrowed(x, dim, index, 1), dim)


@rule("index_select")
def _taken(x: Traced, dim: int, index: Any) -> Traced:
    indices = torch.as_tensor(index)
    if indices.ndim != 1 or indices.dtype not in (torch.int64, torch.int32, torch.bool):
        raise Unsupported("it indexes with something other than one list of places")
    places = torch.arange(x.shape[dim], device=indices.device)[indices]
    return x.then(Take(x.axis(dim), tuple(places.tolist())))


@rule("flip")
def _flipped(x: Traced, *given: Dims, dims: Dims | None = None) -> Traced:
    for dim in listed(given if dims is None else dims):
        x = x.then(Flip(x.axis(dim)))
    return x


@rule("roll")
def _rolled(x: Traced, shifts: Dims, dims: Dims) -> Traced:
    for shift, dim in zip(listed(shifts), listed(dims), strict=True):
        x = _taken(x, dim, torch.arange(x.shape[dim]).roll(shift))
    return x


@rule("repeat_interleave")
def _interleaved(x: Traced, repeats: int | Tensor, dim: int) -> Traced:
    return _taken(x, dim, torch.arange(x.shape[dim]).repeat_interleave(repeats))


@rule("channel_shuffle")
def _shuffled(x: Traced, groups: int) -> Traced:
    return _taken(x, 1, torch.arange(x.shape[1]).view(groups, -1).T.flatten())


@rule("repeat", "tile")
def _repeated(x: Traced, *given: Dims) -> Traced:
    counts = listed(given)
    counts = [1] * (x.ndim - len(counts)) + counts
    x = with_ndim(x, len(counts))
    if counts.pop(x.batch) != 1:
        raise Unsupported(ALONG_THE_BATCH)
    return x.copy() if set(counts) <= {1} else x.then(Repeat(tuple(counts)))


@rule("expand", "broadcast_to")
def expanded(x: Traced, *sizes: Dims, size: Dims | None = None) -> Traced:
    shape = x.stand_in().expand(listed(sizes if size is None else size)).shape
    x = with_ndim(x, len(shape))
    counts = [new if new != old else 1 for new, old in zip(shape, x.shape, strict=True)]
    return x.view(_repeated(x, counts).value, x.batch)


rule("expand_as")(lambda x, other: expanded(x, other.shape))


def _cut(
    name: str, x: Traced, sections: Any = None, dim: int = 0, **named: Any
) -> Sequence[Traced]:
    (sections,) = named.values() if sections is None else (sections, *named)
    x.axis(dim)
    sizes = [part.shape[dim] for part in getattr(x.stand_in(), name)(sections, dim)]
    ends = accumulate(sizes)
    return tuple(_sliced(x, dim, slice(end - n, end)) for n, end in zip(sizes, ends, strict=True))


@rule("unbind")
def _unbound(x: Traced, dim: int = 0) -> Sequence[Traced]:
    return tuple(_selected(x, dim, index) for index in range(x.row[x.axis(dim)]))


@rule("cat", "concat", "concatenate")
def _concatenated(tensors: Sequence[Operand], dim: int = 0) -> Traced:
    like = first_traced(tensors)
    axis = like.axis(dim)
    # torch passes over an empty tensor, which people start a loop with.
    filled = [each for each in tensors if isinstance(each, Traced) or each.numel()]
    if any(each.shape[like.batch] != like.recording.rows for each in filled):
        raise Unsupported("it joins tensors that differ along the batch's axis")
    first, *others = (traced(each, like, like.batch) for each in filled)
    return first.then(Concatenate(axis), *others) if others else first.copy()


@rule("stack")
def _stacked(tensors: Sequence[Operand], dim: int = 0) -> Traced:
    parts = [unsqueezed(t, dim) if isinstance(t, Traced) else t.unsqueeze(dim) for t in tensors]
    return _concatenated(parts, dim)


for _name in "to", "type", "type_as", "float", "double", "cpu":
    rule(_name, takes_joined=True)(partial(_converted, _name))
for _name in "view", "reshape", "flatten", "unflatten":
    rule(_name, takes_joined=True)(partial(_reshaping, _name))
for _name in "split", "chunk", "tensor_split", "split_with_sizes":
    rule(_name)(partial(_cut, _name))
