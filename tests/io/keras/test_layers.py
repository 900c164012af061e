"""Each layer and option gives what Keras computes, and the loaded model trains and is stored."""

import functools
import zipfile
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from advmimo.graph.ops.layout import Permute
from advmimo.graph.storing import graph_of_layers
from advmimo.io import load_model, save_checkpoint
from tests.io.keras.models import FIRST, IMAGE, SAME, builders, randomised, save

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
NAMES = list(builders(MagicMock(), MagicMock()))
KERAS_2 = [Path(__file__).with_name(f"{name}.zip") for name in ("keras2", "tensorflow23")]


@functools.cache
def catalogue(keras, file):
    """Each format gets layers of its own."""
    return builders(keras, keras.ops)


def assert_gives(model, x, expected):
    expected = torch.as_tensor(expected).detach()
    torch.testing.assert_close(model(torch.as_tensor(x)), expected, rtol=1e-4, atol=2e-5)


def loaded(model, path):
    """Once it is seen to compute what the Keras model does, with new weights."""
    x = randomised(model)
    ours = load_model(save(model, path))
    assert_gives(ours, x, model(x))
    return ours, torch.from_numpy(x)


@pytest.mark.parametrize("name", NAMES)
def test_a_model_loads_trains_and_is_stored(keras, tmp_path, name):
    model = catalogue(keras, "m.keras")[name]()
    ours, x = loaded(model, tmp_path / "m.keras")
    save_checkpoint(tmp_path / "m.safetensors", ours)
    assert torch.equal(load_model(tmp_path / "m.safetensors")(x), ours(x))
    trainable = [each for each in ours.parameters() if each.requires_grad]
    assert bool(trainable) == bool(model.trainable_weights)
    if trainable:
        ours.train()(x).square().sum().backward()
        assert all(each.grad.isfinite().all() for each in trainable)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("file", ["m.h5", "m.weights.h5"])
def test_a_model_loads_from_the_other_formats(keras, tmp_path, name, file):
    loaded(catalogue(keras, file)[name](), tmp_path / file)


def keras_2_models():
    for path in KERAS_2:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.endswith((".h5", ".keras"))]
        yield from (pytest.param(path, name, id=name) for name in sorted(names))


@pytest.mark.parametrize(("path", "name"), [*keras_2_models()])
def test_files_of_keras_2(tmp_path, path, name):
    stem = name.split(".")[0].removesuffix("_weights")
    with zipfile.ZipFile(path) as archive:
        archive.extractall(tmp_path, [each for each in archive.namelist() if each.startswith(stem)])
    with np.load(tmp_path / f"{stem}.npz") as expected:
        assert_gives(load_model(tmp_path / name), expected["x"], expected["y"])


@pytest.mark.parametrize(
    "name",
    [
        *(f"modulation/{name}.h5" for name in ("vt_cnn2", "resnet", "cldnn")),
        *(f"csinet/channels_{order}.h5" for order in ("first", "last")),
    ],
)
def test_published_networks(reference_data, name):
    with np.load(reference_data / "networks/expected.npz") as expected:
        x, y = (torch.from_numpy(expected[f"{name}:{part}"]) for part in "xy")
    model = load_model(reference_data / "networks" / name)
    torch.testing.assert_close(model(x), y, rtol=0, atol=5e-5)


@pytest.mark.parametrize(("order", "count"), [({}, 1), (FIRST, 0)])
def test_a_classifier_moves_its_channels_at_most_once(keras, tmp_path, order, count):
    k, axis = keras.layers, 1 if order else -1
    x = keras.Input(IMAGE)
    channels = x.shape[axis]
    y = k.PReLU()(k.BatchNormalization(axis)(k.Conv2D(channels, 3, **SAME, **order)(x)))
    gate = k.Dense(channels, "sigmoid")(k.GlobalAveragePooling2D(**order)(y))
    y = x + y * k.Reshape((-1, 1, 1) if order else (1, 1, -1))(gate)
    y = k.MaxPooling2D(**order)(k.Concatenate(axis)([x, y]))
    y = k.Dense(3)(k.Dropout(0.5)(k.Flatten(**order)(y)))
    ours, _ = loaded(keras.Model(x, y), tmp_path / "m.keras")
    assert sum(isinstance(op, Permute) for op in graph_of_layers(ours).ops) == count


def test_a_step_of_training_is_that_of_keras(keras, tmp_path):
    k, x = keras.layers, keras.Input((8, 3))
    shared = k.Conv1D(3, 3, **SAME, activation="tanh")
    y = k.BatchNormalization(momentum=0.8)(shared(shared(x)))
    y = k.Dense(2)(k.Dense(3, trainable=False)(k.LSTM(3)(y)))
    model = keras.Model(x, y)
    ours, rows = loaded(model, tmp_path / "m.keras")
    for network, options in ((ours.train(), {}), (model, {"training": True})):
        network(rows, **options).square().sum().backward()
        torch.optim.SGD(network.parameters(), 0.1).step()
    # In its running variance torch divides by n - 1, and Keras by n.
    torch.testing.assert_close(ours.eval()(rows), model(rows), rtol=0, atol=1e-3)
    assert_gives(ours.train(), rows, model(rows, training=True))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_windows(keras, tmp_path, seed):
    rng, k = np.random.default_rng(seed), keras.layers

    def pair(most):
        return tuple(rng.integers(1, most + 1, 2).tolist())

    order = FIRST if seed % 2 else {}
    layers = [
        k.Conv2DTranspose(2, pair(5), pair(3), str(rng.choice(["same", "valid"])), **order),
        k.Conv2D(2, pair(5), pair(3), **SAME, **order),
        k.MaxPooling2D(pair(4), pair(3), **SAME, **order),
        k.AveragePooling2D(pair(4), pair(3), **SAME, **order),
    ]
    loaded(keras.Sequential([keras.Input((7, 8, 9)), *layers]), tmp_path / "m.keras")
