"""The training kernel against autograd in float64, on every instruction set."""

import copy
import math
from itertools import combinations, pairwise
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from advmimo.backends import extensions
from advmimo.backends.training_kernel import KernelNetwork, on_kernel
from advmimo.errors import BackendError
from advmimo.graph.ops.activations import activations
from advmimo.graph.weights import affine
from advmimo.models.joint import Joint, Separate

pytestmark = pytest.mark.usefixtures("needs_kernels")


@pytest.fixture(params=extensions.instruction_sets())
def each_set(request):
    with extensions.use_instruction_set(request.param):
        yield


def dense(*widths, between=lambda width: [nn.Tanh()]):
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [*(between(inputs) if layers else []), nn.Linear(inputs, outputs)]
    return nn.Sequential(*layers)


def partly_frozen():
    network = dense(9, 20, 17, 33, 5, 6)
    for frozen in network[0], network[2].weight, network[4].bias, network[8]:
        frozen.requires_grad_(False)
    return network


def batch_norm(width, **options):
    layer = nn.BatchNorm1d(width, **options)
    for weight in layer.parameters():
        nn.init.uniform_(weight, 0.5, 1.5)
    return layer


class Strangers(nn.Module):
    def __init__(self, share=0.0):
        super().__init__()
        self.last, self.first, self.share = nn.Linear(21, 4), nn.Linear(6, 21), share

    def forward(self, x):
        x = F.relu(self.first(x.view(x.size(0), -1)), inplace=True)
        x = F.dropout(F.dropout(x, 0.9, training=False), self.share, self.training)
        return self.last(x) if self.training else self.last(x).sigmoid()


class Standardising(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.spread = nn.Buffer(torch.randn(19)), nn.Buffer(torch.rand(19) + 0.5)
        self.first, self.last = nn.Linear(19, 19), nn.Linear(19, 3)

    def forward(self, x):
        x = torch.tanh(self.first((x - self.mean) / self.spread) / self.spread)
        return self.last(x / 3 + self.mean) * 20 - 0.5


APART = {
    "constants": (Standardising, (19,)),
    "one layer": (lambda: nn.Linear(1, 1), (1,)),
    "odd widths": (lambda: dense(7, 33, 16, 1, 65, 3), (7,)),
    "wide": (lambda: dense(300, 70, 290), (300,)),
    "no bias": (lambda: nn.Sequential(nn.Linear(5, 9, False), nn.ELU(0.5), dense(9, 2)), (5,)),
    "frozen": (partly_frozen, (9,)),
    "joint": (lambda: Joint([dense(6, 40, 3), dense(6, 8, 19, 3)]), (6,)),
    "separate": (lambda: Separate([dense(6, 40, 3), dense(6, 3)]), (2, 6)),
    "a stranger's": (Strangers, (2, 3)),
    "fixed layers": (
        lambda: nn.Sequential(
            nn.Flatten(),
            affine(torch.randn(18), torch.randn(18), 1.0).module(),
            nn.Tanh(),
            nn.Linear(18, 20),
            affine(1.0, 3.0, -2.0).module(),
            nn.SiLU(),
            nn.Softplus(2.0),
            nn.Unflatten(1, (4, 5)),
        ),
        (3, 6),
    ),
}
NORMED = {
    "batch norm": (lambda: dense(7, 35, 9, 3, between=lambda n: [batch_norm(n), nn.ELU()]), (7,)),
    "batch norms at the ends": (
        lambda: Joint(
            [
                nn.Sequential(batch_norm(7, momentum=0.3, eps=0.1), dense(7, 9, 4)),
                nn.Sequential(
                    dense(7, 20, 4, between=lambda n: [nn.ELU(), batch_norm(n, affine=False)]),
                    batch_norm(4, track_running_stats=False),
                ),
            ]
        ),
        (7,),
    ),
}


def assert_close(found, expected):
    scale = max(float(each.abs().max()) for each in expected)
    for one, other in zip(found, expected, strict=True):
        torch.testing.assert_close(one.double(), other.double(), rtol=1e-4, atol=3e-6 * scale)


def trained(network):
    return [each for each in network.parameters() if each.requires_grad]


def taped(network, x, behind=None, seed=0):
    tape = KernelNetwork.of(network.train(), x).forward(x, seed)
    tape.backward(torch.ones_like(tape.outputs) if behind is None else behind)
    return tape


def assert_is_autograd(network, x):
    twin = copy.deepcopy(network).double().train()
    outputs = twin(x.double())
    behind = torch.randn(outputs.shape)
    tape = taped(network, x, behind)
    assert_close([tape.outputs], [outputs.detach()])
    assert_close(tape.gradients(), torch.autograd.grad(outputs, trained(twin), behind.double()))
    for own, expected in zip(network.buffers(), twin.buffers(), strict=True):
        assert_close([own], [expected])


@pytest.mark.parametrize("name", APART | NORMED)
def test_outputs_gradients_and_statistics_are_torchs(each_set, name):
    make, row = (APART | NORMED)[name]
    for rows in (1, 7, 20, 531) if name in APART else (7, 131):
        assert_is_autograd(make(), torch.randn(rows, *row))


def test_every_activation(each_set):
    names = extensions.kernels(torch.device("cpu")).module.activations
    known = [kind for kind in activations() if kind.name in names]
    assert len(known) > 15
    for kind in known:
        network = dense(5, 19, 3, between=lambda width, kind=kind: [kind().module()])
        if kind.name in ("sqrt", "log", "reciprocal"):
            nn.init.constant_(network[0].bias, 4.0)
        assert_is_autograd(network, torch.randn(13, 5))


@pytest.mark.parametrize("views", [1, 3])
@pytest.mark.parametrize("name", ["odd widths", "no bias", "frozen", "joint"])
def test_each_records_norm_and_factor(each_set, name, views):
    make, row = APART[name]
    network, x, factors = make(), torch.randn(6 * views, *row), torch.rand(6)
    twin = copy.deepcopy(network).double()
    behind = torch.randn(network(x).shape)
    each = [
        torch.autograd.grad(twin(own.double()), trained(twin), gradient.double())
        for own, gradient in zip(x.split(views), behind.split(views), strict=True)
    ]
    squares = torch.stack([sum(part.square().sum() for part in own) for own in each])
    x[views], behind[5 * views], factors[[1, 5]] = math.nan, math.inf, 0
    tape = taped(network, x, behind)
    norms = tape.squared_norms(views)
    assert norms.isfinite().tolist() == (factors > 0).tolist()
    torch.testing.assert_close(norms[factors > 0], squares[factors > 0], rtol=1e-4, atol=0)
    sums = [sum(map(torch.mul, factors, parts)) for parts in zip(*each, strict=True)]
    assert_close(tape.gradients(factors), sums)
    assert not any(part.any() for part in tape.gradients(torch.zeros(6)))


def rectified(rectifier, bias):
    """A LeakyReLU of slope 0 is a ReLU whose zeros the kernel does not skip."""
    torch.manual_seed(1)
    network = dense(140, 300, 131, 270, 135, between=lambda width: [rectifier(), nn.Dropout(0.1)])
    for layer in network[::3]:
        nn.init.constant_(layer.bias, bias * (1 if layer is network[0] else 0.15))
    return network


@pytest.mark.parametrize("bias", [-9.0, -0.6, -0.2, 0.5])
def test_skipping_zeros_changes_no_bit(each_set, bias):
    x, behind, factors = torch.randn(300, 140), torch.randn(300, 135), torch.rand(300)
    # The rows that a tile is judged by are not like the others.
    x[20:66] *= 9
    x[280], factors[280] = math.nan, 0
    skipping, whole = (
        taped(rectified(kind, bias), x, behind) for kind in (nn.ReLU, lambda: nn.LeakyReLU(0.0))
    )
    assert torch.equal(skipping.outputs[:280], whole.outputs[:280])
    assert skipping.outputs[280].isnan().all()
    assert all(map(torch.equal, skipping.gradients(factors), whole.gradients(factors)))


def test_no_rows_have_no_gradient():
    tape = taped(APART["joint"][0](), torch.empty(0, 6))
    assert tape.outputs.shape == (0, 2, 3)
    assert tape.squared_norms(2).shape == (0,)
    assert not any(part.any() for part in tape.gradients(torch.empty(0)))


def masking(width, *shares):
    """Its outputs on ones are its masks."""
    layer = nn.Linear(width, width, bias=False)
    nn.init.eye_(layer.weight)
    return nn.Sequential(layer, *map(nn.Dropout, shares))


@pytest.mark.parametrize("share", [0.05, 0.5])
def test_dropout_is_fair_and_independent(share):
    x, network = torch.ones(2048, 96), Joint([masking(96, share), masking(96, share)])
    masks = [m for seed in (0, 1, 2**63) for m in taped(network, x, seed=seed).outputs.unbind(1)]
    assert masks[0].unique().tolist() == [0, pytest.approx(1 / (1 - share))]
    units = [((m == 0).double() - share) / math.sqrt(share * (1 - share)) for m in masks]

    def are_normal(sums):
        """Within five deviations: each of them, and their mean square."""
        spread = float(sums.square().mean() - 1) / math.sqrt(2 / sums.numel())
        return sums.abs().max() < 5.5 and abs(spread) < 5

    whole = torch.cat(units)
    pairs = torch.triu_indices(96, 96, 1).unbind()
    assert abs(whole.sum()) < 4 * math.sqrt(whole.numel())
    assert are_normal(whole.sum(0) / math.sqrt(len(whole)))
    assert are_normal(whole.unflatten(0, (-1, 8)).sum((1, 2)) / math.sqrt(8 * 96))
    assert are_normal((whole.T @ whole)[pairs] / math.sqrt(len(whole)))
    for one, other in [*combinations(units, 2), (whole[1:], whole[:-1])]:
        assert are_normal((one * other).sum(0) / math.sqrt(len(one)))


def test_each_dropout_layer_has_a_mask_of_its_own():
    kept = taped(masking(64, 0.5, 0.5), torch.ones(1024, 64)).outputs
    assert float((kept > 0).float().mean()) == pytest.approx(0.25, abs=0.01)


def test_a_forward_drops_as_it_does_in_training():
    network, x = Strangers(0.25), torch.ones(4096, 6)
    found, expected = taped(network, x).outputs, network(x).detach()
    torch.testing.assert_close(found.mean(0), expected.mean(0), rtol=0, atol=0.02)
    torch.testing.assert_close(found.std(0), expected.std(0), rtol=0.1, atol=0)


def test_the_gradient_goes_through_the_same_mask(each_set):
    network = nn.Sequential(nn.Linear(5, 37), nn.Tanh(), nn.Dropout(0.3))
    x, behind = torch.randn(50, 5), torch.randn(50, 37)
    tape = taped(network, x, behind)
    outputs = network[:2](x) * (tape.outputs != 0) / 0.7
    assert_close([tape.outputs], [outputs.detach()])
    assert_close(tape.gradients(), torch.autograd.grad(outputs, trained(network), behind))


@pytest.mark.parametrize("first", [nn.Identity, batch_norm])
def test_no_bit_depends_on_the_threads_nor_a_mask_on_the_instruction_set(first):
    network = dense(130, 150, 70, between=lambda width: [first(width), nn.ELU(), nn.Dropout(0.1)])
    network, x = network.append(nn.Dropout(0.3)), torch.randn(1100, 130)

    def results(name, threads):
        with extensions.use_instruction_set(name), extensions.use_threads(threads):
            tape = taped(network, x, seed=5)
            return [tape.outputs, *tape.gradients()]

    fastest, *others = extensions.instruction_sets()
    expected = results(fastest, 1)
    assert all(map(torch.equal, results(fastest, 3), expected))
    torch.set_num_threads(2)
    with on_kernel(network, x):
        assert all(map(torch.equal, results(fastest, 5), expected))
    assert all(torch.equal(results(name, 1)[0] == 0, expected[0] == 0) for name in others)


def changed(change):
    network = dense(4, 4, 4)
    change(network)
    return network


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x) if self.training else x)


class Leaking(nn.Linear):
    def forward(self, x):
        return F.leaky_relu(super().forward(x), self.bias[0].item())


class Masked(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.tril(), self.bias)


class BiasedTwice(nn.Linear):
    def forward(self, x):
        return super().forward(x + self.bias)


LEFT_TO_TORCH = {
    "a bias that is added twice": lambda: BiasedTwice(4, 4),
    "a hook": lambda: changed(lambda n: n[1].register_forward_hook(lambda *_: None)),
    "a shared weight": lambda: changed(lambda n: setattr(n[2], "weight", n[0].weight)),
    "a shared network": lambda: Joint([nn.Linear(4, 4)] * 2),
    "a parametrisation": lambda: changed(lambda n: parametrizations.weight_norm(n[0])),
    "a weight of no layer": lambda: changed(lambda n: setattr(n, "w", nn.Parameter(torch.ones(1)))),
    "float64": lambda: dense(4, 4).double(),
    "a strided weight": lambda: changed(lambda n: setattr(n[0].weight, "data", torch.eye(4).T)),
    "dropout in eval mode": lambda: changed(lambda n: n.append(nn.Dropout().eval())),
    "dropout of all": lambda: changed(lambda n: n.append(nn.Dropout(1.0))),
    "a tensor as a share": lambda: changed(lambda n: n.append(nn.Dropout(torch.tensor(0.5)))),
    "alpha dropout": lambda: changed(lambda n: n.append(nn.AlphaDropout())),
    "a cumulative mean": lambda: changed(lambda n: n.append(batch_norm(4, momentum=None))),
    "a softmax": lambda: changed(lambda n: n.append(nn.Softmax(1))),
    "a layer along an axis": lambda: nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Linear(2, 2)),
    "a very wide layer": lambda: nn.Linear(4, 2**18 + 1),
    "another width": lambda: nn.Linear(5, 2),
    "noise in training": lambda: Noisy(4, 4),
    "a number from a weight": lambda: Leaking(4, 4),
    "a computed weight": lambda: Masked(4, 4),
}


@pytest.mark.parametrize("name", LEFT_TO_TORCH)
def test_what_it_cannot_take_is_left_to_torch(name):
    assert KernelNetwork.of(LEFT_TO_TORCH[name](), torch.ones(3, 4)) is None


@pytest.mark.parametrize(
    "change",
    [
        lambda n: n[0].weight.data.mul_(2),
        lambda n: setattr(n[0].weight, "data", torch.randn(4, 4)),
        lambda n: setattr(n[0].weight, "data", torch.randn(4, 4).T),
        lambda n: setattr(n[1], "negative_slope", 0.5),
        lambda n: n[2].requires_grad_(False),
        lambda n: n.append(nn.Linear(4, 2)),
        lambda n: n[1].register_forward_hook(lambda module, inputs, output: -output),
    ],
)
def test_it_follows_a_network_that_changes(change):
    network, x = dense(4, 4, 4, between=lambda width: [nn.LeakyReLU()]), torch.randn(9, 4)
    kernel = KernelNetwork.of(network, x)
    kernel(x)
    change(network)
    outputs = kernel(x)
    assert (outputs is None) == (KernelNetwork.of(network, x) is None)
    if outputs is not None:
        found, expected = (
            torch.autograd.grad(y.square().sum(), trained(network)) for y in (outputs, network(x))
        )
        assert_close(found, expected)


def test_it_follows_what_a_forward_reads_outside_its_modules():
    options = SimpleNamespace(gains=[1.0], bends=False)

    class Scheduled(nn.Linear):
        def forward(self, x):
            y = super().forward(x) * options.gains[0]
            return y.tanh() if options.bends else y

    network, x = Joint([Scheduled(4, 3), nn.Linear(4, 3)]), torch.randn(9, 4)
    kernel = KernelNetwork.of(network, x)
    options.gains[0] = 3.0
    torch.testing.assert_close(kernel(x), network(x))
    options.bends = True
    torch.testing.assert_close(kernel(x), network(x))


@pytest.mark.parametrize("after", [nn.Identity, affine(0.0, 20.0, 0.0).module])
def test_an_infinite_gradient_stops_at_a_relu_that_is_off(each_set, after):
    network, x = dense(4, 9, 21).extend([nn.ReLU(), after()]), torch.randn(9, 4)
    found, expected = (
        torch.autograd.grad((run(x).sqrt() - 1).square().sum(), trained(network))
        for run in (KernelNetwork.of(network, x), network)
    )
    assert (network(x) == 0).any()
    for one, other in zip(found, expected, strict=True):
        torch.testing.assert_close(one, other, rtol=1e-3, atol=1e-3)


def test_two_batches_can_be_under_way():
    network, one, other = dense(4, 9, 2), torch.randn(9, 4), torch.randn(9, 4)
    kernel = KernelNetwork.of(network, one)
    kernel(one)
    found, expected = (
        torch.autograd.grad((run(one) * run(other)).sum(), trained(network))
        for run in (kernel, network)
    )
    assert_close(found, expected)


def test_a_tape_refuses_what_would_be_wrong():
    x = torch.randn(6, 4)
    tape = KernelNetwork.of(dense(4, 2), x).forward(x, 0)
    with pytest.raises(BackendError, match="has not gone backward"):
        tape.gradients()
    with pytest.raises(BackendError, match=r"needs shape \[6, 2\]"):
        tape.backward(x)
    tape.backward(tape.outputs)
    with pytest.raises(BackendError, match="once"):
        tape.backward(tape.outputs)
    with pytest.raises(BackendError, match="6 rows are not 4 records"):
        tape.gradients(torch.ones(4))
    with pytest.raises(BackendError, match="no gradient of its own"):
        taped(batch_norm(4), x).squared_norms()
