"""Dense networks from ONNX graphs. The `onnx` package is an extra."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from advmimo.errors import BackendError, InputError
from advmimo.io.files import parsing
from advmimo.io.layers import affine_layer, build_layer, build_network, check_size, linear_layer

# On one row of features these change nothing. The batch size in a Reshape is thereby freed.
_IDLE = ("Identity", "Dropout", "Flatten", "Reshape", "Squeeze", "Unsqueeze")
_PLAIN = {"Relu": "relu", "Tanh": "tanh", "Sigmoid": "sigmoid"}
_FLOAT_TYPES = (1, 11)
_WIDEST_TRANSPOSE = 4096


def load_onnx(path: Path) -> nn.Sequential:
    """One chain of dense layers, taking flat rows in batches of any size, in float32."""
    try:
        import onnx
    except ModuleNotFoundError as error:
        raise BackendError('ONNX files need: pip install ".[onnx]" in the clone') from error
    with parsing(path, "ONNX model"):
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
            elif node.op_type == "Identity" and node.input[0] in self._stored:
                self._stored[node.output[0]] = self._stored[node.input[0]]
        used = (self._stored.get(name) for node in graph.node for name in node.input)
        check_size(len(graph.node), sum(math.prod(t.dims) for t in used if t is not None))

    def network(self) -> nn.Sequential:
        graph = self._model.graph
        inputs = [each for each in graph.input if each.name not in self._stored]
        if len(inputs) != 1 or len(graph.output) != 1:
            raise InputError("the graph must have one input and one output")
        self._row_shape = [
            max(axis.dim_value, 1) for axis in inputs[0].type.tensor_type.shape.dim[1:]
        ]
        chain: list[tuple[Any, int]] = []
        name = graph.output[0].name
        while name != inputs[0].name and len(chain) <= len(graph.node):
            node = self._makers[name]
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

    def _constant(self, name: str) -> Tensor:
        tensor = self._stored[name]
        for entry in tensor.external_data:
            if entry.key == "location" and not (
                self._folder / entry.value
            ).resolve().is_relative_to(self._folder):
                raise InputError(f"its data file {entry.value!r} is outside the model's folder")
        return torch.tensor(self._onnx.numpy_helper.to_array(tensor, str(self._folder))).float()

    def _convert(self, node: Any, place: int) -> Iterator[nn.Module]:
        """`place` is which of the node's inputs the rows come in by."""
        kind = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        options = {a.name: self._onnx.helper.get_attribute_value(a) for a in node.attribute}
        if kind in _IDLE or (kind == "Cast" and options["to"] in _FLOAT_TYPES):
            return
        constants = [self._constant(name) for name in node.input if name in self._stored]
        is_flat = math.prod(self._row_shape) == max(self._row_shape, default=1)
        if kind in _PLAIN:
            yield build_layer(_PLAIN[kind], {}, {})
        elif kind == "Elu":
            yield build_layer("elu", {"alpha": options.get("alpha", 1.0)}, {})
        elif kind == "LeakyRelu":
            yield build_layer("leaky_relu", {"negative_slope": options.get("alpha", 0.01)}, {})
        elif kind in ("Add", "Sub", "Mul") or (kind == "Div" and place == 0):
            yield self._arithmetic(kind, place, constants[0])
        elif kind == "BatchNormalization" and is_flat and not options.get("training_mode"):
            gamma, beta, mean, variance = constants
            yield affine_layer(
                mean, gamma / (variance.double() + options.get("epsilon", 1e-5)).sqrt(), beta
            )
        elif kind in ("Gemm", "MatMul", "Conv") and place == 0 and not options.get("transA"):
            yield self._dense(kind, options, *constants)
        elif kind == "Transpose" and options.get("perm", [1])[0] == 0:
            yield from self._transpose(node.input[0], options["perm"])
        else:
            raise InputError(f"the node {node.name!r} ({kind}) is not supported")

    def _transpose(self, name: str, order: list[int]) -> Iterator[nn.Module]:
        """The features' new order, as a layer. Reshapes before it decide what that is."""
        graph = self._onnx.shape_inference.infer_shapes(self._model, data_prop=True).graph
        shapes = {
            each.name: each.type.tensor_type.shape.dim for each in (*graph.value_info, *graph.input)
        }
        shape, width = (
            [axis.dim_value for axis in shapes.get(name, ())][1:],
            math.prod(self._row_shape),
        )
        if math.prod(shape) != width or len(shape) != len(order) - 1 or width > _WIDEST_TRANSPOSE:
            raise InputError("a Transpose of an unknown or large shape is not supported")
        places = torch.arange(width).view(1, *shape).permute(order).flatten()
        if not torch.equal(places, torch.arange(width)):
            yield linear_layer(torch.eye(width)[places]).requires_grad_(False)

    def _arithmetic(self, kind: str, place: int, constant: Tensor) -> nn.Module:
        if constant.numel() not in (1, math.prod(self._row_shape)):
            raise InputError(
                f"a {kind} by a constant of shape {list(constant.shape)} is not supported"
            )
        if kind == "Sub":
            return affine_layer(centre=constant, scale=-1.0 if place else 1.0)
        if kind == "Add":
            return affine_layer(centre=-constant)
        return affine_layer(scale=constant if kind == "Mul" else 1 / constant.double())

    def _dense(
        self, kind: str, options: dict[str, Any], weight: Tensor, bias: Tensor | None = None
    ) -> nn.Module:
        if kind == "Conv":
            # MATLAB writes a fully connected layer as a convolution that covers its whole input.
            padded = any(options.get("pads", ())) or options.get("auto_pad", b"").startswith(
                b"SAME"
            )
            weight = weight.flatten(1)[:, : 0 if padded or options.get("group", 1) != 1 else None]
        elif not options.get("transB"):
            weight = weight.t()
        if weight.shape[1] != math.prod(self._row_shape):
            raise InputError(f"a {kind} that does not take a whole row is not supported")
        self._row_shape = [len(weight)]
        scaled = (
            None
            if bias is None
            else options.get("beta", 1.0) * bias.reshape(-1).expand(len(weight))
        )
        return linear_layer(options.get("alpha", 1.0) * weight, scaled)
