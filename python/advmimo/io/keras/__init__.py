"""Graphs from the files of Keras 2 and 3, without Keras, and without running code from them."""

from pathlib import Path

from torch import nn

from advmimo.graph.twin import twin
from advmimo.io.files import parsing
from advmimo.io.keras.building import build
from advmimo.io.keras.files import open_model
from advmimo.io.keras.weights import Blanks, FromFile


def load_keras(path: Path) -> nn.Module:
    """In float32 and in eval mode; its input and output have the Keras model's own layout.

    `path` is what `model.save()` wrote, or either file of `save_weights()` and `to_json()`.
    """
    with parsing(path, "Keras model"), open_model(path) as (model, store):
        # A rehearsal with no weights finds what each layer needs, and meets the limits first.
        blanks = Blanks()
        shape = model.input_shape() or store.input_shape(model)
        build(model, shape, blanks)
        return twin(build(model, shape, FromFile(store.find(model, blanks.needs))))
