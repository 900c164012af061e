"""Defences as people name them, and under torch's other default dtype."""

import copy
from dataclasses import replace

import pytest
import torch

from advmimo import attacks
from advmimo.defenses import BackOff, Denoiser
from advmimo.defenses.settings import DefenseSettings
from advmimo.experiments.named_defenses import make_defenses
from advmimo.tasks.power import PowerTask
from advmimo.training import Plan, Recipe, Records, train
from tests.support import mlp, seeded


def test_one_name_or_a_number_needs_no_list_or_quotes():
    settings = DefenseSettings(defense="Adversarial", attack="FGSM", eps=0.25)
    (defense,) = make_defenses(PowerTask(), settings)
    assert [(type(each).__name__, each.eps) for each in defense.attacks] == [("FGSM", 0.25)]
    assert DefenseSettings(defense=["BackOff", "back-off"], back_off=0.9).names == ["back_off"]
    assert Recipe(steps=1, optimiser="RMSprop").optimiser == "rmsprop"


@pytest.mark.parametrize("name", ["denoiser", "back_off"])
def test_a_float64_default_changes_nothing(name):
    network, x = mlp(3, 2), torch.randn(20, 3, generator=seeded())
    plan = Plan(network=network, records=Records(x, x[:, :2]), recipe=Recipe(steps=2))
    defense = Denoiser(network, attacks.FGSM(eps=0.1), (4,)) if name == "denoiser" else BackOff(0.9)

    def outputs():
        return train(defense.apply(replace(plan, network=copy.deepcopy(network))))(x)

    usual = outputs()
    torch.set_default_dtype(torch.float64)
    try:
        torch.testing.assert_close(outputs(), usual)
    finally:
        torch.set_default_dtype(torch.float32)
