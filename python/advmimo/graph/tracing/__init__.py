"""Following a custom `forward` into a graph.

The module is called on a stand-in, and each torch function that it calls is either recorded or
ends the trace. `torch.fx` would do the same, but it patches `nn.Module` for every thread while it
runs, and leaves constants on the user's module. `purity` watches the Python between those calls.

Importing a family of functions enters their rules in the registry of `rules`.
"""

from advmimo.graph.tracing import arithmetic, layout, reductions, sequences

__all__ = ["arithmetic", "layout", "reductions", "sequences"]
