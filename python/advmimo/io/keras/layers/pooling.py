"""Pooling, by windows and over whole axes."""

from advmimo.graph.ops.pooling import AvgPool1d, AvgPool2d, Max, MaxPool1d, MaxPool2d, Mean
from advmimo.io.keras.calls import Call, converts
from advmimo.io.keras.indexing import sliced
from advmimo.io.keras.layers.convolution import rank_of, same_sides
from advmimo.io.keras.values import Value


@converts(
    "MaxPooling1D MaxPooling2D AveragePooling1D AveragePooling2D",
    "pool_size strides padding data_format",
)
def _pooling(call: Call) -> Value:
    rank = rank_of(call)
    x, widths = call.planes(rank), call.sizes("pool_size", rank)
    strides = call.sizes("strides", rank, widths)
    if call.config["padding"] not in ("valid", "same"):
        raise call.layer.refused("padding")
    is_same = call.config["padding"] == "same"
    sides = same_sides(call, x.stored_shape[1:], widths, strides) if is_same else ((0, 0),) * rank
    # The ops pad both ends alike, and like Keras leave the padding out of each window. For one
    # more at the far end, the last window overhangs; with a stride of 1 a first one is dropped.
    axes = [(*pair, stride) for pair, stride in zip(sides, strides, strict=True)]
    padding = tuple(after if stride == 1 else before for before, after, stride in axes)
    overhangs = any(after > before and stride > 1 for before, after, stride in axes)
    if call.layer.kind.startswith("Max"):
        x = x.apply((MaxPool1d, MaxPool2d)[rank - 1](widths, strides, padding, (1,), overhangs))
    else:
        x = x.apply((AvgPool1d, AvgPool2d)[rank - 1](widths, strides, padding, overhangs, False))
    for axis, (before, _), used in zip(x.order[1:], sides, padding, strict=True):
        x = sliced(x, axis, slice(used - before, None))
    return x


@converts(
    "GlobalMaxPooling1D GlobalMaxPooling2D GlobalAveragePooling1D GlobalAveragePooling2D",
    "data_format keepdims",
)
def _global_pooling(call: Call) -> Value:
    axes = call.x.axes([axis + 1 + call.channels_first for axis in range(rank_of(call))])
    kind = Max if "Max" in call.layer.kind else Mean
    return call.x.reduced(kind, axes, bool(call.config.get("keepdims")))
