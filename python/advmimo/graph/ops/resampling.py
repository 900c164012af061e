"""Ops that change a row's resolution."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from advmimo.graph.ops.base import Deferred, Op, Shape, Unsupported
from advmimo.graph.ops.layout import Rearrangement

_AXES_BY_MODE = {"linear": 1, "bilinear": 2, "bicubic": 2}


class Resampling(Op):
    size: Shape
    """Of the result's axes after the channels."""

    def output_shape(self, row: Shape) -> Shape:
        if not 0 < len(self.size) == len(row) - 1 <= 3 or min(self.size) < 1:
            raise Unsupported(f"it resamples rows of shape {list(row)} to {list(self.size)}")
        return (row[0], *self.size)


class Upsample(
    Resampling,
    Rearrangement,
    name="upsample",
    layer=nn.Upsample,
    also=(nn.UpsamplingNearest2d, nn.UpsamplingBilinear2d),
    function="interpolate",
):
    """Each number is its nearest neighbour. `from_call` also takes a `scale_factor`."""

    mode: Literal["nearest", "nearest-exact"] = "nearest"

    @classmethod
    def from_module(cls, layer: Any) -> Op:
        options = layer.mode, layer.align_corners, layer.recompute_scale_factor
        return cls.from_call(layer.size, layer.scale_factor, *options)

    @classmethod
    def from_call(
        cls,
        size: Any = None,
        scale_factor: Any = None,
        mode: Any = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
        antialias: bool = False,
    ) -> Op:
        if antialias or mode not in ("nearest", "nearest-exact", *_AXES_BY_MODE):
            raise Unsupported(f"it resamples in the mode {mode!r}" + " with antialias" * antialias)

        def sized(row: Shape) -> Op:
            sizes = scale_factor if size is None else size
            sizes = sizes if isinstance(sizes, tuple | list) else [sizes] * (len(row) - 1)
            if size is None:
                sizes = [factor * own for factor, own in zip(sizes, row[1:], strict=False)]
            # torch would place the samples by the factor, which the size no longer tells.
            if not recompute_scale_factor and any(each % 1 for each in sizes):
                raise Unsupported(f"its scale_factor of {scale_factor} gives no whole size")
            if mode in _AXES_BY_MODE:
                return Interpolate(tuple(map(int, sizes)), mode, bool(align_corners))
            return cls(tuple(map(int, sizes)), mode)

        return Deferred(sized)

    def forward(self, x: Tensor) -> Tensor:
        # torch resamples only floats, so it is asked where each number comes from.
        for dim, size in enumerate(self.size, 2):
            places = torch.arange(x.shape[dim], dtype=torch.float32, device=x.device)
            sources = F.interpolate(places[None, None], size, mode=self.mode)
            x = x.index_select(dim, sources.flatten().long())
        return x


class Interpolate(Resampling, name="interpolate"):
    """Each number is a weighted mean of its neighbours."""

    mode: Literal["linear", "bilinear", "bicubic"]
    align_corners: bool = False

    def forward(self, x: Tensor) -> Tensor:
        return F.interpolate(x, self.size, mode=self.mode, align_corners=self.align_corners)

    def output_shape(self, row: Shape) -> Shape:
        if len(row) - 1 != _AXES_BY_MODE[self.mode]:
            raise Unsupported(f"rows of shape {list(row)} have no {self.mode} interpolation")
        return super().output_shape(row)


class PixelShuffle(
    Rearrangement, name="pixel_shuffle", layer=nn.PixelShuffle, function="pixel_shuffle"
):
    """`[..., channels · r², height, width]` to `[..., channels, height · r, width · r]`."""

    upscale_factor: int

    def forward(self, x: Tensor) -> Tensor:
        return F.pixel_shuffle(x, self.upscale_factor)

    def output_shape(self, row: Shape) -> Shape:
        factor = self.upscale_factor
        if len(row) < 3 or factor < 1 or row[-3] % factor**2:
            raise Unsupported(f"it shuffles the pixels of rows of shape {list(row)} by {factor}")
        return (*row[:-3], row[-3] // factor**2, row[-2] * factor, row[-1] * factor)
