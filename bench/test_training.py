"""Plain training on the CPU kernel, against a large matrix product and against torch."""

import copy
from dataclasses import replace

import pytest
import torch

from advmimo.experiments import TrainingRun, plan_for
from advmimo.tasks import beam
from advmimo.tasks.protocol import Sampling
from timing import fastest, training_seconds

SIDE = 2048


def seconds_a_step(plan, first=0):
    """The mean from step `first` on, with the batch, the loss and the optimiser."""
    return training_seconds(plan, first) / (plan.recipe.steps - first)


def dense_flop(plan):
    """Of a step's three products, less the gradient of the inputs, which nothing needs."""
    sizes = [[w.numel() for w in each.parameters() if w.ndim == 2] for each in plan.network]
    return 2 * plan.recipe.batch_size * sum(3 * sum(own) - own[0] for own in sizes)


def test_the_default_beam_network(record):
    task, matrix = beam.BeamTask(), torch.randn(SIDE, SIDE)
    plan = plan_for(task, TrainingRun())[0]
    ((_, product_s),) = fastest(lambda: matrix @ matrix, rounds=6)
    step_s = seconds_a_step(plan)
    record(
        "beam training: against a large matrix product's speed",
        f"{dense_flop(plan) / step_s / (2 * SIDE**3 / product_s):.0%}",
        f"aim: 75%; {step_s * 1e3:.1f} ms a step",
    )
    model = plan.network.eval()
    measured = task.test_set(model, Sampling()).utility(model)
    (rate,) = (each.value for metric, each in measured.items() if metric.key == "rate_ratio")
    record("beam training: rate on the test users", f"{rate:.1%}", "aim: 98.0% of the genie's")
    assert rate > 0.975


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_against_torch(record, recipe):
    plan = plan_for(beam.BeamTask(recipe=recipe), TrainingRun(recipe={"steps": 50}))[0]
    # A hook keeps a network off the kernel.
    hooked = replace(plan, network=copy.deepcopy(plan.network))
    hooked.network.register_forward_hook(lambda *_: None)
    own_s, torch_s = (seconds_a_step(each, first=10) for each in (plan, hooked))
    record(
        f"beam training, {recipe} recipe, first 50 steps: against torch",
        f"{torch_s / own_s:.2f}x",
        f"{own_s * 1e3:.1f} ms against {torch_s * 1e3:.1f} ms",
    )
