"""Adversarial training against plain torch loops that take the same steps."""

import copy
import time
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn import functional as F

import networks
from advmimo import attacks
from advmimo.defenses import AdversarialTraining, IterativeTraining
from advmimo.experiments import TrainingRun, default_model, plan_for
from advmimo.objectives import CrossEntropy
from advmimo.tasks import beam
from advmimo.training import Plan, Recipe, Records, train

CLOCK = time.perf_counter
BEAM_STEPS = 40


def step_seconds(plan):
    """The median of a run's steps."""
    times = []

    def finished(plan, done):
        times.append(CLOCK())
        return False

    train(replace(plan, finished=finished))
    return median_gap(times)


def median_gap(times):
    return torch.tensor(times, dtype=torch.float64).diff().median().item()


def torch_step_seconds(plan, eps, attack_steps):
    """PGD from a random start in eval mode, and then Adam on the clean and the attacked rows."""
    network, times = copy.deepcopy(plan.network), []
    optimiser = torch.optim.Adam(network.parameters(), fused=True)
    for _ in range(plan.recipe.steps):
        rows = torch.randint(len(plan.records.inputs), (plan.recipe.batch_size,))
        x, targets = plan.records.select(rows)
        low, high = x - eps, x + eps
        x_adv = torch.lerp(low, high, torch.rand_like(x))
        network.eval()
        for _ in range(attack_steps):
            loss = plan.loss(network(x_adv.requires_grad_()), targets).sum()
            (gradient,) = torch.autograd.grad(loss, x_adv)
            x_adv = x_adv.detach().add(gradient.sign(), alpha=2 * eps / attack_steps)
            x_adv.clamp_(low, high)
        optimiser.zero_grad()
        outputs = network.train()(torch.cat([x, x_adv]))
        plan.loss(outputs, torch.cat([targets, targets])).mean().backward()
        optimiser.step()
        times.append(CLOCK())
    return median_gap(times)


def pgd(eps, steps):
    return attacks.PGD(eps=eps, steps=steps, random_start=True)


def pooled_plan(batch_size):
    model, x, _ = networks.pooled_classifier()
    return Plan(
        network=model,
        records=Records(x, torch.randint(10, (len(x),))),
        recipe=Recipe(steps=2048 // batch_size, batch_size=batch_size),
        loss=partial(F.cross_entropy, reduction="none"),
        objective=CrossEntropy,
    )


def csinet_plan(batch_size):
    model, x, _ = networks.csinet()
    recipe = Recipe(steps=4, batch_size=batch_size)
    return Plan(network=model, records=Records(x, x.flatten(1)), recipe=recipe)


@pytest.mark.parametrize("attack_steps", [5, 10])
@pytest.mark.parametrize(
    ("name", "make_plan", "batch_size"),
    [
        ("pooled Conv1d", pooled_plan, 64),
        ("pooled Conv1d", pooled_plan, 256),
        ("CsiNet", csinet_plan, 64),
    ],
)
def test_convolutional(record, name, make_plan, batch_size, attack_steps):
    plan = make_plan(batch_size)
    defended = AdversarialTraining(pgd(0.05, attack_steps)).apply(plan)
    # Whichever runs first also pays for the heap's growth.
    rounds = [
        (step_seconds(defended), torch_step_seconds(plan, 0.05, attack_steps)) for _ in range(2)
    ]
    ours, theirs = map(min, zip(*rounds, strict=True))
    record(
        f"{name}: PGD-{attack_steps} training at batch {batch_size}, against torch",
        f"{theirs / ours:.2f}x ({ours * 1e3:.0f} ms a step)",
        "aim: 2x",
    )


def test_beam(record):
    task, steps = beam.BeamTask(), BEAM_STEPS
    default = task.training_setup.attack_steps

    def plan(*defenses):
        # Like most of a training, and unlike its first steps, its ReLUs are mostly off.
        run = TrainingRun(
            start_from=default_model(task), recipe={"steps": steps}, defenses=defenses
        )
        return plan_for(task, run)[0]

    theirs = torch_step_seconds(plan(), 0.01, 3)
    for attack_steps in sorted({default, 3}):
        ours = step_seconds(plan(AdversarialTraining(pgd(0.01, attack_steps))))
        record(
            f"beam: a step of PGD-{attack_steps} training",
            f"{ours * 1e3:.0f} ms; a torch loop with PGD-3 takes {theirs / ours:.2f}x that",
            "aim: 45 ms on 2 Zen 3 cores" if attack_steps == default else "",
        )
    # One round, of the default recipe's length.
    recipe = {"steps": plan_for(task, TrainingRun())[0].recipe.steps // IterativeTraining.rounds}
    run = TrainingRun(recipe=recipe, defenses=[IterativeTraining(pgd(0.01, default), rounds=1)])
    one_round, began = plan_for(task, run)[0], CLOCK()
    train(one_round)
    seconds = (CLOCK() - began) / recipe["steps"]
    record("beam: a step of iterative training, attacks included", f"{seconds * 1e3:.0f} ms", "")
