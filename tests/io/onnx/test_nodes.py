"""Each node and its attributes, against onnxruntime."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from advmimo import certify
from advmimo.io import load_model, save_checkpoint
from advmimo.objectives import SumAbove
from tests.io.onnx.support import assert_matches, normal, run_onnxruntime, write

END = 2**63 - 1
IMAGE, SERIES, FLAT = (4, 5, 6), (4, 6), (6,)
POSITIVE = np.abs(normal(4)) + 0.5
MASK = np.tril(np.ones((4, 6), bool))


def case(row, body, opset=18, **stored):
    return pytest.param(row, body, opset, stored, id=f"{opset} {body}")


PLAIN = "Abs Erf Exp HardSwish HardSigmoid Mish Relu Sigmoid Softplus Softsign Tanh Elu Selu Neg"
CASES = [
    *(case(SERIES, f"y = {kind}(x)") for kind in [*PLAIN.split(), "LeakyRelu", "Identity"]),
    *(case(FLAT, f"e = Exp(x) y = {kind}(e)") for kind in ("Log", "Sqrt", "Reciprocal")),
    *(case(FLAT, f"y = {kind}<alpha=0.3>(x)") for kind in ("Elu", "LeakyRelu", "Celu", "Selu")),
    *(case(FLAT, f'y = Gelu<approximate="{way}">(x)', 20) for way in ("none", "tanh")),
    *(case(FLAT, "e = Sigmoid(x) y = Pow(e, p)", p=p) for p in (1.0, 2, 3.0, 0.5, -0.5, -2.0, 1.5)),
    case(FLAT, "y = HardSigmoid<alpha=0.7, beta=0.2>(x)"),
    case(FLAT, "y = Clip<min=-0.5, max=0.2>(x)", 9),
    case(FLAT, "y = Clip(x, a)", a=0.0),
    case(FLAT, 'y = Clip(x, "", a)', a=0.3),
    *(case(IMAGE, "y = PRelu(x, a)", a=a) for a in [(1,), (4, 1, 1), (6,), (4, 5, 6)]),
    *(
        case(SERIES, f"y = {kind}({operands})", c=c)
        for kind in ("Add", "Sub", "Mul", "Div", "Max", "Min")
        for operands in ("x, c", "c, x")
        for c in (0.7, (4, 1))
    ),
    *(
        case(SERIES, f"m = ReduceMax(x, a) y = {kind}(m, x)", a=[1])
        for kind in ("Add", "Sub", "Mul", "Div", "Max", "Min")
    ),
    case((4, 1), "y = Mul(x, c)", c=(6,)),
    case(SERIES, "y = Mean(x, c, x)", c=(6,)),
    case(SERIES, "y = Where(m, x, c)", m=MASK, c=(6,)),
    case(SERIES, "h = Where(m, x, c) y = Softmax(h)", m=MASK, c=-np.inf),
    *(
        case(IMAGE, f"y = Reduce{kind}<keepdims={keep}>(x, a)", a=[1, -1])
        for kind in ("Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp")
        for keep in (0, 1)
    ),
    case(IMAGE, "y = ReduceMean<axes=[2]>(x)", 11),
    case(IMAGE, "y = ReduceSum<noop_with_empty_axes=1>(x)"),
    *(case(IMAGE, f"y = Global{kind}Pool(x)") for kind in ("Max", "Average")),
    *(
        case(IMAGE, f"y = {kind}{axis}(x)", opset)
        for kind in ("Softmax", "LogSoftmax")
        for axis in ("", "<axis=2>", "<axis=-1>")
        for opset in (11, 13)
    ),
    case(IMAGE, "y = BatchNormalization<epsilon=0.1>(x, g, b, b, g)", g=POSITIVE, b=(4,)),
    case(IMAGE, "y = InstanceNormalization<epsilon=0.1>(x, g, b)", g=POSITIVE, b=(4,)),
    case(IMAGE, "y = GroupNormalization<num_groups=2>(x, g, b)", 21, g=POSITIVE, b=(4,)),
    case(IMAGE, "y = LayerNormalization<axis=2, epsilon=0.1>(x, g, g)", g=(5, 6)),
    case(IMAGE, "y = LayerNormalization(x, g)", g=(6,)),
    case(IMAGE, "y = RMSNormalization(x, g)", 23, g=(6,)),
    *(case(IMAGE, f"y = LpNormalization<axis=1, p={p}>(x)") for p in (1, 2)),
    case(FLAT, "y = Gemm<alpha=0.5, beta=2.0, transB=1>(x, w, b)", w=(3, 6), b=(1, 3)),
    case(FLAT, "t = Transpose(x) y = Gemm<transA=1>(t, w)", w=(6, 3)),
    case(FLAT, "t = Gemm<transB=1>(w, x, b) y = Transpose(t)", w=(3, 6), b=(3, 1)),
    *(case(IMAGE, "y = MatMul(x, w)", w=w) for w in [(6,), (6, 2), (1, 6, 2), (4, 6, 2)]),
    *(case(IMAGE, "y = MatMul(w, x)", w=w) for w in [(5,), (2, 5), (4, 2, 5)]),
    case(SERIES, "t = Transpose<perm=[0,2,1]>(x) y = MatMul(x, t)"),
    case(SERIES, 'y = Einsum<equation="abc,cde->abde">(x, w)', w=(6, 2, 3)),
    case(IMAGE, 'y = Einsum<equation="aecd,abcd->acbe">(x, x)'),
    case(IMAGE, 'y = Einsum<equation="...ij,jk->...k">(x, w)', w=(6, 2)),
    case(IMAGE, "y = Attention<is_causal=1>(x, x, x)", 23),
    case(SERIES, "y = Attention<q_num_heads=2, kv_num_heads=2>(x, x, x, m)", 23, m=MASK[:, :4]),
    case(IMAGE, "y = Reshape(x, s)", s=[0, -1, 0]),
    case(IMAGE, "f = Flatten<axis=2>(x) h = Softmax(f) y = Reshape(h, s)", s=[-1, 2, 60]),
    case(IMAGE, "t = Transpose<perm=[2,0,3,1]>(x) y = Transpose<perm=[1,0,3,2]>(t)"),
    case(IMAGE, "t = Transpose<perm=[0,2,3,1]>(x) f = Flatten(t) y = MatMul(f, w)", w=(120, 2)),
    case(IMAGE, "u = Unsqueeze(x, a) y = Squeeze(u)", a=[-1, 0]),
    case(IMAGE, "y = Slice<starts=[1,-4], ends=[3,100], axes=[1,3]>(x)", 9),
    case(
        IMAGE, "y = Slice(x, b, e, a, s)", b=[0, -1, 1], e=[END, -END, 6], a=[0, 2, 3], s=[1, -2, 3]
    ),
    case(IMAGE, "a, b = Split<axis=-1, split=[2,4]>(x) y = Concat<axis=3>(b, x, a)", 11),
    case(IMAGE, "a, b, y = Split<axis=2, num_outputs=3>(x)"),
    *(case(IMAGE, "y = Gather<axis=2>(x, i)", i=i) for i in (-1, [1, 2], [[4, 0], [0, -2]])),
    case(FLAT, "y = Pow(c, x)", c=10.0),
    *(
        case(SERIES, f"t = Transpose(x) {body} y = Transpose(h)", i=i, **more)
        for body, i, more in [
            ("h = GatherND(t, i)", [[5, 0], [-2, 3], [5, 0]], {}),
            ("u = Gather(t, j) h = ScatterND(t, i, u)", [[1], [-1]], {"j": [3, 0]}),
            ("s = Shape(t) j = Expand(i, s) h = GatherElements(t, j)", [[0], [-1], [2], [2]], {}),
            (
                "s = Shape(t) d = Expand(c, s) u = Gather(t, j) r = Shape(u) k = Expand(i, r) "
                "h = ScatterElements(d, k, u)",
                [[0], [-1], [2], [2]],
                {"c": (4, 1), "j": [3]},
            ),
        ]
    ),
    case((1, 6), "y = Expand(x, s)", s=[1, 3, 1]),
    case(SERIES, "y = Tile(x, r)", r=[1, 2, 3]),
    case(IMAGE, "y = Pad<pads=[0,1,0,2,0,0,3,1], value=0.5>(x)", 9),
    case(IMAGE, "y = Pad(x, p, v, a)", p=[1, -2, 0, 3], v=2.0, a=[-1, 1]),
    *(
        case(IMAGE, f'y = Pad<mode="{mode}">(x, p)', 19, p=[0, 1, 0, 2, 0, 0, 3, 1])
        for mode in ("reflect", "edge", "wrap")
    ),
    *(case((8, 2, 3), f'y = DepthToSpace<blocksize=2, mode="{m}">(x)') for m in ("DCR", "CRD")),
    case((3, 4, 6), "y = SpaceToDepth<blocksize=2>(x)"),
    case(IMAGE, "y = Upsample<scales=[1.0,1.0,2.0,1.5]>(x)", 7),
    case(IMAGE, 'y = Upsample<mode="linear">(x, s)', 9, s=[1.0, 1, 2, 3]),
    case(IMAGE, "y = Resize(x, s)", 10, s=[1.0, 1, 0.6, 2]),
    case(IMAGE, 'y = Resize<axes=[2,3]>(x, "", "", s)', s=[10, 18]),
    *(
        case(IMAGE, f'y = Resize<{mode}, coordinate_transformation_mode="{way}">(x, "", s)', s=s)
        for way in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
        for mode, s in [
            ('mode="linear"', [1.0, 1, 0.3, 2.6]),
            ('nearest_mode="floor"', [1.0, 1, 2, 2]),
            ('nearest_mode="ceil"', [1.0, 1, 0.7, 1.5]),
            ('nearest_mode="round_prefer_ceil"', [1.0, 1, 2, 0.5]),
            ('nearest_mode="round_prefer_floor"', [1.0, 1, 2, 0.5]),
        ]
    ),
    case(IMAGE, "y = Conv(x, w, b)", w=(3, 4, 5, 6), b=(3,)),
    case((2, 1, 4, 5), "y = Conv(x, w)", w=(3, 2, 1, 2, 2)),
    case(
        (3, 2, 5),
        "f = Reshape(x, s) h = Conv(f, w) y = Reshape(h, t)",
        s=[-1, 2, 5],
        w=(3, 2, 2),
        t=[-1, 36],
    ),
    case(SERIES, "y = ConvTranspose<strides=[2], output_shape=[12]>(x, w)", w=(4, 2, 3)),
    case(FLAT, "y = ai.onnx.ml.Scaler<offset=[3.0], scale=[0.5]>(x)"),
    case(FLAT, 'y = ai.onnx.ml.Normalizer<norm="L2">(x)'),
    case((2,), "y = ai.onnx.ml.LinearRegressor<coefficients=[1.0,2.0], intercepts=[3.0]>(x)"),
    case(
        SERIES,
        "n = Shape<end=1>(x) s = Concat<axis=0>(n, r) e = Expand(c, s) y = Concat<axis=1>(e, x)",
        r=[1, 1],
        c=(1, 1, 6),
    ),
    case(
        SERIES,
        "s = Shape(x) n = Gather(s, i) h = Div(n, m) r = Range(h, n, k) y = Gather<axis=2>(x, r)",
        i=-1,
        m=-4,
        k=2,
    ),
]


@pytest.mark.parametrize(("row", "body", "opset", "stored"), CASES)
def test_a_node_matches(tmp_path, row, body, opset, stored):
    assert_matches(write(tmp_path / "m.onnx", ("n", *row), body, opset, **stored))


@pytest.mark.slow
@pytest.mark.parametrize(("row", "body", "opset", "stored"), CASES)
def test_a_node_is_the_same_for_a_batch_of_one_and_is_stored(tmp_path, row, body, opset, stored):
    model, x = assert_matches(write(tmp_path / "m.onnx", ("n", *row), body, opset, **stored))
    assert torch.equal(
        load_model(write(tmp_path / "m.onnx", (1, *row), body, opset, **stored))(x), model(x)
    )
    save_checkpoint(tmp_path / "m.safetensors", model)
    assert torch.equal(load_model(tmp_path / "m.safetensors")(x), model(x))


def random_window(kind, draw):
    rank = draw.choice([1, 2])
    widths = [draw.randint(1, 4) for _ in range(rank)]
    options = {"kernel_shape": widths, "strides": [draw.randint(1, 3) for _ in widths]}
    if mode := draw.choice(["", "", "", "VALID", "SAME_UPPER", "SAME_LOWER"]):
        options["auto_pad"] = f'"{mode}"'
    else:
        options["pads"] = [draw.randrange(width) for width in widths * 2]
        options["pads"][rank:] = draw.choice([options["pads"][rank:], options["pads"][:rank]])
        if kind != "AveragePool":
            options["dilations"] = [draw.randint(1, 2) for _ in widths]
    row = (4, *(draw.choice([1, 8]) if width == 1 else draw.randint(8, 11) for width in widths))
    if kind == "ConvTranspose":
        options["output_padding"] = [draw.randrange(stride) for stride in options["strides"]]
    if kind == "AveragePool":
        options["count_include_pad"] = draw.randint(0, 1)
    if "Pool" in kind:
        if mode.startswith("SAME"):
            # onnxruntime pads by a negative amount where the step is longer than the window.
            options["strides"] = list(map(min, options["strides"], widths))
        return row, options | {"ceil_mode": 0 if mode else draw.randint(0, 1)}, {}
    groups = options["group"] = draw.choice([1, 2, 4])
    return row, options, {"w": (4, 4 // groups, *widths), "b": (4,)}


@pytest.mark.parametrize("count", [25, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
def test_random_windows(tmp_path, kind, count):
    for seed in range(count):
        row, options, stored = random_window(kind, random.Random(seed))
        listed = ", ".join(f"{name}={value}" for name, value in options.items())
        body = f"y = {kind}<{listed}>({', '.join(['x', *stored])})"
        print(row, body)
        assert_matches(write(tmp_path / "m.onnx", ("n", *row), body, 22, **stored))


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("kind", "options", "results"),
    [
        ("LSTM", "", "s, h, c"),
        ("LSTM", ", activations=[{}], activation_alpha=[0.3, 0.3]", "s, h, c"),
        ("GRU", "", "s, h"),
        ("GRU", ", linear_before_reset=1", "s, h"),
    ],
)
def test_recurrent_layers_with_a_first_state(tmp_path, kind, options, results, direction):
    ways, gates = 1 + (direction == "bidirectional"), 4 if kind == "LSTM" else 3
    options = options.format(", ".join(['"HardSigmoid", "Softsign", "Softsign"'] * ways))
    options += ", activation_beta=[0.5, 0.5]" * ("alpha" in options)
    body = f"""
        t = Transpose<perm=[1,0,2]>(x)
        first = Gather(t, rows)
        {results} = {kind}<hidden_size=3, direction="{direction}"{options}>(t, w, r, b, "", first)
        merged = Reshape(s, sizes)
        all = Concat<axis=0>(merged{results[1:]})
        y = Transpose<perm=[1,0,2]>(all)
    """
    stored = {"w": (ways, gates * 3, 3), "r": normal(ways, 3, gates * 3).swapaxes(1, 2)}
    stored |= {"b": (ways, gates * 6), "rows": [2, 0][:ways], "sizes": [5 * ways, -1, 3]}
    assert_matches(write(tmp_path / "m.onnx", ("n", 5, 3), body, **stored))


@pytest.mark.parametrize(
    ("shape", "axis", "body", "stored"),
    [
        ((4,), None, "h = MatMul(w, x) y = Add(h, b)", {"w": (3, 4), "b": (3,)}),
        ((4,), None, "y = MatMul(x, w)", {"w": (4,)}),
        ((4, 1), None, "y = Gemm(w, x, b)", {"w": (4, 4), "b": (4, 1)}),
        ((2, 7), None, "u = Unsqueeze(x, a) y = Conv(u, w)", {"a": [0], "w": (3, 2, 2)}),
        ((4, "n"), 1, "y = MatMul(w, x)", {"w": (3, 4)}),
        ((1, 4), 0, "m = ReduceMean(x) y = Sub(x, m)", {}),
        ((3, 4), 0, "y = Mul(x, c)", {"c": np.tile(normal(4), (3, 1))}),
    ],
)
def test_the_batch_may_be_missing_or_last(tmp_path, shape, axis, body, stored):
    assert_matches(write(tmp_path / "m.onnx", shape, body, **stored), axis)


@pytest.mark.parametrize("target", [[1, -1], [1, 6], [3, -1]])
def test_a_batch_size_that_is_left_in_a_reshape_is_freed(tmp_path, target):
    body, stored = "f = Reshape(x, s) y = MatMul(f, w)", {"s": target, "w": (6, 2)}
    x, y = run_onnxruntime(write(tmp_path / "m.onnx", (target[0], 2, 3), body, **stored))
    model = load_model(write(tmp_path / "m.onnx", ("n", 2, 3), body, **stored))
    torch.testing.assert_close(model(x), y)


@pytest.mark.parametrize("row", [(6,), (1, 6), (3, 2)])
@pytest.mark.parametrize(
    "body",
    [
        """a = Reshape(x, s) b = Mul(a, c) d = Relu(b) e = Transpose<perm=[0,2,1]>(d) f = Flatten(e)
        g = MatMul(f, w) y = Reshape(g, s)""",
        """a = Reshape(x, s) b = Transpose<perm=[0,2,1]>(a) d = Reshape(b, s) e = Mul(d, c)
        f = Reshape(e, r) g = MatMul(f, w) h = Add(g, k) i = Reshape(h, s) j = Sub(i, c)
        l = Transpose<perm=[0,2,1]>(j) m = Reshape(l, s) o = Mul(m, c) y = Tanh(o)""",
    ],
)
def test_a_dense_network_with_reshapes_has_flat_outputs_and_a_bound(tmp_path, row, body):
    stored = {"s": [-1, 2, 3], "r": [-1, 1, 6], "c": (2, 1), "w": (6, 6), "k": (6,)}
    path = write(tmp_path / "m.onnx", ("n", *row), body, **stored)
    model, (x, y) = load_model(path), run_onnxruntime(path)
    torch.testing.assert_close(model(x), y.flatten(1))
    bound = certify.upper_bound(model, x, SumAbove(0.0), eps=0.0)
    torch.testing.assert_close(bound.float(), y.sum((1, 2)), rtol=0, atol=1e-3)


def test_functions_and_constant_branches_are_written_out(tmp_path):
    function = '<domain: "own", opset_import: ["" : 18]> Twice (a) => (b) { b = Add(a, a) }'
    body = """
        h = own.Twice(x)
        y = If<then_branch = a () => (float[] t) { t = Relu(h) },
               else_branch = b () => (float[] t) { t = Tanh(h) }>(no)
    """
    assert_matches(write(tmp_path / "m.onnx", ("n", 4), body, functions=function, no=False))


GELU = "d = Div(x, r) e = Erf(d) s = Add(e, one) p = Mul(x, s) y = Mul(p, half)"
NORM = """
    m = ReduceMean(x, a) d = Sub(x, m) q = Pow(d, two) v = ReduceMean(q, b) f = Add(v, eps)
    s = Sqrt(f) n = Div(d, s) h = Mul(n, g) y = Add(h, g)
"""
SPELT = {
    "r": 2**0.5,
    "one": 1.0,
    "half": 0.5,
    "two": 2.0,
    "eps": 0.1,
    "a": [2],
    "b": [2],
    "g": (6,),
}


@pytest.mark.parametrize(
    ("body", "changed", "layer"),
    [
        (GELU, {}, nn.GELU),
        (GELU, {"r": 1.3, "half": 2.0}, None),
        (GELU, {"one": 0.9}, None),
        (NORM, {}, nn.LayerNorm),
        (NORM, {"g": (4, 1)}, None),
        (NORM, {"b": [1]}, None),
        (NORM, {"a": [1], "b": [1]}, None),
        ("s = Sigmoid(x) y = Mul(s, x)", {}, nn.SiLU),
        ("h = Mul(x, r) s = Sigmoid(h) y = Mul(s, x)", {}, None),
        ("h = MatMul(x, w) y = Add(g, h)", {"w": (6, 6)}, nn.Linear),
        ("h = MatMul(x, w) s = Add(g, h) y = Mul(s, h)", {"w": (6, 6)}, None),
    ],
)
def test_a_layer_that_is_spelt_out_is_one_again_and_a_lookalike_is_not(
    tmp_path, body, changed, layer
):
    model, _ = assert_matches(write(tmp_path / "m.onnx", ("n", *SERIES), body, **SPELT | changed))
    assert layer is None or [type(each) for each in model[1:]] == [layer]
