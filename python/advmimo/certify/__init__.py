"""Sound bounds: what no perturbation within the budget can do."""

from advmimo.certify.bounds import possible_choices, upper_bound

__all__ = ["possible_choices", "upper_bound"]
