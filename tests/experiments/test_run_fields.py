"""A run's fields mean what the caller wrote, and a row's budget is its attack's."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from advmimo import InputError, attacks, defenses
from advmimo.experiments import AttackRun, CertifyRun, TrainingRun, evaluate, run_attacks
from advmimo.experiments.attack_run import budgets_of
from advmimo.report import print_evaluation
from advmimo.tasks import power

TASK = power.PowerTask(arch="model1")


@pytest.mark.parametrize("kind", [AttackRun, CertifyRun])
@pytest.mark.parametrize(
    ("eps", "budgets"),
    [
        ("15", [15]),
        (0.2, [0.2]),
        (0, [0]),
        ("0m", [0]),
        (np.float32(0.5), [0.5]),
        (np.array([0.25, 0.5]), [0.25, 0.5]),
        (torch.tensor([0.25, 0.5]), [0.25, 0.5]),
        (range(1, 3), [1, 2]),
        (None, [0.2]),
    ],
    ids=repr,
)
def test_budgets(kind, eps, budgets):
    assert budgets_of(kind(eps=eps), TASK) == budgets


def test_one_value_stands_for_a_list_of_one():
    run = AttackRun(
        task="Power",
        task_settings={"arch": "model1", "users": np.int64(5)},
        attacks="fgsm",
        surrogate="model2",
        eps=np.float32(0.5),
        samples=3.0,
        seed=np.int64(1),
        norm="L2",
        device=torch.device("cpu"),
    )
    results = json.loads(json.dumps(run_attacks(run).as_json()))
    assert [(row["attack"], row["eps"]) for row in results["rows"]] == [("fgsm", 0.5)]
    assert results["settings"]["command"] == (
        "advmimo attack --task power --arch model1 --users 5 --eps 0.5 --samples 3 --seed 1 "
        "--surrogate model2 --attack fgsm --norm l2"
    )
    assert AttackRun(model=Path("m.h5")).model == AttackRun(model="m.h5").model == ("m.h5",)
    private = defenses.DifferentialPrivacy(8)
    assert TrainingRun(defenses=private).defenses == (private,)


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (AttackRun, {"early_stop": "false"}, "early_stop must be True or False"),
        (AttackRun, {"samples": "500"}, "samples must be a whole number"),
        (AttackRun, {"steps": 2.5}, "steps must be a whole number"),
        (AttackRun, {"seed": True}, "seed must be a whole number"),
        (AttackRun, {"eps": [[0.1, 0.2]]}, "eps must be a number or text"),
        (AttackRun, {"attacks": attacks.PGD(eps=1)}, "attacks must be text, not a PGD"),
        (AttackRun, {"model": torch.relu}, "model must be text, an nn.Module or a Checkpoint"),
        (AttackRun, {"task": TASK}, "task must be text"),
        (CertifyRun, {"time_limit_s": "1m"}, "time_limit_s must be a number"),
        (TrainingRun, {"defenses": "dp"}, "defenses must be a Defense object"),
        (TrainingRun, {"recipe": {"epochs": 3}}, "unknown part of a recipe 'epochs'"),
        (TrainingRun, {"start_from": "m.safetensors"}, "start_from must be an nn.Module"),
    ],
)
def test_field_of_another_kind_is_named(kind, fields, message):
    with pytest.raises(InputError, match=message):
        kind(**fields)


def evaluated(*labelled):
    return evaluate(TASK, TASK.model_source.shipped(None), labelled, samples=3, keep_inputs=True)


@pytest.mark.parametrize("eps", [0.5, torch.linspace(0, 0.5, 40)], ids=["one", "by feature"])
def test_rows_budget_is_how_far_its_attack_moved(eps):
    attack = attacks.RandomSign(eps=eps)
    evaluation = evaluated(("noise", attack), ("noise", 0.5, attack))
    moved = (evaluation.inputs["x_adv"] - evaluation.inputs["x"]).abs().flatten(1).amax(1)
    assert [row["eps"] for row in evaluation.rows] == pytest.approx(moved.tolist())


@pytest.mark.parametrize(
    ("eps", "attack"),
    [(0.01, attacks.PGD(eps=0.5)), (1, attacks.PGD(eps=0.5)), (1, attacks.MinEps(eps=0.5))],
)
def test_label_that_is_not_the_attacks_budget_is_refused(eps, attack):
    with pytest.raises(InputError, match=r"but its attack has 0\.5"):
        evaluated(("attack", eps, attack))


def test_attack_with_no_budget_of_its_own_is_held_to_its_label():
    def own(model, x, objective):
        return attacks.fgsm(model, x, objective, eps=0.5)

    assert evaluated(("own", 0.5, own)).rows[0]["eps"] == 0.5
    with pytest.raises(InputError, match=r"moved an input by 0\.5"):
        evaluated(("own", 0.01, own))
    with pytest.raises(InputError, match="has no eps"):
        evaluated(("own", own))


def test_given_model_is_not_called_the_default(capsys):
    evaluation = evaluate(
        power.PowerTask(),
        power.load_networks("model1"),
        [("fgsm", attacks.FGSM(eps=0.1))],
        samples=5,
    )
    print_evaluation(evaluation)
    assert capsys.readouterr().out.startswith("White-box attacks on the given model\n")
