"""What cannot be computed for each row alone, or exactly, is refused by name."""

import numpy as np
import pytest

from advmimo import InputError
from advmimo.io import load_model
from tests.io.onnx.support import assert_matches, onnx, write

CONSTANTS = {"zero": [0], "one": [1], "two": [2], "both": [0, 1], "w": (4, 4), "c": 0.5}
CONSTANTS["swapped"] = [[1], [0]]
ALONG = "along the batch's axis is not supported"


@pytest.mark.parametrize("batch", ["n", 4])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Softmax<axis=0>(x)", rf"'y' \(Softmax\) {ALONG}"),
        ("m = ReduceMean(x, zero) y = Sub(x, m)", rf"'m' \(ReduceMean\) {ALONG}"),
        ("t = Transpose(x) y = MatMul(x, t)", ALONG),
        ("y = LayerNormalization<axis=0>(x, c)", ALONG),
        ("y = Mul(x, w)", "with a constant"),
    ],
)
def test_rows_that_meet(tmp_path, batch, body, message):
    with pytest.raises(InputError, match=message):
        load_model(write(tmp_path / "m.onnx", (batch, 4), body, **CONSTANTS))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Slice(x, zero, two, zero)", ALONG),
        ("y = Gather(x, both)", ALONG),
        ("y = GatherND(x, swapped)", ALONG),
        ("y = Concat<axis=0>(x, x)", ALONG),
        ("s = Size(x) n = Cast<to=1>(s) y = Div(x, n)", "depends on the size of the batch"),
        ("y = Sin(x)", r"'y' \(Sin\) is not supported"),
        ("y = own.Relu(x)", r"'y' \(own.Relu\) is not supported"),
        ("y = Relu<added_later=1>(x)", "with added_later=1"),
        ("y = Pow(x, x)", "with a computed input 1"),
        ("g = Greater(x, c) y = Where(g, x, c)", r"\(Where\) on the result of Greater"),
        ("g = Greater(x, c) s = Softplus(x) y = Where(g, x, s)", "on the result of Greater"),
        ("g = Less(x, c) y = Cast<to=1>(g)", r"\(Cast\) on the result of Less"),
        ("y = MatMul(w, w)", "not numbers that are computed from its input"),
        ("h = Relu(y) y = Add(x, h)", "has a cycle"),
        ("y = Add(x, lost)", "nothing in the graph gives the value 'lost'"),
        ("y = Gather<axis=2>(x, one)", r"with the axes \[2\] of 2"),
        ("f = Sub(c, c) n = Div(c, f) y = Mul(x, n)", "NaN or infinity"),
    ],
)
def test_nodes_and_wiring(tmp_path, body, message):
    with pytest.raises(InputError, match=message):
        load_model(write(tmp_path / "m.onnx", ("n", 4), body, **CONSTANTS))


def test_ends(tmp_path):
    path = tmp_path / "m.onnx"
    with pytest.raises(InputError, match=r"shape \['\?', 2, '\?'\]; export it with a fixed length"):
        load_model(write(path, ("n", 2, "time"), "y = Relu(x)"))
    with pytest.raises(InputError, match="must have one output, and has 'h', 'y'"):
        load_model(write(path, ("n", 2), "h = Relu(x) y = Tanh(h)", outputs="h y"))


def test_a_data_file_is_whole_and_in_the_models_folder(tmp_path):
    path, data = tmp_path / "inner/m.onnx", tmp_path / "inner/m.data"
    path.parent.mkdir()
    model = onnx.load(write(path, ("n", 4), "h = MatMul(x, w) y = Add(h, b)", w=(4, 3), b=(3,)))
    onnx.save(model, path, save_as_external_data=True, location=data.name, size_threshold=0)
    assert_matches(path)
    content = data.read_bytes()
    data.write_bytes(content[:-1])
    with pytest.raises(InputError, match=r"'m\.data' is too short"):
        load_model(path)
    data.unlink()
    with pytest.raises(InputError, match=r"m\.data: no such file"):
        load_model(path)
    (outside := tmp_path / "m.data").write_bytes(content)
    data.symlink_to(outside)
    for location in ("m.data", "../m.data", str(outside)):
        for tensor in model.graph.initializer:
            tensor.external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(InputError, match="outside the model's folder"):
            load_model(path)


@pytest.mark.slow
def test_a_damaged_file_is_read_or_refused(tmp_path):
    body = "c = Conv<pads=[1,0]>(x, w) p = MaxPool<kernel_shape=[2]>(c) y = Reshape(p, s)"
    path = write(tmp_path / "m.onnx", ("n", 1, 5), body, w=(1, 1, 2), s=[-1, 4])
    content, random = path.read_bytes(), np.random.default_rng(0)
    refusals = 0
    for place in range(len(content)):
        path.write_bytes(content[:place] + random.bytes(1) + content[place + 1 :])
        try:
            load_model(path)
        except InputError:
            refusals += 1
    assert len(content) / 2 < refusals < len(content)
