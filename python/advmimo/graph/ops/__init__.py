"""The ops, a family to a file. Importing a family enters its ops in the registry of `base`."""

from advmimo.graph.ops import activations, arithmetic, dense, layout, normalisation

__all__ = ["activations", "arithmetic", "dense", "layout", "normalisation"]
