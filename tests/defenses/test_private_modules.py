"""Differential privacy on networks as users write them: each record is clipped, once."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_sequence
from torch.utils._pytree import tree_map

from advmimo.defenses import AdversarialTraining, IterativeTraining, clipping
from advmimo.defenses.per_record import tracing
from advmimo.defenses.per_record.recurrence import unrolled
from advmimo.io import load_model, save_checkpoint
from advmimo.models.joint import Separate, wrapped
from advmimo.models.layers import Affine, SumLimit
from advmimo.objectives import SquaredError
from advmimo.training import Records, train
from tests import own_models as own
from tests.defenses.private_plans import (
    PGD,
    SEQUENCE,
    WIDTH,
    Net,
    bare,
    moved_by_each,
    noiseless_sum,
    private_plan,
    views_of,
)
from tests.support import mlp, seeded

pytest.importorskip("randomgen")
pytestmark = pytest.mark.usefixtures("no_noise")


def clipped_by_hand(plan, network, rows):
    """Plain autograd on each view of each record, in a batch of two."""
    total = 0
    for inputs, targets in zip(*views_of(plan, rows), strict=True):
        twin = copy.deepcopy(network)
        outputs = twin(torch.cat([inputs, inputs]))[: len(inputs)]
        losses = (outputs.reshape(targets.shape) - targets).abs().square().mean(1)
        (losses[0] if len(losses) == 1 else (losses[0] + losses[1:].mean()) / 2).backward()
        gradient = torch.cat(
            [
                (torch.zeros_like(p) if p.grad is None else p.grad.to_dense()).flatten()
                for p in twin.parameters()
                if p.requires_grad
            ]
        )
        total = total + gradient * min(1, plan.recipe.clip_norm / gradient.norm())
    return total


class Doubled(nn.Linear):
    def forward(self, x):
        return F.linear(x, 2 * self.weight, self.bias) + self.weight.sum(1)


class Quantise(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient


def hooked(register, hook):
    network = mlp(WIDTH, 6, WIDTH)
    getattr(network[2], register)(hook)
    return network


def used_twice():
    layer = nn.Linear(WIDTH, WIDTH)
    return nn.Sequential(layer, nn.Tanh(), layer)


def one_weight_in_two_layers():
    network = mlp(WIDTH, WIDTH, WIDTH)
    network[2].weight = network[0].weight
    return network


def weight_in_a_list():
    network = Net(lambda m, x: m.fc(x).tanh() @ m.listed[0])
    network.listed = [network.fc.weight]
    return network


def keeps_an_activation(m, x):
    m.seen = m.fc(x)
    m.log.append(m.seen.detach())
    return m.seen.tanh()


def reverses_its_gradient(m, x):
    hidden = m.fc(x)
    if m.training and hidden.requires_grad:
        hidden.register_hook(torch.neg)
    return hidden.tanh()


def recurrent(kind, **options):
    layer = kind(WIDTH, WIDTH, batch_first=True, **options)
    return Net(lambda m, x: m.fc(m.rnn(x)[0][:, -1, :WIDTH]), rnn=layer)


TRAINABLE = {
    "tied": lambda: Net(lambda m, x: F.linear(m.fc(x).tanh(), m.fc.weight.t())),
    "functional": lambda: Net(lambda m, x: F.linear(m.fc(x).tanh(), m.fc.weight)),
    "layer used twice": used_twice,
    "one weight in two layers": one_weight_in_two_layers,
    "weight in a list": weight_in_a_list,
    "bare": lambda: Net(lambda m, x: m.gain * m.fc(x) @ m.w, gain=bare(), w=bare(WIDTH, WIDTH)),
    "unused": lambda: Net(lambda m, x: m.fc(x), spare=nn.Linear(2, 2)),
    "in place": lambda: nn.Sequential(nn.ELU(inplace=True), *mlp(4, 4, 4), nn.ReLU(inplace=True)),
    "wrapped": lambda: wrapped(mlp(4, 5, 4, activation=nn.SiLU), Affine(4), SumLimit(4, 0.5)),
    "subclass": lambda: Doubled(WIDTH, WIDTH),
    "hook": lambda: hooked("register_forward_hook", lambda m, x, y: y * m.weight.norm()),
    "backward hook": lambda: hooked("register_full_backward_hook", lambda m, g, _: (-9 * g[0],)),
    "tensor hook": lambda: Net(reverses_its_gradient),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    "softmax": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Softmax(dim=1)),
    "squeeze": lambda: Net(lambda m, x: m.fc(x[:, None]).squeeze().softmax(1)),
    "branch on a value": lambda: Net(
        lambda m, x: torch.stack([m.fc(row) if row[0] > 0 else -m.fc(row) for row in x])
    ),
    "rounding": lambda: Net(lambda m, x: m.fc((8 * x).round())),
    "bias used twice": lambda: Net(lambda m, x: m.fc(x).tanh() * m.fc.bias),
    "own backward": lambda: Net(lambda m, x: Quantise.apply(3 * m.fc(x))),
    "complex": lambda: Net(lambda m, x: (m.fc(x) * m.w).sin().real, w=bare(4, dtype=torch.cfloat)),
    "keeps an activation": lambda: Net(keeps_an_activation, log=[]),
    "LSTM": lambda: recurrent(nn.LSTM, num_layers=2),
    "packed": lambda: Net(
        lambda m, x: m.rnn(pack_sequence(list(x)))[1][0], rnn=nn.GRU(WIDTH, WIDTH)
    ),
    "GRU": lambda: recurrent(nn.GRU, bidirectional=True),
    "attention": lambda: Net(
        lambda m, x: m.fc(m.attend(x, x, x)[0]).mean(1),
        attend=nn.MultiheadAttention(WIDTH, 2, batch_first=True),
    ),
    "transformer": lambda: Net(
        lambda m, x: m.encode(x)[:, 0],
        encode=nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0, batch_first=True),
    ),
    "convolution": lambda: nn.Sequential(
        nn.Conv1d(3, 2, 3), nn.GroupNorm(1, 2), nn.Flatten(), nn.Linear(4, WIDTH)
    ),
}
OF_SEQUENCES = {"LSTM", "packed", "GRU", "attention", "transformer", "convolution"}


def trainable_plan(name, *defenses, **options):
    shape = SEQUENCE if name in OF_SEQUENCES else (WIDTH,)
    return private_plan(TRAINABLE[name](), shape, *defenses, **options)


@pytest.mark.parametrize(
    "defenses",
    [pytest.param([], marks=pytest.mark.slow), [AdversarialTraining(PGD)]],
    ids=["clean", "attacked"],
)
@pytest.mark.parametrize("name", TRAINABLE)
def test_the_sum_is_that_of_gradients_clipped_by_hand(name, defenses):
    # At this clip norm some records are clipped and some are not.
    plan, rows = trainable_plan(name, *defenses, count=4, clip_norm=2.0), torch.arange(4)
    expected = clipped_by_hand(plan, plan.network, rows)
    plan.privacy.start(plan)
    torch.testing.assert_close(noiseless_sum(plan, rows), expected, rtol=1e-4, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AdversarialTraining, IterativeTraining])
@pytest.mark.parametrize("name", TRAINABLE)
def test_it_trains_and_its_attack_is_the_one_without_privacy(name, kind):
    plan, rows = trainable_plan(name, kind(PGD)), torch.arange(10)
    inputs, targets = plan.records
    expected = PGD(copy.deepcopy(plan.network), inputs, SquaredError(targets)).x_adv
    torch.testing.assert_close(views_of(plan, rows).inputs[:, 1], expected)
    before = copy.deepcopy(list(plan.network.parameters()))
    train(plan)
    assert not all(map(torch.equal, before, plan.network.parameters()))


def test_dense_weights_get_ghost_clipping_only_where_that_is_exact(monkeypatch):
    def ghosts(name):
        plan, made = trainable_plan(name, AdversarialTraining(PGD)), []
        monkeypatch.setattr(
            tracing, "of_dense_weight", lambda a, g: made.append(a.shape[1]) or ghost(a, g)
        )
        plan.privacy.start(plan)
        noiseless_sum(plan, torch.arange(3))
        return made

    ghost = tracing.of_dense_weight
    assert ghosts("in place") == ghosts("wrapped") == [2, 2]
    assert ghosts("layer used twice") == ghosts("functional") == [4]
    assert ghosts("GRU") == [2, 6, 6, 6, 6]
    assert ghosts("tied") == ghosts("subclass") == ghosts("weight norm") == []


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 5, 2, bidirectional=True, proj_size=3),
        lambda: nn.LSTM(4, 5, bias=False, batch_first=True, proj_size=2),
        lambda: nn.LSTM(4, 5, 2, dropout=1.0),
        lambda: nn.GRU(4, 5, 3, bias=False, batch_first=True, bidirectional=True),
        lambda: nn.RNN(4, 5, 2, nonlinearity="relu"),
        lambda: nn.RNN(4, 5),
        lambda: nn.LSTMCell(4, 5),
        lambda: nn.GRUCell(4, 5, bias=False),
        lambda: nn.RNNCell(4, 5),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_unrolled_recurrent_layers_are_torchs_and_run_under_vmap(make):
    def twice(x):
        if isinstance(layer, nn.RNNCellBase):
            return layer(x[1], layer(x[0]))
        return layer(x, layer(x)[1])

    layer, x = make(), torch.randn(1, 2, 3, 4)
    with unrolled(layer):
        found = torch.vmap(twice, randomness="different")(x)
    torch.testing.assert_close(tree_map(lambda each: each[0], found), twice(x[0]))


def test_dropout_draws_a_mask_for_each_record():
    network = nn.Sequential(nn.Dropout(0.5), nn.Linear(200, WIDTH, bias=False))
    nn.init.zeros_(network[1].weight)
    same = Records(torch.ones(64, 200), torch.ones(64, WIDTH))
    plan = private_plan(network, records=same, count=64, clip_norm=1e3)
    plan.privacy.start(plan)
    kept = -noiseless_sum(plan, torch.arange(64))[:200]
    assert kept.mean() == pytest.approx(32, abs=1.5)
    assert kept.std() == pytest.approx(4, rel=0.3)


@pytest.mark.parametrize("name", ["in place", "tied", "own backward"])
def test_a_record_with_no_finite_gradient_adds_nothing(name):
    def loss(outputs, targets):
        return ((outputs - 1) / targets).square().mean(1)

    plan, rows = trainable_plan(name, loss=loss), torch.arange(10)
    plan.records.targets[4] = 0
    plan.privacy.start(plan)
    torch.testing.assert_close(noiseless_sum(plan, rows), noiseless_sum(plan, rows[rows != 4]))


def test_views_whose_gradients_cancel_cannot_slip_under_the_clip():
    network = nn.Linear(WIDTH, WIDTH, bias=False)
    nn.init.zeros_(network.weight)
    plan = private_plan(network, clip_norm=1e-6)
    for seed in range(20):
        inputs, targets = torch.randn(2, 1, 1, WIDTH, generator=seeded(seed))
        views = Records(torch.cat([inputs, 1.0001 * inputs], 1), torch.cat([targets, -targets], 1))
        (total,) = clipping.GhostClipper(network).clipped_sum(plan, views, 1e-6)
        assert total.norm() <= 1.001e-6


def test_a_loss_may_read_the_weights():
    network = nn.Linear(WIDTH, WIDTH, bias=False)

    def loss(outputs, targets):
        return 0 * outputs.sum(1) + network.weight.square().sum()

    plan = private_plan(network, loss=loss, clip_norm=100)
    plan.privacy.start(plan)
    torch.testing.assert_close(noiseless_sum(plan, torch.arange(10)), 20 * network.weight.flatten())


def test_both_parts_of_a_complex_weight_get_noise():
    plan = trainable_plan("complex", clip_norm=1.0)
    plan.privacy.start(plan)
    plan.privacy.noise_multiplier = 3.0
    noise = torch.view_as_real(plan.privacy.noised(torch.zeros(4000, dtype=torch.cfloat)))
    assert noise.std(0).tolist() == pytest.approx([3, 3], rel=0.1)


@pytest.mark.parametrize("make", [own.grouped, own.Repeated, own.Recurrent, "separate"])
def test_stored_graphs_are_clipped_once_for_each_record(tmp_path, monkeypatch, make):
    def stored(make):
        save_checkpoint(tmp_path / "m.safetensors", make(), input_shape=[8])
        model = load_model(tmp_path / "m.safetensors")
        for layer in model.modules():
            layer.p = 0.0  # Dropout would differ between the two ways.
        return model

    if make == "separate":
        network, shape = Separate([stored(own.Repeated), stored(own.grouped)]), (2, 8)
        records = Records(torch.randn(10, *shape), torch.randn(10, 2, 2))
    else:
        network, records = stored(make), Records(torch.randn(10, 8), torch.randn(10, 2))
    plan = private_plan(network, (8,), AdversarialTraining(PGD), records=records)
    plan.privacy.start(plan)
    monkeypatch.setattr(clipping.GhostClipper, "_in_turn", None)
    torch.testing.assert_close(moved_by_each(plan, [0, 7]), torch.ones(2), atol=1e-3, rtol=0)
