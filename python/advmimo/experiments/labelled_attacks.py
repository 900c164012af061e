"""Attacks under the names and budgets that label their rows, the user's own among them."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.arrays import as_parts
from advmimo.attacks.base import BudgetedAttack
from advmimo.attacks.protocol import Attack
from advmimo.attacks.result import Result
from advmimo.attacks.testbed import Aim, Findings, Testbed
from advmimo.errors import InputError, check_non_negative, match_choice
from advmimo.threats.threat import LIMITS_NEED_A_BUILT_IN_ATTACK, Threat
from advmimo.threats.units import TimesRms

Labelled = tuple[str, Attack] | tuple[str, float, Attack]
# Of a budget, for one that has been through float32.
_ROUNDING = 1e-6


class LabelledAttack(NamedTuple):
    name: str
    eps: float
    attack: Attack

    def run(self, testbed: Testbed) -> Findings:
        """A built-in attack knows how to cover a test set. Any other is called, and checked."""
        label = f"{self.name} at {self.eps:.3g}"
        if isinstance(self.attack, BudgetedAttack):
            return self.attack.evaluate(testbed, self.eps, label)
        limits = [aim.threat or testbed.threat for aim in testbed.aims]
        if testbed.rehearsal or not all(each.is_only_a_budget_at(self.eps) for each in limits):
            raise InputError(LIMITS_NEED_A_BUILT_IN_ATTACK)
        is_l2 = match_choice(getattr(self.attack, "norm", None), ["l2"])
        budget = Threat(eps=self.eps, norm="l2" if is_l2 else "linf")
        threat = budget.within(testbed.threat)
        calls = (partial(self._checked_call, testbed.x, threat, aim) for aim in testbed.aims)
        runs = [testbed.in_parts(call, label) for call in calls]
        found = testbed.findings(runs, threat, [budget.within(each) for each in limits])
        return found._replace(ran_to_the_end=True)

    def _checked_call(self, x: Tensor, threat: Threat, aim: Aim, rows: slice) -> Result[Tensor]:
        """A user's attack is not taken at its word. Each feature may round by a step of its own."""
        result = self.attack(aim.model, x[rows], aim.objective_for(rows))
        clean, moved = as_parts(x[rows]), as_parts(result.x_adv)
        rounding = torch.finfo(x.dtype).eps * moved.abs()
        moves = ((moved - clean).abs() - rounding).clamp_min(0).reshape(-1, clean[0].numel())
        furthest = float((moves.norm(dim=1) if threat.norm == "l2" else moves).max())
        if not furthest <= self.eps * (1 + 10 * _ROUNDING):
            raise InputError(
                f"{self.name} has eps {self.eps:g}, but moved an input by {furthest:g}"
            )
        return result


def labelled(entry: Labelled) -> LabelledAttack:
    """From `(name, attack)`, or from `(name, eps, attack)` if that agrees with the attack."""
    if not (isinstance(entry, tuple | list) and len(entry) in (2, 3)):
        raise InputError('give the attacks as a list of pairs, such as [("pgd", PGD(eps=0.2))]')
    name, attack, own = entry[0], entry[-1], _own_eps(entry[-1])
    if len(entry) == 2:
        if own is None:
            raise InputError(f"the attack {name} has no eps; give it as (name, eps, attack)")
        return LabelledAttack(name, own, attack)
    check_non_negative("eps", entry[1])
    eps = entry[1] if isinstance(entry[1], TimesRms) else float(entry[1])
    is_served = getattr(attack, "serves_smaller_budgets", False) and own is not None and eps <= own
    if not (own is None or is_served or math.isclose(eps, own, rel_tol=_ROUNDING)):
        raise InputError(
            f"{name} is labelled with eps {eps:g}, but its attack has {own:g}; give (name, attack)"
        )
    return LabelledAttack(name, eps, attack)


def _own_eps(attack: Attack) -> float | None:
    if isinstance(attack, BudgetedAttack):
        return attack.threat_model.largest_eps
    eps = getattr(attack, "eps", None)
    return None if eps is None else Threat(eps=eps).largest_eps
