"""A threat: the attacker's variable, its limits and its unit, and how it reaches the model."""

from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Self, TypeVar, cast

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from advmimo.arrays import as_tensor
from advmimo.errors import InputError, check_non_negative, choose
from advmimo.models.fixed_inputs import FixedInputs
from advmimo.models.joint import members
from advmimo.threats.units import NORMS, Norm, Unit, parse_number

Amount = Tensor | ArrayLike
"""A number, or an array that broadcasts to the attacker's variable."""
Bounds = tuple[Amount | None, Amount | None]
AnyModel = TypeVar("AnyModel")


@dataclass(frozen=True, kw_only=True)
class Threat:
    """What an attacker may do to each row of x. This plain kind moves the model's input itself.

    For an attacker who chooses something else, such as a waveform, use `Through`; or override
    `variable` and `inputs`, and `select` if the threat has data for each row.

    Example:
        Only the first two features may move, and none may leave the range from 0 to 1.

        >>> import torch
        >>> from advmimo import attacks, objectives, threats
        >>> threat = threats.Threat(free=[True, True, False], bounds=(0, 1))
        >>> model, x = torch.nn.ReLU(), torch.tensor([[0.5, 0.95, 0.5]])
        >>> attacks.pgd(model, x, objectives.SumAbove(2.0), eps=0.1, threat=threat).x_adv
        tensor([[0.6000, 1.0000, 0.5000]])
    """

    eps: Amount | None = None
    """The budget: how far the attacker's variable may move, in its own units. It is a number, or an
    array that broadcasts to the variable; 0 freezes a feature. None leaves it to the attack."""
    norm: Norm = "linf"
    """How a move is measured. "linf" holds each feature, and each part of a complex one, to `eps`.
    "l2" limits a row's whole move, to ‖move / eps‖₂ ≤ 1."""
    fixed_norm: bool = False
    """The budget has a meaning only in `norm`, as a transmitter's power has in l2."""
    bounds: Bounds | None = None
    """`(low, high)`: the variable's range. Each is a number or an array; None leaves a side
    open."""
    free: Amount | None = None
    """A factor on eps: true or 1 for the features that may move, and 0 for the rest; or
    `[n, 1, ...]`, a scale for each row."""
    per_network: bool = False
    """Each network of a `Joint` gets a perturbation of its own, and results a leading axis."""
    unit: Unit | None = None
    """What the budget means physically, such as `Metres`, for `parse` and `physical_eps`."""
    variable_name: str = field(default="the attacker's variable", repr=False)
    """What results call the variable, where it is not the model's input."""
    fixed_inputs: Any = field(default=None, repr=False)
    """The model's further arguments, which the attacker cannot move: `FixedInputs`, one array, a
    tuple of them, or a dict of keywords."""

    def __post_init__(self) -> None:
        check_amount("eps", self.eps)
        if self.norm not in NORMS:
            object.__setattr__(self, "norm", choose("norm", self.norm, NORMS))
        if self.fixed_inputs is not None:
            object.__setattr__(self, "fixed_inputs", FixedInputs.of(self.fixed_inputs))
        bounds = self.bounds
        if bounds is not None and not (isinstance(bounds, (tuple, list)) and len(bounds) == 2):
            raise InputError(f"bounds must be a pair (low, high), not {bounds!r}")

    def variable(self, x: Tensor) -> Tensor:
        """Returns the attacker's variable `[n, ...]` where it leaves the rows `x` unattacked."""
        return x

    def inputs(self, x: Tensor, variable: Tensor) -> Tensor:
        """Works out what the model sees, by operations with a gradient, each row from its own.

        Args:
            x: The clean rows `[n, ...]`.
            variable: What the attacker chose for each, `[n, ...]`.

        Returns:
            The model's input `[n, ...]`.
        """
        return variable

    def row_scale(self, x: Tensor) -> Tensor | None:
        """Returns a factor `[n, 1, ...]` on eps from each row of `x`, such as its RMS; or None."""
        return None

    def select(self, x: Tensor, rows: Tensor | slice) -> Self:
        """Returns the threat for only these `rows` of `x`, with their own limits and data."""
        axes = self.variable(x).ndim

        def own(amount: Any) -> Any:
            values = None if amount is None else as_tensor(amount, "each limit of a threat")
            if values is None or values.ndim != axes or not len(values) == len(x) > 1:
                return amount
            return values[rows if isinstance(rows, slice) else rows.to(values.device)]

        bounds = self.bounds and (own(self.bounds[0]), own(self.bounds[1]))
        fixed = self.fixed_inputs and self.fixed_inputs.beside(x).select(rows)
        limits = {"eps": own(self.eps), "free": own(self.free), "bounds": bounds}
        return replace(self, **limits, fixed_inputs=fixed)

    @property
    def has_data(self) -> bool:
        """Whether its map to the model's input holds something of each row, such as a channel."""
        return False

    @property
    def is_random(self) -> bool:
        """Whether chance has a part in what the model sees. Then only `drawn` has `inputs`."""
        return False

    @property
    def draws_per_step(self) -> int:
        """How many draws a search averages."""
        return 1

    def drawn(self, x: Tensor, generator: torch.Generator) -> Self:
        """Returns the threat with its chance fixed for the rows `x`, by a draw of `generator`."""
        return self

    def norm_for(self, asked: str | None) -> Norm:
        """Returns the norm of a run that `asked` for one, or for None."""
        if asked is None:
            return self.norm
        norm = cast(Norm, choose("norm", asked, NORMS))
        if self.fixed_norm and norm != self.norm:
            raise InputError(f"this threat's budget is in the norm {self.norm}, not {norm}")
        return norm

    @property
    def is_plain(self) -> bool:
        """Whether the variable is the model's input."""
        return type(self).inputs is Threat.inputs

    @property
    def is_only_a_budget(self) -> bool:
        """Whether `eps` and `norm` say all that the attacker may do to one network."""
        is_scaled = self.free is not None or type(self).row_scale is not Threat.row_scale
        return self.is_plain and not is_scaled and self.bounds is None and not self.fixed_inputs

    def is_only_a_budget_at(self, eps: Amount | None) -> bool:
        """Returns `is_only_a_budget`, for a threat where that depends on the kind of `eps`."""
        return self.is_only_a_budget

    @property
    def largest_eps(self) -> float:
        """The budget as one number: the largest, where it differs by row or feature."""
        eps = self.eps
        return eps if isinstance(eps, float | int) else float(as_tensor(eps, "eps").max())  # type: ignore[arg-type]

    def targets(self, model: AnyModel) -> AnyModel | list[nn.Module]:
        """Returns `model` as an attack meets it: whole, or as a list if `per_network` is set."""
        if self.per_network and not isinstance(model, (list, tuple)):
            return members(cast(nn.Module, model))
        return model

    def within(self, task: "Threat") -> "Threat":
        """Returns this attack's threat, held to the limits of `task`, which is a task's threat."""
        # A threat that was given no norm has linf.
        is_open = task.fixed_norm and self.norm == "linf" and not self.fixed_norm
        norm = task.norm_for(None if is_open else self.norm)
        if self.is_only_a_budget:
            return replace(task, eps=self.eps, norm=norm)
        if not task.is_only_a_budget_at(self.eps):
            raise InputError(LIMITS_NEED_A_BUILT_IN_ATTACK)
        unit = task.unit if self.is_plain else self.unit
        return replace(self, norm=norm, per_network=task.per_network, unit=unit)

    def parse(self, amount: float | str, norm: str | None = None, name: str = "eps") -> float:
        """Turns a budget as a person writes it into an `eps`.

        Args:
            amount: A number, or text such as "5m" or "-10dB" that the threat's `unit` knows.
            norm: The norm that the budget is for; by default the threat's.
            name: What an error calls the amount.

        Returns:
            The budget, in the units of the attacker's variable.
        """
        if isinstance(amount, str):
            value, unit = parse_number(amount, name)
            if self.unit is not None:
                value = self.unit.to_input_units(value, unit, self.norm_for(norm))
            elif unit:
                raise InputError(f"unknown unit {unit!r}; the threat takes bare numbers")
            if value < 0:
                raise InputError(f"{name} must not be negative, but is {amount}")
            amount = abs(value)
        check_non_negative(name, amount)
        return amount

    def physical_eps(self) -> dict[str, float | None]:
        """Returns what its own `eps` means, as `{"eps_metres": 5.0}`; empty with no unit."""
        return {} if self.unit is None else self.unit.physical_eps(self.largest_eps, self.norm)


LIMITS_NEED_A_BUILT_IN_ATTACK = (
    "the task's limits on the threat need a built-in attack with no bounds or threat of its own"
)


def as_threat(
    threat: Threat | None,
    eps: Amount | None,
    norm: Norm | None = None,
    bounds: Bounds | None = None,
    fixed_inputs: Any = None,
) -> Threat:
    """A call's keywords as one threat with a budget. They give what `threat` leaves open."""
    if threat is not None and not isinstance(threat, Threat):
        raise InputError(f"threat must be a Threat, not {type(threat).__name__}")
    if eps is None and (threat is None or threat.eps is None):
        raise InputError("there is no budget; give eps, or a threat that has one")
    asked = "linf" if norm is None else norm
    given = Threat(eps=eps, norm=asked, bounds=bounds, fixed_inputs=fixed_inputs)
    if threat is None:
        return given
    norm = threat.norm_for(norm)
    if threat.eps is not None and (eps is not None or norm != threat.norm):
        raise InputError("the threat has its own eps and norm; give them in one place")
    if threat.bounds is not None and bounds is not None:
        raise InputError("the threat has its own bounds; give them in one place")
    if threat.fixed_inputs and given.fixed_inputs:
        raise InputError("the threat has its own fixed_inputs; give them in one place")
    return replace(
        threat,
        fixed_inputs=given.fixed_inputs or threat.fixed_inputs,
        eps=threat.eps if eps is None else eps,
        norm=norm,
        bounds=bounds or threat.bounds,
    )


def check_amount(name: str, amount: Amount | None) -> None:
    """Checks a plain number at once; an array is checked with x."""
    if amount is not None and isinstance(amount, (float, int, Real, str)):
        check_non_negative(name, cast(float, amount))
