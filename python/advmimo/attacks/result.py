"""What an attack returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advmimo.arrays import as_tensor
from advmimo.backends.dispatch import Kernel
from advmimo.results.notebook import Shown, data_frame
from advmimo.results.runs import Execution
from advmimo.results.tables import Table
from advmimo.results.words import path_text

if TYPE_CHECKING:
    from advmimo.results.sheet import Sheet

Array = TypeVar("Array", Tensor, NDArray[Any])
_BY_ROW = ("value", "success", "stuck", "eps", "queries")


@dataclass(frozen=True, eq=False, repr=False)
class Result(Shown, Generic[Array]):
    """What an attack found, for each of the n rows of x. It prints as a short table.

    The arrays are tensors, or NumPy arrays if x was one. For a list of models each gains a leading
    axis.
    """

    x_adv: Array
    """`[n, ...]`: the attacked inputs, as the model saw them. Under a random threat they are on a
    draw that the search never met. Those of a `Smoothed` model are without its noise, and `value`
    is on a new draw of that."""
    value: Array
    """`[n]`: the objective at `x_adv`."""
    success: Array | None
    """`[n]` bool: the row is broken, which means that its `value` is past the objective's
    threshold, or NaN. None for an objective with no threshold."""
    broken: Array | None
    """The number of broken rows, with no axis of its own. None where `success` is."""
    backend: str
    """"cpu" or "cuda" where a kernel ran, else "torch"."""
    kernel: Kernel | None
    """What was compiled: the whole attack ("loop"), the network's passes ("pass"), only the step
    ("step"), or nothing (None)."""
    stuck: Array | None = field(default=None, kw_only=True)
    """`[n]` bool: the attack found no way to move the row, so its survival is no evidence of
    robustness. Every built-in attack gives it."""
    reason: str | None = field(default=None, kw_only=True)
    """Why the whole-loop kernel did not run. None if it did, or with `backend="torch"`."""
    variable: Array = field(default=cast(Any, None), kw_only=True)
    """`[n, ...]`: what the attacker chose. It is `x_adv`, unless the threat has a variable of its
    own, such as a transmitted waveform."""

    def __post_init__(self) -> None:
        if self.variable is None:
            object.__setattr__(self, "variable", self.x_adv)

    def to_pandas(self) -> Any:
        """Returns a DataFrame with a line for each row of x, and for each model of a list."""
        columns = {name: values.flatten().numpy() for name, values in self._by_row().items()}
        models, rows = self._by_row()["value"].shape
        places = {"model": np.arange(models).repeat(rows)} if self.value.ndim > 1 else {}
        return data_frame(places | {"row": np.tile(np.arange(rows), models)} | columns)

    def sheet(self) -> "Sheet":
        """Returns the summary that `print` and a notebook show."""
        from advmimo.results.sheet import Sheet  # rich is slow to import

        found, cells = self._by_row(), {}
        models, rows = found["value"].shape
        if self.value.ndim > 1:
            cells["model"] = list(map(str, range(models)))
        for name, heading in (("success", "broken"), ("stuck", "stuck")):
            if name in found:
                cells[heading] = [
                    f"{int(n):,} ({n / max(rows, 1):.1%})" for n in found[name].sum(1)
                ]
        cells["mean value"] = [f"{mean:.4g}" for mean in found["value"].double().mean(1)]
        if "queries" in found:
            cells["mean queries"] = [f"{mean:,.0f}" for mean in found["queries"].double().mean(1)]
        table = Table(list(cells), [list(zip(*cells.values(), strict=True))], 0)
        title = f"{type(self).__name__} of {rows:,} rows, with x_adv {list(self.x_adv.shape)}"
        path = path_text(self.backend, self.kernel, self.reason)
        return Sheet(title, [], [("", table)], notes=[f"Ran on {path}."])

    def _by_row(self) -> dict[str, Tensor]:
        """Each field that has a number for each row, as `[models, n]` on the CPU."""
        fields = {name: getattr(self, name, None) for name in _BY_ROW}
        found = {name: as_tensor(each, name) for name, each in fields.items() if each is not None}
        value = found["value"]
        found["value"] = value.float() if value.dtype == torch.bfloat16 else value
        return {name: torch.atleast_2d(each).cpu() for name, each in found.items()}

    @staticmethod
    def execution(runs: Sequence[Sequence[Any]]) -> Execution:
        """Returns how an attack on a test set ran, from `runs`: each aim's results, in parts."""
        first, stuck_rate = runs[0][0], None
        if getattr(first, "stuck", None) is not None:
            stuck = torch.stack([torch.cat([part.stuck for part in parts], -1) for parts in runs])
            stuck_rate = float(stuck.all(0).double().mean())
        reason = getattr(first, "reason", None)
        return Execution(first.backend, first.kernel, stuck_rate=stuck_rate, reason=reason)
