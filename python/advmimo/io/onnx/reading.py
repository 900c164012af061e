"""Which axis of a file's input is the batch's, and the graph that one row then passes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.graph.core import Graph, wired
from advmimo.graph.ops.arithmetic import MatrixProduct
from advmimo.graph.ops.base import Shape
from advmimo.graph.ops.layout import Reshape
from advmimo.graph.ops.recurrent import Recurrent
from advmimo.graph.ops.windows import Windowed
from advmimo.graph.weights import parameter
from advmimo.io.limits import check_model_size, within_limits
from advmimo.io.onnx.builder import Builder, long_sizes, resized
from advmimo.io.onnx.file import OnnxFile
from advmimo.io.onnx.flattening import flattened
from advmimo.io.onnx.fusing import fused
from advmimo.io.onnx.values import BatchAxis, Misfit, MixesRows, Rows
from advmimo.io.onnx.walking import Walk


def read_graph(file: OnnxFile) -> Graph:
    """It owns its tensors, and its weights are parameters."""
    _, sizes = file.input()
    shape = tuple(size or 1 for size in sizes)
    if sizes.count(None) > 1:
        raise InputError(
            f"its input has the shape {[size or '?' for size in sizes]}; export it with a fixed "
            "length for every axis but the batch's"
        )
    graph = _of_any_batch(file, shape, sizes.index(None)) if None in sizes else _fixed(file, shape)
    return _owning(within_limits(_with_entry(graph)))


def _of_any_batch(file: OnnxFile, shape: Shape, axis: int) -> Graph:
    """Two rows show what mixes them, and three what depends on their number."""
    try:
        graph, saw_batch_size = _convert(file, resized(shape, axis, 2), axis)
        if saw_batch_size:
            other, _ = _convert(file, resized(shape, axis, 3), axis)
            if not _are_same(graph, other):
                raise InputError("what it computes for a row depends on the size of the batch")
    except Misfit:
        if not (size := _batch_size_in_reshape(file)):
            raise
        graph, _ = _convert(file, resized(shape, axis, size), axis)
    return graph


def _batch_size_in_reshape(file: OnnxFile) -> int:
    """An export that declares any batch size often has its example's in a Reshape; else 0."""
    stored = {tensor.name: tensor for tensor in file.graph.initializer}
    stored |= {n.output[0]: n.attribute[0].t for n in file.graph.node if n.op_type == "Constant"}
    targets = (stored.get(n.input[-1]) for n in file.graph.node if n.op_type == "Reshape")
    firsts = (int(file.tensor(each)[0]) for each in targets if each and any(each.dims))
    return next((size for size in firsts if size > 0), 0)


def _fixed(file: OnnxFile, shape: Shape) -> Graph:
    """The first axis is the batch's, unless the file has none: then its whole input is a row."""
    if len(shape) > 1:
        try:
            return _convert(file, shape, 0)[0]
        except MixesRows:
            # As many results as inputs along the first axis speak for a batch after all.
            graph, _ = _convert(file, shape, None)
            if 1 not in shape and len(graph.shape()) > 1 and graph.shape()[0] == shape[0]:
                raise
            return graph
    return _convert(file, shape, None)[0]


def _convert(file: OnnxFile, shape: Shape, axis: int | None) -> tuple[Graph, bool]:
    """For an input of `shape` with its rows along `axis`; and whether a node read their number."""
    if axis is None:
        builder, rows = Builder(shape or (1,), 1), Rows(0, shape, None)
    else:
        builder = Builder(_without(shape, axis), shape[axis])
        rows = Rows(0, resized(shape, axis, 1), BatchAxis(axis) if shape[axis] > 1 else None)
    result = Walk(file, builder, file.input()[0], rows).result(file.output())
    if not isinstance(result, Rows) or (rows.batch and not result.batch):
        raise InputError("its output is not numbers that are computed from its input")
    row = _output_row(result, builder.graph.shape(result.value), axis is not None)
    last = builder.as_row(result, row)
    return flattened(fused(builder.graph, last), builder.allowance), builder.saw_batch_size


def _output_row(result: Rows, computed: Shape, has_batch: bool) -> Shape:
    axis = result.batch.axis if result.batch else 0
    row = result.shape or (1,)
    if has_batch and row[axis] == 1:
        row, is_spelt_as_image = _without(row, axis), len(row) == 4
    else:
        is_spelt_as_image = True
    # MATLAB gives a dense layer's outputs as an image of one pixel, and skl2onnx as one column.
    is_vector = is_spelt_as_image and len(computed) == 1 and len(long_sizes(row)) <= 1
    return computed if is_vector else row


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :] or (1,)


def _with_entry(graph: Graph) -> Graph:
    """A task's rows are flat, so a first op gives them the input's shape.

    Not so where the order of several axes matters, as an input in another order would then pass.
    """
    row = graph.input_shape
    has_axes = any(isinstance(op, Windowed | Recurrent | MatrixProduct) for op in graph.ops)
    is_reshaped = all(type(node.op) is Reshape for node in graph.nodes if 0 in node.inputs)
    if graph.nodes and (len(row) == 1 or is_reshaped or (has_axes and len(long_sizes(row)) > 1)):
        return graph
    later = [(node.op, tuple(value + 1 for value in node.inputs)) for node in graph.nodes]
    return wired([(Reshape(row), (0,)), *later], row)


def _owning(graph: Graph) -> Graph:
    """Until here its tensors were views of the file's, so that a refusal costs no memory."""
    views = [tensor for op in graph.ops for tensor in op.tensors().values()]
    check_model_size(parameters=sum(map(Tensor.numel, views)))
    copies = {view: _copy(view) for view in set(views)}
    for node in graph.nodes:
        if own := {name: copies[view] for name, view in node.op.tensors().items()}:
            node.op = node.op.from_parts(own, node.op.arguments())
    return graph


def _copy(view: Tensor) -> Tensor:
    copy = parameter(view)
    return copy if isinstance(view, nn.Parameter) else copy.detach()


def _are_same(first: Graph, second: Graph) -> bool:
    def outline(graph: Graph) -> Sequence[object]:
        return [(type(n.op), n.op.arguments(), n.inputs, n.shape) for n in graph.nodes]

    tensors = ([t for op in graph.ops for t in op.tensors().values()] for graph in (first, second))
    return outline(first) == outline(second) and all(map(torch.equal, *tensors))
