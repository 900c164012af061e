"""Resize and Upsample, by the nearest number or the two nearest."""

from collections.abc import Callable

import torch
from torch import Tensor

from advmimo.graph.ops.resampling import Upsample
from advmimo.io.onnx import moves
from advmimo.io.onnx.calls import Call, converts
from advmimo.io.onnx.nodes.arithmetic import combined
from advmimo.io.onnx.nodes.windows import for_each_image
from advmimo.io.onnx.values import Refusal, Value

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda places: (places - 0.5).ceil(),
    "round_prefer_ceil": lambda places: (places + 0.5).floor(),
    "floor": torch.floor,
    "ceil": torch.ceil,
}
_COORDINATES = (
    "half_pixel",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
)
_OPTIONS = (
    "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside "
    "extrapolation_value keep_aspect_ratio_policy mode nearest_mode scales"
)


@converts("Resize", "Upsample", options=_OPTIONS)
def _resize(call: Call) -> Value:
    builder, x, shape = call.builder, call.value(), call.shape()
    is_nearest = call.choice("mode", "nearest", "linear", "bilinear") == "nearest"
    call.choice("antialias", 0)
    call.choice("keep_aspect_ratio_policy", "stretch")
    places = _places(call)
    if not is_nearest:
        for axis, own in places.items():
            x = _interpolated(call, x, axis, own.clamp(0, shape[axis] - 1))
        return x
    indices = {axis: _nearest(call, own, shape[axis]) for axis, own in places.items()}
    repeats = all(_repeats(own, shape[axis]) for axis, own in indices.items())
    if repeats and min(indices, default=0) >= 2 and len(shape) <= 5:
        sizes = tuple(len(indices.get(axis, range(size))) for axis, size in enumerate(shape))
        return for_each_image(builder, Upsample(sizes[2:], "nearest-exact"), call.rows(), shape[1:])
    for axis, own in indices.items():
        x = moves.taken(builder, x, axis, own)
    return x


def _is_early(call: Call) -> bool:
    return call.kind == "Upsample" or call.opset < 11


def _places(call: Call) -> dict[int, Tensor]:
    """For each axis that changes, where its new numbers lie among the old.

    They are float32 as in onnxruntime, since the rounding decides ties.
    """
    shape = call.shape()
    axes = call.axes(call.options.get("axes", range(len(shape))))
    old = torch.tensor([shape[axis] for axis in axes], dtype=torch.float32)
    if sizes := call.setting("sizes", 3):
        scales = torch.tensor(sizes, dtype=torch.float32) / old
    else:
        given = call.setting("scales", 1 if _is_early(call) else 2)
        scales = torch.tensor(given, dtype=torch.float32)
        sizes = [int(size) for size in (scales * old).tolist()]
    mode = call.choice("coordinate_transformation_mode", *_COORDINATES)
    mode = "asymmetric" if _is_early(call) else mode
    places = {}
    for axis, size, scale in zip(axes, sizes, scales, strict=True):
        if size < 1:
            raise Refusal(f"to the sizes {sizes}")
        if size == shape[axis] and scale != 1:
            raise Refusal(f"with a scale of {scale:g} that keeps the size")
        if scale != 1:
            call.builder.allowance.spend(moves.INDEX_COST * size)
            new = torch.arange(size, dtype=torch.float32)
            places[axis] = _coordinates(mode, new, scale, shape[axis])
    return places


def _coordinates(mode: str, new: Tensor, scale: Tensor, old_size: int) -> Tensor:
    if mode == "align_corners":
        return new * (old_size - 1) / max(len(new) - 1, 1)
    if mode == "asymmetric" or (mode == "pytorch_half_pixel" and len(new) == 1):
        return new / scale
    return (new + 0.5) / scale - (0.0 if mode == "tf_half_pixel_for_nn" else 0.5)


def _nearest(call: Call, places: Tensor, old_size: int) -> Tensor:
    mode = call.choice("nearest_mode", *_ROUNDINGS)
    if _is_early(call):
        mode = "ceil" if len(places) < old_size else "floor"
    return _ROUNDINGS[mode](places).long().clamp(0, old_size - 1)


def _repeats(indices: Tensor, old_size: int) -> bool:
    """Whether each old number comes equally often."""
    times, rest = divmod(len(indices), old_size)
    return not rest and torch.equal(indices, torch.arange(len(indices)) // times)


def _interpolated(call: Call, x: Value, axis: int, places: Tensor) -> Value:
    builder = call.builder
    share = places.frac().reshape(-1, *[1] * (len(x.shape) - axis - 1))
    low, high = (moves.taken(builder, x, axis, own.long()) for own in (places, places.ceil()))
    parts = combined(builder, "Mul", low, 1 - share), combined(builder, "Mul", high, share)
    return combined(builder, "Add", *parts)
