"""Layers that only move, repeat or leave out numbers."""

from typing import Any

from advmimo.graph.ops.resampling import Interpolate, Upsample
from advmimo.io.keras.calls import Call, converts
from advmimo.io.keras.indexing import padded, sliced, tile
from advmimo.io.keras.layers.convolution import rank_of
from advmimo.io.keras.values import Value


@converts("Reshape")
def _reshape(call: Call) -> Value:
    return call.x.reshaped(call.config["target_shape"])


@converts("Flatten", "data_format")
def _flatten(call: Call) -> Value:
    x = call.x
    # It puts the channels last, so that weights serve under either format.
    x = x.transposed([*range(1, x.rank), 0]) if call.channels_first and x.rank else x
    return x.reshaped([-1])


@converts("Permute", "dims")
def _permute(call: Call) -> Value:
    return call.x.transposed([call.x.axis(axis) for axis in call.config["dims"]])


@converts("RepeatVector", "n")
def _repeat_vector(call: Call) -> Value:
    return tile(call.x.expanded(0), [call.config["n"], 1])


@converts("ZeroPadding1D ZeroPadding2D", "padding data_format")
def _zero_padding(call: Call) -> Value:
    # A convolution follows, so the channels go first before there are more numbers to move.
    return padded(call.planes(rank_of(call)), _sides(call, "padding"))


@converts("Cropping1D Cropping2D", "cropping data_format")
def _cropping(call: Call) -> Value:
    x = call.x
    for axis, (before, after) in enumerate(_sides(call, "cropping")):
        x = sliced(x, axis, slice(before, -after or None))
    return x


@converts("UpSampling1D UpSampling2D", "size data_format interpolation")
def _up_sampling(call: Call) -> Value:
    rank = rank_of(call)
    x = call.planes(rank)
    factors = zip(x.stored_shape[1:], call.sizes("size", rank), strict=True)
    sizes = tuple(size * factor for size, factor in factors)
    mode = call.config.get("interpolation", "nearest")
    if mode == "nearest":
        # Sampling at the centres, no rounding of the ratio picks the wrong neighbour.
        return x.apply(Upsample(sizes, "nearest-exact"))
    # Before Keras 2.4, where the samples lay depended on the version of TensorFlow.
    if mode != "bilinear" or call.layer.origin.version < (2, 4):
        raise call.layer.refused("interpolation")
    return x.apply(Interpolate(sizes, "bilinear"))


def _sides(call: Call, option: str) -> list[Any]:
    """What comes before and after each axis of a row, the channels' too."""
    given = call.config[option]
    pairs = [given] if rank_of(call) == 1 else given
    if any(len(pair) != 2 or min(pair) < 0 for pair in pairs) or len(pairs) + 1 != call.x.rank:
        raise call.layer.refused(option)
    return [(0, 0), *pairs] if call.channels_first else [*pairs, (0, 0)]
