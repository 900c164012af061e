"""The functions that cut, join and reshape tensors. Their axes count the batch's, as in Keras."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

from advmimo.graph.ops.base import Unsupported
from advmimo.graph.ops.layout import Pad, Repeat, Slice, Take
from advmimo.io.keras.values import Value, concatenated
from advmimo.io.limits import check_model_size

_ALL = slice(None)


def sliced(x: Value, axis: int, part: slice) -> Value:
    """Along an axis of a row."""
    kept = range(x.shape[axis])[part]
    if not kept:
        raise Unsupported(f"it leaves nothing of rows of shape {list(x.shape)}")
    if kept.step < 0:
        return sliced(x, axis, slice(kept[-1], kept[0] + 1, -kept.step)).flipped(axis)
    if len(kept) == x.shape[axis]:
        return x
    return x.along(axis, partial(Slice, start=kept.start, stop=kept.stop, step=kept.step))


def picked(x: Value, axis: int, index: int) -> Value:
    """Along an axis of a row, which goes."""
    size = x.shape[axis]
    if not -size <= index < size:
        raise Unsupported(f"its index {index} is past an axis of {size}")
    return sliced(x, axis, slice(index % size, index % size + 1)).without([axis])


def padded(
    x: Value, sides: Sequence[Sequence[int]], mode: Any = "constant", value: float = 0
) -> Value:
    """`sides` has what comes before and after each axis of a row."""
    x = x.settled()
    flat = [side for axis in x.order[::-1] for side in sides[axis]]
    while flat[-2:] == [0, 0]:
        del flat[-2:]
    return x.apply(Pad(tuple(flat), mode, float(value))) if flat else x


def get_item(x: Value | list[int | None], key: Any) -> Any:
    """Of a tensor, or of its shape."""
    if isinstance(x, list):
        return x[key[0] if isinstance(key, list) else key]
    keys = list(key) if isinstance(key, list) else [key]
    if not all(each in (None, ...) or type(each) in (int, slice) for each in keys):
        raise Unsupported("it indexes with a list or a tensor")
    left = [_ALL] * (x.rank + 1 - sum(each not in (None, ...) for each in keys))
    at = keys.index(...) if ... in keys else len(keys)
    keys[at : at + 1] = left
    if keys.pop(0) not in (_ALL, slice(0, None), slice(None, None, 1)):
        raise Unsupported("it indexes the batch's axis")
    axis = 0
    for each in keys:
        if isinstance(each, int):
            x = picked(x, axis, each)
        else:
            x = x.expanded(axis) if each is None else sliced(x, axis, each)
            axis += 1
    return x


def shape_of(x: Value, out_type: object = None) -> list[int | None]:
    """None stands for the size of the batch."""
    return [None, *x.shape]


def reshape(x: Value, shape: list[Any]) -> Value:
    if shape[0] not in (None, -1) or None in shape[1:]:
        raise Unsupported(f"its shape {shape} does not leave the batch's axis alone")
    return x.reshaped(shape[1:])


def transpose(x: Value, axes: list[int] | None = None) -> Value:
    if not axes or axes[0] % (x.rank + 1):
        raise Unsupported("it moves the batch's axis")
    return x.transposed([x.axis(axis) for axis in axes[1:]])


def swap_axes(x: Value, axis1: int, axis2: int) -> Value:
    axes = list(range(x.rank))
    axes[x.axis(axis1)], axes[x.axis(axis2)] = x.axis(axis2), x.axis(axis1)
    return x.transposed(axes)


def expand_dims(x: Value, axis: int) -> Value:
    return x.expanded(x.axis(axis, extra=1))


def squeeze(x: Value, axis: Any = None) -> Value:
    ones = [each for each, size in enumerate(x.shape) if size == 1]
    return x.without(ones if axis is None else x.axes(axis))


def concatenate(x: list[Value], axis: int = 0) -> Value:
    _check_tensors(x)
    return concatenated(x, x[0].axis(axis))


def stack(x: list[Any], axis: int = 0) -> Any:
    """Of tensors, or of the sizes for a shape."""
    if all(each is None or type(each) is int for each in x):
        return x
    _check_tensors(x)
    return concatenate([expand_dims(each, axis) for each in x], axis)


def unstack(x: Value, num: int | None = None, axis: int = 0) -> list[Value]:
    count = x.shape[x.axis(axis)]
    check_model_size(layers=count)
    return [picked(x, x.axis(axis), index) for index in range(count)]


def split(
    x: Value,
    indices_or_sections: Any = None,
    axis: int = 0,
    num_or_size_splits: Any = None,
    num: int | None = None,
) -> list[Value]:
    """Keras gives the places of the cuts, and TensorFlow the sizes of the pieces."""
    size, given = x.shape[x.axis(axis)], indices_or_sections or num_or_size_splits
    if isinstance(given, int):
        check_model_size(layers=given)
        if size % given:
            raise Unsupported(f"it splits an axis of {size} into {given} equal parts")
        given = range(size // given, size, size // given)
    elif num_or_size_splits:
        rest = size - sum(given) - 1
        given = list(itertools.accumulate(rest if each == -1 else each for each in given))[:-1]
    return [sliced(x, x.axis(axis), slice(*ends)) for ends in itertools.pairwise([0, *given, size])]


def take(x: Value, indices: Any, axis: int | None = None) -> Value:
    along = x.axis(axis or 0)
    if type(indices) is int:
        return picked(x, along, indices)
    if not isinstance(indices, list) or any(type(index) is not int for index in indices):
        raise Unsupported("its indices are not one constant list")
    return x.along(along, lambda at: Take(at, tuple(indices)))


def flip(x: Value, axis: Any = None) -> Value:
    for each in x.axes(axis):
        x = x.flipped(each)
    return x


def tile(x: Value, repeats: list[int]) -> Value:
    batch, *counts = [*[1] * (x.rank + 1 - len(repeats)), *repeats]
    if batch != 1 or len(counts) != x.rank:
        raise Unsupported("it repeats the batch")
    x = x.settled()
    return x.apply(Repeat(tuple(counts[axis] for axis in x.order)))


def pad(
    x: Value, pad_width: list[list[int]], mode: str = "constant", constant_values: Any = None
) -> Value:
    if len(pad_width) != x.rank + 1 or any(pad_width[0]):
        raise Unsupported("it pads the batch's axis")
    if mode.lower() not in ("constant", "reflect"):
        raise Unsupported(f"it pads in the mode {mode!r}")
    return padded(x, pad_width[1:], mode.lower(), constant_values or 0)


def _check_tensors(values: list[Any]) -> None:
    if not all(isinstance(each, Value) for each in values):
        raise Unsupported("it joins constants")
