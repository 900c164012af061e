"""A graph as a torch module, to run and to train."""

from torch import Tensor, nn

from advmimo.graph.core import Graph


class GraphModule(nn.Module):
    """A layer for each node, and the values that each reads."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.layers = nn.ModuleList(op.module() for op in graph.ops)
        self.inputs = [node.inputs for node in graph.nodes]

    def forward(self, x: Tensor) -> Tensor:
        values = [x]
        for layer, inputs in zip(self.layers, self.inputs, strict=True):
            values.append(layer(*(values[value] for value in inputs)))
        return values[-1]


def twin(graph: Graph) -> nn.Module:
    """In eval mode; a chain is a plain `nn.Sequential`. It shares the graph's parameters."""
    if graph.is_chain:
        return nn.Sequential(*(op.module() for op in graph.ops)).eval()
    return GraphModule(graph).eval()
