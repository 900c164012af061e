"""A file past the limits is refused within a second, with little memory."""

import json
import sys

import h5py
import numpy as np
import pytest
import safetensors.torch

from tests.io.onnx.support import onnx, write
from tests.io.support import load_under_cap

BIG = 10**5
ACTIVATIONS, FOLDED = "activations for each row; the limit", "constants fold to"


def onnx_files(folder):
    image, square = ("n", 1, 4, 4), {"s": [BIG, BIG]}
    use = "r = ReduceSum(c) y = Add(x, r)"
    doubling = " ".join(f"v{i + 1} = Concat<axis=1>(v{i}, v{i})" for i in range(60))
    many = " ".join(f"v{i + 1} = Neg(v{i})" for i in range(5000))
    ramps = "a = Range(z, n, o) b = Reshape(a, t)"
    ramp = {"z": 0.0, "n": float(BIG), "o": 1.0, "t": [-1, 1]}
    functions = " ".join(
        f'<domain: "own", opset_import: ["own" : 1]> F{i} (a) => (c) '
        f"{{ b = own.F{i + 1}(a) c = own.F{i + 1}(b) }}"
        for i in range(40)
    )
    cases = [
        (ACTIVATIONS, ("n", BIG, BIG), "y = Relu(x)", {}),
        (ACTIVATIONS, image, "y = Expand(x, s)", {"s": [BIG, BIG, 1, 1, 1, 1]}),
        (ACTIVATIONS, image, "y = Pad(x, p)", {"p": [0, 0, BIG, BIG] * 2}),
        (ACTIVATIONS, image, 'y = Resize(x, "", s)', {"s": [1.0, 1, BIG / 4, BIG / 4]}),
        (ACTIVATIONS, image, f"y = ConvTranspose<strides={[BIG] * 2}>(x, w)", {"w": (1, 1, 1, 1)}),
        (
            ACTIVATIONS,
            image,
            f"y = Conv<pads={[BIG] * 4}, strides={[BIG] * 2}>(x, w)",
            {"w": (1, 1, 1, 1)},
        ),
        (ACTIVATIONS, ("n", BIG, 1), "t = Transpose<perm=[0,2,1]>(x) y = MatMul(x, t)", {}),
        (ACTIVATIONS, image, f"v0 = Relu(x) {doubling} y = Relu(v60)", {}),
        (FOLDED, image, f"c = ConstantOfShape(s) {use}", square),
        (FOLDED, image, f"c = Expand(w, s) {use}", square | {"w": 1.0}),
        (FOLDED, image, f"c = Tile(w, s) {use}", square | {"w": (1, 1)}),
        (FOLDED, image, f"c = Pad(w, p) {use}", {"w": (1, 1), "p": [BIG] * 4}),
        (FOLDED, image, f"c = Range(z, n, o) {use}", ramp | {"n": 1e12}),
        (FOLDED, image, f"{ramps} c = Add(a, b) {use}", ramp),
        (FOLDED, image, f"{ramps} u = Transpose(b) c = MatMul(b, u) {use}", ramp),
        (FOLDED, image, f"v0 = Neg(w) {doubling} c = Neg(v60) {use}", {"w": (1, 1)}),
        (FOLDED, image, f"v0 = ConstantOfShape(s) {many} c = Neg(v5000) {use}", {"s": [2**22]}),
        (FOLDED, image, 'y = Pad<mode="edge">(x, p)', {"p": [0, 0, 0, 10**7] * 2}),
        (FOLDED, image, f"u = Transpose(e) c = MatMul(e, u) {use}", {"e": (BIG, 0)}),
        ("layers; the limit", image, "y = own.F0(x)", {"functions": functions}),
    ]
    for index, (message, shape, body, stored) in enumerate(cases):
        yield message, write(folder / f"{index}.onnx", shape, body, **stored)
    declared = onnx.load(write(folder / "declared.onnx", image, "y = Mul(x, w)", w=(1,)))
    declared.graph.initializer[0].dims[0] = BIG**2
    onnx.save(declared, folder / "declared.onnx")
    yield "parameters; the limit", folder / "declared.onnx"
    # A photograph's worth of activations is no reason to refuse.
    photo = ("n", 3, 1024, 1024)
    yield "loaded", write(folder / "photo.onnx", photo, "y = Conv(x, w)", w=(64, 3, 1, 1))


def checkpoints(folder):
    for index, (shape, op, arguments) in enumerate(
        [
            ([BIG, BIG], "relu", {}),
            ([4, 4], "pad", {"sides": [BIG] * 4}),
            ([1, 4, 4], "upsample", {"size": [BIG, BIG]}),
            ([BIG, 1], "attention", {}),
        ]
    ):
        node = {"op": op, "inputs": [0], "arguments": arguments, "tensors": {}, "trainable": {}}
        header = {"format": "checkpoint", "format_version": 2, "joint": False, "info": {}}
        header |= {"networks": [{"input_shape": shape, "nodes": [node]}], "copies": {}}
        path = folder / f"{index}.safetensors"
        safetensors.torch.save_file({}, path, {"advmimo": json.dumps(header)})
        yield ACTIVATIONS, path
    count, path = 2**28 + 1, folder / "large.safetensors"
    text = json.dumps({"w": {"dtype": "F32", "shape": [count], "data_offsets": [0, 4 * count]}})
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text.encode())
        file.truncate(file.tell() + 4 * count)
    yield "parameters; the limit", path


def keras_files(folder):
    for index, (shape, kind, options) in enumerate(
        [
            ([BIG, BIG], "Activation", {"activation": "relu"}),
            ([4, 4, 1], "UpSampling2D", {"size": [BIG, BIG]}),
            ([4, 4, 1], "ZeroPadding2D", {"padding": [[BIG, BIG], [BIG, BIG]]}),
            ([BIG], "RepeatVector", {"n": BIG}),
        ]
    ):
        config = {"name": "a", "batch_input_shape": [None, *shape], **options}
        model = {"class_name": "Sequential", "config": [{"class_name": kind, "config": config}]}
        with h5py.File(folder / f"{index}.h5", "w") as file:
            file.attrs["model_config"] = json.dumps(model)
            file.create_group("model_weights/a").attrs["weight_names"] = np.array([], "S")
        yield ACTIVATIONS, folder / f"{index}.h5"


def refusals(folder):
    """For each file: what its error should say, what it said, and the seconds, for `bench`."""
    makers = onnx_files, checkpoints, keras_files
    messages, paths = zip(*(case for make in makers for case in make(folder)), strict=True)
    results = zip(messages, load_under_cap(paths, "h5py, onnx", 2**29), strict=True)
    return [(wanted, *found) for wanted, found in results]


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
@pytest.mark.slow
def test_files_past_the_limits_under_a_cap_on_memory(tmp_path):
    assert not [said for wanted, said, _ in refusals(tmp_path) if wanted not in said]
