"""A conversion for each class of layer, a family a file. Importing a file registers its own."""

from advmimo.io.keras.layers import (  # noqa: F401
    attention,
    convolution,
    core,
    merging,
    normalisation,
    pooling,
    recurrent,
    reshaping,
    time_distributed,
)
