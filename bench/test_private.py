"""Private training: a step against the torch path, and the whole command."""

import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from randomgen import AESCounter

from advmimo import attacks
from advmimo.backends.gaussian import standard_normal
from advmimo.defenses import AdversarialTraining, DifferentialPrivacy, IterativeTraining
from advmimo.experiments import TrainingRun, plan_for
from advmimo.tasks import beam
from advmimo.training import train
from timing import command_seconds, fastest

PGD = attacks.PGD(eps=0.01, steps=2)
STEPS = 7
WEIGHTS = 790_000


def seconds_a_step(plan, on_kernel):
    """The median, which leaves out the first step, and iterative training's attack before it."""
    began, gradient = [], plan.privacy.gradient

    def noted(current, views):
        began.append(time.perf_counter())
        gradient(current if on_kernel else replace(current, kernel=None), views)

    plan.privacy.gradient = noted
    train(plan)
    return np.median(np.diff(began))


@pytest.mark.parametrize(
    ("name", "also"),
    [
        ("alone", []),
        ("with PGD-2", [AdversarialTraining(PGD)]),
        ("within a round of iterative training", [IterativeTraining(PGD, rounds=1)]),
    ],
)
def test_a_step(record, name, also):
    task = beam.BeamTask()
    run = TrainingRun(recipe={"steps": STEPS}, defenses=[DifferentialPrivacy(8), *also])
    own_s, torch_s = (seconds_a_step(plan_for(task, run)[0], each) for each in (True, False))
    record(
        f"beam: a private step {name}, against clipping in torch",
        f"{torch_s / own_s:.2f}x",
        f"{own_s * 1e3:.0f} ms against {torch_s * 1e3:.0f} ms",
    )


def test_the_noise(record):
    generator = np.random.Generator(AESCounter(key=1))
    (_, own_s), (_, numpy_s) = fastest(
        lambda: standard_normal(generator, WEIGHTS, torch.float32),
        lambda: generator.standard_normal(WEIGHTS, dtype=np.float32),
        rounds=10,
    )
    record(
        "beam: a step's secure noise, against NumPy",
        f"{numpy_s / own_s:.2f}x",
        f"{own_s * 1e3:.1f} ms against {numpy_s * 1e3:.1f} ms",
    )


def test_the_whole_command(record, tmp_path):
    line = "train --task beam --defense dp --privacy-eps 8"
    seconds = command_seconds(line, "--out", tmp_path / "m.safetensors")
    record(f"advmimo {line}", f"{seconds:.1f} s", "aim: 21 s on 2 cores")
