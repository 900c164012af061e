"""Weights beside their JSON; and what is refused, with its cause."""

import json

import numpy as np
import pytest
import torch

from advmimo import InputError
from advmimo.io import load_model
from tests.io.keras.models import LINE, randomised, save
from tests.io.keras.written import entry, write

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
X = torch.tensor([[1.0, -2.0]])
A, B = np.array([[1.0, 2], [3, 4]]), np.array([[0.0, 1], [5, -1]])


def dense(name, units=2):
    return entry("Dense", name, units=units, activation="linear", use_bias=False)


def pair(folder, weights="m.h5", described="m.json", names=("a", "b"), layers=None):
    arrays = {name: {"kernel": each} for name, each in zip(names, (A, B), strict=True)}
    model = write(folder / weights, (2,), layers or [dense("a"), dense("b")], arrays, alone=True)
    (folder / described).write_text(json.dumps(model))
    return folder / weights


@pytest.mark.parametrize(
    ("weights", "described"),
    [
        ("cnn.h5", "cnn.json"),
        ("cnn.v2.weights.h5", "cnn.v2.JSON"),
        ("cnn_weights.hdf5", "cnn_architecture.json"),
        ("weights.h5", "model.json"),
    ],
)
def test_either_file_of_a_pair_finds_the_other(tmp_path, weights, described):
    pair(tmp_path, "other.h5", "other.json", layers=[dense("a")])
    pair(tmp_path, weights, described)
    for name in (weights, described):
        assert load_model(tmp_path / name)(X).tolist() == (X.numpy() @ A @ B).tolist()


@pytest.mark.parametrize(
    ("names", "product"), [(("b", "c"), A @ B), (("z", "y"), A @ B), (("b", "a"), B @ A)]
)
def test_weights_go_by_their_order_unless_all_names_match(tmp_path, names, product):
    assert load_model(pair(tmp_path, names=names))(X).tolist() == (X.numpy() @ product).tolist()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_people_write_it(tmp_path, encoding):
    path, described = pair(tmp_path), tmp_path / "m.json"
    described.write_text(json.dumps(described.read_text()), encoding)
    assert load_model(path)(X).tolist() == (X.numpy() @ A @ B).tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"described": "else.json"}, r"no architecture, and there is no m\.json beside it"),
        ({"layers": [dense("a")]}, "not those of the JSON: they are of 2 layers, not 1"),
        ({"layers": [dense("a"), dense("b", 3)]}, r"not those of the JSON: .*'b'.*not \[2, 3\]"),
    ],
)
def test_a_pair_that_does_not_fit_is_named(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        load_model(pair(tmp_path, **options))


@pytest.mark.parametrize(
    ("text", "message"), [('{"loss": [1]}', "not the JSON of a Keras model"), ("{", "Expecting")]
)
def test_other_json_is_named(tmp_path, text, message):
    path = pair(tmp_path)
    (tmp_path / "m.json").write_text(text)
    with pytest.raises(InputError, match=rf"architecture in m\.json: {message}"):
        load_model(path)


def test_two_candidates_are_not_guessed_between(tmp_path):
    pair(tmp_path, "weights.h5", "model.json")
    with pytest.raises(InputError, match=r"unclear which of config\.json and model\.json"):
        load_model(pair(tmp_path, "weights.h5", "config.json"))


def test_weights_of_a_longer_model_are_refused(keras, tmp_path):
    layers = [keras.Input((2,)), keras.layers.Dense(2), keras.layers.Dense(2)]
    path = save(keras.Sequential(layers), tmp_path / "m.weights.h5")
    (tmp_path / "m.json").write_text(keras.Sequential(layers[:2]).to_json())
    with pytest.raises(InputError, match="no layer takes those in 'layers/dense_1/'"):
        load_model(path)


def test_an_inner_sequential_of_keras_2_0_has_no_name(tmp_path):
    inner = {"class_name": "Sequential", "config": [dense("b")]}
    write(tmp_path / "m.h5", (2,), [dense("a"), inner], {"a": {"kernel": A}, "s": {"kernel": B}})
    assert load_model(tmp_path / "m.h5")(X).tolist() == (X.numpy() @ A @ B).tolist()


def test_a_frozen_inner_model_with_renumbered_layers_is_not_matched_by_order(tmp_path):
    inner = entry("Sequential", "inner", layers=[dense("dense_1")])
    outer = entry("Sequential", "outer", layers=[inner, dense("dense_2")])

    def load(arrays):
        model = write(tmp_path / "m.h5", (2,), [outer], {"outer": arrays}, alone=True)
        (tmp_path / "m.json").write_text(json.dumps(model))
        return load_model(tmp_path / "m.h5")(X).tolist()

    assert load({"dense_9/kernel": A, "dense_10/kernel": B}) == (X.numpy() @ A @ B).tolist()
    assert load({"dense_2/kernel": B, "dense_1/kernel": A}) == (X.numpy() @ A @ B).tolist()
    with pytest.raises(InputError, match="frozen inner model"):
        load({"dense_10/kernel": B, "dense_9/kernel": A})


def test_theano_convolves(tmp_path):
    layer = entry("Conv1D", "c", filters=1, kernel_size=[3], padding="same", use_bias=False)
    kernel, x = np.array([1.0, 2, 4]), np.array([1.0, 0, -1, 3])
    path = tmp_path / "m.h5"
    write(path, (4, 1), [layer], {"c": {"kernel": kernel.reshape(3, 1, 1)}}, backend="theano")
    outputs = load_model(path)(torch.tensor(x).float().view(1, 4, 1))
    assert outputs.flatten().tolist() == np.convolve(x, kernel, "same").tolist()


def test_a_lambda_is_named_and_never_run(keras, tmp_path):
    mark = str(tmp_path / "ran")
    layer = keras.layers.Lambda(lambda x: (open(mark, "w").close(), x)[1], (2,), name="mine")  # noqa: PTH123
    path = save(keras.Sequential([keras.Input((2,)), layer]), tmp_path / "m.keras")
    with pytest.raises(InputError, match=r"'mine' \(Lambda\) is not supported, .* runs no code"):
        load_model(path)
    assert not (tmp_path / "ran").exists()


REFUSED = {
    "stateful=True": lambda k, ops, x: k.LSTM(2, stateful=True)(x),
    r"\(SimpleRNN\) is not": lambda k, ops, x: k.SimpleRNN(2)(x),
    r"\(Masking\) is not": lambda k, ops, x: k.Masking()(x),
    "rms_scaling=True": lambda k, ops, x: k.LayerNormalization(rms_scaling=True)(x),
    "called with attention_mask": lambda k, ops, x: k.MultiHeadAttention(1, 2)(
        x, x, attention_mask=k.Dense(9)(x)
    ),
    r"\(LSTM\) is called with training": lambda k, ops, x: k.LSTM(2, dropout=0.5)(x, training=True),
    r"\(Dropout\) is called with training": lambda k, ops, x: k.TimeDistributed(k.Dropout(0.5))(
        x, training=True
    ),
    "interpolation='bicubic'": lambda k, ops, x: k.UpSampling2D(interpolation="bicubic")(
        x[:, None]
    ),
    "activation 'sparsemax'": lambda k, ops, x: k.Activation("sparsemax")(x),
    r"\(Sin\) is not": lambda k, ops, x: ops.sin(x),
    "mixes rows": lambda k, ops, x: x / ops.mean(x),
    "indexes the batch's axis": lambda k, ops, x: x[1:, :],
    "moves the batch's axis": lambda k, ops, x: ops.transpose(x, (1, 0, 2)),
    "spans the batch's axis": lambda k, ops, x: x * np.ones((3, 9, 4), "f"),
    "casts to int32": lambda k, ops, x: ops.cast(x, "int32"),
    "with the argument initial": lambda k, ops, x: ops.max(x, 1, initial=0),
    "threshold=1": lambda k, ops, x: k.ReLU(threshold=1)(x),
    "output 1 in use": lambda k, ops, x: k.MultiHeadAttention(1, 2)(
        x, x, return_attention_scores=True
    )[1],
    "2 outputs": lambda k, ops, x: [x + 1, x * 2],
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_followed_is_named(keras, tmp_path, message):
    x = keras.Input(LINE, batch_size=3)
    model = keras.Model(x, REFUSED[message](keras.layers, keras.ops, x))
    with pytest.raises(InputError, match=message):
        load_model(save(model, tmp_path / "m.keras"))


def test_an_inner_model_that_is_called_for_training_is_refused(keras, tmp_path):
    start, x = keras.Input((2,)), keras.Input((2,))
    inner = keras.Model(start, keras.layers.Dropout(0.5, name="inside")(start))
    with pytest.raises(InputError, match=r"'inside' \(Dropout\) is called with training=True"):
        load_model(save(keras.Model(x, inner(x, training=True)), tmp_path / "m.keras"))


def test_inputs_that_are_not_one_fixed_row_are_named(keras, tmp_path):
    first, second, free = (
        keras.Input((2,), name="p"),
        keras.Input((2,), name="q"),
        keras.Input((None, 2)),
    )
    for model, message in [
        (keras.Model([first, second], first + second), r"2 inputs \(p, q\)"),
        (keras.Model(free, free * 2), r"input has the shape \(None, 2\)"),
    ]:
        with pytest.raises(InputError, match=message):
            load_model(save(model, tmp_path / "m.keras"))


def test_dense_layers_on_any_number_of_steps_take_one_as_a_row(keras, tmp_path):
    layers = keras.layers.Dense(3, "tanh"), keras.layers.Dense(4)
    model = keras.Sequential([keras.Input((None, 2)), *layers])
    found = load_model(save(model, tmp_path / "m.keras"))(X)
    torch.testing.assert_close(found, model(X[None])[0])


def test_the_remedy_for_several_inputs_works(keras, tmp_path):
    first, second, x = (keras.Input((n,), name=name) for n, name in ((2, "z"), (3, "a"), (5, "x")))
    inner = keras.Model({"z": first, "a": second}, keras.layers.Dense(3)(first) - second)
    model = keras.Model(x, inner({"z": x[:, :2], "a": x[:, 2:]}))
    rows = torch.from_numpy(randomised(model))
    torch.testing.assert_close(load_model(save(model, tmp_path / "m.keras"))(rows), model(rows))
