"""A private run whose parts join records, or keep anything of one, is refused or made safe."""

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

from advmimo import InputError, attacks
from advmimo.defenses import AdversarialTraining, IterativeTraining
from advmimo.objectives import SquaredError
from advmimo.training import Records, train
from advmimo.training.plan import squared_error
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
from tests.support import mlp

pytest.importorskip("randomgen")
pytestmark = pytest.mark.usefixtures("no_noise")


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
