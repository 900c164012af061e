"""The graph that a checkpoint holds of a network, and whether it also trains as that does."""

from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.graph.core import Graph, Node
from advmimo.graph.ops.base import Op, Shape, Unsupported
from advmimo.graph.reading import graph_for_any_batch
from advmimo.graph.twin import twin
from advmimo.graph.weights import parameter
from advmimo.models.state import copied
from advmimo.models.widths import input_width
from advmimo.runtime.seeding import global_generators_at, stream

_CPU = torch.device("cpu")
_PROBED_ROWS = 8
NO_SHAPE = "it was saved with no input_shape"


class Probe(NamedTuple):
    """What a network gives for some random rows, by which its function is known again."""

    inputs: Tensor
    outputs: Tensor

    def fits(self, network: nn.Module) -> bool:
        """To within another machine's rounding, which may flip a choice in a row or two."""
        outputs = _outputs(network, self.inputs)
        if outputs is None or outputs.shape != self.outputs.shape:
            return False
        slack = 1e-3 * float(self.outputs.abs().nan_to_num(0, 0).max())
        close = torch.isclose(outputs.to(self.outputs), self.outputs, 0, slack, equal_nan=True)
        return bool(close.reshape(len(close), -1).all(1).double().mean() >= 0.75)


def probe_of(network: nn.Module, row: Shape) -> Probe | None:
    """None if the network, which is on the CPU, takes no such rows or is random in eval mode."""
    inputs = torch.randn(_PROBED_ROWS, *row, generator=stream(0, "probe"), dtype=torch.float32)
    inputs = inputs.to(next(network.parameters(), inputs).real.dtype)
    outputs = _outputs(network, inputs, seed=1)
    probe = None if outputs is None else Probe(inputs, outputs)
    return probe if probe and probe.fits(network) else None


def traced_graph(network: nn.Module, row: Shape | None) -> Graph:
    """Of a network on the CPU, in eval mode; or `Unsupported`, with the reason.

    With no `row`, it is as wide as the first dense layer, unless other rows tell the two apart.
    """
    guessed, unknown = row is None, Unsupported(NO_SHAPE)
    probe = probe_of(network, row := row or (input_width(network) or 1,))
    if probe is None:
        raise unknown if guessed else Unsupported(f"it is random, or fails on rows of {list(row)}")
    made: dict[object, Tensor] = {}
    try:
        graph = graph_for_any_batch(network, row, probe.inputs.dtype)
        nodes = [Node(_owning(node.op, made), node.inputs, node.shape) for node in graph.nodes]
        module = twin(graph := Graph(graph.input_shape, nodes))
    except InputError as error:
        raise Unsupported(str(error)) from error
    if not probe.fits(module):
        raise Unsupported("its graph gives other outputs")
    for other in ((3, *row), (*row, 3), (row[0] + 3,)) if guessed else ():
        if (found := probe_of(network, other)) and not found.fits(module):
            raise unknown
    return graph


def trains_alike(network: nn.Module, graph: Graph) -> bool:
    """Whether one step of training changes the network and the graph's twin in the same way.

    A trace sees eval mode, and weights as they are used. So it misses what runs in training alone,
    and a weight that is derived from another.
    """
    probe = probe_of(network, graph.input_shape)
    with suppress(Exception):
        assert probe is not None
        one, other = (_after_a_step(each, probe) for each in (network, twin(graph)))
        slack = 0.02 * (one - probe.outputs).abs().max() + 1e-5 * probe.outputs.abs().max()
        return torch.allclose(one, other, 0, float(slack))
    return False


def _owning(op: Op, made: dict[object, Tensor]) -> Op:
    """With a parameter for each tensor that came from one, and a frozen one for a constant."""
    needed, changes = dict(op.module().named_parameters()), {}
    for name, tensor in op.tensors().items():
        if not isinstance(tensor, nn.Parameter) and (tensor.requires_grad or name in needed):
            # Each `weight.T` is another object, and the same weight.
            view = tensor.data_ptr(), tensor.shape, tensor.stride()
            changes[name] = made.setdefault(view, parameter(tensor, tensor.requires_grad))
    return op.from_parts(op.tensors() | changes, op.arguments()) if changes else op


def _after_a_step(network: nn.Module, probe: Probe) -> Tensor:
    with torch.inference_mode(False), torch.enable_grad(), global_generators_at(0, _CPU):
        network = copied(network).train()
        network.zero_grad()
        outputs = network(probe.inputs.clone())
        direction = torch.randn(outputs.shape, generator=stream(0, "direction"))
        if outputs.requires_grad:
            (outputs * direction).sum().backward()
            nn.utils.clip_grad_norm_(network.parameters(), 0.1)
            torch.optim.SGD(network.parameters(), 1.0).step()
        after: Tensor = network.eval()(probe.inputs.clone()).detach()
    return after


@torch.no_grad()
def _outputs(network: nn.Module, inputs: Tensor, seed: int = 0) -> Tensor | None:
    """Of a copy, since a forward may leave something behind."""
    with suppress(Exception), global_generators_at(seed, _CPU):
        outputs: Tensor = copied(network).eval()(inputs.clone())
        if len(outputs) == len(inputs) and outputs.numel():
            return outputs.clone()
    return None
