"""Training and certificates keep their tensors on one device. The GPU is a pretended one."""

import pytest
import torch
from torch import nn

from advmimo import attacks, certify
from advmimo.defenses import AdversarialTraining, IterativeTraining
from advmimo.experiments import TrainingRun, train_model
from advmimo.objectives import Margin, SumAbove
from advmimo.tasks import beam, power
from advmimo.training import Plan, Recipe, Records, train
from tests.pretend_gpu import PretendGpu
from tests.support import mlp

pytestmark = pytest.mark.slow
ATTACK = attacks.PGD(eps=0.01, steps=2)
TASKS = {
    "beam": lambda: beam.BeamTask(rows="40-44", antennas_y=4, antennas_z=2, used_subcarriers=8),
    "power": lambda: power.PowerTask(
        arch="model1", data=power.shipped.FOLDER / "test_drops.safetensors"
    ),
}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    "defenses",
    [[], [AdversarialTraining(ATTACK)], [IterativeTraining(ATTACK, rounds=2)]],
    ids=["plain", "adversarial", "iterative"],
)
def test_training(task, defenses):
    run = TrainingRun(recipe={"steps": 2, "batch_size": 16}, defenses=defenses, device="cuda")
    with PretendGpu().active():
        assert all(each.is_cuda for each in train_model(TASKS[task](), run).model.parameters())


def test_the_bound_on_a_sparse_convolution_is_the_cpus():
    layers = nn.Conv1d(2, 8, 3), nn.ReLU(), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(8 * 63, 3)
    model, x, options = nn.Sequential(*layers), torch.randn(1, 2, 128), {"time_limit_s": 0}
    expected = certify.upper_bound(model, x, Margin(1), eps=0.1, backend="torch", **options)
    with PretendGpu().active(), torch.backends.cudnn.flags(allow_tf32=False):
        bound = certify.upper_bound(model.cuda(), x.cuda(), Margin(1), eps=0.1, **options)
        assert bound.is_cuda
        assert torch.allclose(bound.cpu(), expected)


@pytest.mark.parametrize("width", [3, 12], ids=["over inputs", "over neurons"])
def test_the_searches_over_cases(width):
    with PretendGpu().active():
        model, x = mlp(width, 16, 16, 1, activation=nn.ReLU).cuda(), torch.randn(1, width).cuda()
        high = certify.upper_bound(model, x, SumAbove(0.0), eps=0.5, time_limit_s=0).item()
        low = attacks.pgd(model, x, SumAbove(0.0), eps=0.5, steps=10).value.item()
        objective = SumAbove((low + high) / 2)
        assert certify.verify(model, x, objective, eps=0.5, attack=False).safe.item()


def test_adversarial_training_of_narrow_convolutions():
    layers = nn.Conv1d(2, 8, 3), nn.ReLU(), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(8 * 15, 3)
    records = Records(torch.randn(64, 2, 32), torch.randn(64, 3))
    plan = Plan(network=nn.Sequential(*layers), records=records, recipe=Recipe(steps=2))
    with PretendGpu().active():
        trained = train(AdversarialTraining(ATTACK).apply(plan), device="cuda")
        assert all(each.is_cuda for each in trained.parameters())
