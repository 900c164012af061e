"""One network of a checkpoint: its graph, the state of the user's module, or both."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from advmimo.graph.capturing import probe_of, traced_graph, trains_alike
from advmimo.graph.core import Graph
from advmimo.graph.ops.base import Shape, Unsupported
from advmimo.graph.storing import describe, graph_of_layers, restore
from advmimo.graph.twin import twin
from advmimo.io.limits import within_limits
from advmimo.io.state_dicts import Factory
from advmimo.io.stored_modules import AnotherFunctionError, StoredModule
from advmimo.models.origin import keep_class

_TRAINS_OTHERWISE = "it trains otherwise than its graph"


class StoredNetwork(NamedTuple):
    graph: Graph | None
    module: StoredModule | None = None
    """None for standard layers, which the graph is all of."""

    @classmethod
    def of(cls, network: nn.Module, row: Shape | None) -> Self:
        """From a network on the CPU, and the shape of its input if that is known."""
        # A task's records may have another shape than its network takes.
        for shape in dict.fromkeys((row, None)):
            with suppress(Unsupported):
                return cls(graph_of_layers(network, shape))
        try:
            graph = traced_graph(network, row)
            row, lacks = graph.input_shape, None
            if not trains_alike(network, graph):
                lacks = _TRAINS_OTHERWISE
        except Unsupported as error:
            graph, lacks = None, str(error)
        return cls(graph, StoredModule.of(network, probe_of(network, row) if row else None, lacks))

    def describe(self, names: dict[Tensor, str], prefix: str) -> dict[str, Any]:
        entry = {} if self.graph is None else describe(self.graph, names, prefix)
        return entry | ({"module": self.module.describe(names, prefix)} if self.module else {})

    @classmethod
    def restore(cls, entry: Mapping[str, Any], tensors: MutableMapping[str, Tensor]) -> Self:
        module = StoredModule.restore(entry["module"], tensors) if "module" in entry else None
        if module and "nodes" not in entry:
            return cls(None, module)
        return cls(within_limits(restore(entry, tensors)), module)

    def tensors(self) -> set[Tensor]:
        ops = self.graph.ops if self.graph else []
        own = self.module.state.tensors.values() if self.module else []
        return {*own, *(tensor for op in ops for tensor in op.tensors().values())}

    def twin(self) -> nn.Module | None:
        network = self.graph and twin(self.graph)
        if network is not None and self.module and self.module.lacks:
            keep_class(network, self.module.name, stands_in=True)
        return network

    def built(
        self, given: Sequence[Factory], known: Sequence[Factory], place: int, shared: set[Tensor]
    ) -> nn.Module | None:
        """The user's module, if a factory makes it.

        The `known` factories, which the user did not name, are only for what the graph lacks.
        """
        if self.module is None:
            return None
        misfit = None
        for factories in given, known if self.module.lacks else ():
            try:
                if (network := self.module.built(factories, place, shared)) is not None:
                    return network
            except AnotherFunctionError as error:
                misfit = misfit or error
        if misfit and self.graph is None:
            raise misfit
        return None


def nodes_in(entry: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """All that name tensors in a network's entry."""
    yield from entry.get("nodes", ())
    if "module" in entry:
        yield from (entry["module"], *entry["module"]["before"], *entry["module"]["after"])
