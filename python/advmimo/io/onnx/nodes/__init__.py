"""The conversion of each kind of node, a family to a file. Importing one registers its nodes."""

from advmimo.io.onnx.calls import CONVERSIONS
from advmimo.io.onnx.nodes import (
    activations,
    arithmetic,
    constants,
    indexing,
    layout,
    normalisation,
    products,
    recurrent,
    reductions,
    resizing,
    scikit,
    selection,
    windows,
)

__all__ = [
    "CONVERSIONS",
    "activations",
    "arithmetic",
    "constants",
    "indexing",
    "layout",
    "normalisation",
    "products",
    "recurrent",
    "reductions",
    "resizing",
    "scikit",
    "selection",
    "windows",
]
