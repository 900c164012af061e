"""Graphs from ONNX files. The `onnx` package is an extra."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from advmimo.errors import BackendError, InputError
from advmimo.graph.core import Graph
from advmimo.graph.twin import twin
from advmimo.io.files import check_readable, parsing
from advmimo.io.limits import check_model_size
from advmimo.io.onnx_nodes import WIDE_FLOATS, Call, Conversion, conversion_of, unsupported

_OLD_OPTIONS = ("broadcast", "consumed_inputs")
# With float16 and bfloat16.
_FLOATS = (*WIDE_FLOATS, 10, 16)


def load_onnx(path: Path) -> nn.Module:
    """One chain of dense layers, taking flat rows in batches of any size, in float32."""
    try:
        import onnx
    except ModuleNotFoundError as error:
        raise BackendError('ONNX files need: pip install ".[onnx]" in the clone') from error
    with parsing(check_readable(path), "ONNX model"):
        model = onnx.load(path, "protobuf", load_external_data=False)
        return twin(_Reader(onnx, model, path.parent).graph())


class _Reader:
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
        check_model_size(len(graph.node), sum(math.prod(t.dims) for t in used if t is not None))

    def graph(self) -> Graph:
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
        made = Graph((math.prod(max(axis.dim_value, 1) for axis in axes),), [])
        values = {inputs[0].name: 0}
        for node, conversion, sources in self._steps(inputs[0].name, graph.output[0].name):
            own = [values[name] for name in sources]
            for op in conversion.convert(self._call(node, sources[0], *made.shape(own[0]))):
                own = [made.add(op, *own)]
            (values[node.output[0]],) = own
        return made

    def _steps(self, first: str, last: str) -> list[tuple[Any, Conversion, list[str]]]:
        """The nodes that rows pass, in order, each with the values that they reach it by."""
        steps: list[tuple[Any, Conversion, list[str]]] = []
        while last != first:
            if len(steps) > len(self._model.graph.node):
                raise InputError("the graph has a cycle")
            node = self._makers[last]
            conversion = self._check(node, last)
            flowing = [each for each in node.input if each and each not in self._stored]
            if len(flowing) != 1 and not conversion.reads_one:
                raise InputError(
                    f"the graph branches at {node.op_type}; only a single chain is supported"
                )
            last = flowing[0]
            steps.append((node, conversion, [last]))
        return steps[::-1]

    def _options(self, node: Any) -> dict[str, Any]:
        return {a.name: self._onnx.helper.get_attribute_value(a) for a in node.attribute}

    def _keeps_values(self, node: Any) -> bool:
        if node.op_type == "Cast":
            return self._options(node)["to"] in WIDE_FLOATS
        return bool(node.op_type == "Identity")

    def _check(self, node: Any, output: str) -> Conversion:
        """Raises unless the node's ops compute what it does."""
        conversion = conversion_of(node)
        options = self._options(node)
        if self._is_training(node, options):
            raise InputError(
                f"the node {node.name!r} ({node.op_type}) is in training mode, so its outputs are "
                "random or depend on the batch; export the model in eval mode"
            )
        for name, value in options.items():
            is_off = name in ("transA", "training_mode") and not value
            if not is_off and name not in (*conversion.options, *_OLD_OPTIONS):
                raise unsupported(node, f" with {name}={value!r}")
        if output != node.output[0]:
            raise unsupported(node, f" for its output {output!r}")
        return conversion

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

    def _call(self, node: Any, source: str, width: int) -> Call:
        return Call(
            node,
            self._options(node),
            list(node.input).index(source),
            width,
            lambda: self._shapes.get(source, []),
            lambda: [self._constant(name) for name in node.input if name in self._stored],
        )
