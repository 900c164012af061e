"""The guarantee on the CPU training kernel, against autograd on each record alone."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from advmimo import InputError, Joint, attacks
from advmimo.backends import extensions
from advmimo.backends.training_kernel import KernelNetwork
from advmimo.defenses import (
    AdversarialTraining,
    DifferentialPrivacy,
    IterativeTraining,
    kernel_clipping,
    privacy,
)
from advmimo.defenses.clipping import GhostClipper
from advmimo.models.joint import Separate
from advmimo.training import Plan, Recipe, Records, Step, train
from advmimo.training.plan import record_losses, trainable
from tests.support import mlp, seeded

pytest.importorskip("randomgen")
pytestmark = pytest.mark.skipif(not extensions.instruction_sets(), reason="no CPU kernels")
INPUTS, OUTPUTS = 21, 5
PGD = attacks.PGD(eps=0.2, steps=2)


@pytest.fixture
def only_the_kernel(monkeypatch):
    """In several chunks, and with no way back to torch."""
    monkeypatch.setattr(kernel_clipping, "_MOST_ROWS", 16)
    monkeypatch.setattr(GhostClipper, "_at_once", None)
    monkeypatch.setattr(GhostClipper, "_in_turn", None)


def chain(activation=nn.ReLU):
    return mlp(INPUTS, 37, 18, OUTPUTS, activation=activation)


def partly_frozen():
    network = chain(nn.Tanh)
    network[0].requires_grad_(False)
    network[2].weight.requires_grad_(False)
    network[4].bias = None
    return network


class Strangers(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.body = nn.Linear(9, OUTPUTS), nn.Linear(INPUTS, 9)

    def forward(self, x):
        return self.head(F.elu(self.body(x))).sigmoid()


NETWORKS = {
    "chain": (chain, ()),
    "frozen": (partly_frozen, ()),
    "own forward": (Strangers, ()),
    "joint": (lambda: Joint([chain(), chain(nn.SiLU)]), (2,)),
    "separate": (lambda: Separate([chain(), chain(nn.SiLU)]), (2,)),
}


def cross_entropy(outputs, targets):
    return -(outputs.log_softmax(-1) * targets.softmax(-1)).flatten(1).sum(1)


def plan_of(network, views=1, records=23, stack=(), **changes):
    own = stack if type(network) is Separate else ()
    data = Records(
        torch.randn(records, views, *own, INPUTS, generator=seeded(1)),
        torch.randn(records, views, *stack, OUTPUTS, generator=seeded(2)),
    )
    first = Records(data.inputs[:, 0], data.targets[:, 0])
    kernel = KernelNetwork.of(network.train(), first.inputs)
    assert kernel is not None
    plan = Plan(network=network, records=first, recipe=Recipe(steps=3), kernel=kernel)
    return replace(plan, **changes), data


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def clipped(plan, views, clip_norm):
    return flat(GhostClipper(plan.network).clipped_sum(plan, views, clip_norm))


def each_gradient(plan, views):
    """In float64."""
    plan = replace(plan, network=copy.deepcopy(plan.network).double(), kernel=None)
    alone = (Records(x[None].double(), y[None].double()) for x, y in zip(*views, strict=True))
    weights = trainable(plan.network)
    return torch.stack([flat(torch.autograd.grad(record_losses(plan, r), weights)) for r in alone])


def assert_clipped_by_hand(plan, views):
    """With half of the records over the clip norm."""
    each = each_gradient(plan, views)
    norms = each.norm(dim=1, keepdim=True)
    limit = norms.median().item()
    expected = (each * (limit / norms).clamp_max(1)).sum(0)
    assert (clipped(plan, views, limit) - expected).norm() < 2e-5 * expected.norm()


@pytest.mark.usefixtures("only_the_kernel")
@pytest.mark.parametrize(
    ("views", "losses"),
    [(1, {}), (3, {}), (1, {"loss": cross_entropy}), (2, {"attacked_loss": cross_entropy})],
)
@pytest.mark.parametrize("name", NETWORKS)
def test_the_sum_is_that_of_gradients_clipped_by_hand(name, views, losses):
    torch.manual_seed(0)
    make, stack = NETWORKS[name]
    assert_clipped_by_hand(*plan_of(make(), views, stack=stack, **losses))


@pytest.mark.usefixtures("only_the_kernel")
@pytest.mark.parametrize("instruction_set", extensions.instruction_sets())
@pytest.mark.parametrize("views", [1, 2])
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e6])
def test_one_record_moves_the_sum_by_the_clip_norm(instruction_set, views, size):
    torch.manual_seed(0)
    plan, batch = plan_of(Joint([chain(), chain()]), views, stack=(2,))
    batch.inputs[[0, 11]] *= size
    with extensions.use_instruction_set(instruction_set):
        whole = clipped(plan, batch, 1e-3)
        for missing in (0, 11, 22):
            rest = clipped(plan, batch.select(torch.arange(23) != missing), 1e-3)
            assert 0.999e-3 < (whole - rest).norm() < 1.00001e-3


@pytest.mark.usefixtures("only_the_kernel")
def test_the_clip_holds_under_dropout_whose_key_follows_no_seed():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(INPUTS, 64), nn.Dropout(0.5), nn.Linear(64, OUTPUTS))
    plan, record = plan_of(network, views=2, records=1)
    found = []
    for _ in range(8):
        torch.manual_seed(0)
        found.append(clipped(plan, record, 1e-3))
    found = torch.stack(found)
    assert len(found.unique(dim=0)) == 8
    assert found.norm(dim=1).tolist() == pytest.approx([1e-3] * 8, rel=1e-4)


@pytest.mark.usefixtures("only_the_kernel")
@pytest.mark.parametrize("losses", [{}, {"loss": lambda y, t: (y - t).square().mean(1)}])
@pytest.mark.parametrize("part", [0, 1], ids=["input", "target"])
@pytest.mark.parametrize("value", [math.nan, math.inf, 3e38, 1e25])
def test_a_record_with_no_finite_norm_adds_nothing(value, part, losses):
    torch.manual_seed(0)
    plan, batch = plan_of(chain(), views=2, **losses)
    bad = torch.isin(torch.arange(23), torch.tensor([0, 9, 10, 22]))
    batch[part][bad, 1, :3] = value
    rest = clipped(plan, batch.select(~bad), 0.1)
    torch.testing.assert_close(clipped(plan, batch, 0.1), rest)
    assert not clipped(plan, batch.select(bad), 0.1).any()


@pytest.mark.usefixtures("only_the_kernel")
@pytest.mark.parametrize("gap", [0.0, 1e-7, 1e-4])
def test_views_whose_gradients_cancel_neither_pass_the_clip_nor_swallow_others(gap):
    network = nn.Linear(INPUTS, OUTPUTS, bias=False)
    nn.init.zeros_(network.weight)
    plan, batch = plan_of(network, views=2, records=8)
    batch.inputs[5, 1] = (1 + gap) * batch.inputs[5, 0].mul_(1e4)
    batch.targets[5, 1] = -batch.targets[5, 0].mul_(1e4)
    rest = clipped(plan, batch.select(torch.arange(8) != 5), 1e-3)
    assert (clipped(plan, batch, 1e-3) - rest).norm() <= 1e-3


@pytest.mark.usefixtures("only_the_kernel")
def test_a_loss_that_mixes_rows_still_meets_one_record_at_a_time():
    def loss(outputs, targets):
        return (outputs - targets).square().mean(1) / targets.abs().max()

    torch.manual_seed(0)
    assert_clipped_by_hand(*plan_of(chain(), loss=loss))


def test_it_holds_where_the_kernel_skips_the_zeros_of_wide_layers(monkeypatch):
    """The kernel chooses that by a count over many records."""
    monkeypatch.setattr(GhostClipper, "_at_once", None)
    torch.manual_seed(0)
    network = mlp(INPUTS, 256, 256, 256, OUTPUTS, activation=nn.ReLU)
    for layer, shift in zip(network[:-1:2], (0.4, 0.1, 0.04), strict=True):
        layer.bias.data -= shift
    plan, batch = plan_of(network, views=2, records=64)
    for end in (2, 4, 6):
        assert 0.05 < (network[:end](batch.inputs) > 0).float().mean() < 0.35
    assert_clipped_by_hand(plan, batch)
    whole, others = clipped(plan, batch, 1e-3), torch.arange(64) != 40
    rest = clipped(plan, batch.select(others), 1e-3)
    assert 0.999e-3 < (whole - rest).norm() < 1.00001e-3
    for value in (math.nan, math.inf):
        batch.inputs[40, 0, 0] = value
        assert (clipped(plan, batch, 1e-3) - rest).norm() < 1e-8


def branching(outputs, targets):
    return (outputs - targets).abs().mean(1) * (2 if targets.sum() > 0 else 1)


def hooking(outputs, targets):
    outputs = outputs.clone()
    if outputs.requires_grad:
        outputs.register_hook(lambda gradient: gradient.clamp_min(0))
    return (outputs - targets).square().mean(1)


@pytest.mark.parametrize("loss", [branching, hooking])
def test_a_loss_that_vmap_cannot_follow_goes_to_torch(loss):
    torch.manual_seed(0)
    assert_clipped_by_hand(*plan_of(chain(), loss=loss))


def test_a_loss_that_reads_the_weights_goes_to_torch():
    network = nn.Linear(INPUTS, OUTPUTS, bias=False)
    plan, batch = plan_of(network, loss=lambda y, t: 0 * y.sum(1) + network.weight.square().sum())
    torch.testing.assert_close(clipped(plan, batch, 100), 2 * 23 * network.weight.flatten())


def test_a_hook_on_a_weight_goes_to_torch():
    network = nn.Linear(INPUTS, OUTPUTS)
    plan, batch = plan_of(network)
    network.weight.register_hook(torch.zeros_like)
    assert not clipped(plan, batch, 1.0)[:-OUTPUTS].any()


@pytest.mark.usefixtures("only_the_kernel")
def test_what_a_loss_writes_to_the_network_does_not_reach_the_backward_pass():
    torch.manual_seed(0)
    network = chain()

    def spoiling(outputs, targets):
        network[4].weight.data *= 2
        return (outputs - targets).square().mean(1)

    plan, batch = plan_of(network)
    expected = clipped(plan, batch, 0.1)
    torch.testing.assert_close(clipped(replace(plan, loss=spoiling), batch, 0.1), expected)


def test_a_batch_norm_never_meets_records_on_the_kernel():
    plan, batch = plan_of(nn.Sequential(chain(), nn.BatchNorm1d(OUTPUTS)), views=2)
    assert plan.kernel.takes(batch.inputs[0])
    whole, rest = clipped(plan, batch, 1e-3), clipped(plan, batch.select(slice(1, None)), 1e-3)
    assert (whole - rest).norm() < 1.0001e-3
    assert not plan.network[1].running_mean.any()


def test_a_network_that_the_kernel_takes_is_still_refused_for_mixing_in_eval_mode():
    class Centred(Strangers):
        def forward(self, x):
            return super().forward(x if self.training else x - x.mean(0))

    plan, _ = plan_of(Centred())
    with pytest.raises(InputError, match="mixes the records"):
        train(DifferentialPrivacy(1).apply(plan))


def test_a_loss_with_state_still_runs_once_a_step_on_zeros(monkeypatch):
    class Counting:
        calls = 0

        def __call__(self, outputs, targets):
            self.calls += 1
            return (outputs - targets).square().mean(1)

    monkeypatch.setattr(privacy, "calibrate", lambda epsilon, *_: (1.0, epsilon))
    plan, _ = plan_of(chain(), loss=Counting())
    train(DifferentialPrivacy(1).apply(plan))
    assert plan.loss.calls == plan.recipe.steps


@pytest.mark.parametrize("also", [[], [AdversarialTraining(PGD)], [IterativeTraining(PGD)]])
def test_training_clips_on_the_kernel_and_an_empty_batch_gets_noise(also, monkeypatch):
    monkeypatch.setattr(privacy, "calibrate", lambda epsilon, *_: (2.0, epsilon))
    monkeypatch.setattr(GhostClipper, "_at_once", None)
    batches = iter([torch.arange(20), torch.arange(0), torch.arange(1)])
    monkeypatch.setattr(privacy.GaussianMechanism, "sample", lambda *_: next(batches))
    on_kernel, of_chunk = [], kernel_clipping._of_chunk

    def counted(kernel, plan, views, clip_norm):
        sums = of_chunk(kernel, plan, views, clip_norm)
        on_kernel.append(len(views.inputs))
        return sums

    monkeypatch.setattr(kernel_clipping, "_of_chunk", counted)
    plan, _ = plan_of(chain(), kernel=None, recipe=Recipe(steps=3, batch_size=10, clip_norm=0.5))
    for defense in (DifferentialPrivacy(1), *also):
        plan = defense.apply(plan)
    released, gradient = [], plan.privacy.gradient

    def seen(current, views):
        gradient(current, views)
        released.append(flat(weight.grad for weight in trainable(current.network)))

    plan.privacy.gradient = seen
    train(plan)
    assert on_kernel == [20, 1]
    assert released[1].std() == pytest.approx(2.0 * 0.5 / 10, rel=0.12)


@pytest.mark.parametrize("attack", [PGD, attacks.FGSM(eps=0.2)])
@pytest.mark.usefixtures("no_noise")
def test_no_record_changes_the_attacked_view_of_another(attack):
    """At widths for which a training attack takes 16-bit products."""
    torch.manual_seed(0)
    network = Joint(mlp(INPUTS, 256, 256, OUTPUTS, activation=nn.ReLU) for _ in "ab")
    plan, _ = plan_of(network, records=60, stack=(2,))
    plan = AdversarialTraining(attack).apply(DifferentialPrivacy(1).apply(plan))
    plan.records.inputs[7] *= 1e6

    def views(rows):
        return plan.privacy.views(plan, plan.records.select(rows), Step(0, rows, seeded())).inputs

    rows = torch.arange(60)
    whole = views(rows)
    for kept in (rows != 7, rows == 3):
        assert torch.equal(views(rows[kept]), whole[kept])
