"""From a model to its graphs, if they are the same function.

Nothing is cached: each call reads the structure and the weights as they are now.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from advmimo.errors import InputError
from advmimo.graph.core import Graph
from advmimo.graph.folding import NO_ACTIVATION, are_plain, can_fold_whole, check_weights, fold
from advmimo.graph.logits import without_softmax
from advmimo.graph.ops.activations import Activation, Sqrt
from advmimo.graph.ops.base import OPS_BY_LAYER, Op, OpModule, Shape, Unsupported
from advmimo.graph.ops.dense import Dense, Linear
from advmimo.graph.tracing.recording import Flow, Recording, Traced, readable
from advmimo.graph.tracing.tracer import trace
from advmimo.graph.twin import GraphModule
from advmimo.models.isolation import Model, SwitchOnCall, is_untouched
from advmimo.models.joint import Joint
from advmimo.models.noise import Smoothed

# A stand-in takes no memory, however many rows it has.
_OTHER_BATCH_SIZES = (1, 2, 3, 2**20)
_READ_DIRECTLY: list[type[nn.Module]] = [nn.Sequential, GraphModule, OpModule, *OPS_BY_LAYER]
# A standard layer whose class has been given another `forward` is traced like any other module.
_FORWARDS = {
    kind: kind.forward
    for kind in _READ_DIRECTLY
    if getattr(kind.forward, "__globals__", {}).get("__name__") == kind.__module__
}


def graphs_of(
    model: Model, shape: Sequence[int], device: torch.device, dtype: torch.dtype
) -> list[Graph]:
    """What the model, or each network of a `Joint`, does in eval mode to a batch of `shape`.

    A graph has only the nodes that its output needs. Raises `Unsupported`, with the reason, if no
    graph is sure to do the same.
    """
    if not isinstance(model, nn.Module):
        raise Unsupported(f"{getattr(model, '__name__', type(model).__name__)} is no nn.Module")
    if is_intercepted(device):
        raise Unsupported("a global hook or autocast is active")
    members = list(model) if type(model) is Joint and is_untouched(model) else [model]
    graphs = []
    for member in members:
        recording = Recording(shape, device, dtype)
        graphs.append(recording.graph_to(readable(_read(member, recording.input()))))
    if len(graphs) > 1 and len({graph.shape() for graph in graphs}) > 1:
        raise Unsupported("the networks of its Joint differ in their outputs")
    return graphs


def plain_layers(model: Model, row: Shape, device: torch.device) -> list[Dense] | None:
    """The folded float32 graph of a `Sequential` of dense layers, each with at most an activation.

    A short cut: reading and then folding would add a quarter to an attack on one row. It gives
    None for any other model, and leaves it to them to say what is wrong.
    """
    if type(model) is not nn.Sequential or not _is_standard(model) or is_intercepted(device):
        return None
    layers: list[Dense] = []
    for module in model._modules.values():
        kind = OPS_BY_LAYER.get(type(module))
        if kind is None or module is None or not _is_standard(module):
            return None
        if kind is Linear:
            weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
            if weight is None or bias is None or not are_plain((weight, bias), device):
                return None
            inputs, row = row, tuple(bias.shape)
            if weight.shape != row + inputs or len(row) != 1 or len(inputs) != 1 or not row[0]:
                return None
            layers.append(Dense(weight, bias, NO_ACTIVATION))
        elif issubclass(kind, Activation) and layers and layers[-1].activation is NO_ACTIVATION:
            layers[-1].activation = kind.from_module(module)  # type: ignore[misc]
        else:
            return None
    return layers or None


def fixed_graphs(
    model: Model,
    shape: Sequence[int],
    device: torch.device,
    dtype: torch.dtype,
    on_logits: bool = False,
) -> list[Graph]:
    """The model's graphs, if they are what it does to a row in a batch of any size.

    One that is a chain of dense layers is folded. `on_logits` leaves out a last softmax.
    """

    def folded(rows: int) -> list[Graph]:
        graphs = graphs_of(model, (rows, *shape[1:]), device, dtype)
        return [
            _folded_if_dense(without_softmax(g) if on_logits else g, device, dtype) for g in graphs
        ]

    graphs = folded(shape[0] or 1)
    for rows in _OTHER_BATCH_SIZES:
        cause = ""
        try:
            others = folded(rows)
        except Unsupported as error:
            others, cause = [], f" ({error})"
        if not _are_equal(graphs, others):
            raise Unsupported(
                f"it is another function for a batch of {rows:,} than for one of "
                f"{shape[0] or 1:,}: it depends on the batch's size or on earlier calls{cause}"
            )
    return graphs


def _folded_if_dense(graph: Graph, device: torch.device, dtype: torch.dtype) -> Graph:
    check_weights(graph, device, dtype)
    # What is known of a root's argument, such as that it is a sum of squares, is lost in folding.
    if can_fold_whole(graph) and not any(isinstance(op, Sqrt) for op in graph.ops):
        with suppress(Unsupported):
            return fold(graph, device, dtype)
    return graph


def graph_for_any_batch(model: Model, row: Shape, dtype: torch.dtype) -> Graph:
    """Of one network on the CPU, not folded; or `Unsupported`.

    A batch of one may fail, as it does in the many models that call `squeeze()`.
    """
    found = []
    for rows in _OTHER_BATCH_SIZES[::-1]:
        with suppress(*[Unsupported] * (rows == 1)):
            found += [graphs_of(model, (rows, *row), torch.device("cpu"), dtype)]
    if len(found[0]) != 1:
        raise Unsupported("it is a Joint within a Joint")
    if not all(_are_equal(found[0], other) for other in found[1:]):
        raise Unsupported("it depends on the batch's size")
    return found[0][0]


def training_graph(module: nn.Module, row: Shape) -> Graph:
    """What one network does in training mode, to float32 rows on the CPU; or `Unsupported`.

    Its `Dropout` drops, and the `BatchNorm` of a layer takes the batch's statistics.
    """
    if not all(part.training for part in module.modules()):
        raise Unsupported("a part of it is in eval mode")
    if any(_has_unused_statistics(part) for part in module.modules()):
        raise Unsupported("its BatchNorm has statistics that it does not track")
    graphs = [_read_in_training(module, (rows, *row)) for rows in _OTHER_BATCH_SIZES[1:]]
    if not all(_are_equal(graphs[0], other) for other in graphs[1:]):
        raise Unsupported("it depends on the batch's size")
    return graphs[0]


def still_trains_as(module: nn.Module, graph: Graph) -> bool:
    """Whether the module does now what it did when `training_graph` gave `graph`."""
    with suppress(Unsupported):
        return _are_equal(graph, _read_in_training(module, (2, *graph.input_shape)))
    return False


def _read_in_training(module: nn.Module, shape: Shape) -> Graph:
    recording = Recording(shape, torch.device("cpu"), torch.float32, in_training=True)
    try:
        return recording.graph_to(readable(_read(module, recording.input())))
    except InputError as error:
        raise Unsupported(str(error)) from error


def _has_unused_statistics(module: nn.Module) -> bool:
    tracks = vars(module).get("track_running_stats", True)
    return not tracks and module._buffers.get("running_mean") is not None


def _are_equal(one: object, other: object) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        same_shape = one.shape == other.shape
        return one is other or (same_shape and torch.allclose(one, other, 0, 0, equal_nan=True))
    if is_dataclass(one) and type(one) is type(other):
        return all(_are_equal(getattr(one, f.name), getattr(other, f.name)) for f in fields(one))
    if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    return type(one) is type(other) and one == other


def _read(module: nn.Module, *inputs: Flow) -> Flow:
    """Records the module on its inputs, and returns its result."""
    kind = type(module)
    if kind is Smoothed:
        raise Unsupported("it adds noise; certify.smoothed_bound limits its mean over that")
    if not (is_standard := _is_standard(module)) and not is_untouched(module):
        raise Unsupported(f"its {kind.__name__} has a hook, or a method that was replaced")
    if is_standard and kind is nn.Sequential:
        for child in module._modules.values():
            assert child is not None
            inputs = (_read(child, *inputs),)
        return inputs[0]
    try:
        if is_standard and kind in OPS_BY_LAYER:
            op = OPS_BY_LAYER[kind].from_module(module)
            return _applied(op, inputs, module.__dict__.get("inplace", False))
        if is_standard and isinstance(module, OpModule):
            return _applied(module.op(), inputs)
        if is_standard and isinstance(module, GraphModule):
            values = [*inputs]
            for layer, own in zip(module.layers, module.inputs, strict=True):
                values.append(_read(layer, *(values[value] for value in own)))
            return values[-1]
        parts = list(module.modules())
        if all(is_untouched(part) and not is_opaque(part) for part in parts):
            return trace(module, parts, *inputs)
        raise Unsupported("it has a hook, compiled code or a parametrised weight")
    except Unsupported as error:
        cause = f"; {error}" if error.args else ""
        raise Unsupported(f"its {kind.__name__} is not supported here{cause}") from error


def _applied(op: Op, inputs: Sequence[Flow], is_in_place: bool = False) -> Traced:
    x, *others = (readable(each) for each in inputs)
    result = x.through(op, *others)
    return x.overwritten(result) if is_in_place else result


def is_opaque(module: nn.Module) -> bool:
    """Compiled code, whose operations a trace would not see, or a parametrised weight."""
    if isinstance(module, torch.jit.ScriptModule) or module._compiled_call_impl is not None:
        return True
    return "_orig_mod" in module._modules or "parametrizations" in module._modules


def _is_standard(module: nn.Module) -> bool:
    # The class of a TorchScript module raises when it is asked for its `forward`.
    kind = type(module)
    return kind in _FORWARDS and _FORWARDS[kind] is kind.forward and is_untouched(module)


def is_intercepted(device: torch.device) -> bool:
    """Whether a global hook or autocast would change what any module does."""
    # Another thread's attack on a plain callable must not change the path of this one.
    before = torch_module._global_forward_pre_hooks
    return bool(
        torch_module._global_forward_hooks
        or (before and any(type(hook) is not SwitchOnCall for hook in list(before.values())))
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
        or torch.is_autocast_enabled(device.type)
    )
