"""The plain threat, its units, and how it combines with an attack's keywords and a task's."""

from dataclasses import replace

import pytest
import torch

from advmimo import InputError, Joint, Smoothed, attacks
from advmimo.attacks import testbed
from advmimo.defenses import AdversarialTraining, CertifiedTraining
from advmimo.experiments.labelled_attacks import labelled
from advmimo.objectives import SumAbove
from advmimo.threats import Decibels, Levels, Metres, Threat
from advmimo.threats.relative import Digital
from advmimo.training import Attacker, Plan, Recipe, Records
from tests.support import linear

SUM = SumAbove(0.0)
MODEL, X = linear([[1.0, -1.0, 1.0]]), torch.zeros(4, 3)
POWER = Threat(norm="l2", fixed_norm=True)


def moved(attack, task_threat):
    found = labelled(("attack", attack)).run(testbed.Testbed(X, task_threat, [(MODEL, SUM)]))
    return found.candidates[0], found.threat.physical_eps()


@pytest.mark.parametrize(
    "keywords",
    [
        {"threat": Threat(eps=0.5, free=[1, 1, 0], bounds=(-0.25, None))},
        {"eps": 0.5, "threat": Threat(free=[True, True, False], bounds=(-0.25, None))},
        {"bounds": (-0.25, None), "threat": Threat(eps=[0.5, 0.5, 0])},
    ],
)
def test_keywords_give_what_the_threat_leaves_open(keywords):
    assert attacks.fgsm(MODEL, X, SUM, **keywords).x_adv.tolist() == [[0.5, -0.25, 0]] * 4


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "no budget"),
        ({"threat": Threat()}, "no budget"),
        ({"eps": 1, "threat": Threat(eps=2)}, "its own eps"),
        ({"norm": "l2", "threat": Threat(eps=2)}, "its own eps and norm"),
        ({"norm": "linf", "threat": Threat(eps=2, norm="l2")}, "its own eps and norm"),
        ({"eps": 1, "norm": "linf", "threat": POWER}, "in the norm l2, not linf"),
        ({"bounds": (0, 1), "threat": Threat(eps=2, bounds=(0, 2))}, "its own bounds"),
        ({"eps": 1, "threat": "shared"}, "must be a Threat, not str"),
        ({"eps": 1, "threat": Threat(free=[1, 0])}, r"free has shape \[2\]"),
        ({"eps": 1, "threat": Threat(per_network=True)}, "must be a Joint"),
    ],
)
def test_a_missing_or_doubled_limit_is_named(keywords, message):
    with pytest.raises(InputError, match=message):
        attacks.fgsm(MODEL, X, SUM, **keywords)


@pytest.mark.parametrize(
    ("own", "asked", "most"),
    [("l2", "linf", 3), ("linf", "l2", 3**0.5), ("l2", None, 3**0.5), ("linf", None, 3)],
)
def test_the_norm_is_the_one_asked_for_or_else_the_threats(own, asked, most):
    budget = {"eps": 1, "norm": asked, "threat": Threat(norm=own)}
    assert attacks.pgd(MODEL, X, SUM, **budget).value.tolist() == pytest.approx([most] * 4, 1e-4)
    assert f"norm={asked or own!r}, threat=" in repr(CertifiedTraining(**budget).attack)

    one = attacks.universal(MODEL, X, SUM, fit_on=(X, SUM, Threat()), **budget)
    assert MODEL(one.delta).item() == pytest.approx(most, 1e-4)


@pytest.mark.parametrize("kind", [attacks.FGSM, attacks.MinEps])
def test_a_task_with_a_fixed_norm_gives_it_and_refuses_another(kind):
    assert moved(kind(eps=1), POWER)[0].norm(dim=1).max() <= 1
    with pytest.raises(InputError, match="in the norm l2, not linf"):
        moved(kind(eps=1, norm="linf"), POWER)

    plan = Plan(network=MODEL, records=Records(X, X[:, :1]), recipe=Recipe(steps=1))
    plan = replace(plan, attacker=lambda: Attacker(threat=POWER))
    with pytest.raises(InputError, match="in the norm l2, not linf"):
        AdversarialTraining(kind(eps=1, norm="linf")).apply(plan)


def test_each_network_can_get_its_own_perturbation_but_not_in_training():
    joint = Joint([MODEL, linear([[-1.0, 1.0, 1.0]])])
    attack = attacks.FGSM(threat=Threat(eps=1, per_network=True))
    assert attack(joint, X, SUM).x_adv[:, 0].tolist() == [[1, -1, 1], [-1, 1, 1]]
    with pytest.raises(InputError, match="no per_network"):
        AdversarialTraining(attack).apply(
            Plan(network=joint, records=Records(X, X), recipe=Recipe(steps=1))
        )


def test_an_attack_is_held_to_the_tasks_limits_or_keeps_its_own():
    metres, first = Metres(10.0), [1, 0, 0]
    for attack, task in (
        (attacks.FGSM(eps=0.5), Threat(free=first, unit=metres)),
        (attacks.FGSM(threat=Threat(eps=0.5, free=first)), Threat(unit=metres)),
    ):
        x_adv, physical = moved(attack, task)
        assert (x_adv.tolist(), physical) == ([[0.5, 0, 0]] * 4, {"eps_metres": 5})
    with pytest.raises(InputError, match="with no bounds"):
        moved(attacks.FGSM(eps=0.5, bounds=(-1, 1)), Threat(free=first))


def test_a_budget_for_each_row_follows_the_parts_of_a_test_set(monkeypatch):
    monkeypatch.setattr(testbed, "_CPU_ROWS_AT_ONCE", 3)
    eps = torch.tensor([[1.0], [2.0], [3.0], [4.0]])
    assert torch.equal(moved(attacks.FGSM(eps=eps), Threat())[0].abs(), eps.expand(4, 3))


def test_units_go_there_and_back():
    metres, decibels = Metres(100.0), Decibels(lambda: Levels(2.0, 0.2, features=16))
    assert Threat(unit=metres).parse("20 CM") == pytest.approx(0.002)
    assert Threat(unit=decibels).parse("-20dB") == pytest.approx(0.2)
    assert Threat(unit=decibels).parse("-20dB", "l2") == pytest.approx(0.8)
    physical = Threat(eps=0.8, norm="l2", unit=decibels).physical_eps()
    assert physical == pytest.approx({"eps_db": -20, "eps_noise_db": 0})
    with pytest.raises(InputError, match="takes bare numbers"):
        Threat().parse("5m")


def test_a_checkpoints_record_of_an_attack_shows_a_threat_only_if_it_has_one():
    plain = "FGSM(eps=0.5, bounds=None, norm='linf', generator=None, backend='auto')"
    assert repr(attacks.FGSM(eps=0.5)) == plain
    assert "free=[1, 0]" in repr(attacks.FGSM(eps=0.5, threat=Threat(free=[1, 0])))


def test_min_eps_keeps_a_budget_in_db_where_it_cannot_bisect():
    task, x = Digital(features=lambda: 3), torch.full((4, 3), 0.01)
    tests = testbed.Testbed(x, task, [(Smoothed(MODEL, 1e-3), SumAbove(9.0))])
    attack = attacks.MinEps(eps=task.parse("0dB"), restarts=0, samples=0)
    (x_adv,) = attack.evaluate(tests, task.parse("-20dB"), "").candidates
    assert (x_adv - x).abs().max().item() == pytest.approx(0.001, 1e-3)
