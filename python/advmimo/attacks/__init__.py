"""Attacks on any torch model, for any objective."""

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
from advmimo.attacks.result import Result

__all__ = ["FGSM", "MIFGSM", "PGD", "RandomSign", "Result", "fgsm", "mi_fgsm", "pgd", "random_sign"]
