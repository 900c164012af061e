"""Dense networks from ONNX graphs. The `onnx` package is an extra."""

import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from advmimo.errors import BackendError, InputError
from advmimo.io.files import check_readable, parsing
from advmimo.io.layers import affine_layer, build_layer, build_network, check_size, linear_layer

# On one row of features these change nothing. The batch size in a Reshape is thereby freed.
_IDLE = ("Identity", "Dropout", "Flatten", "Reshape", "Squeeze", "Unsqueeze")
_PLAIN = {"Relu": "relu", "Tanh": "tanh", "Sigmoid": "sigmoid"}
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
# The attributes that the conversion follows, or that change no output. Any other is refused.
_KNOWN_OPTIONS = {
    "Gemm": {"alpha", "beta", "transB"},
    "Conv": {"auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"},
    "BatchNormalization": {"epsilon", "momentum", "spatial", "is_test"},
    "Dropout": {"ratio", "seed", "is_test"},
    "Elu": {"alpha"},
    "LeakyRelu": {"alpha"},
    "Cast": {"to", "saturate", "round_mode"},
    "Transpose": {"perm"},
    "Flatten": {"axis"},
    "Reshape": {"allowzero", "shape"},
    "Squeeze": {"axes"},
    "Unsqueeze": {"axes"},
} | {kind: set[str]() for kind in (*_PLAIN, *_ARITHMETIC, "MatMul", "Identity")}
_OLD_OPTIONS = ("broadcast", "consumed_inputs")
# By their numbers in ONNX: float32 and float64; then float16 and bfloat16.
_WIDE_FLOATS = (1, 11)
_FLOATS = (*_WIDE_FLOATS, 10, 16)
_WIDEST_TRANSPOSE = 4096


def load_onnx(path: Path) -> nn.Sequential:
    """One chain of dense layers, taking flat rows in batches of any size, in float32."""
    try:
        import onnx
    except ModuleNotFoundError as error:
        raise BackendError('ONNX files need: pip install ".[onnx]" in the clone') from error
    with parsing(check_readable(path), "ONNX model"):
        return _Graph(
            onnx, onnx.load(path, "protobuf", load_external_data=False), path.parent
        ).network()


class _Graph:
    def __init__(self, onnx: Any, model: Any, folder: Path) -> None:
        self._onnx, self._model, self._folder = onnx, model, folder.resolve()
        graph = model.graph
        self._makers = {name: node for node in graph.node for name in node.output}
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self._stored[node.output[0]] = node.attribute[0].t
            elif node.op_type == "Constant" and node.attribute[0].name.startswith("value_float"):
                values = np.float32(self._options(node)[node.attribute[0].name])
                self._stored[node.output[0]] = onnx.numpy_helper.from_array(np.asarray(values))
            elif self._keeps_values(node) and node.input[0] in self._stored:
                self._stored[node.output[0]] = self._stored[node.input[0]]
        used = (self._stored.get(name) for node in graph.node for name in node.input)
        check_size(len(graph.node), sum(math.prod(t.dims) for t in used if t is not None))

    def network(self) -> nn.Sequential:
        graph = self._model.graph
        inputs = [each for each in graph.input if each.name not in self._stored]
        if len(inputs) != 1 or len(graph.output) != 1:
            raise InputError("the graph must have one input and one output")
        taken = inputs[0].type.tensor_type
        if taken.elem_type not in _FLOATS:
            name = self._onnx.TensorProto.DataType.Name(taken.elem_type)
            raise InputError(f"an input of type {name} is not supported")
        # A single axis is one row, exported without a batch.
        axes = taken.shape.dim[1:] or taken.shape.dim
        self._width = math.prod(max(axis.dim_value, 1) for axis in axes)
        chain: list[tuple[Any, int]] = []
        name = graph.output[0].name
        while name != inputs[0].name and len(chain) <= len(graph.node):
            node = self._makers[name]
            self._check(node, name)
            flowing = [each for each in node.input if each and each not in self._stored]
            if len(flowing) != 1 and node.op_type not in _IDLE:
                raise InputError(
                    f"the graph branches at {node.op_type}; only a single chain is supported"
                )
            name = flowing[0]
            chain.append((node, list(node.input).index(name)))
        if name != inputs[0].name:
            raise InputError("the graph has a cycle")
        return build_network(layer for step in reversed(chain) for layer in self._convert(*step))

    def _options(self, node: Any) -> dict[str, Any]:
        return {a.name: self._onnx.helper.get_attribute_value(a) for a in node.attribute}

    def _keeps_values(self, node: Any) -> bool:
        if node.op_type == "Cast":
            return self._options(node)["to"] in _WIDE_FLOATS
        return bool(node.op_type == "Identity")

    def _check(self, node: Any, output: str) -> None:
        """Raises unless the converted node computes what the saved one does."""
        if node.domain not in ("", "ai.onnx") or node.op_type not in _KNOWN_OPTIONS:
            raise _unsupported(node)
        options = self._options(node)
        if self._is_training(node, options):
            raise InputError(
                f"the node {node.name!r} ({node.op_type}) is in training mode, so its outputs are "
                "random or depend on the batch; export the model in eval mode"
            )
        for name, value in options.items():
            is_off = name in ("transA", "training_mode") and not value
            if not is_off and name not in (*_KNOWN_OPTIONS[node.op_type], *_OLD_OPTIONS):
                raise _unsupported(node, f" with {name}={value!r}")
        if output != node.output[0]:
            raise _unsupported(node, f" for its output {output!r}")

    def _is_training(self, node: Any, options: dict[str, Any]) -> bool:
        """Successive versions of ONNX say so in four ways."""
        if options.get("training_mode") or options.get("is_test") == 0:
            return True
        if node.op_type == "Dropout" and any(node.input[2:]):
            return node.input[2] not in self._stored or bool(self._constant(node.input[2]))
        return node.op_type == "BatchNormalization" and any(node.output[1:])

    def _constant(self, name: str) -> Tensor:
        tensor = self._stored[name]
        for entry in tensor.external_data:
            if entry.key == "location":
                data_file = (self._folder / entry.value).resolve()
                if not data_file.is_relative_to(self._folder):
                    raise InputError(f"its data file {entry.value!r} is outside the model's folder")
                check_readable(data_file)
        values = self._onnx.numpy_helper.to_array(tensor, str(self._folder))
        return torch.from_numpy(values.astype(np.float32))

    @cached_property
    def _shapes(self) -> dict[str, list[int]]:
        """Of the values whose rank can be inferred, with 0 for an axis of unknown length."""
        graph = self._onnx.shape_inference.infer_shapes(self._model, data_prop=True).graph
        return {
            each.name: [axis.dim_value for axis in each.type.tensor_type.shape.dim]
            for each in (*graph.value_info, *graph.input)
        }

    def _shape_of_one_row(self, name: str) -> list[int]:
        shape = self._shapes.get(name, [])
        ways = ([1, *shape[1:]], shape)
        return next((way for way in ways if math.prod(way) == self._width), [1, self._width])

    def _convert(self, node: Any, place: int) -> Iterator[nn.Module]:
        """`place` is which of the node's inputs the rows come in by."""
        kind, options = node.op_type, self._options(node)
        if (kind in _IDLE and place == 0) or self._keeps_values(node):
            return
        constants = [self._constant(name) for name in node.input if name in self._stored]
        if kind in _PLAIN:
            yield build_layer(_PLAIN[kind], {}, {})
        elif kind == "Elu":
            yield build_layer("elu", {"alpha": options.get("alpha", 1.0)}, {})
        elif kind == "LeakyRelu":
            yield build_layer("leaky_relu", {"negative_slope": options.get("alpha", 0.01)}, {})
        elif kind in _ARITHMETIC and (kind != "Div" or place == 0):
            yield _arithmetic(kind, place, self._by_feature(node, place, constants[0]))
        elif kind == "BatchNormalization":
            later_axes = (1,) * (len(self._shape_of_one_row(node.input[0])) - 2)
            gamma, beta, mean, variance = (
                self._by_feature(node, 0, each.view(-1, *later_axes)) for each in constants
            )
            yield affine_layer(
                mean, gamma / (variance.double() + options.get("epsilon", 1e-5)).sqrt(), beta
            )
        elif kind in ("Gemm", "MatMul", "Conv") and place == 0:
            yield self._dense(kind, options, *constants)
        elif kind == "Transpose" and options.get("perm", [1])[0] == 0:
            yield from self._transpose(node.input[0], options["perm"])
        else:
            raise _unsupported(node)

    def _transpose(self, name: str, order: list[int]) -> Iterator[nn.Module]:
        """The features' new order, as a layer. Reshapes before it decide what that is."""
        shape, width = self._shapes.get(name, [])[1:], self._width
        if math.prod(shape) != width or len(shape) != len(order) - 1 or width > _WIDEST_TRANSPOSE:
            raise InputError("a Transpose of an unknown or large shape is not supported")
        places = torch.arange(width).view(1, *shape).permute(order).flatten()
        if not torch.equal(places, torch.arange(width)):
            yield linear_layer(torch.eye(width, dtype=torch.float32)[places]).requires_grad_(False)

    def _by_feature(self, node: Any, place: int, constant: Tensor) -> Tensor:
        """What `constant` broadcasts to along a flat row."""
        if constant.numel() == 1:
            return constant
        row = self._shape_of_one_row(node.input[place])
        row = [1] * (constant.ndim - len(row)) + row
        if any(
            own not in (1, its) for own, its in zip(constant.shape[::-1], row[::-1], strict=False)
        ):
            raise _unsupported(node, f" with a constant of shape {list(constant.shape)}")
        return constant.expand(row).flatten()

    def _dense(
        self, kind: str, options: dict[str, Any], weight: Tensor, bias: Tensor | None = None
    ) -> nn.Module:
        if kind == "Conv":
            # MATLAB writes a fully connected layer as a convolution that covers its whole input.
            padded = any(options.get("pads", ())) or options.get("auto_pad", b"").startswith(
                b"SAME"
            )
            weight = weight.flatten(1)[:, : 0 if padded or options.get("group", 1) != 1 else None]
        elif weight.ndim == 1:
            weight = weight[None]
        elif weight.ndim == 2 and not options.get("transB"):
            weight = weight.t()
        if weight.ndim != 2 or weight.shape[1] != self._width:
            raise InputError(f"a {kind} that does not take a whole row is not supported")
        self._width = len(weight)
        scaled = (
            None
            if bias is None
            else options.get("beta", 1.0) * bias.reshape(-1).expand(len(weight))
        )
        return linear_layer(options.get("alpha", 1.0) * weight, scaled)


def _arithmetic(kind: str, place: int, constant: Tensor) -> nn.Module:
    if kind == "Sub":
        return affine_layer(centre=constant, scale=-1.0 if place else 1.0)
    if kind == "Add":
        return affine_layer(centre=-constant)
    return affine_layer(scale=constant if kind == "Mul" else 1 / constant.double())


def _unsupported(node: Any, detail: str = "") -> InputError:
    kind = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
    return InputError(f"the node {node.name!r} ({kind}){detail} is not supported")
