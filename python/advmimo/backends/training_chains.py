"""Reading a network for the training kernel, and noticing if it then changes."""

import operator
from itertools import chain, starmap
from typing import cast

from torch import Tensor, nn

from advmimo.backends.extensions import CPU
from advmimo.backends.training_layers import Kind, Layer, layers_of
from advmimo.graph.containment import is_self_contained
from advmimo.graph.folding import are_plain
from advmimo.graph.ops.base import Shape, Unsupported
from advmimo.graph.reading import still_trains_as, training_graph
from advmimo.models.isolation import is_untouched
from advmimo.models.joint import Joint, Separate

_TABLES = (
    *("_parameters", "_buffers", "_modules"),
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
)


class Chains:
    """The layers of a network, or of each network of a `Joint` or a `Separate`.

    Args:
        network: In training mode, with float32 weights on the CPU.
        row: The shape of one row of its input.
        activations: The names of those that the kernel has.

    Raises:
        Unsupported: If the kernel would not compute the same, or not every gradient.
    """

    def __init__(self, network: nn.Module, row: Shape, activations: tuple[str, ...]) -> None:
        is_stacked = type(network) in (Joint, Separate) and is_untouched(network)
        members = [*cast(nn.ModuleList, network)] if is_stacked else [network]
        self.row, self.has_own_inputs = row, type(network) is Separate
        if self.has_own_inputs and row[:1] != (len(members),):
            raise Unsupported("its input does not have a part for each network")
        graphs = [training_graph(each, row[self.has_own_inputs :]) for each in members]
        if len({graph.shape() for graph in graphs}) != 1:
            raise Unsupported("its networks differ in their outputs")
        self.output_row = (len(graphs),) * is_stacked + graphs[0].shape()
        self.networks = [layers_of(graph, activations) for graph in graphs]
        self.layers: list[Layer] = [*chain.from_iterable(self.networks)]
        self.trained = [tensor for layer in self.layers for tensor in layer.trained()]
        """In the kernel's order."""
        self.parameters: list[Tensor] = [p for p in network.parameters() if p.requires_grad]
        """The same, in the network's."""
        self.joins_rows = any(layer.kind is Kind.BATCH_NORM for layer in self.layers)
        self.drops = any(layer.dropout for layer in self.layers)
        self._tensors = [tensor for layer in self.layers for tensor in layer.tensors()]
        self._check_tensors(network)
        attributes = [vars(module) for module in network.modules()]
        self._tables = [*attributes, *(own[name] for own in attributes for name in _TABLES)]
        self._seen = self._held(), self._layouts()
        # A user's `forward` may read what no table shows: a global, a list, a configuration.
        pairs = zip(members, graphs, strict=True)
        self._traced = [(each, graph) for each, graph in pairs if not is_self_contained(each)]

    def is_current(self) -> bool:
        """Whether each module has the mode, options, hooks, layers, tensors and graph it had."""
        (held, layouts), now = self._seen, self._held()
        is_same = len(now) == len(held) and all(map(operator.is_, now, held))
        is_same = is_same and self._layouts() == layouts
        return is_same and all(starmap(still_trains_as, self._traced))

    def _held(self) -> list[object]:
        return [*chain.from_iterable(table.values() for table in self._tables if table)]

    def _layouts(self) -> list[object]:
        return [
            (each.requires_grad, each.dtype, each.is_cpu, each.shape, each.is_contiguous())
            for each in self._tensors
        ]

    def _check_tensors(self, network: nn.Module) -> None:
        tensors = set(self._tensors)
        if not are_plain(tensors, CPU) or not all(each.is_contiguous() for each in tensors):
            raise Unsupported("its weights are not contiguous float32 on the CPU")
        changing = [*self.trained, *(e.variance for e in self.layers if e.variance is not None)]
        if len(set(changing)) < len(changing):
            raise Unsupported("it uses a weight or a BatchNorm twice")
        literals = (each for layer in self.layers if layer.is_literal for each in layer.tensors())
        if not tensors <= {*network.parameters(), *network.buffers(), *literals}:
            raise Unsupported("it has a weight that is not its own")
        # Each use counts: a bias that is also added elsewhere has a gradient from there too.
        uses = sum(each.requires_grad for each in self._tensors)
        if not uses or uses != len(self.trained) or set(self.trained) != set(self.parameters):
            raise Unsupported("the weights that it trains are not those of its layers")
