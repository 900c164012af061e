"""What a defence adds to the time of training."""

import time
from dataclasses import replace

import torch

from advmimo import attacks
from advmimo.defenses import AdversarialTraining, DifferentialPrivacy
from advmimo.experiments import TrainingRun, plan_for
from advmimo.tasks import beam, power
from timing import training_seconds

# The steps that are left out, for calibration and warm-up.
FIRST = 10


def test_private_epoch(record):
    task, recipe = beam.BeamTask(), {"steps": 42, "batch_size": 500}
    runs = [TrainingRun(recipe=recipe, defenses=each) for each in ([], [DifferentialPrivacy(8)])]
    rounds = [[training_seconds(plan_for(task, run)[0], FIRST) for run in runs] for _ in range(3)]
    plain, private = map(min, zip(*rounds, strict=True))
    record(
        "beam: an epoch of DP at batch 500, over a plain one",
        f"{private / plain:.2f}x",
        "aim: 2.5x at most",
    )


def plain_torch_seconds(plan):
    """The same views and loss, with PGD-10 and the loop written by hand."""
    network, generator = plan.network.train(), torch.Generator()
    optimiser = torch.optim.Adam([p for p in network.parameters() if p.requires_grad], fused=True)
    for step in range(plan.recipe.steps):
        if step == FIRST:
            began = time.perf_counter()
        rows = torch.randint(len(plan.records.inputs), (plan.recipe.batch_size,))
        x, targets = plan.augment(plan.records.select(rows), generator)
        low, high, x_adv = x - 0.2, x + 0.2, x.clone()
        for _ in range(10):
            (gradient,) = torch.autograd.grad(network(x_adv.requires_grad_())[:, :5].sum(), x_adv)
            x_adv = x_adv.detach().add(gradient.sign(), alpha=0.04).clamp_(low, high)
        clean, attacked = network(torch.cat([x, x_adv])).chunk(2)
        optimiser.zero_grad()
        ((plan.loss(clean, targets) + plan.attacked_loss(attacked, targets)) / 2).mean().backward()
        optimiser.step()
    return time.perf_counter() - began


def test_adversarial_epoch(record):
    task = power.PowerTask(arch="model1", data=power.shipped.FOLDER / "test_drops.safetensors")
    for batch_size in (256, 1024):
        run = TrainingRun(recipe={"steps": 110, "batch_size": batch_size, "optimiser": "adam"})
        defended = replace(run, defenses=[AdversarialTraining(attacks.PGD(eps=0.2, steps=10))])
        rounds = [
            (
                training_seconds(plan_for(task, defended)[0], FIRST),
                plain_torch_seconds(plan_for(task, run)[0]),
            )
            for _ in range(5)
        ]
        ours, theirs = map(min, zip(*rounds, strict=True))
        record(
            f"Model 1: PGD-10 training at batch {batch_size}, against torch",
            f"{theirs / ours:.2f}x",
            "aim: 2x",
        )
