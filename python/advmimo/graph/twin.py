"""A graph as a torch module, to run and to train."""

from torch import Tensor, nn

from advmimo.graph.core import Graph
from advmimo.graph.ops.base import Shape

_INPUT_SHAPE = "twin_input_shape"


class GraphModule(nn.Module):
    """A layer for each node, and the values that each reads."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.layers = nn.ModuleList(op.module() for op in graph.ops)
        self.inputs = [node.inputs for node in graph.nodes]
        self._last_readers = {value: at for at, own in enumerate(self.inputs) for value in own}

    def forward(self, x: Tensor) -> Tensor:
        values = {0: x}
        for at, (layer, inputs) in enumerate(zip(self.layers, self.inputs, strict=True)):
            x = layer(*(values[value] for value in inputs))
            # What no later layer reads is let go, so that a batch holds few values at once.
            values = {k: v for k, v in values.items() if self._last_readers.get(k, 0) > at}
            values = values | {at + 1: x}
        return x


def twin(graph: Graph) -> nn.Module:
    """In eval mode; a chain is a plain `nn.Sequential`. It shares the graph's parameters."""
    layers = nn.Sequential(*(op.module() for op in graph.ops)) if graph.is_chain else None
    model = GraphModule(graph) if layers is None else layers
    # On a chain's first layer, it outlasts slicing the chain and joining it to another.
    vars(layers[0] if layers else model)[_INPUT_SHAPE] = graph.input_shape
    return model.eval()


def twin_input_shape(model: nn.Module) -> Shape | None:
    """A row's shape in the graph of the first twin that is, or lies in, `model`."""
    shapes = (vars(part).get(_INPUT_SHAPE) for part in model.modules())
    return next((shape for shape in shapes if shape is not None), None)
