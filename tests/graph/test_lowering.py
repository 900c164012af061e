"""Lowering takes what is dense, and never changes the function."""

import contextlib
import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from advmimo import InputError, Joint, attacks
from advmimo.graph.folding import dense_layers, fold
from advmimo.graph.reading import graphs_of, plain_layers
from advmimo.objectives import SumAbove
from tests.support import mlp, share_close

pytestmark = pytest.mark.usefixtures("needs_kernels")
SUM = SumAbove(0.0)


class Custom(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b = nn.Linear(6, 6), nn.Linear(6, 3)
        self.norm, self.drop = nn.BatchNorm1d(6), nn.Dropout(0.5)
        self.norm.running_mean.normal_()
        self.register_buffer("mean", torch.randn(6))
        self.register_buffer("std", torch.rand(6) + 0.5)

    def forward(self, x):
        return self.function(self, x)


class ReversedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.relu()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def kernel_taken(model, x=None, objective=SUM):
    """Checks the attack against torch, and the value against the model itself."""
    x = torch.randn(50, 6) if x is None else x
    result = attacks.pgd(model, x, objective, eps=0.2, steps=5)
    twin = attacks.pgd(model, x, objective, eps=0.2, steps=5, backend="torch")
    assert share_close(result.x_adv, twin.x_adv) > 0.98
    assert share_close(result.value, objective(model.eval()(result.x_adv.clone()))) == 1
    return result.kernel


def in_place(m, x):
    hidden = m.a(x)
    hidden += m.mean
    hidden.mul_(2)
    F.elu(hidden, inplace=True)
    return m.b(hidden)


def changed_through_a_view(m, x):
    hidden = m.a(x)
    hidden.view(-1, 6).relu_()
    return m.b(hidden)


def swallowed_error(m, x):
    with contextlib.suppress(Exception):
        x = x.sin()
    return m.b(x)


GRAPHS = {
    "residual": lambda m, x: m.b(x + m.a(x).relu()),
    "sliced": lambda m, x: m.a(x)[:, :2],
    "functional": lambda m, x: m.b(F.leaky_relu(F.elu(m.a(x), alpha=0.5), 0.3)).tanh(),
    "scaled": lambda m, x: 3 * m.b(torch.sigmoid(m.a((x - m.mean) / m.std)) * m.std + 1) - 2,
    "computed constants": lambda m, x: m.b((m.mean + x) / (m.std + 1e-5).sqrt()),
    "norm and dropout": lambda m, x: m.b(m.drop(m.norm(m.a(x).relu()))),
    "matmul": lambda m, x: -(x @ m.a.weight.T + m.a.bias).relu(),
    "reshaped": lambda m, x: m.b(x.view(x.size(0), 2, 3).flatten(1)),
    "batch size": lambda m, x: m.b(x) / x.shape[0],
    "layer used twice": lambda m, x: m.b(m.a(m.a(x).tanh())),
    "mode": lambda m, x: m.b(x * 2 if m.training else x),
    "in place": in_place,
    "square": lambda m, x: m.b(x * x),
    "gelu": lambda m, x: m.b(F.gelu(m.a(x))),
    "constant first": lambda m, x: m.b(m.mean - x),
    "earlier value": lambda m, x: (m.a(x), m.b(x))[1],
}
NO_GRAPHS = {
    "unknown activation": lambda m, x: m.b(F.logsigmoid(m.a(x))),
    "branch on data": lambda m, x: m.b(x) if x.sum() > 1e9 else -m.b(x),
    "add with alpha": lambda m, x: m.b(torch.add(x, m.mean, alpha=3)),
    "rounded division": lambda m, x: m.b(x) + m.b(torch.div(x, 2, rounding_mode="floor")),
    "constant for each row": lambda m, x: m.b(x * torch.arange(len(x))[:, None]),
    "rows mixed": lambda m, x: m.b(x - x.mean(0)),
    "custom backward": lambda m, x: m.b(ReversedGradient.apply(m.a(x))),
    "keeps an activation": lambda m, x: setattr(m, "kept", m.a(x)) or m.b(m.kept),
    "changed through a view": changed_through_a_view,
    "swallowed error": swallowed_error,
}


@pytest.mark.parametrize("name", GRAPHS)
def test_custom_forward_that_is_a_graph_runs_whole(name):
    model = Custom(GRAPHS[name])
    attributes = set(vars(model))
    assert kernel_taken(model) == "loop"
    assert set(vars(model)) == attributes


@pytest.mark.parametrize("name", NO_GRAPHS)
def test_any_other_forward_takes_the_step_kernel(name):
    assert kernel_taken(Custom(NO_GRAPHS[name])) == "step"


def test_noise_in_the_forward_is_not_frozen():
    for noisy in (
        lambda m, x: m.b(x + torch.randn(6)),
        lambda m, x: m.b(x + torch.from_numpy(np.random.default_rng().random(6, np.float32))),
        lambda m, x: m.b(F.dropout(x, 0.5)),
    ):
        assert attacks.fgsm(Custom(noisy), torch.randn(4, 6), SUM, eps=0.1).kernel == "step"


def test_subclasses_are_not_taken_for_their_parents():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    class Negated(SumAbove):
        def __call__(self, outputs):
            return -super().__call__(outputs)

    assert kernel_taken(nn.Sequential(Doubled(6, 3), nn.ELU())) == "loop"
    assert kernel_taken(Residual(nn.Linear(6, 6))) == "loop"
    assert kernel_taken(mlp(6, 3), objective=Negated(0.0)) == "pass"


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].register_forward_hook(lambda m, i, output: output.sin()),
        lambda model: model.register_forward_pre_hook(lambda m, inputs: -inputs[0]),
        lambda model: model[2].register_full_backward_hook(lambda m, into, _: (-into[0],)),
        lambda model: nn.utils.parametrizations.weight_norm(model[0]),
        lambda model: setattr(model[1], "forward", torch.cos),
    ],
)
@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: Joint([m, mlp(6, 3)])])
def test_hooks_and_parametrisations_are_respected(change, wrap):
    model = mlp(6, 8, 3)
    assert kernel_taken(wrap(model)) == "loop"
    change(model)
    assert kernel_taken(wrap(model)) == "step"


def test_global_hook_is_respected():
    with nn.modules.module.register_module_forward_hook(lambda m, i, output: output * 2):
        assert kernel_taken(mlp(6, 8, 3)) == "step"


def test_batch_statistics_are_not_folded():
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4, track_running_stats=False), nn.Tanh())
    assert kernel_taken(model) == "step"


def test_changes_between_calls_are_seen():
    model = nn.Sequential(*mlp(6, 8, 6), Custom(GRAPHS["norm and dropout"]))
    changes = [
        lambda: model[0].weight.data.neg_(),
        lambda: setattr(model[0].bias, "data", torch.randn(8)),
        lambda: setattr(model[1], "alpha", 3.0),
        lambda: model.__setitem__(1, nn.Tanh()),
        lambda: model[3].norm.running_var.mul_(9),
        lambda: setattr(model[3], "function", GRAPHS["scaled"]),
    ]
    for change in changes:
        change()
        assert kernel_taken(model) == "loop"


def test_large_input_offset_loses_no_precision():
    model = Custom(lambda m, x: m.b(((x - m.mean) / m.std).tanh()))
    model.mean += 5e6
    x = model.mean + torch.randn(50, 6)
    result = attacks.fgsm(model, x, SUM, eps=0.5)
    assert result.kernel == "loop"
    exact = copy.deepcopy(model).double()(result.x_adv.double()).sum(1)
    assert torch.allclose(result.value.double(), exact, atol=1e-5)


def test_fold_that_overflows_is_left_to_torch():
    model, x = Custom(lambda m, x: m.b(x * 1e30 * 1e30)), torch.randn(5, 6) * 1e-30
    result = attacks.pgd(model, x, SUM, eps=0.0, steps=0)
    assert result.kernel == "step"
    assert torch.allclose(result.value, model(x).sum(1))


def test_wrong_width_is_named():
    for model in (mlp(6, 3), Custom(GRAPHS["functional"])):
        with pytest.raises(InputError, match="takes 6 inputs a row, but x has 5"):
            attacks.fgsm(model, torch.randn(2, 5), SUM, eps=0.1)


@pytest.mark.parametrize(
    ("layers", "is_plain"),
    [
        ([nn.Linear(6, 4), nn.ELU(0.5), nn.Linear(4, 4), nn.Linear(4, 2), nn.SiLU()], True),
        ([nn.Linear(6, 4), nn.ReLU(inplace=True), nn.Linear(4, 2), nn.Identity()], True),
        ([nn.Tanh(), nn.Linear(6, 4)], False),
        ([nn.Linear(6, 4), nn.ReLU(), nn.Tanh()], False),
        ([nn.Linear(6, 4), nn.Linear(5, 2)], False),
        ([nn.Linear(6, 4).double()], False),
        ([nn.Linear(6, 4), nn.BatchNorm1d(4)], False),
    ],
)
def test_short_cut_gives_the_folded_graph_or_nothing(layers, is_plain):
    model, cpu = nn.Sequential(*layers), torch.device("cpu")
    short = plain_layers(model, (6,), cpu)
    assert (short is not None) == is_plain
    if is_plain:
        (graph,) = graphs_of(model, (1, 6), cpu, torch.float32)
        assert short == dense_layers(fold(graph, cpu, torch.float32))
