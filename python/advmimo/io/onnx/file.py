"""What an ONNX file holds: its two ends, its nodes, and its stored tensors."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.io.files import check_readable
from advmimo.io.limits import check_model_size, check_unpacked_size

_TYPES = onnx.TensorProto
_FLOATS = (_TYPES.FLOAT, _TYPES.DOUBLE, _TYPES.FLOAT16, _TYPES.BFLOAT16)
_MOST_PROTOBUF_BYTES = 2**31


class OnnxFile:
    """It is within the limits, by what it declares. Tensors are read when they are asked for."""

    def __init__(self, path: Path) -> None:
        if path.stat().st_size > _MOST_PROTOBUF_BYTES:
            raise InputError(f"the limit is {_MOST_PROTOBUF_BYTES:,} bytes for an ONNX file")
        model = onnx.load(path, "protobuf", load_external_data=False)
        check_model_size(layers=_total(model, lambda node: 1))
        if model.functions:
            # An attribute of one call can be copied to every node.
            lists = [model.graph.node, *(each.node for each in model.functions)]
            nodes = [node for own in lists for node in nested_nodes(own)]
            largest = max((a.ByteSize() for node in nodes for a in node.attribute), default=0)
            check_unpacked_size(_total(model, lambda node: _bytes_of(node, largest)), path)
            model = onnx.inliner.inline_local_functions(model)
        self.graph, self._folder = model.graph, path.parent.resolve()
        versions = (each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        self.opset: int = max(versions, default=1)
        stored = {tensor.name: math.prod(tensor.dims) for tensor in self.graph.initializer}
        used = (stored.get(name, 0) for node in self.graph.node for name in node.input)
        check_model_size(parameters=sum(used))
        self._numbers_read = 0

    def input(self) -> tuple[str, list[int | None]]:
        """Its name, and its sizes, with None for any that the file leaves open."""
        stored = {tensor.name for tensor in self.graph.initializer}
        taken = _only("input", [each for each in self.graph.input if each.name not in stored])
        kind = taken.type.tensor_type
        if kind.elem_type not in _FLOATS:
            name = _TYPES.DataType.Name(kind.elem_type)
            raise InputError(f"an input of type {name} is not supported")
        if not kind.HasField("shape"):
            raise InputError(f"its input {taken.name!r} has no shape")
        sizes = [axis.dim_value if axis.dim_value > 0 else None for axis in kind.shape.dim]
        return taken.name, sizes

    def output(self) -> str:
        """Its name. Of a classifier's labels and scores, that of the scores."""
        outputs = list(self.graph.output)
        scores = [each for each in outputs if each.type.tensor_type.elem_type in (0, *_FLOATS)]
        return str(_only("output", scores or outputs).name)

    def attribute(self, attribute: Any) -> Any:
        """A number, a string, a tensor or a graph, or a list of one of them."""
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.type == attribute.STRINGS:
            return [each.decode() for each in value]
        if attribute.type == attribute.TENSOR:
            return self.tensor(value)
        return value.decode() if isinstance(value, bytes) else value

    def tensor(self, stored: Any) -> Tensor:
        """As float32, int64 or bool."""
        self._numbers_read += math.prod(map(abs, stored.dims))
        check_model_size(parameters=self._numbers_read)
        if stored.data_location == _TYPES.EXTERNAL:
            stored = self._fetched(stored)
        values = onnx.numpy_helper.to_array(stored)
        if stored.data_type in _FLOATS:
            with np.errstate(over="ignore"):
                return torch.from_numpy(values.astype(np.float32))
        if values.dtype.kind not in "biu":
            name = _TYPES.DataType.Name(stored.data_type)
            raise InputError(f"a tensor of type {name} is not supported")
        return torch.from_numpy(values.astype(bool if values.dtype == bool else np.int64))

    def rewind(self) -> None:
        """Before its tensors are read once more."""
        self._numbers_read = 0

    def _fetched(self, stored: Any) -> Any:
        """With the bytes that its shape needs, however many more the data file has."""
        entries = {entry.key: entry.value for entry in stored.external_data}
        name = entries["location"]
        data_file = (self._folder / name).resolve()
        if not data_file.is_relative_to(self._folder):
            raise InputError(f"its data file {name!r} is outside the model's folder")
        width = onnx.helper.tensor_dtype_to_np_dtype(stored.data_type).itemsize
        offset, length = int(entries.get("offset", 0)), abs(math.prod(stored.dims)) * width
        if offset + length > check_readable(data_file).stat().st_size:
            raise InputError(f"its data file {name!r} is too short")
        with data_file.open("rb") as file:
            file.seek(offset)
            return _TYPES(dims=stored.dims, data_type=stored.data_type, raw_data=file.read(length))


def _only(end: str, values: list[Any]) -> Any:
    if len(values) != 1:
        names = ", ".join(repr(each.name) for each in values) or "none"
        raise InputError(f"the graph must have one {end}, and has {names}")
    return values[0]


def nested_nodes(nodes: Iterable[Any]) -> Iterator[Any]:
    """With those of their branches."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from nested_nodes(attribute.g.node)


def _bytes_of(node: Any, largest_attribute: int) -> int:
    passed_in = sum(bool(attribute.ref_attr_name) for attribute in node.attribute)
    return int(node.ByteSize()) + passed_in * largest_attribute


def _total(model: Any, measure: Callable[[Any], int]) -> int:
    """Over its nodes once its functions are written out, which can double it with each one."""
    bodies = {(each.domain, each.name, each.overload): each.node for each in model.functions}

    @functools.cache
    def of_function(*key: str) -> int:
        return of_nodes(bodies[key]) if key in bodies else 0

    def of_nodes(nodes: Any) -> int:
        check_model_size(layers=len(nodes))
        every = nested_nodes(nodes)
        return sum(measure(n) + of_function(n.domain, n.op_type, n.overload) for n in every)

    return of_nodes(model.graph.node)
