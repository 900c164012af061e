"""Ways to run PGD on a network for each cell. Each returns a call that gives x_adv."""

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
def broken_share(networks, x_adv):
    sums = [OBJECTIVE(network(rows)) for network, rows in zip(networks, x_adv, strict=True)]
    return (torch.stack(sums) > OBJECTIVE.threshold).double().mean().item()


def foolbox_loop(networks, x):
    import foolbox

    class SumPGD(foolbox.attacks.LinfPGD):
        def get_loss_fn(self, model, labels):
            return lambda inputs: model(inputs)[:, :USERS].sum()

    attack = SumPGD(abs_stepsize=STEP_SIZE, steps=STEPS, random_start=False)
    models = [foolbox.PyTorchModel(net, bounds=(-10, 10), device=x.device) for net in networks]
    # Foolbox wants labels, which this loss does not use.
    labels = x.new_zeros(len(x), dtype=torch.long)
    return lambda: torch.stack([attack.run(model, x, labels, epsilon=EPS) for model in models])


def torch_loop(networks, x):
    def attack(network):
        low, high, x_adv = x - EPS, x + EPS, x.clone()
        for _ in range(STEPS):
            x_adv.requires_grad_()
            (gradient,) = torch.autograd.grad(network(x_adv)[:, :USERS].sum(), x_adv)
            x_adv = x_adv.detach().add(gradient.sign(), alpha=STEP_SIZE).clamp_(low, high)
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
