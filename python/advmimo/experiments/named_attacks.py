"""The built-in attacks, from the names that a user types."""

from dataclasses import fields
from typing import Any

from advmimo import attacks
from advmimo.attacks.base import BudgetedAttack

ATTACKS: dict[str, type[BudgetedAttack]] = {
    "random_sign": attacks.RandomSign,
    "fgsm": attacks.FGSM,
    "mi_fgsm": attacks.MIFGSM,
    "pgd": attacks.PGD,
    "auto": attacks.Auto,
    "min_eps": attacks.MinEps,
    "universal": attacks.Universal,
    "spsa": attacks.SPSA,
}


def option_names(attack: str) -> set[str]:
    return {each.name for each in fields(ATTACKS[attack])}


def make_attack(name: str, **options: Any) -> BudgetedAttack:
    """With those of `options` that it takes and that are not None."""
    taken = option_names(name)
    return ATTACKS[name](**{k: v for k, v in options.items() if k in taken and v is not None})
