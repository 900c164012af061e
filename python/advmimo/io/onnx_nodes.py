"""The ONNX nodes that are read, as ops."""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.graph.ops.activations import activation_named
from advmimo.graph.ops.base import Op
from advmimo.graph.weights import affine, linear, standardising

# By their numbers in ONNX: float32 and float64.
WIDE_FLOATS = (1, 11)
_WIDEST_TRANSPOSE = 4096


class Call(NamedTuple):
    """A node, and the flat rows of `width` numbers that come in as its input number `place`."""

    node: Any
    options: dict[str, Any]
    place: int
    width: int
    shape: Callable[[], list[int]]
    """Of that input in the file, as far as it can be inferred."""
    constants: Callable[[], list[Tensor]]
    """Its other inputs."""

    def shape_of_one_row(self) -> list[int]:
        ways = ([1, *self.shape()[1:]], self.shape())
        return next((way for way in ways if math.prod(way) == self.width), [1, self.width])

    def by_feature(self, constant: Tensor) -> Tensor:
        """What `constant` broadcasts to along a flat row."""
        if constant.numel() == 1:
            return constant
        row = self.shape_of_one_row()
        row = [1] * (constant.ndim - len(row)) + row
        sizes = zip(constant.shape[::-1], row[::-1], strict=False)
        if any(own not in (1, its) for own, its in sizes):
            raise unsupported(self.node, f" with a constant of shape {list(constant.shape)}")
        return constant.expand(row).flatten()

    def require(self, condition: bool) -> None:
        if not condition:
            raise unsupported(self.node)


def _idle(call: Call) -> list[Op]:
    """On a flat row it changes nothing. The batch size in a Reshape is thereby freed."""
    call.require(call.place == 0 and call.options.get("to", 1) in WIDE_FLOATS)
    return []


def _arithmetic(call: Call) -> list[Op]:
    kind, constant = call.node.op_type, call.by_feature(call.constants()[0])
    call.require(kind != "Div" or call.place == 0)
    if kind == "Sub":
        return [affine(centre=constant, scale=-1.0 if call.place else 1.0)]
    if kind == "Add":
        return [affine(centre=-constant)]
    return [affine(scale=constant if kind == "Mul" else 1 / constant.double())]


def _batch_normalization(call: Call) -> list[Op]:
    call.require(call.place == 0)
    later_axes = (1,) * (len(call.shape_of_one_row()) - 2)
    gamma, beta, mean, var = (call.by_feature(c.view(-1, *later_axes)) for c in call.constants())
    return [standardising(mean, var, call.options.get("epsilon", 1e-5), gamma, beta)]


def _dense(call: Call) -> list[Op]:
    call.require(call.place == 0)
    kind, options, (weight, *biases) = call.node.op_type, call.options, call.constants()
    if kind == "Conv":
        # MATLAB writes a fully connected layer as a convolution that covers its whole input.
        padded = any(options.get("pads", ())) or options.get("auto_pad", b"").startswith(b"SAME")
        weight = weight.flatten(1)[:, : 0 if padded or options.get("group", 1) != 1 else None]
    elif weight.ndim == 1:
        weight = weight[None]
    elif weight.ndim == 2 and not options.get("transB"):
        weight = weight.t()
    if weight.ndim != 2 or weight.shape[1] != call.width:
        raise InputError(f"a {kind} that does not take a whole row is not supported")
    scaled = (options.get("beta", 1.0) * bias.reshape(-1).expand(len(weight)) for bias in biases)
    return [linear(options.get("alpha", 1.0) * weight, *scaled)]


def _transpose(call: Call) -> list[Op]:
    """The features' new order, as a layer. Reshapes before it decide what that is."""
    order, width = call.options.get("perm", [1]), call.width
    call.require(order[0] == 0)
    shape = call.shape()[1:]
    if math.prod(shape) != width or len(shape) != len(order) - 1 or width > _WIDEST_TRANSPOSE:
        raise InputError("a Transpose of an unknown or large shape is not supported")
    places = torch.arange(width).view(1, *shape).permute(order).flatten()
    if torch.equal(places, torch.arange(width)):
        return []
    return [linear(torch.eye(width, dtype=torch.float32)[places], trainable=False)]


class Conversion(NamedTuple):
    convert: Callable[[Call], list[Op]]
    options: Collection[str] = ()
    """The attributes that it follows, or that change no output. Any other is refused."""
    reads_one: bool = False
    """Only the first of its computed inputs gives values; the others give a shape or a rate."""


_CONVERSIONS = {
    "Gemm": Conversion(_dense, {"alpha", "beta", "transB"}),
    "MatMul": Conversion(_dense),
    "Conv": Conversion(
        _dense, {"auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"}
    ),
    "BatchNormalization": Conversion(
        _batch_normalization, {"epsilon", "momentum", "spatial", "is_test"}
    ),
    "Transpose": Conversion(_transpose, {"perm"}),
    "Cast": Conversion(_idle, {"to", "saturate", "round_mode"}),
    "Identity": Conversion(_idle),
    "Flatten": Conversion(_idle, {"axis"}),
    "Dropout": Conversion(_idle, {"ratio", "seed", "is_test"}, reads_one=True),
    "Reshape": Conversion(_idle, {"allowzero", "shape"}, reads_one=True),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), Conversion(_idle, {"axes"}, reads_one=True)),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), Conversion(_arithmetic)),
}


def conversion_of(node: Any) -> Conversion:
    """From the table, or else the activation of that name, whose one parameter ONNX calls alpha."""
    if node.domain in ("", "ai.onnx"):
        if node.op_type in _CONVERSIONS:
            return _CONVERSIONS[node.op_type]
        if kind := activation_named(node.op_type):
            own = ["alpha"][: len(kind.field_names)]
            return Conversion(lambda c: [kind(*(c.options[k] for k in own if k in c.options))], own)
    raise unsupported(node)


def unsupported(node: Any, detail: str = "") -> InputError:
    kind = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
    return InputError(f"the node {node.name!r} ({kind}){detail} is not supported")
