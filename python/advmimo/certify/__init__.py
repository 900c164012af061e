"""Certificates: proofs of what no perturbation within the budget can do.

An attack shows that a row can be broken, and a bound that it cannot. `verify` does both, and is the
place to start. `smoothed_bound` gives a statistical bound for any model that has noise on its
input, also for one that the others refuse.
"""

from advmimo.certify.affine import AffineBounds, AffineFunction, affine_bounds
from advmimo.certify.bounds import Verdict, possible_choices, upper_bound, verify
from advmimo.certify.smoothing import smoothed_bound

__all__ = [
    "AffineBounds",
    "AffineFunction",
    "Verdict",
    "affine_bounds",
    "possible_choices",
    "smoothed_bound",
    "upper_bound",
    "verify",
]
