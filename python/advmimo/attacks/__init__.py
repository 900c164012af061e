"""Attacks: searches for a small change of a model's input that does the most harm.

Each one raises an objective of the model's outputs, for every row (sample) of `x`, within a budget
`eps`. A row whose score passes the objective's threshold is *broken*. `pgd` is the standard attack,
and describes in full the arguments that all of them share. `auto` is the strongest.

An attack that fails proves nothing; `advmimo.certify` gives proofs. The classes are the same
attacks as frozen values, for an evaluation or a defence to hold:
`PGD(eps=0.1)(model, x, objective)`.
"""

from advmimo.attacks.automatic import Auto, auto
from advmimo.attacks.black_box import SPSA, SPSAResult, spsa
from advmimo.attacks.curve import CurveResult, success_curve
from advmimo.attacks.gradient_sign import (
    FGSM,
    MIFGSM,
    PGD,
    RandomSign,
    fgsm,
    mi_fgsm,
    pgd,
    random_sign,
)
from advmimo.attacks.one_for_all import Universal, UniversalResult, universal
from advmimo.attacks.result import Result
from advmimo.attacks.smallest_budget import MinEps, MinEpsResult, min_eps

__all__ = [
    "FGSM",
    "MIFGSM",
    "PGD",
    "SPSA",
    "Auto",
    "CurveResult",
    "MinEps",
    "MinEpsResult",
    "RandomSign",
    "Result",
    "SPSAResult",
    "Universal",
    "UniversalResult",
    "auto",
    "fgsm",
    "mi_fgsm",
    "min_eps",
    "pgd",
    "random_sign",
    "spsa",
    "success_curve",
    "universal",
]
