"""The plan, the trainer, and what a defence can change."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import advmimo
from advmimo import InputError
from advmimo.experiments import TrainingRun, train_model
from advmimo.io import load_checkpoint
from advmimo.tasks import power
from advmimo.tasks.registry import with_settings
from advmimo.training import Plan, Recipe, Records, train, trainer
from advmimo.training.optimisers import orthogonalised
from tests.support import linear

SMALL = {"cells": 2, "users": 2, "antennas": 4}


def regression(steps=400):
    inputs = torch.randn(500, 3, generator=torch.Generator().manual_seed(0))
    return Plan(
        network=linear(torch.zeros(1, 3)),
        records=Records(inputs, inputs @ torch.tensor([[1.0], [-2.0], [0.5]])),
        loss=lambda outputs, targets: (outputs - targets).square().sum(1),
        recipe=Recipe(steps=steps, batch_size=64, learning_rate=0.1),
    )


def test_finds_the_least_squares_solution_without_the_global_generator():
    plan = regression()
    state = torch.get_rng_state()
    model = train(plan)
    assert model.weight[0].tolist() == pytest.approx([1, -2, 0.5], abs=1e-3)
    assert not model.training
    assert torch.equal(torch.get_rng_state(), state)


def test_rate_falls_from_the_first_to_the_final():
    recipe = Recipe(steps=101)
    assert [recipe.rate_at(step) for step in (0, 50, 100)] == pytest.approx([1e-3, 5.05e-4, 1e-5])


def test_defences_compose_through_the_plan():
    class AlsoTripledTargets:
        def apply(self, plan):
            def views(current, batch, step):
                inputs, targets = plan.views(current, batch, step)
                return Records(inputs.repeat(1, 2, 1), torch.cat([targets, 3 * targets], 1))

            return replace(plan, views=views)

    class FreezeFirstWeight:
        def apply(self, plan):
            def gradient(current, views):
                plan.gradient(current, views)
                current.network.weight.grad[0, 0] = 0

            return replace(plan, gradient=gradient)

    class NoNegativeOutput:
        def apply(self, plan):
            return replace(plan, wrap=lambda network: nn.Sequential(plan.wrap(network), nn.ReLU()))

    plan = regression()
    for defense in (AlsoTripledTargets(), FreezeFirstWeight(), NoNegativeOutput()):
        assert isinstance(defense, advmimo.Defense)
        plan = defense.apply(plan)
    model = train(plan)
    assert model[0].weight[0].tolist() == pytest.approx([0, -4, 1], abs=0.2)
    assert model(torch.tensor([[0.0, 1.0, 0.0]])) == 0


def test_bad_records_and_divergence_are_named():
    plan = regression()
    plan.records.targets[7] = torch.nan
    with pytest.raises(InputError, match=r"training target holds NaN.*\[7, 0\]"):
        train(plan)
    with pytest.raises(InputError, match="diverged"):
        train(replace(regression(), recipe=Recipe(steps=100, learning_rate=1e3, optimiser="sgd")))


@pytest.mark.parametrize("optimiser", ["adam", "muon"])
def test_resumed_run_ends_exactly_like_an_unbroken_one(tmp_path, monkeypatch, optimiser):
    monkeypatch.setattr(trainer, "_SAVE_EVERY_S", 0)
    task, seen = power.PowerTask(arch="model1", **SMALL), []
    run = TrainingRun(samples=30, recipe={"steps": 25, "batch_size": 16, "optimiser": optimiser})

    def interrupt(label, done, total):
        if label == "Training":
            seen.append(done)
            if seen == [0, 10]:
                raise KeyboardInterrupt

    out = tmp_path / "out" / "model.safetensors"
    with pytest.raises(KeyboardInterrupt):
        train_model(task, run, out, progress=interrupt)
    train_model(task, run, out, progress=interrupt)
    assert seen == [0, 10, 10, 20, 25]
    assert list(out.parent.iterdir()) == [out]
    checkpoint = load_checkpoint(out)
    unbroken = train_model(task, run).model
    torch.testing.assert_close(checkpoint.model.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    assert checkpoint.info["data"]["records"] == 30


def test_power_training_learns_every_cell(tmp_path):
    task = power.PowerTask(arch="model1", precoder="mmmse", **SMALL)
    assert isinstance(task, advmimo.Task)
    power.simulate(400, tmp_path / "drops.safetensors", system=task.settings.system)
    task = with_settings(task, data=tmp_path / "drops.safetensors")
    run = TrainingRun(recipe={"steps": 500, "batch_size": 128})
    model = train_model(task, run).model
    unseen = power.simulate(100, system=task.settings.system, seed=1)
    optimum = unseen.powers_mw("mmmse")
    outputs = model(power.to_inputs(unseen.positions_m, task.settings.system))[..., :2]
    assert ((outputs - optimum).square().mean((0, 2)) < 0.5 * optimum.var()).all()


@pytest.mark.parametrize("shape", [(20, 50), (50, 20)])
def test_muon_steps_along_the_polar_factor(shape):
    matrix = torch.randn(shape) * 1e-4
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalised(matrix) @ right.T
    assert torch.allclose(core, torch.diag(core.diagonal()), atol=1e-3)
    assert ((core.diagonal() - 1).abs() < 0.35).all()
