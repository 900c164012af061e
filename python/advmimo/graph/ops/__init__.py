"""The ops, a family to a file. Importing a family enters its ops in the registry of `base`."""

from advmimo.graph.ops import (
    activations,
    arithmetic,
    attention,
    convolution,
    dense,
    layout,
    normalisation,
    pooling,
    recurrent,
    resampling,
)

__all__ = [
    "activations",
    "arithmetic",
    "attention",
    "convolution",
    "dense",
    "layout",
    "normalisation",
    "pooling",
    "recurrent",
    "resampling",
]
