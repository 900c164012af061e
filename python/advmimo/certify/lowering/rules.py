"""All rules. To give an op a bound, register one for it in either of the two modules."""

from advmimo.certify.lowering import affine_rules, nonlinear_rules
from advmimo.certify.lowering.sites import Site, lowered
from advmimo.graph.ops.base import Op

__all__ = ["Site", "affine_rules", "has_rule", "lowered", "nonlinear_rules"]


def has_rule(op: Op) -> bool:
    return lowered.dispatch(type(op)) is not lowered.dispatch(Op)
