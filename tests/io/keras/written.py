"""Files in the layout of Keras 2, written without it."""

import json

import h5py
import numpy as np


def entry(kind, name, **config):
    return {"class_name": kind, "config": {"name": name, **config}}


def write(path, shape, layers, arrays=None, *, alone=False, backend="tensorflow"):
    """A Sequential, or with `alone` only its weights; it gives the description.

    `arrays` has each layer's weights by name. A tuple stands for zeros, which take no room.
    """
    first = entry("InputLayer", "input", batch_input_shape=[None, *shape])
    model = entry("Sequential", "model", layers=[first, *layers])
    with h5py.File(path, "w") as file:
        file.attrs.update(backend=backend, keras_version="2.2.4")
        if not alone:
            file.attrs["model_config"] = json.dumps(model)
        top = file if alone else file.create_group("model_weights")
        top.attrs["layer_names"] = np.array(list(arrays or ()), "S")
        for layer, own in (arrays or {}).items():
            group = top.create_group(layer)
            group.attrs["weight_names"] = np.array([f"{layer}/{name}:0" for name in own], "S")
            for name, array in own.items():
                given = {"shape": array, "dtype": "f"} if type(array) is tuple else {"data": array}
                group.create_dataset(f"{layer}/{name}:0", **given)
    return model


KERNELS = [np.random.default_rng(0).normal(size=shape).astype("f") for shape in [(4, 6), (6, 2)]]


def write_keras(path, middle=(), activation="elu", wiring=None):
    """Dense(6, activation), the layers in `middle`, then Dense(2) with no bias."""
    layers = [
        ("InputLayer", {"name": "in"}),
        ("Dense", {"name": "a", "units": 6, "activation": activation}),
        *middle,
        ("Dense", {"name": "b", "units": 2, "activation": "linear", "use_bias": False}),
    ]
    config = {"layers": [{"class_name": kind, "config": fields} for kind, fields in layers]}
    if wiring:
        for layer, source in zip(config["layers"][1:], wiring, strict=True):
            layer["inbound_nodes"] = [[[source, 0, 0, {}]]]
        config["output_layers"] = [["b", 0, 0]]
    with h5py.File(path, "w") as file:
        kind = "Functional" if wiring else "Sequential"
        file.attrs["model_config"] = json.dumps({"class_name": kind, "config": config})
        weights = {"a": {"kernel": KERNELS[0], "bias": np.ones(6)}, "b": {"kernel": KERNELS[1]}}
        for layer, arrays in weights.items():
            group = file.create_group(f"model_weights/{layer}")
            group.attrs["weight_names"] = np.array([f"{layer}/{n}:0" for n in arrays], dtype="S")
            for name, array in arrays.items():
                group[f"{layer}/{name}:0"] = array
    return path
