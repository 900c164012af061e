"""Writing small ONNX files, and holding what is read from them against onnxruntime."""

import numpy as np
import pytest
import torch

from advmimo.io import load_model, save_checkpoint

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnx.parser")


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f")


def write(path, shape, body, opset=18, outputs="y", functions="", **stored):
    """`body` leads from x to y in ONNX's text format. A tuple is the shape of random weights."""
    imports = f'"" : {opset}, "ai.onnx.ml" : 1, "own" : 1'
    sizes = ",".join(map(str, shape))
    model = onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: [{imports}]> g (float[{sizes}] x) => (float[] y)"
        f"{{ {body} }} {functions}"
    )
    del model.graph.output[:]
    for name in outputs.split():
        model.graph.output.append(onnx.helper.make_tensor_value_info(name, 1, None))
    for name, given in stored.items():
        values = normal(*given) if isinstance(given, tuple) else np.asarray(given)
        if not isinstance(given, np.ndarray) and values.dtype.kind == "f":
            values = values.astype("f")
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, path)
    return path


def run_onnxruntime(path, rows=6, batch_axis=0):
    """Random rows, and the file's last output for them, a batch of its own size at a time."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options)
    (taken,) = session.get_inputs()
    row = list(taken.shape)
    size = 1 if batch_axis is None else row.pop(batch_axis)
    size = size if isinstance(size, int) else rows
    x = normal(rows, *row)

    def run(batch):
        given = batch[0, ...] if batch_axis is None else np.moveaxis(batch, 0, batch_axis)
        y = session.run(None, {taken.name: given.astype("d" if "double" in taken.type else "f")})[
            -1
        ]
        if isinstance(y, list):
            return np.array([list(scores.values()) for scores in y])
        return y[None] if batch_axis is None else np.moveaxis(y, batch_axis, 0)

    y = np.concatenate([run(batch) for batch in np.split(x, rows // size)])
    return torch.from_numpy(x if row else x[:, None]), torch.from_numpy(y).float()


def assert_matches(path, batch_axis=0):
    """Axes of length 1 are not compared. Gives the model and its inputs."""
    model, (x, expected) = load_model(path), run_onnxruntime(path, batch_axis=batch_axis)
    found = model(x).detach()
    if len(expected) != len(x):
        expected = expected.reshape(len(x), -1)
    torch.testing.assert_close(found.squeeze(), expected.squeeze(), rtol=2e-5, atol=2e-5)
    return model, x


def assert_trains_and_is_stored(model, x, folder):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    before = model(x).detach()
    (model.train()(x) * torch.from_numpy(normal(*before.shape))).mean().backward()
    assert all(each.grad is not None for each in model.parameters())
    optimiser.step()
    after = model.eval()(x)
    assert not torch.equal(after, before)
    save_checkpoint(folder / "m.safetensors", model)
    assert torch.equal(load_model(folder / "m.safetensors")(x), after)
