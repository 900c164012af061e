"""The conversion of each kind of node, a family to a file. Importing one registers its nodes."""

from advmimo.io.onnx.nodes import (  # noqa: F401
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
