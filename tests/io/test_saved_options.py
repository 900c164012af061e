"""Every option in a model file is followed or refused by name, and sound files are not refused."""

import json
import zipfile

import h5py
import numpy as np
import pytest
import torch
from torch import nn

from advmimo import InputError
from advmimo.io import load_model
from advmimo.io.matlab import read_mat
from advmimo.io.models import read_model
from tests.io.keras.written import KERNELS, write_keras
from tests.support import BOUNDED, batch_norm, mlp
from tests.tasks.test_user_data import write_v73

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
X = torch.randn(9, 4, generator=torch.Generator().manual_seed(0))
WEIGHT = np.arange(-4, 4, dtype="f").reshape(4, 2) / 8


@pytest.fixture
def onnx():
    return pytest.importorskip("onnx")


@pytest.fixture(params=["m.h5", "m.keras"])
def keras_path(request, tmp_path):
    return tmp_path / request.param


def save_chain(keras, path, layer, shape=(4,), **call):
    inputs = keras.Input(shape)
    model = keras.Model(inputs, keras.layers.Dense(2)(layer(inputs, **call)))
    model.save(path)
    return model


def assert_same(model, expected, x=X):
    torch.testing.assert_close(model(x), torch.as_tensor(expected).detach(), rtol=1e-5, atol=1e-5)


def test_keras_layers_called_for_training_are_refused_by_name(keras, keras_path):
    kinds = keras.layers
    for layer in (kinds.Dropout(0.5), kinds.GaussianNoise(0.1), kinds.BatchNormalization()):
        save_chain(keras, keras_path, layer, training=True)
        with pytest.raises(InputError, match=f"'{layer.name}' .* called with training=True"):
            load_model(keras_path)
    for layer, training in [
        (kinds.Dropout(0.5), False),
        (kinds.Dropout(0.0), True),
        (kinds.Dense(4), True),
    ]:
        model = save_chain(keras, keras_path, layer, training=training)
        assert_same(load_model(keras_path), model(X))


@pytest.mark.parametrize("nested", [False, True])
def test_keras_2_stores_training_in_the_wiring(tmp_path, nested):
    middle = [("Dropout", {"name": "mc", "rate": 0.5})]
    path = write_keras(tmp_path / "m.h5", middle, wiring=["in", "a", "mc"])
    load_model(path)
    with h5py.File(path, "a") as file:
        model, link = json.loads(file.attrs["model_config"]), ["a", 0, 0, {"training": True}]
        model["config"]["layers"][2]["inbound_nodes"] = [[link] if nested else link]
        file.attrs["model_config"] = json.dumps(model)
    with pytest.raises(InputError, match=r"'mc' \(Dropout\) is called with training=True"):
        load_model(path)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("ELU", {"alpha": 1.0, "added_in_keras_9": 2}, "added_in_keras_9=2"),
        ("ReLU", {"max_value": 0}, "max_value=0"),
        ("ReLU", {"threshold": 0.5}, "threshold=0.5"),
        ("Activation", {"activation": "linear", "dtype": "int32"}, "dtype='int32'"),
    ],
)
def test_keras_options_that_are_not_followed_are_named(tmp_path, kind, options, message):
    with pytest.raises(InputError, match=f"'odd' .* with {message} is not supported"):
        load_model(write_keras(tmp_path / "m.h5", [(kind, {"name": "odd", **options})]))


def test_keras_lookalikes_are_refused(keras, tmp_path):
    class Dense(keras.layers.Dense):
        def call(self, x):
            return -super().call(x)

    path = tmp_path / "m.keras"
    save_chain(keras, path, Dense(4))
    with pytest.raises(InputError, match="a class of your own"):
        load_model(path)


def test_keras_activation_layers_and_frozen_weights(keras, keras_path):
    dense = keras.layers.Dense(4, activation=keras.layers.LeakyReLU(0.4))
    norm = keras.layers.BatchNormalization()
    model = keras.Sequential([keras.Input((4,)), dense, norm])
    for weight in norm.weights:
        weight.assign(0.5 + torch.rand(4))
    norm.gamma.trainable = False
    model.save(keras_path)
    assert_same(load_model(keras_path), model(X))


@pytest.mark.parametrize("kind", BOUNDED, ids=lambda kind: kind.name)
def test_every_registered_activation_is_read_as_keras_computes_it(keras, tmp_path, kind):
    for name in {kind.name, *kind.aliases} - {
        "identity",
        "gelu_tanh",
        "hard_sigmoid",
        "abs",
        "erf",
    }:
        hidden = keras.activations.get(name)(X @ torch.from_numpy(KERNELS[0]) + 1)
        model = load_model(write_keras(tmp_path / "m.h5", activation=name))
        assert_same(model, hidden @ torch.from_numpy(KERNELS[1]))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "mixed_bfloat16", "float64"])
def test_keras_weights_of_any_width_load(keras, keras_path, dtype):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, dtype=dtype)])
    model.layers[0].kernel.assign(WEIGHT)
    model.save(keras_path)
    assert_same(load_model(keras_path), X.numpy() @ WEIGHT)


@pytest.mark.parametrize("top", ["layers\\", "_layer_checkpoint_dependencies/"])
def test_keras_2_archives(tmp_path, top):
    with h5py.File(tmp_path / "w.h5", "w") as file:
        file[f"{top}dense/vars/0"] = WEIGHT
    config = {"name": "d", "units": 2, "activation": "linear", "use_bias": False}
    model = {"class_name": "Sequential", "config": [{"class_name": "Dense", "config": config}]}
    with zipfile.ZipFile(tmp_path / "m.keras", "w") as archive:
        archive.writestr("config.json", json.dumps(model))
        archive.write(tmp_path / "w.h5", "model.weights.h5")
    assert_same(load_model(tmp_path / "m.keras"), X.numpy() @ WEIGHT)


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("name", ["m.h5", "hdf5_inside.keras"])
def test_a_file_that_is_open_in_h5py_loads(tmp_path, mode, name):
    expected = load_model(write_keras(tmp_path / "clean.h5"))(X)
    write_v73(tmp_path / "d.mat", {"w": WEIGHT})
    with h5py.File(write_keras(tmp_path / name), mode), h5py.File(tmp_path / "d.mat", mode):
        assert_same(load_model(tmp_path / name), expected)
        np.testing.assert_array_equal(read_mat(tmp_path / "d.mat")["w"], WEIGHT)


def test_edits_in_an_open_file_are_read(tmp_path):
    with h5py.File(write_keras(tmp_path / "m.h5"), "r+") as file:
        del file["model_weights/b/b/kernel:0"]
        file["model_weights/b/b/kernel:0"] = np.zeros((6, 2))
        assert_same(load_model(tmp_path / "m.h5"), torch.zeros(9, 2))


def save_graph(onnx, path, nodes, constants, shape=("n", 4), dtype=1):
    """From `x` through `nodes` to `h`, and then times `w`."""
    helper = onnx.helper
    stored = [onnx.numpy_helper.from_array(v, k) for k, v in ({"w": WEIGHT} | constants).items()]
    nodes = [helper.make_node(*node[:3], name="odd", **dict(*node[3:])) for node in nodes]
    nodes += [helper.make_node("MatMul", ["h", "w"], ["y"])]
    ends = [helper.make_tensor_value_info(n, dtype, s) for n, s in (("x", shape), ("y", None))]
    onnx.save(helper.make_model(helper.make_graph(nodes, "g", ends[:1], ends[1:], stored)), path)
    return path


NORM = ["x", "c", "c", "c", "c"]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (("Dropout", ["x", "", "on"], ["h"]), "is in training mode"),
        (("Dropout", ["x"], ["h"], {"is_test": 0}), "is in training mode"),
        (("BatchNormalization", NORM, ["h"], {"training_mode": 1}), "is in training mode"),
        (("BatchNormalization", NORM, ["h", "mean", "variance"]), "is in training mode"),
        (("Dropout", ["x"], ["kept", "h"]), "for its output 'h'"),
        (("Add", ["x", "c"], ["h"], {"broadcast": 1, "axis": 0}), "with axis=0"),
        (("Mul", ["x", "column"], ["h"]), r"with a constant of shape \[4, 1\]"),
        (("Cast", ["x"], ["h"], {"to": 6}), "is not supported"),
    ],
)
def test_onnx_options_that_are_not_followed_are_named(onnx, tmp_path, node, message):
    constants = {"on": np.array(True), "c": np.ones(4, "f"), "column": np.ones((4, 1), "f")}
    with pytest.raises(InputError, match=rf"'odd' \({node[0]}\) {message}"):
        load_model(save_graph(onnx, tmp_path / "m.onnx", [node], constants))


def test_onnx_weights_of_16_bits_load_and_integer_inputs_do_not(onnx, tmp_path):
    path, copy = tmp_path / "m.onnx", [("Dropout", ["x", "", "off"], ["h"])]
    for number in (onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT16):
        narrow = WEIGHT.astype(onnx.helper.tensor_dtype_to_np_dtype(number))
        save_graph(onnx, path, copy, {"w": narrow, "off": np.array(False)}, dtype=number)
        assert_same(load_model(path), X.numpy() @ WEIGHT)
        widened = [("Cast", ["c"], ["wide"], {"to": 1}), ("Mul", ["x", "wide"], ["h"])]
        save_graph(onnx, path, widened, {"c": narrow[:, 0]})
        assert_same(load_model(path), X.numpy() * WEIGHT[:, 0] @ WEIGHT)
    with pytest.raises(InputError, match="input of type INT32"):
        load_model(save_graph(onnx, path, copy, {}, dtype=onnx.TensorProto.INT32))


class Channels(nn.Module):
    """Normalises 2 channels of 2 values, and swaps the axes."""

    def __init__(self):
        super().__init__()
        self.norm, self.body = batch_norm(2), mlp(4, 5, 3)
        self.register_buffer("gains", torch.tensor([[2.0], [3.0]]))

    def forward(self, x):
        x = self.norm(x.view(-1, 2, 2)) * self.gains
        return self.body(x.transpose(1, 2).flatten(1))


def test_onnx_exports_of_torch(onnx, tmp_path):
    path = tmp_path / "m.onnx"
    for model, example in ((Channels().eval(), X[:2]), (mlp(4, 5, 3), X[0])):
        torch.onnx.export(model, (example,), path, dynamo=False)
        assert_same(load_model(path), model(X))
    model, mode = nn.Sequential(nn.Linear(4, 2), nn.Dropout()), torch.onnx.TrainingMode.TRAINING
    torch.onnx.export(model, (X,), path, dynamo=False, training=mode, do_constant_folding=False)
    with pytest.raises(InputError, match="training mode"):
        load_model(path)


@pytest.mark.parametrize("name", ["weights", "best.pth.tar"])
@pytest.mark.parametrize("prefix", ["", "model.", "_orig_mod.module."])
def test_state_dicts_under_any_name_prefix_and_width(tmp_path, name, prefix):
    def make():
        return nn.ModuleDict({"module": mlp(4, 3)})

    state = make().bfloat16().state_dict()
    torch.save({prefix + key: value for key, value in state.items()}, tmp_path / name)
    loaded = load_model(tmp_path / name, make).state_dict()
    torch.testing.assert_close(loaded, state, rtol=0, atol=0, check_dtype=False)


def test_a_task_gets_a_model_that_takes_float32(tmp_path):
    class Casts(nn.Linear):
        def forward(self, x):
            return super().forward(x.double())

    model, path = nn.Linear(4, 2), tmp_path / "m.pt"
    torch.save(model.state_dict(), path)
    assert_same(read_model(path, lambda: nn.Linear(4, 2).double()).model, model(X))
    assert_same(read_model(path, lambda: Casts(4, 2).double()).model, model(X).double())
    assert load_model(path, lambda: nn.Linear(4, 2).double()).weight.dtype == torch.float64


def test_readers_do_not_follow_torchs_default_dtype(onnx, tmp_path):
    model, paths = Channels().eval(), [tmp_path / name for name in ("m.onnx", "m.pt", "m.h5")]
    torch.onnx.export(model, (X[:2],), paths[0], dynamo=False)
    torch.save(model.state_dict(), paths[1])
    write_keras(paths[2], [("Rescaling", {"scale": 0.1, "offset": 1})])
    expected = [load_model(path, Channels)(X) for path in paths]
    torch.set_default_dtype(torch.float64)
    try:
        for path, outputs in zip(paths, expected, strict=True):
            assert torch.equal(read_model(path, Channels).model(X), outputs)
    finally:
        torch.set_default_dtype(torch.float32)
