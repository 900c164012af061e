"""Each op is lowered to the same function, with an allowance that holds float32's rounding."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from advmimo import InputError, attacks, certify
from advmimo.certify import linear
from advmimo.certify.lowering.graphs import relaxed
from advmimo.certify.lowering.nonlinear_rules import RootOfSum
from advmimo.graph.ops.activations import Exp, Log, Reciprocal, Sqrt, Square
from advmimo.graph.ops.dense import Linear
from advmimo.graph.reading import graphs_of
from advmimo.objectives import ChoiceCost, Margin, SumAbove
from advmimo.threats import Threat

CPU, NEVER = torch.device("cpu"), SumAbove(1e30)


class After(nn.Module):
    """A function of a convolution's result, `[4, 6]`."""

    def __init__(self, function):
        super().__init__()
        self.conv, self.function = nn.Conv1d(2, 4, 3), function
        self.slopes = nn.Parameter(torch.tensor([-0.5, 0.0, 0.3, 2.0]))

    def forward(self, x):
        return self.function(self.conv(x), self)


def lowered_result(graph, x):
    values = [x.double()]
    for node in relaxed(graph, x).nodes:
        values.append(node.op.forward(*(values[at] for at in node.inputs)))
    return values[-1]


FUNCTIONS = {
    "relu6": lambda y, m: F.relu6(8 * y),
    "clamp": lambda y, m: y.clamp(-0.1, 0.3),
    "narrow clamp": lambda y, m: y.clamp(0.1, 0.1001),
    "far clamp": lambda y, m: y.clamp(-1e9, 1e9),
    "one limit": lambda y, m: y.clamp_min(-0.2) + y.clamp_max(0.1),
    "prelu": lambda y, m: F.prelu(y, m.slopes),
    "abs": lambda y, m: y.abs(),
    "max and min": lambda y, m: torch.maximum(y, y.flip(2)) * torch.minimum(y[:, :1], y),
    "magnitude": lambda y, m: (y[:, :2].square() + y[:, 2:] * y[:, 2:]).sqrt(),
    "decibels": lambda y, m: (y.square().mean(2) + 0.01).log(),
    "unit power": lambda y, m: y / (y.square().mean((1, 2), keepdim=True) + 0.1).sqrt(),
    "layer norm": lambda y, m: F.layer_norm(y + 3, (4, 6), m.conv.weight.view(4, 6)),
    "group norm": lambda y, m: F.group_norm(1e-3 * y, 2, m.slopes, m.conv.bias, eps=1e-12),
    "uneven product": lambda y, m: (1e4 * y) * (1e-4 * y.flip(2)),
    "exp": lambda y, m: y.exp(),
    "softmax": lambda y, m: y.softmax(1),
    "log softmax": lambda y, m: y.log_softmax(2),
    "shuffle": lambda y, m: F.pixel_shuffle(y.view(-1, 4, 2, 3), 2).repeat(1, 3, 1, 1),
    "global max": lambda y, m: y.amax((1, 2)),
    "zero": lambda y, m: 0 * y.tanh(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_is_kept_and_closely_enclosed(name):
    model, x = After(FUNCTIONS[name]), torch.randn(3, 2, 8)
    (graph,) = graphs_of(model, x.shape, CPU, torch.float32)
    exact = copy.deepcopy(model).double()(x.double()).reshape(3, -1)
    torch.testing.assert_close(lowered_result(graph, x), exact, rtol=0, atol=1e-7)
    lower, upper, _ = certify.affine_bounds(model, x, eps=0.01)
    points = x + 0.00999 * torch.randn(100, *x.shape).sign()
    outputs = model(points.flatten(0, 1)).reshape(100, 3, -1)
    below, above = lower.at(points.flatten(2)), upper.at(points.flatten(2))
    assert ((below <= outputs) & (outputs <= above)).all()
    assert (above - below).mean() < 0.01


@pytest.mark.parametrize(
    "function",
    [
        lambda y, m: y.log(),
        lambda y, m: y.sqrt(),
        lambda y, m: 1 / (y - y.flip(1).flip(1)),
        lambda y, m: 0 * (1000 * y).exp(),
        lambda y, m: y * 1e30 * 1e30 * 1e-30 * 1e-30,
        lambda y, m: y / 0.0,
        lambda y, m: F.pad(y, (1, 0), value=-torch.inf) * 0,
    ],
)
def test_bound_is_infinite_where_the_model_may_give_nan(function):
    model, x = After(function), torch.randn(2, 2, 8)
    assert not model(x).flatten(1).sum(1).isfinite().any()
    assert certify.upper_bound(model, x, NEVER, eps=0.01, time_limit_s=0).isposinf().all()
    least, most = certify.affine_bounds(model, x, eps=0.01).interval()
    assert (least.isneginf() & most.isposinf()).any(1).all()


@pytest.mark.parametrize("pool", [nn.Identity(), nn.AvgPool1d(3), nn.MaxPool1d(3)], ids=repr)
def test_rounding_before_a_cancellation_is_allowed_for(path, pool):
    conv, norm = nn.Conv1d(1, 1, 5), nn.BatchNorm1d(1)
    conv.weight.data.fill_(0.2), conv.bias.data.zero_()
    norm.running_mean.fill_(1000), norm.running_var.fill_(0.01)
    model = nn.Sequential(conv, pool, norm, nn.AdaptiveAvgPool1d(1), nn.Flatten()).eval()
    x = 1000 + torch.randn(100, 1, 7)
    computed = path(attacks.pgd, model, x, NEVER, eps=0.0, steps=0).value
    off = (computed - copy.deepcopy(model).double()(x.double())[:, 0]).abs()
    # The kernel's bound has an allowance for its own rounding, which could hide a gap in this one.
    bounds = certify.affine_bounds(model, x, eps=0, backend="torch")
    least, most = (side[:, 0] for side in bounds.interval())
    assert ((least <= computed) & (computed <= most)).all()
    assert 1e-4 < off.max() < (most - least).max() < 0.2


@pytest.mark.parametrize("norm", [nn.LayerNorm(12), nn.GroupNorm(1, 2)], ids=["layer", "group"])
def test_rounding_of_a_variance_beside_a_large_mean_is_allowed_for(path, norm):
    model, x = nn.Sequential(norm, nn.Flatten()), 30 + torch.randn(100, 2, 12)
    computed = path(attacks.pgd, model, x, SumAbove(1e30, slice(1)), eps=0.0, steps=0).value
    bounds = certify.affine_bounds(model, x, eps=0, backend="torch")
    least, most = (side[:, 0] for side in bounds.interval())
    assert ((least <= computed) & (computed <= most) & (most - least < 0.5)).all()


@pytest.mark.parametrize("op", [Square(), Exp(), Sqrt(), Log(), Reciprocal()], ids=repr)
def test_steep_activation_is_computed_well_within_its_allowance(path, op):
    x = torch.cat([torch.logspace(-25, 1.8, 500), torch.linspace(0.01, 4, 1000)])[:, None]
    x = x if isinstance(op, Sqrt | Log) else torch.cat([x, -x])
    model = nn.Sequential(Linear(torch.ones(1, 1)).module(), op.module())
    computed = path(attacks.pgd, model, x, SumAbove(1e38), eps=0.0, steps=0).value[:, None]
    exact = x.double()
    assert ((computed - op.forward(exact)).abs() <= op.rounding_error(exact, exact) / 2).all()


@pytest.mark.parametrize(
    "op", [Square(), Exp(), Sqrt(), Log(), Reciprocal(), RootOfSum()], ids=repr
)
def test_steep_activations_lines_enclose_it_or_are_nan(op):
    low = 3 * torch.randn(300).double()
    high = low + 3 * torch.rand(300).double()
    x = torch.lerp(low, high, torch.linspace(0, 1, 300).double()[:, None])
    is_defined = op.forward(low).isfinite() & ((low * high > 0) | (op != Reciprocal()))
    for slope in (torch.randn(300).double(), 0 * low, *op.first_slopes(low, high)):
        (least, most), gaps = op.intercepts(low, high, slope), op.forward(x) - slope * x
        assert torch.equal(least.isfinite() & most.isfinite(), is_defined)
        assert ((least - 1e-9 <= gaps) & (gaps <= most + 1e-9))[:, is_defined].all()


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_patches_give_the_bound_of_whole_layers(monkeypatch, norm):
    layers = nn.Conv2d(1, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 3, 3, 1, 1, groups=3), nn.ELU()
    model = nn.Sequential(*layers, nn.Conv2d(3, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(360, 3))
    x, threat = torch.randn(2, 1, 8, 32), Threat(eps=0.2, norm=norm)
    by_patches = certify.affine_bounds(model, x, threat=threat, backend="torch").interval()
    monkeypatch.setattr(linear, "is_wide", lambda graph: False)
    whole = certify.affine_bounds(model, x, threat=threat, backend="torch").interval()
    torch.testing.assert_close(by_patches, whole)


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ([nn.Upsample(scale_factor=2, mode="linear")], "its Interpolate has no bound"),
        ([nn.BatchNorm1d(2, track_running_stats=False)], "statistics from the batch"),
        ([nn.Conv1d(2, 64, 300)], "a row takes .* products, and the limit is 33,554,432"),
        ([nn.Conv1d(2, 2, 15) for _ in range(40)], "its 40 convolutions take"),
        ([nn.GroupNorm(1, 2), nn.Tanh()] * 2, "pairs of its neurons depend on each other"),
    ],
)
def test_refusal_names_the_cause_and_points_to_smoothing(layers, cause):
    with pytest.raises(InputError, match=f"cannot be certified: .*{cause}.*smoothing"):
        certify.upper_bound(nn.Sequential(*layers), torch.zeros(2, 2, 4096), NEVER, eps=0.1)


def test_outputs_of_several_axes_choose_along_the_last():
    model, x = nn.Conv1d(2, 4, 3), torch.randn(2, 2, 8)
    chosen = F.one_hot(model(x).argmax(2), 6).bool()
    assert torch.equal(certify.possible_choices(model, x, eps=0.0), chosen)
    for objective in Margin(0), ChoiceCost(torch.rand(2, 4, 6)):
        with pytest.raises(InputError, match="one choice"):
            certify.upper_bound(model, x, objective, eps=0.1)
