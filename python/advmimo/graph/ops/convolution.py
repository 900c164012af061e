"""Convolutions along one or two axes, and their transposes."""

import math
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn import functional as F

from advmimo.graph.ops.base import Shape, Unsupported
from advmimo.graph.ops.layout import Pad
from advmimo.graph.ops.windows import Sides, Windowed, padded_count, positions


class Filters(Windowed):
    weight: Tensor
    bias: Tensor | None = None
    """`[outputs]`."""

    @property
    def channels(self) -> tuple[int, int]:
        """Of the input and of the output."""
        raise NotImplementedError

    @property
    def kernel_size(self) -> Shape:
        return tuple(self.weight.shape[2:])

    def layer_arguments(self) -> dict[str, Any]:
        options = {name: value for name, value in self.arguments().items() if name != "bias"}
        sizes = dict(zip(("in_channels", "out_channels"), self.channels, strict=True))
        return sizes | {"kernel_size": self.kernel_size} | options

    def _check_filters(self, row: Shape, groups: int) -> None:
        shape = self.weight.shape
        if len(shape) != self.rank + 2 or 0 in shape or groups < 1 or shape[0] % groups:
            raise Unsupported(
                f"a {self.name} layer cannot have a weight of shape {list(shape)} "
                f"in {groups} groups"
            )
        self.spatial(row)
        inputs, outputs = self.channels
        if row[0] != inputs:
            raise Unsupported(f"rows of {row[0]} channels feed a {self.name} layer of {inputs}")
        self.check_tensors((outputs,), "bias")


class Convolution(Filters):
    """Its weight is `[outputs, inputs / groups, *kernel_size]`."""

    stride: Shape = (1,)
    padding: Shape | Literal["same"] = (0,)
    """On both sides of each axis; "same" keeps the size, with any odd number after the data."""
    dilation: Shape = (1,)
    groups: int = 1
    padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros"

    def _per_axis(self, name: str, given: Any) -> Shape | str:
        if name == "padding" and given in ("same", "valid"):
            return "same" if given == "same" else (0,) * self.rank
        return super()._per_axis(name, given)

    @property
    def channels(self) -> tuple[int, int]:
        return self.weight.shape[1] * self.groups, self.weight.shape[0]

    @property
    def sides(self) -> Sides:
        if self.padding != "same":
            return tuple((size, size) for size in self.padding)
        spans = (d * (k - 1) for d, k in zip(self.dilation, self.kernel_size, strict=True))
        return tuple((span // 2, span - span // 2) for span in spans)

    @property
    def pad(self) -> Pad:
        """Its padding as an op of its own."""
        sides = tuple(side for pair in self.sides[::-1] for side in pair)
        return Pad(sides, "constant" if self.padding_mode == "zeros" else self.padding_mode)

    def forward(self, x: Tensor) -> Tensor:
        padding, after = zip(*self.sides, strict=True)
        if self.padding_mode != "zeros" or padding != after:
            x, padding = self.pad.forward(x), (0,) * self.rank
        convolve = F.conv1d if self.rank == 1 else F.conv2d
        return convolve(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)

    def output_shape(self, row: Shape) -> Shape:
        self._check_filters(row, self.groups)
        if self.padding == "same" and max(self.stride) > 1:
            raise Unsupported(f"a {self.name} layer with a stride cannot have the padding 'same'")
        self.pad.output_shape(row)
        windows = row[1:], self.sides, self.kernel_size, self.stride, self.dilation
        return self.result(row, self.channels[1], list(map(positions, *windows)))

    def workspace(self, row: Shape) -> int:
        return padded_count(row, self.sides)


class Conv1d(Convolution, name="conv1d", layer=nn.Conv1d, function="conv1d"):
    rank = 1


class Conv2d(Convolution, name="conv2d", layer=nn.Conv2d, function="conv2d"):
    rank = 2


class TransposedConvolution(Filters):
    """Its weight is `[inputs, outputs / groups, *kernel_size]`."""

    stride: Shape = (1,)
    padding: Shape = (0,)
    """What is cut off both ends of the result."""
    output_padding: Shape = (0,)
    """What is put back at the far end."""
    dilation: Shape = (1,)
    groups: int = 1

    @classmethod
    def from_call(
        cls,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> "TransposedConvolution":
        return cls(weight, bias, stride, padding, output_padding, dilation, groups)

    @property
    def channels(self) -> tuple[int, int]:
        return self.weight.shape[0], self.weight.shape[1] * self.groups

    def forward(self, x: Tensor) -> Tensor:
        convolve = F.conv_transpose1d if self.rank == 1 else F.conv_transpose2d
        options = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return convolve(x, self.weight, self.bias, *options)

    def output_shape(self, row: Shape) -> Shape:
        self._check_filters(row, self.groups)
        limits = zip(self.output_padding, self.stride, self.dilation, strict=True)
        if any(extra >= max(steps) for extra, *steps in limits):
            raise Unsupported(
                f"the output_padding of a {self.name} layer must be below its stride or dilation"
            )
        sizes = [size - 2 * cut for size, cut in zip(self._uncut(row), self.padding, strict=True)]
        return self.result(row, self.channels[1], sizes)

    def workspace(self, row: Shape) -> int:
        return self.channels[1] * math.prod(self._uncut(row)) if any(self.padding) else 0

    def _uncut(self, row: Shape) -> list[int]:
        axes = row[1:], self.stride, self.dilation, self.kernel_size, self.output_padding
        return [
            (size - 1) * stride + dilation * (width - 1) + 1 + extra
            for size, stride, dilation, width, extra in zip(*axes, strict=True)
        ]


class ConvTranspose1d(
    TransposedConvolution,
    name="conv_transpose1d",
    layer=nn.ConvTranspose1d,
    function="conv_transpose1d",
):
    rank = 1


class ConvTranspose2d(
    TransposedConvolution,
    name="conv_transpose2d",
    layer=nn.ConvTranspose2d,
    function="conv_transpose2d",
):
    rank = 2
