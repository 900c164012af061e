"""Differential privacy on networks as users write them: it holds, or the run is refused."""

import copy
import random
import warnings
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_sequence
from torch.utils._pytree import tree_map

from advmimo import InputError, attacks
from advmimo.defenses import (
    AdversarialTraining,
    DifferentialPrivacy,
    IterativeTraining,
    clipping,
    privacy,
)
from advmimo.defenses.per_record import tracing
from advmimo.defenses.per_record.recurrence import unrolled
from advmimo.io import load_model, save_checkpoint
from advmimo.models.joint import Separate, wrapped
from advmimo.models.layers import Affine, SumLimit
from advmimo.objectives import SquaredError
from advmimo.training import Plan, Recipe, Records, Step, train
from advmimo.training.plan import squared_error
from tests import own_models as own
from tests.support import mlp, seeded

pytest.importorskip("randomgen")
WIDTH = 4
PGD = attacks.PGD(eps=0.2, steps=2)


@pytest.fixture(autouse=True)
def _no_noise(monkeypatch):
    monkeypatch.setattr(privacy, "calibrate", lambda epsilon, *_: (0.0, epsilon))


class Net(nn.Module):
    """`forward(self, x)` with these parts, and a dense layer `fc`."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.fc, self._forward = nn.Linear(WIDTH, WIDTH), forward
        for name, part in parts.items():
            is_buffer = type(part) is torch.Tensor
            (self.register_buffer if is_buffer else self.__setattr__)(name, part)

    def forward(self, x):
        return self._forward(self, x)


def private_plan(network, shape=(WIDTH,), *defenses, count=10, clip_norm=0.01, **changes):
    inputs = torch.randn(count, *shape, generator=seeded(1))
    records = Records(inputs, torch.randn(count, WIDTH, generator=seeded(2)))
    recipe = Recipe(steps=2, batch_size=count, clip_norm=clip_norm)
    plan = Plan(**{"network": network, "records": records, "recipe": recipe} | changes)
    for defense in (DifferentialPrivacy(1), *defenses):
        plan = defense.apply(plan)
    return plan


def views_of(plan, rows):
    return plan.privacy.views(plan, plan.records.select(rows), Step(0, rows, seeded()))


def noiseless_sum(plan, rows):
    plan.privacy.gradient(plan, views_of(plan, rows))
    gradients = [p.grad.flatten() for p in plan.network.parameters() if p.requires_grad]
    return len(plan.records.inputs) * torch.cat(gradients)


def moved_by_each(plan, missing):
    """In clip norms."""
    rows = torch.arange(len(plan.records.inputs))
    whole = noiseless_sum(plan, rows)
    gaps = [(whole - noiseless_sum(plan, rows[rows != row])).norm() for row in missing]
    return torch.stack(gaps) / plan.recipe.clip_norm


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


def bare(*shape, dtype=None):
    return nn.Parameter(torch.randn(shape, dtype=dtype))


def recurrent(kind, **options):
    layer = kind(WIDTH, WIDTH, batch_first=True, **options)
    return Net(lambda m, x: m.fc(m.rnn(x)[0][:, -1, :WIDTH]), rnn=layer)


SEQUENCE = (3, WIDTH)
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


def running_mean(m, x):
    if m.training:
        m.mean.lerp_(x.mean(0), 0.1)
    return m.fc(x if m.training else x - m.mean)


def remembers(m, x):
    outputs, m.last = m.fc(x) + m.last, x.detach().mean()
    return outputs


def first_batch_sets_the_bias(m, x):
    if not m.ready:
        m.fc.bias.data, m.ready = -x.mean(0), True
    return m.fc(x)


MIXES, LEARNS = "mixes the records", "updates .* from its input"
REFUSED = {
    "unit power": (lambda m, x: (y := m.fc(x)) / y.square().mean().sqrt(), {}, MIXES),
    "batch_norm": (lambda m, x: F.batch_norm(m.fc(x), None, None, training=True), {}, MIXES),
    "detached peak": (lambda m, x: m.fc(x / x.detach().abs().max()), {}, MIXES),
    "neighbours": (lambda m, x: m.fc(x + x.view(-1, 2, 4).flip(1).flatten(0, 1)), {}, MIXES),
    "softmax over rows": (lambda m, x: m.fc(x).softmax(0), {}, MIXES),
    "under dropout": (lambda m, x: F.dropout(m.fc(x - x.mean(0)), 0.5, m.training), {}, MIXES),
    "only in eval mode": (lambda m, x: m.fc(x if m.training else x - x.mean(0)), {}, MIXES),
    "closed gate": (
        lambda m, x: m.fc(x + m.gate * x.mean(0)),
        {"gate": nn.Parameter(torch.zeros(()))},
        MIXES,
    ),
    "batch as time": (
        lambda m, x: m.fc(m.rnn(x[:, None])[0][:, 0]),
        {"rnn": nn.GRU(WIDTH, WIDTH)},
        r"'rnn' \(GRU\) mixes.*batch_first=True",
    ),
    "batch size": (lambda m, x: m.fc(x) / len(x), {}, "batch's size"),
    "row number": (lambda m, x: m.fc(x + torch.arange(len(x))[:, None]), {}, "place in it"),
    "buffer": (running_mean, {"mean": torch.zeros(WIDTH)}, "updates 'mean' from its input"),
    "attribute": (remembers, {"last": 0.0}, LEARNS),
    "first batch": (first_batch_sets_the_bias, {"ready": False}, MIXES),
    "instance statistics": (
        lambda m, x: m.fc(m.norm(x[:, None])[:, 0]),
        {"norm": nn.InstanceNorm1d(1, track_running_stats=True)},
        "'norm.running_mean'",
    ),
    "renormed rows": (
        lambda m, x: m.fc(x) + m.table((20 * x[:, 0].abs()).long()),
        {"table": nn.Embedding(200, WIDTH, max_norm=0.1)},
        "'table.weight'",
    ),
    "own generator": (
        lambda m, x: m.fc(x + torch.tensor(m.noise.normal(size=x.shape)).to(x)),
        {"noise": np.random.default_rng(0)},
        "a generator of its own",
    ),
    "tuple": (lambda m, x: (m.fc(x), x), {}, "one tensor, not a tuple"),
    "no finite gradient": (lambda m, x: (0 * m.fc(x)).sqrt(), {}, "NaN or infinite for every"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_network_that_joins_records_is_refused_and_left_as_it_was(name):
    forward, parts, message = REFUSED[name]
    network = Net(forward, **copy.deepcopy(parts))
    before = copy.deepcopy(network.state_dict())
    with pytest.raises(InputError, match=message):
        train(private_plan(network))
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


def test_torchscript_is_refused_by_name():
    with warnings.catch_warnings(action="ignore"):
        network = torch.jit.script(mlp(WIDTH, WIDTH))
    with pytest.raises(InputError, match="is TorchScript"):
        train(private_plan(network))


def test_a_column_of_outputs_meets_its_own_targets():
    outputs, targets = torch.tensor([[1.0], [5.0]]), torch.tensor([0.0, 2.0])
    assert squared_error(outputs, targets).tolist() == [1, 9]
    with pytest.raises(InputError, match=r"outputs are \[2, 2\], but the targets \[2\]"):
        squared_error(outputs.expand(2, 2), targets)


def test_equal_records_do_not_hide_mixing():
    same = Records(torch.ones(10, WIDTH), torch.ones(10, WIDTH))
    with pytest.raises(InputError, match=MIXES):
        train(private_plan(Net(REFUSED["unit power"][0]), records=same))


def mixup(batch, generator):
    order = torch.randperm(len(batch.inputs), generator=generator)
    return Records((batch.inputs + batch.inputs[order]) / 2, batch.targets)


@dataclass(frozen=True, kw_only=True)
class Averaged(attacks.PGD):
    """It inherits `row_by_row = True`, which is false of it."""

    def __call__(self, model, x, objective):
        result = super().__call__(model, x, objective)
        return replace(result, x_adv=x + (result.x_adv - x).mean(0))


@dataclass(frozen=True)
class AnotherView:
    change: object

    def apply(self, plan):
        def views(current, batch, step):
            inputs, targets = plan.views(current, batch, step)
            inputs = torch.cat([inputs, self.change(batch.inputs)[:, None]], 1)
            return Records(inputs, torch.cat([targets, batch.targets[:, None]], 1))

        return replace(plan, views=views)


def batch_nmse(outputs, targets):
    return (outputs - targets).square().sum(1) / targets.square().mean()


@pytest.mark.parametrize(
    ("defenses", "changes", "message"),
    [
        ([], {"loss": nn.MSELoss()}, "the loss must be per row"),
        ([], {"loss": nn.MSELoss(reduction="none")}, r"per row, but 8 rows gave \[8, 4\]"),
        ([], {"loss": batch_nmse}, "the loss mixes"),
        ([], {"augment": mixup}, "the augmentation mixes"),
        ([AdversarialTraining(PGD)], {"attacked_loss": batch_nmse}, "the attacked loss mixes"),
        (
            [AdversarialTraining(PGD)],
            {"objective": lambda targets: SquaredError(targets - targets.mean(0))},
            "objective mixes",
        ),
        ([IterativeTraining(Averaged(eps=0.1, steps=1))], {}, "the training attack mixes"),
        ([AnotherView(lambda x: x.flip(0))], {}, "a defence's views mixes"),
    ],
)
def test_the_rest_of_a_plan_may_not_join_records_either(defenses, changes, message):
    with pytest.raises(InputError, match=message):
        train(private_plan(mlp(WIDTH, WIDTH), (WIDTH,), *defenses, **changes))


def only_in_large_batches(x):
    return x - 5 * x.mean(0) if len(x) > 16 else x


@dataclass(frozen=True, kw_only=True)
class MixesInLargeBatches(attacks.PGD):
    def __call__(self, model, x, objective):
        return super().__call__(model, only_in_large_batches(x), objective)


def mixing_loss(outputs, targets):
    return (only_in_large_batches(outputs) - targets).square().mean(1)


@pytest.mark.parametrize(
    ("forward", "defense", "changes"),
    [
        (lambda m, x: m.fc(only_in_large_batches(x)).sin(), AdversarialTraining(PGD), {}),
        (lambda m, x: -m.fc(x) if len(x) == 24 else m.fc(x), AdversarialTraining(PGD), {}),
        (None, AdversarialTraining(PGD), {"loss": mixing_loss}),
        (None, AdversarialTraining(PGD), {"objective": lambda t: lambda y: mixing_loss(y, t)}),
        (None, AdversarialTraining(MixesInLargeBatches(eps=0.1, steps=1)), {}),
        (None, AnotherView(only_in_large_batches), {}),
        (
            None,
            AnotherView(torch.neg),
            {"augment": lambda batch, _: batch._replace(inputs=only_in_large_batches(batch[0]))},
        ),
    ],
    ids=["network", "batch size", "loss", "objective", "attack", "views", "augmentation"],
)
def test_mixing_that_the_trials_miss_still_cannot_pass_the_clip(forward, defense, changes):
    network = Net(forward) if forward else mlp(WIDTH, WIDTH)
    plan = private_plan(network, (WIDTH,), defense, count=24, **changes)
    plan.records.inputs[2] *= 100
    plan.privacy.start(plan)
    assert moved_by_each(plan, [2]) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("defenses", [[], [AdversarialTraining(PGD)]], ids=["clean", "attacked"])
def test_nothing_that_a_forward_keeps_of_a_record_outlasts_it(defenses):
    def keeps_outliers(m, x):
        if x.abs().max() > 50:
            m.peak.copy_(x.detach().abs().max())
            m.fc.bias.data += x.detach().sum()
            m.notes["rows"].append(x)
            m.array[0] = x.sum().item()
        return m.fc(x) * m.peak

    network = Net(keeps_outliers, peak=torch.ones(()), notes={"rows": []}, array=np.zeros(1))
    plan = private_plan(network, (WIDTH,), *defenses, count=40)
    plan.records.inputs[1] *= 1000
    before = copy.deepcopy(network.state_dict())
    plan.privacy.start(plan)
    assert moved_by_each(plan, [1]) == pytest.approx(1, abs=1e-3)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert (network.notes, network.array[0]) == ({"rows": []}, 0)


class Peak:
    """The largest value above `floor` that it has met, as a scale; and a count of its calls."""

    row_by_row = True

    def __init__(self, floor):
        self.floor, self.peak, self.calls = floor, 1.0, 0

    def scaled(self, values):
        scaled, largest = values / self.peak, float(values.detach().abs().max())
        self.peak, self.calls = largest if largest > self.floor else self.peak, self.calls + 1
        return scaled


class PeakLoss(Peak):
    def __call__(self, outputs, targets):
        return self.scaled(outputs - targets).square().mean(1)


class PeakAugment(Peak):
    def __call__(self, batch, generator):
        return batch._replace(inputs=self.scaled(batch.inputs))


class PeakAttack(Peak):
    def __call__(self, model, x, objective):
        return replace(PGD(model, x, objective), x_adv=self.scaled(x))


def plan_with(part, **options):
    defenses = [AdversarialTraining(part)] if isinstance(part, PeakAttack) else []
    changes = {PeakLoss: {"loss": part}, PeakAugment: {"augment": part}}.get(type(part), {})
    return private_plan(mlp(WIDTH, WIDTH), (WIDTH,), *defenses, **changes, **options)


@pytest.mark.parametrize("kind", [PeakLoss, PeakAugment, PeakAttack])
def test_a_loss_an_augmentation_or_an_attack_keeps_nothing_of_a_record(kind):
    with pytest.raises(InputError, match="remembers earlier batches"):
        train(plan_with(kind(floor=0), count=20))
    part = kind(floor=50)
    plan = plan_with(part, count=32)
    plan.records.inputs[1] *= 1000
    plan.privacy.start(plan)
    assert moved_by_each(plan, [1]) == pytest.approx(1, abs=1e-3)
    assert (part.peak, part.calls) == (1, 2)


@pytest.mark.parametrize("draw", [np.random.rand, random.random])
def test_a_known_seed_of_numpy_or_python_does_not_reach_a_private_step(draw):
    def seed():
        np.random.seed(0)
        random.seed(0)

    def twice(plan, measure):
        plan.privacy.start(plan)
        for _ in range(2):
            seed()
            yield measure(plan, torch.arange(10))

    plan = private_plan(mlp(WIDTH, WIDTH), (WIDTH,), AnotherView(lambda x: x + draw()))
    assert not torch.equal(*(views.inputs for views in twice(plan, views_of)))
    plan = private_plan(Net(lambda m, x: m.fc(x + draw())))
    assert not torch.equal(*twice(plan, noiseless_sum))
    afterwards = draw()
    seed()
    assert afterwards == draw()


@pytest.mark.parametrize("noise", [nn.RReLU(), lambda x: x + torch.poisson(x.detach().abs())])
def test_draws_that_follow_the_values_are_no_mixing(noise):
    network = Net(lambda m, x: m.noise(m.fc(x)), noise=noise)
    before = network.fc.weight.clone()
    train(private_plan(network))
    assert not torch.equal(network.fc.weight, before)


def test_state_that_needs_no_data_moves_once_a_step():
    def counts(m, x):
        m.calls += m.training
        return m.fc(x)

    network = Net(counts, calls=torch.zeros(()))
    parametrizations.spectral_norm(network.fc)
    train(private_plan(network, (WIDTH,), AdversarialTraining(PGD)))
    assert network.calls == 2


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


BLOCKS = {
    "dense": lambda m, layer, x: layer(x),
    "transposed": lambda m, layer, x: F.linear(x, layer.weight.t()),
    "functional": lambda m, layer, x: F.linear(x, layer.weight, m.vector),
    "einsum": lambda m, layer, x: torch.einsum("nti,oi->nto", x, layer.weight),
    "residual": lambda m, layer, x: x + layer(layer(x).relu_()),
    "bare": lambda m, layer, x: x * m.vector + layer.bias,
    "over time": lambda m, layer, x: x.cumsum(1) / x.square().mean((1, 2), keepdim=True).add(1),
    "unrolled": lambda m, layer, x: torch.stack(
        [h := layer(x[:, 0]), h := layer(h.tanh() + x[:, 1]), layer(h.tanh() + x[:, 2])], 1
    ),
    "recurrent": lambda m, layer, x: m.rnn(x)[0],
    "attention": lambda m, layer, x: m.attend(x, layer(x), x)[0],
}
OVER_THE_BATCH = {
    "centred": lambda m, layer, x: x - x.mean(0),
    "unit power": lambda m, layer, x: x / x.square().mean().sqrt(),
    "peak": lambda m, layer, x: x / x.detach().abs().amax(),
    "rolled": lambda m, layer, x: x + layer(x).roll(1, 0),
    "batch norm": lambda m, layer, x: F.batch_norm(x, None, None, training=True),
    "batch as time": lambda m, layer, x: m.rnn(x.transpose(0, 1))[0].transpose(0, 1),
    "rarely": lambda m, layer, x: only_in_large_batches(x),
}


def random_network(choose):
    """With the names of its blocks. They draw on two dense layers, so most share their weights."""
    names = choose.choices(list(BLOCKS), k=choose.randint(1, 4))
    if choose.random() < 0.35:
        names.insert(choose.randint(0, len(names)), choose.choice(list(OVER_THE_BATCH)))
    blocks = [((BLOCKS | OVER_THE_BATCH)[name], choose.choice(["fc", "other"])) for name in names]

    def forward(m, x):
        for block, layer in blocks:
            x = F.elu(block(m, getattr(m, layer), x))
        return m.fc(x).mean(1)

    network = Net(
        forward,
        other=nn.Linear(WIDTH, WIDTH),
        vector=bare(WIDTH),
        rnn=choose.choice([nn.RNN, nn.GRU, nn.LSTM])(WIDTH, WIDTH, batch_first=True),
        attend=nn.MultiheadAttention(WIDTH, 2, batch_first=True),
    )
    return network, names


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 6)) for seed in range(120)]
)
def test_one_record_moves_a_random_networks_sum_by_at_most_the_clip_norm(seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    network, names = random_network(choose)
    defenses = choose.choice([[], [AdversarialTraining(attacks.FGSM(eps=0.2))]])
    plan = private_plan(network, SEQUENCE, *defenses, count=18)
    plan.records.inputs[0] *= 30
    if set(names) & (set(OVER_THE_BATCH) - {"rarely"}):
        with pytest.raises(InputError, match=MIXES):
            plan.privacy.start(plan)
    else:
        plan.privacy.start(plan)
        moved = moved_by_each(plan, [0, choose.randrange(1, 18)])
        assert moved.tolist() == pytest.approx([1, 1], abs=1e-3), names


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
