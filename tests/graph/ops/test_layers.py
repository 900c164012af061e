"""Ops against torch's own layers and functions, over random options."""

import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from advmimo.graph.core import Graph, chain
from advmimo.graph.ops import arithmetic, layout, pooling
from advmimo.graph.ops.activations import HardSigmoid, PReLU, Tanh
from advmimo.graph.ops.base import OPS_BY_FUNCTION, Unsupported
from advmimo.graph.ops.convolution import Conv1d, Conv2d
from advmimo.graph.ops.layout import Pad, Permute, Slice
from advmimo.graph.ops.normalisation import BatchNorm, GroupNorm, LayerNorm
from advmimo.graph.storing import graph_of_layers
from advmimo.graph.twin import twin
from tests.graph.ops.support import check_same, of_one_input, stored

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:Implicit dimension")


class Draw(random.Random):
    """A row's shape, and options for a layer on it, which need not fit."""

    def __init__(self, seed):
        super().__init__(seed)
        self.rank, self.groups = self.randint(1, 2), self.randint(1, 3)
        self.channels = self.groups * self.randint(1, 2)
        self.row = (self.channels, *self.sizes(2, 9))

    def sizes(self, least, most):
        return tuple(self.randint(least, most) for _ in range(self.rank))

    def size(self, least, most):
        return self.choice([self.sizes(least, most), self.randint(least, most)])

    def flag(self):
        return self.random() < 0.5

    def dim(self):
        return self.choice([1, -1]) * self.randint(1, self.rank + 1)

    def layer(self, *names):
        return getattr(nn, f"{self.choice(names)}{self.rank}d")

    def filters(self, name, **options):
        outputs, width = self.groups * self.randint(1, 2), self.size(1, 4)
        options = {"stride": self.size(1, 3), "padding": self.size(0, 3)} | options
        options |= {"dilation": self.size(1, 2), "groups": self.groups, "bias": self.flag()}
        return self.layer(name)(self.channels, outputs, width, **options)

    def window(self, name, **options):
        stride = self.choice([None, self.size(1, 4)])
        return self.layer(name)(
            self.size(1, 4), stride, self.size(0, 1), ceil_mode=self.flag(), **options
        )

    def mode(self):
        return self.choice(["zeros", "reflect", "replicate", "circular"])


LAYERS = {
    "convolution": lambda d: d.filters("Conv", padding_mode=d.mode()),
    "named padding": lambda d: d.filters(
        "Conv", stride=1, padding=d.choice(["same", "valid"]), padding_mode=d.mode()
    ),
    "transposed": lambda d: d.filters("ConvTranspose", output_padding=d.size(0, 1)),
    "max pool": lambda d: d.window("MaxPool", dilation=d.size(1, 2)),
    "average pool": lambda d: d.window("AvgPool", count_include_pad=d.flag()),
    "adaptive pool": lambda d: d.layer("AdaptiveMaxPool", "AdaptiveAvgPool")(
        (None, 3) if d.rank == 2 and d.flag() else d.size(1, 7)
    ),
    "constant pad": lambda d: d.layer("ConstantPad")(d.sizes(-1, 3) + d.sizes(0, 3), d.random()),
    "pad": lambda d: d.layer("ZeroPad", "ReflectionPad", "ReplicationPad", "CircularPad")(
        d.sizes(0, 4) + d.sizes(0, 4)
    ),
    "upsample": lambda d: nn.Upsample(
        **d.choice([{"size": d.size(1, 20)}, {"scale_factor": d.size(1, 3)}]),
        mode=d.choice(["nearest", "nearest-exact", ["linear", "bilinear"][d.rank - 1]]),
    ),
    "pixel shuffle": lambda d: (
        nn.Sequential(nn.Conv2d(d.channels, 8, 1), nn.PixelShuffle(2))
        if d.rank == 2
        else nn.Identity()
    ),
    "flatten": lambda d: nn.Flatten(d.dim(), d.choice([-1, d.dim()])),
    "unflatten": lambda d: nn.Unflatten(d.dim(), d.choice([(1, -1), (-1, 2)])),
    "batch norm": lambda d: d.layer("BatchNorm")(d.channels, 0.01, affine=d.flag()),
    "instance norm": lambda d: d.layer("InstanceNorm")(d.channels, 0.01, affine=d.flag()),
    "group norm": lambda d: nn.GroupNorm(d.groups, d.channels, 0.01, d.flag()),
    "layer norm": lambda d: nn.LayerNorm(d.row[-d.randint(1, 2) :], 0.01, d.flag(), d.flag()),
    "softmax": lambda d: d.choice([nn.Softmax, nn.LogSoftmax])(d.dim()),
    "dropout": lambda d: d.choice([d.layer("Dropout"), nn.AlphaDropout])(0.4),
    "activation": lambda d: d.choice(
        [
            *(nn.GELU(), nn.GELU("tanh"), nn.SELU(), nn.Softplus(2.5), nn.Mish(), nn.Softsign()),
            *(nn.Hardtanh(-0.2, 0.7), nn.ReLU6(), nn.Hardsigmoid(), nn.Hardswish()),
            *(nn.PReLU(), nn.PReLU(d.channels)),
        ]
    ),
}


def drawn(name, seed):
    draw = Draw(seed)
    layer = LAYERS[name](draw).eval()
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.1, 1)
    return layer, draw.row


def compare(name, seeds, folder):
    taken = 0
    for seed in seeds:
        layer, row = drawn(name, seed)
        try:
            outputs = layer(torch.randn(1, *row))
            assert outputs.numel()
        except (RuntimeError, AssertionError):
            with pytest.raises(Unsupported):
                graph_of_layers(layer, row)
            continue
        if outputs.isfinite().all():
            check_same(graph_of_layers(layer, row), layer, folder)
            taken += 1
    assert taken > len(seeds) / 3


@pytest.mark.parametrize("name", LAYERS)
def test_layer_is_torchs_or_is_refused_as_torch_refuses_it(name, tmp_path):
    compare(name, range(10), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_many_more_layers(name, tmp_path):
    compare(name, range(10, 80), tmp_path)


WEIGHT, GAIN = torch.linspace(-1, 1, 24).view(4, 2, 3), torch.linspace(0.5, 2, 4)
CALLS = [
    (F.conv1d, (WEIGHT, GAIN, 2, [1], 2, 2), {}),
    (F.conv1d, (WEIGHT,), {"groups": 2, "padding": "same"}),
    (F.conv_transpose1d, (WEIGHT, None, 3, 1, 2, 2, 1), {}),
    (F.max_pool1d, (2,), {"stride": None, "ceil_mode": True, "return_indices": False}),
    (torch.max_pool1d, (3, []), {}),
    (F.avg_pool1d, (3, 2, 1, True, False), {}),
    (F.adaptive_max_pool1d, (2,), {"return_indices": False}),
    (F.pad, ([1, 2, 0, 1, 0, 0],), {"mode": "constant", "value": None}),
    (F.interpolate, (), {"scale_factor": 1.5, "recompute_scale_factor": True}),
    (F.group_norm, (2,), {"weight": GAIN, "bias": -GAIN, "eps": 0.1}),
    (F.instance_norm, (), {"weight": GAIN}),
    (F.layer_norm, ([4, 7],), {}),
    (F.softmax, (), {"dim": -2, "_stacklevel": 5, "dtype": None}),
    (torch.log_softmax, (2,), {}),
    (F.gelu, (), {"approximate": "tanh"}),
    (F.softplus, (-2, 30), {}),
    (F.prelu, (GAIN,), {}),
    (F.hardtanh, (-0.5, 0.1), {}),
    (F.relu6, (), {}),
    (torch.clamp, (), {"max": 0.3}),
    (torch.clip, (0, 1), {}),
    (torch.clamp_min, (0.2,), {}),
    (torch.clamp_max, (0.2,), {}),
]


@pytest.mark.parametrize(("function", "args", "kwargs"), CALLS)
def test_function_is_read_from_its_arguments(function, args, kwargs, tmp_path):
    op = OPS_BY_FUNCTION[function.__name__].from_call(*args, **kwargs)
    check_same(chain([op], (4, 7)), lambda x: function(x, *args, **kwargs), tmp_path)


SLOPES = torch.linspace(-1, 1, 12).view(3, 1, 4)
TOP, TURNED = Slice(1, 0, 1), Permute((0, 2, 1))
OWN = [
    ([Permute((2, 0, -2))], lambda x: x.permute(0, 3, 1, 2)),
    ([Slice(-1, -3, 2**63, 2)], lambda x: x[..., -3::2]),
    ([layout.Take(1, (4, -1, 0))], lambda x: x[:, :, [4, 4, 0]]),
    ([layout.Flip(-1)], lambda x: x.flip(3)),
    ([layout.Repeat((1, 2, 3))], lambda x: x.tile(2, 3)),
    ([layout.Reshape((-1, 2))], lambda x: x.view(-1, 30, 2)),
    (
        [layout.Concatenate(-2), TOP, Tanh(), TOP],
        lambda x: torch.cat([x[:, :, :1], x.tanh(), x[:, :, :1]], 2),
    ),
    (
        [Pad((1, 2, 0, 0, 2, 0), "reflect")],
        lambda x: x[:, [2, 1, 0, 1, 2]][..., [1, 0, 1, 2, 3, 2, 1]],
    ),
    ([pooling.Mean((-1, 0))], lambda x: x.mean((1, 3))),
    ([pooling.Sum((1,), True)], lambda x: x.sum(2, True)),
    ([pooling.Max((0, 1, 2))], lambda x: x.flatten(1).max(1).values),
    ([arithmetic.Add(), TOP, Tanh()], lambda x: x[:, :, :1] + x.tanh()),
    ([arithmetic.Subtract(), TOP, Tanh()], lambda x: x[:, :, :1] - x.tanh()),
    ([arithmetic.Multiply(), Tanh(), TOP], lambda x: x[:, :, :1] * x.tanh()),
    ([arithmetic.Divide(), TOP, arithmetic.Constant(SLOPES)], lambda x: x[:, :, :1] / SLOPES),
    ([arithmetic.Maximum(), TOP, Tanh()], lambda x: x[:, :, :1].maximum(x.tanh())),
    ([arithmetic.Minimum(), TOP, Tanh()], lambda x: x[:, :, :1].minimum(x.tanh())),
    ([arithmetic.MatrixProduct(), TOP, TURNED], lambda x: x[:, :, :1] @ x.mT),
    (
        [arithmetic.Affine(SLOPES, SLOPES + 2, -SLOPES)],
        lambda x: (x - SLOPES) * (SLOPES + 2) - SLOPES,
    ),
    ([PReLU(SLOPES)], lambda x: x.relu() - SLOPES * (-x).relu()),
    ([HardSigmoid(0.4)], lambda x: (0.4 * x + 0.5).clamp(0, 1)),
    ([LayerNorm((4,), None, GAIN)], lambda x: F.layer_norm(x, (4,)) + GAIN),
    ([GroupNorm(1, None, GAIN[:3])], lambda x: F.group_norm(x, 1) + GAIN[:3, None, None]),
    (
        [BatchNorm(3, 0.0, 0.1, None, GAIN[:3], torch.zeros(3), torch.full((3,), 4.0))],
        lambda x: x / 2 + GAIN[:3, None, None],
    ),
]


@pytest.mark.parametrize(("ops", "function"), OWN, ids=[ops[0].name for ops, _ in OWN])
def test_op_with_no_layer_of_torchs(ops, function, tmp_path):
    graph = of_one_input(ops[0], (3, 5, 4), *ops[1:])
    check_same(graph, function, tmp_path)


def test_uneven_max_padding_is_stored(tmp_path):
    graph = chain([Pad((0, 1), value=-math.inf), pooling.MaxPool1d(2)], (2, 5))
    check_same(graph, nn.MaxPool1d(2, ceil_mode=True), tmp_path)


def test_rearrangements_move_indices_as_they_move_numbers():
    layers = [
        drawn(name, seed) for name in ("pad", "upsample", "pixel shuffle") for seed in range(8)
    ]
    for layer, row in layers:
        try:
            node = graph_of_layers(layer, row).nodes[-1]
        except Unsupported:
            continue
        if isinstance(node.op, layout.Rearrangement):
            x = torch.randn(1, *((8, *row[1:]) if isinstance(layer, nn.Sequential) else row))
            table = node.op.forward(torch.arange(1, x.numel() + 1).view(x.shape))
            assert torch.equal(F.pad(x.flatten(), (1, 0))[table], node.op.forward(x))


@pytest.mark.parametrize(("name", "function"), [("clamp", torch.clamp), ("hardtanh", F.hardtanh)])
def test_slope_at_a_limit_is_that_of_the_function(name, function, tmp_path):
    x = torch.tensor([[0.0, 1.0]], requires_grad=True)
    model = stored(twin(chain([OPS_BY_FUNCTION[name].from_call(0.0, 1.0)], (2,))), tmp_path)
    slopes = [torch.autograd.grad(y.sum(), x)[0] for y in (model(x), function(x, 0.0, 1.0))]
    assert torch.equal(*slopes)


def test_stored_network_trains_as_the_original_does(tmp_path):
    shared = nn.Conv2d(4, 4, 3, padding=1)
    model = nn.Sequential(
        *(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.PReLU(4), nn.Dropout2d(0.3), shared, shared),
        *(nn.GroupNorm(2, 4), nn.Flatten(2), nn.ConvTranspose1d(4, 3, 2, 2), nn.BatchNorm1d(3)),
        *(nn.Dropout1d(0.3), nn.SELU(), nn.AlphaDropout(0.2), nn.Flatten(), nn.Linear(72, 2)),
    )
    loaded, x = stored(twin(graph_of_layers(model, (2, 5, 6))), tmp_path), torch.randn(9, 2, 5, 6)
    for network in model, loaded:
        torch.manual_seed(0)
        network.train()(x).square().sum().backward()
        torch.optim.SGD(network.parameters(), 0.1).step()
    states = (list(network.state_dict().values()) for network in (loaded, model))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_group_norm_trains_on_channels_last_rows():
    plain, x = nn.GroupNorm(2, 4), torch.randn(3, 5, 6, 4)
    plain(x.permute(0, 3, 1, 2).contiguous()).pow(3).sum().backward()
    norm = GroupNorm.from_module(nn.GroupNorm(2, 4))
    twin(chain([Permute((2, 0, 1)), norm], (5, 6, 4)))(x).pow(3).sum().backward()
    torch.testing.assert_close(norm.weight.grad, plain.weight.grad)


def test_numpys_numbers_are_stored(tmp_path):
    two = np.int64(2)
    model = nn.Sequential(nn.Conv1d(two, two, two, two, groups=two), nn.GroupNorm(two, two))
    model += nn.Sequential(nn.LeakyReLU(np.float32(0.2)), nn.Flatten())
    check_same(graph_of_layers(model, (two, 4 * two)), model, tmp_path)


def test_input_shape_is_kept_by_a_twin_and_else_asked_for():
    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.Flatten(), nn.Linear(12, 2))
    with pytest.raises(Unsupported, match="do not tell its input's shape"):
        graph_of_layers(model)
    longer = nn.Sequential(nn.Tanh(), *twin(graph_of_layers(model, (2, 6)))[:-1])
    assert graph_of_layers(longer).input_shape == (2, 6)


def test_layers_along_the_last_axis_still_take_rows_of_more_axes(tmp_path):
    x = torch.randn(2, 5, 6)
    for last in nn.Softmax(-1), nn.LayerNorm((5, 4)):
        model = nn.Sequential(nn.Linear(6, 4), last)
        assert torch.equal(stored(model, tmp_path)(x), model(x))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        *((layer, "batch's axis") for layer in (nn.Softmax(0), nn.Softmax(-3), nn.Softmax())),
        *((layer, "batch's axis") for layer in (nn.Flatten(0), nn.Unflatten(-3, (1, -1)))),
        (nn.LayerNorm((3, 2, 5)), "normalises rows"),
        (nn.Conv2d(3, 1, 1), "takes rows of 3 axes"),
        (nn.InstanceNorm2d(3), "instance norm cannot take"),
        (nn.InstanceNorm1d(2, track_running_stats=True), "running statistics"),
        (nn.Conv1d(3, 1, 1), "2 channels feed a conv1d layer of 3"),
        (nn.MaxPool1d(2, return_indices=True), "returns indices"),
        (nn.AvgPool2d(2, divisor_override=3), "divisor_override"),
        (nn.Softplus(threshold=1), "threshold of 1"),
        (nn.Upsample(scale_factor=1.5), "no whole size"),
        (nn.Upsample(3, mode="area"), "mode 'area'"),
    ],
)
def test_what_joins_rows_or_is_another_function_is_refused(layer, message):
    with pytest.raises(Unsupported, match=message):
        graph_of_layers(layer, (2, 5))


def test_huge_shapes_are_counted_and_never_made():
    side, graph = 10**9, Graph((1, 10**9, 10**9), [])
    for op in Conv2d(torch.ones(3, 1, 1, 1)), Slice(1, 0, side), layout.Flatten(), layout.Flip(0):
        graph.add(op)
    assert graph.activations == 13 * side**2
    # Its result is small, but its padded input is not.
    assert chain([Conv1d(torch.ones(1, 1, 1), None, side, side)], (1, 1)).activations > 2 * side
