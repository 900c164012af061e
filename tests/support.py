"""Models and helpers that several test files share."""

from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise
from unittest import mock

import torch
from torch import nn

from advmimo import attacks
from advmimo.backends import dispatch
from advmimo.graph.ops.activations import activations
from advmimo.graph.ops.base import Unsupported
from advmimo.objectives import as_objective, takes_logits

ALL_ATTACKS = [attacks.fgsm, attacks.pgd, attacks.mi_fgsm, attacks.random_sign]
GRADIENT_ATTACKS = ALL_ATTACKS[:3]
BOUNDED = [kind for kind in activations() if "rounding_error" in vars(kind)]
# A maker of each such activation's layer, and of two with another parameter.
ACTIVATIONS = {kind.name: kind().module for kind in BOUNDED} | {
    "wide elu": lambda: nn.ELU(1.7),
    "leaky": lambda: nn.LeakyReLU(0.2),
}
SMALL_BEAM_STUDY = """
task = "beam"
rows = "40-44"
antennas_y = 4
antennas_z = 2
used_subcarriers = 8
training_steps = 4
batch_size = 32
samples = 20
defense = ["none", "adversarial"]
attack = ["random_sign", "fgsm"]
eps = [0.01, "-20dB"]
"""


def without_timing(results):
    skipped = ("seconds", "worker_environment")
    return [{key: row[key] for key in row if key not in skipped} for row in results["rows"]]


def batch_norm(width):
    norm = nn.BatchNorm1d(width)
    for tensor in (norm.running_mean, norm.bias.data):
        tensor.normal_(std=0.3)
    for tensor in (norm.running_var, norm.weight.data):
        tensor.uniform_(0.5, 1.5)
    return norm


def mlp(*widths, activation=nn.ELU):
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1])


def linear(weight, bias=0.0):
    weight = torch.as_tensor(weight, dtype=torch.float32)
    layer = nn.Linear(weight.shape[1], weight.shape[0])
    with torch.no_grad():
        layer.weight.copy_(weight)
        layer.bias.fill_(bias)
    return layer


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


class Headed(nn.Module):
    def __init__(self, network, head):
        super().__init__()
        self.network, self.head = network, head

    def forward(self, x):
        return self.head(self.network(x))


def no_pass_kernel():
    """Inside, autograd runs the model itself."""
    return mock.patch.object(dispatch, "pass_models", side_effect=Unsupported)


class Foreign:
    """The same objective, as a class that the whole-loop kernel does not know."""

    def __init__(self, objective):
        self.objective = as_objective(objective)
        self.threshold = self.objective.threshold
        self.on_logits = takes_logits(objective)

    def __call__(self, outputs):
        return self.objective(outputs)

    def select(self, rows):
        return Foreign(self.objective.select(rows))


@dataclass(frozen=True)
class AttackPath:
    """One way to run an attack. Calling it checks that this way was really taken."""

    kernel: str | None
    target: object

    def __str__(self):
        return f"{self.target.name}-{self.kernel}" if self.kernel else "torch"

    @property
    def backend(self):
        return "native" if self.kernel else "torch"

    def __call__(self, attack, model, x, objective, *, lowers=True, **options):
        if self.kernel in ("pass", "step"):
            many = isinstance(objective, list)
            objective = [Foreign(each) for each in objective] if many else Foreign(objective)
        with no_pass_kernel() if self.kernel == "step" else nullcontext():
            result = attack(model, x, objective, backend=self.backend, **options)
        assert result.kernel in ([self.kernel] if lowers or not self.kernel else ["pass", "step"])
        assert result.backend == (self.target.device if self.kernel else "torch")
        return result


def share_close(actual, expected, tolerance=1e-4):
    """The share of values that agree. A gradient near 0 can flip a sign, so a few may not."""
    close = torch.isclose(actual, expected, rtol=tolerance, atol=tolerance)
    return close.double().mean().item()
