"""Files that Keras, ONNX and torch themselves wrote."""

import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from advmimo import InputError, attacks, backends
from advmimo.graph.weights import affine
from advmimo.io import load_model, save_checkpoint
from advmimo.objectives import SumAbove
from tests.support import batch_norm, mlp

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def assert_loads_as(path, x, expected, **options):
    model = load_model(path, **options)
    torch.testing.assert_close(
        model(x), torch.as_tensor(expected).detach().cpu(), rtol=1e-4, atol=1e-5
    )
    if backends.instruction_sets():
        result = attacks.fgsm(model, x, SumAbove(0.0), eps=0.0)
        assert result.kernel == "loop"
        torch.testing.assert_close(result.value, model(x).sum(1), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize("dense", [True, False])
def test_keras(keras, tmp_path, suffix, functional, dense):
    kinds, x = keras.layers, 100 + 30 * torch.randn(20, 4)
    adapted = kinds.Normalization()
    adapted.adapt(x.numpy())
    layers = [
        adapted,
        kinds.Dense(7, activation="elu"),
        kinds.BatchNormalization(),
        kinds.Dropout(0.5),
        kinds.Dense(6, use_bias=False, name="mine"),
        kinds.BatchNormalization(scale=False) if dense else kinds.LayerNormalization(),
        kinds.LeakyReLU(0.1),
        kinds.Rescaling(np.arange(6.0) if suffix == ".keras" else 2.0, -0.5),
        kinds.Dense(3, activation="leaky_relu"),
        kinds.Activation("tanh"),
        kinds.Normalization(mean=[1.0, 2, 3], variance=[4.0, 5, 6], invert=True),
    ]
    if functional:
        inputs = outputs = keras.Input((4,))
        for layer in layers:
            outputs = layer(outputs)
        model = keras.Model(inputs, outputs)
    else:
        model = keras.Sequential([keras.Input((4,)), *layers])
    for weight in [*layers[2].weights, *layers[5].weights]:
        weight.assign(0.5 + torch.rand(weight.shape))
    model.save(tmp_path / f"m{suffix}")
    assert_loads_as(tmp_path / f"m{suffix}", x, model(x))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.randn(4))
        self.body = nn.Sequential(
            *mlp(4, 300, 5),
            nn.LeakyReLU(0.2),
            batch_norm(5),
            nn.Dropout(),
            nn.Linear(5, 3, bias=False),
            nn.Sigmoid(),
        )

    def forward(self, x):
        return 1 - 3 * self.body((x.view(x.shape[0], -1) - self.mean) / 2)


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_from_torch_with_a_fixed_batch_size(tmp_path, dynamo):
    pytest.importorskip("onnxscript")
    model, x = Scaled().eval(), torch.randn(9, 4)
    torch.onnx.export(model, (x[:2],), tmp_path / "m.onnx", dynamo=dynamo, verbose=False)
    assert (tmp_path / "m.onnx.data").exists() == dynamo
    assert_loads_as(tmp_path / "m.onnx", x, model(x))


def test_onnx_transpose_reorders_the_features(tmp_path):
    pytest.importorskip("onnx")

    class Pairs(nn.Linear):
        def forward(self, x):
            return super().forward(x.view(-1, 2, 3).transpose(1, 2).flatten(1))

    model, x = Pairs(6, 2), torch.randn(9, 6)
    torch.onnx.export(model, (x[:2],), tmp_path / "m.onnx", dynamo=False)
    assert_loads_as(tmp_path / "m.onnx", x, model(x))


def matlab_style(onnx, middle="Elu"):
    """An image input with its mean removed, and fully connected layers as convolutions."""
    random = np.random.default_rng(0)
    shapes = {"mean": (1, 1, 4, 1), "w1": (6, 1, 4, 1), "b1": (6,), "w2": (2, 6, 1, 1)}
    stored = [
        onnx.numpy_helper.from_array(random.normal(size=s).astype("f"), n)
        for n, s in shapes.items()
    ]
    node, value = onnx.helper.make_node, onnx.helper.make_tensor_value_info
    nodes = [
        node("Sub", ["x", "mean"], ["a"]),
        node("Conv", ["a", "w1", "b1"], ["b"]),
        node(middle, ["b"], ["c"], name="middle"),
        node("Conv", ["c", "w2"], ["d"]),
        node("Flatten", ["d"], ["y"]),
    ]
    ends = [value("x", 1, ["n", 1, 4, 1])], [value("y", 1, ["n", 2])]
    return onnx.helper.make_model(onnx.helper.make_graph(nodes, "g", *ends, stored))


def test_onnx_in_matlabs_style_and_its_faults(tmp_path):
    onnx = pytest.importorskip("onnx")
    from onnx.reference import ReferenceEvaluator

    path, x, model = tmp_path / "m.onnx", torch.randn(9, 4), matlab_style(onnx)
    (expected,) = ReferenceEvaluator(model).run(None, {"x": x.view(9, 1, 4, 1).numpy()})
    onnx.save(model, path, save_as_external_data=True, location="m.data", size_threshold=0)
    assert_loads_as(path, x, expected)

    huge = matlab_style(onnx)
    huge.graph.initializer[1].dims[0] = 10**12
    for faulty, message in [
        (huge, "the limit is"),
        (matlab_style(onnx, "Sin"), r"'middle' \(Sin\) is not supported"),
    ]:
        path.write_bytes(faulty.SerializeToString())
        with pytest.raises(InputError, match=message):
            load_model(path)


def test_state_dicts_need_their_class_and_whole_models_are_refused(tmp_path):
    model, x = Scaled().eval(), torch.randn(9, 4)
    state = model.state_dict()
    torch.save(state, tmp_path / "a.pt")
    torch.save(
        {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state.items()}}, tmp_path / "b.pth"
    )
    safetensors.torch.save_file(state, tmp_path / "c.safetensors")
    for name in ("a.pt", "b.pth", "c.safetensors"):
        assert_loads_as(tmp_path / name, x, model(x), model_class=f"{__name__}:Scaled")
        with pytest.raises(InputError, match="--model-class"):
            load_model(tmp_path / name)
    torch.save(model, tmp_path / "whole.pt")
    for name, factory, message in [
        ("whole.pt", Scaled, r"torch.save\(torch.load\(FILE, weights_only=False\).state_dict"),
        ("a.pt", lambda: mlp(4, 3), "do not fit the model"),
        ("a.pt", "no_such_module:make", "cannot import"),
        ("a.pt", nn.Linear, "with no arguments"),
    ]:
        with pytest.raises(InputError, match=message):
            load_model(tmp_path / name, factory)


def test_converted_layers_can_be_stored(tmp_path):
    model, x = (
        nn.Sequential(affine([1.0, 2], 3.0).module(), nn.Linear(2, 4), nn.LayerNorm(4)),
        torch.randn(5, 2),
    )
    save_checkpoint(tmp_path / "m.safetensors", model)
    assert torch.equal(load_model(tmp_path / "m.safetensors")(x), model(x))


@pytest.mark.parametrize("name", ["m.keras", "m.pt"])
def test_zip_bomb_is_refused_unopened(tmp_path, name):
    with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("config.json", bytes(2**27 + 1))
    with pytest.raises(InputError, match="100 times its own size"):
        load_model(tmp_path / name)
