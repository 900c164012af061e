"""Ways to run PGD on a network for each cell. Each returns a call that gives x_adv."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from advmimo import attacks
from advmimo.objectives import SumAbove

EPS, STEP_SIZE, STEPS, USERS = 0.2, 0.01, 40, 5
OBJECTIVE = SumAbove(500.0, outputs=slice(0, USERS))


def advmimo_pgd(networks, x, objective=OBJECTIVE, **options):
    settings = {"eps": EPS, "step_size": STEP_SIZE, "steps": STEPS}
    return lambda: attacks.pgd(networks, x, objective, **settings, **options).x_adv


@torch.no_grad()
def total_powers(networks, x_adv):
    """`[cells, n]`: the objective, as torch computes it."""
    return torch.stack([OBJECTIVE(net(rows)) for net, rows in zip(networks, x_adv, strict=True)])


def broken_rows(networks, x_adv):
    return int((total_powers(networks, x_adv) > OBJECTIVE.threshold).sum())


def broken_share(networks, x_adv):
    return broken_rows(networks, x_adv) / x_adv.shape[:2].numel()


def foolbox_loop(networks, x):
    foolbox = pytest.importorskip("foolbox")

    class SumPGD(foolbox.attacks.LinfPGD):
        def get_loss_fn(self, model, labels):
            return lambda inputs: model(inputs)[:, :USERS].sum()

    attack = SumPGD(abs_stepsize=STEP_SIZE, steps=STEPS, random_start=False)
    models = [foolbox.PyTorchModel(net, bounds=(-10, 10), device=x.device) for net in networks]
    # Foolbox wants labels, which this loss does not use.
    labels = x.new_zeros(len(x), dtype=torch.long)
    return lambda: torch.stack([attack.run(model, x, labels, epsilon=EPS) for model in models])


class _TwoClasses(nn.Module):
    """Logits (0, total power). Class 0's cross-entropy is then the power, in float32."""

    def forward(self, outputs):
        return F.pad(outputs[:, :USERS].sum(1, keepdim=True), (1, 0))


def torchattacks_loop(networks, x):
    """Its PGD, unchanged, knows only inputs in [0, 1] and cross-entropy.

    So it gets x scaled into [0, 1] with room for the box, and the way back is folded into the
    first layer, where it costs nothing.
    """
    torchattacks = pytest.importorskip("torchattacks")
    low = x.min().item() - EPS
    span = x.max().item() + EPS - low

    def attack_on(network):
        first, *rest = copy.deepcopy(network)
        first.bias += low * first.weight.sum(1)
        first.weight *= span
        model = nn.Sequential(first, *rest, _TwoClasses()).eval()
        return torchattacks.PGD(model, EPS / span, STEP_SIZE / span, STEPS, random_start=False)

    each = [attack_on(network) for network in networks]
    scaled, labels = (x - low) / span, x.new_zeros(len(x), dtype=torch.long)
    return lambda: torch.stack([attack(scaled, labels) for attack in each]) * span + low


class _TotalPower(nn.Module):
    def forward(self, outputs, labels):
        return outputs[:, :USERS].sum()


def art_loop(networks, x):
    """With the objective as its loss, one batch, and no preprocessing or progress bar."""
    evasion = pytest.importorskip("art.attacks.evasion")
    classification = pytest.importorskip("art.estimators.classification")

    def attack_on(network):
        estimator = classification.PyTorchClassifier(
            network, _TotalPower(), x.shape[1:], USERS + 1, preprocessing=None, device_type="cpu"
        )
        return evasion.ProjectedGradientDescentPyTorch(
            estimator, eps=EPS, eps_step=STEP_SIZE, max_iter=STEPS, batch_size=len(x), verbose=False
        )

    each = [attack_on(network) for network in networks]
    rows, labels = x.numpy(), np.zeros(len(x), dtype=int)
    return lambda: torch.from_numpy(np.stack([attack.generate(rows, labels) for attack in each]))


def torch_loop(networks, x, eps=EPS):
    def attack(network):
        low, high, x_adv = x - eps, x + eps, x.clone()
        for _ in range(STEPS):
            x_adv.requires_grad_()
            (gradient,) = torch.autograd.grad(network(x_adv)[:, :USERS].sum(), x_adv)
            x_adv = x_adv.detach().add(gradient.sign(), alpha=2 * eps / STEPS).clamp_(low, high)
        return x_adv

    return lambda: torch.stack([attack(network) for network in networks])


def dropping_torch_loop(networks, x):
    """A row leaves the batch at the step that finds it broken."""

    def attack(network):
        low, high, live, x_adv, rows = x - EPS, x + EPS, x.clone(), x.clone(), torch.arange(len(x))
        for _ in range(STEPS):
            powers = network(live.requires_grad_())[:, :USERS].sum(1)
            (gradient,) = torch.autograd.grad(powers.sum(), live)
            stays = powers <= OBJECTIVE.threshold
            rows = rows[stays]
            live = live.detach().add(gradient.sign(), alpha=STEP_SIZE)[stays]
            x_adv[rows] = live.clamp_(low[rows], high[rows])
        return x_adv

    return lambda: torch.stack([attack(network) for network in networks])


def captured(attack):
    """The whole of `attack` as one CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        attack()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        x_adv = attack()

    def replay():
        graph.replay()
        return x_adv

    # The graph holds only the addresses of the weights that `attack` owns.
    replay.keep_alive = attack
    return replay


def stacked_compiled(networks, x):
    """All cells in `baddbmm`, with forward, gradient and step in one compiled graph."""
    dense = [[m for m in network if isinstance(m, nn.Linear)] for network in networks]
    layers = [
        (torch.stack([m.weight.T for m in same]), torch.stack([m.bias[None] for m in same]))
        for same in zip(*dense, strict=True)
    ]

    def total_power(hidden):
        for weight, bias in layers[:-1]:
            hidden = F.elu(torch.baddbmm(bias, hidden, weight))
        return torch.baddbmm(layers[-1][1], hidden, layers[-1][0])[..., :USERS].sum()

    @torch.compile(fullgraph=True, dynamic=False)
    def step(x_adv, low, high):
        return (x_adv + STEP_SIZE * torch.func.grad(total_power)(x_adv).sign()).clamp(low, high)

    def attack():
        low, high, x_adv = x - EPS, x + EPS, x.repeat(len(networks), 1, 1)
        for _ in range(STEPS):
            x_adv = step(x_adv, low, high)
        return x_adv

    return attack


def beam_loop(model, x, targets, compiled):
    """PGD-40 on the squared error of a beam network, at eps = 0.01."""

    def loss(rows):
        return (model(rows) - targets).square().mean((1, 2)).sum()

    def step(x_adv):
        return (x_adv + 0.0005 * torch.func.grad(loss)(x_adv).sign()).clamp(x - 0.01, x + 0.01)

    step = torch.compile(step, fullgraph=True) if compiled else step

    def attack():
        x_adv = x.clone()
        for _ in range(40):
            x_adv = step(x_adv)
        return x_adv

    return attack
