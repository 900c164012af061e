"""A small dense network in a Keras 2 file, sound and damaged."""

import h5py
import numpy as np
import pytest
import torch

from advmimo import InputError
from advmimo.io import load_model
from tests.io.keras.written import KERNELS, write_keras


@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({}, lambda z: np.where(z > 0, z, np.expm1(z))),
        ({"wiring": ["in", "a"], "activation": "tanh"}, np.tanh),
        (
            {"activation": "linear", "middle": [("LeakyReLU", {"alpha": 0.3}), ("Dropout", {})]},
            lambda z: np.maximum(z, 0.3 * z),
        ),
        (
            {"activation": "linear", "middle": [("Activation", {"activation": "sigmoid"})]},
            lambda z: 1 / (1 + np.exp(-z)),
        ),
    ],
)
def test_keras_file_gives_its_function(tmp_path, options, activation):
    model, x = load_model(write_keras(tmp_path / "M.H5", **options)), torch.randn(9, 4)
    assert not model.training
    expected = activation(x.numpy() @ KERNELS[0] + 1) @ KERNELS[1]
    np.testing.assert_allclose(model(x).detach(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"middle": [("Lambda", {"name": "mine"})]}, r"'mine' \(Lambda\) is not supported"),
        ({"middle": [("ReLU", {"name": "jumps", "threshold": 1})]}, "'jumps'"),
        ({"activation": "sparsemax"}, "'sparsemax' of 'a' is not supported"),
        ({"activation": "LeakyReLU"}, "'LeakyReLU' of 'a' is not supported"),
        ({"wiring": ["b", "a"]}, "cycle"),
    ],
)
def test_what_keras_cannot_be_read_as_is_named(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        load_model(write_keras(tmp_path / "m.h5", **options))


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        (lambda file, name: None, "missing"),
        (lambda file, name: file.create_dataset(name, data=np.full((6, 2), np.nan)), "NaN"),
        (lambda file, name: file.create_dataset(name, data=np.ones((5, 2))), r"not \[6, 2\]"),
        (lambda file, name: file.create_dataset(name, (10**6, 10**6), "f"), "the limit is"),
        (lambda file, name: file.update({name: h5py.ExternalLink("other.h5", "w")}), "missing"),
        (
            lambda file, name: file.create_dataset(name, (6, 2), "f", external="other.bin"),
            "in other files",
        ),
        (lambda file, name: file.attrs.pop("model_config"), "holds no architecture"),
    ],
)
def test_bad_keras_weights_are_named(tmp_path, replace, message):
    path, name = write_keras(tmp_path / "m.h5"), "model_weights/b/b/kernel:0"
    with h5py.File(path, "a") as file:
        del file[name]
        replace(file, name)
    with pytest.raises(InputError, match=message):
        load_model(path)
