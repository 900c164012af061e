"""Sound bounds: what no perturbation within the budget can do."""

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
