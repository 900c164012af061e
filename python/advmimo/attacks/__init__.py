"""Attacks on any torch model, for any objective."""

from advmimo.attacks.automatic import Auto, MinEps, MinEpsResult, auto, min_eps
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
