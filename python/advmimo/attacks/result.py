"""What an attack returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

import torch
from numpy.typing import NDArray
from torch import Tensor

from advmimo.backends.dispatch import Kernel
from advmimo.results.runs import Execution

Array = TypeVar("Array", Tensor, NDArray[Any])


@dataclass(frozen=True, eq=False)
class Result(Generic[Array]):
    """Tensors, or NumPy arrays if x was one. For a list of models each gains a leading axis."""

    x_adv: Array
    """What the model saw; for a random threat, on a draw that the search never met."""
    value: Array
    """`[n]`: the objective at `x_adv`."""
    success: Array | None
    """`[n]` bool: past the threshold, or NaN. None for an objective with no threshold."""
    broken: Array | None
    """The count of successes, with no axis of its own."""
    backend: str
    """"cpu" or "cuda" where a kernel ran, else "torch"."""
    kernel: Kernel | None
    stuck: Array | None = field(default=None, kw_only=True)
    """`[n]` bool: the attack found no way to move the row, so its survival is no evidence of
    robustness. Every built-in attack gives it."""
    reason: str | None = field(default=None, kw_only=True)
    """Why the whole-loop kernel did not run. None if it did, or with `backend="torch"`."""
    variable: Array = field(default=cast(Any, None), kw_only=True)
    """What the attacker chose. It is `x_adv`, unless the threat has a variable of its own."""

    def __post_init__(self) -> None:
        if self.variable is None:
            object.__setattr__(self, "variable", self.x_adv)

    @staticmethod
    def execution(runs: Sequence[Sequence[Any]]) -> Execution:
        """How an attack on a test set went, from its results on the parts, for each aim."""
        first, stuck_rate = runs[0][0], None
        if getattr(first, "stuck", None) is not None:
            stuck = torch.stack([torch.cat([part.stuck for part in parts], -1) for parts in runs])
            stuck_rate = float(stuck.all(0).double().mean())
        reason = getattr(first, "reason", None)
        return Execution(first.backend, first.kernel, stuck_rate=stuck_rate, reason=reason)
