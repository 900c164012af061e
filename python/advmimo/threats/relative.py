"""Changes to a signal's own numbers, within a budget in input units or in dB of each row."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from advmimo.arrays import as_parts
from advmimo.errors import InputError
from advmimo.threats.threat import Amount, Threat
from advmimo.threats.units import Levels, PowerRatio, TimesRms, amplitude_ratio, parse_number


def real_numbers(x: Tensor) -> Tensor:
    """`[n, d]`, with both parts of each complex number."""
    return as_parts(x).flatten(1)


@dataclass(frozen=True, kw_only=True)
class Digital(Threat):
    """The attacker changes the model's input itself.

    `parse` takes a bare number in input units, and dB as the power of the change over that of the
    row it is added to. Under L2 the change may have any shape. Under L∞ each real number moves by
    at most that share of the row's RMS, so the power is reached when all of them move that far.
    """

    offset: float = 0.0
    """The value that stands for no signal."""
    features: Callable[[], int] = field(repr=False, compare=False)
    """The real numbers in a row. It is called only for dB, since that may read the data."""
    relative: bool = False
    """`eps` is a multiple of each row's RMS. A budget from `parse` sets this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.eps, TimesRms):
            object.__setattr__(self, "relative", True)

    def row_scale(self, x: Tensor) -> Tensor | None:
        if not self.relative:
            return None
        power = (real_numbers(x).double() - self.offset).square().mean(1)
        return power.sqrt().view(-1, *[1] * (x.ndim - 1))

    def is_only_a_budget_at(self, eps: Amount | None) -> bool:
        if isinstance(eps, TimesRms):
            raise InputError(
                "a budget in dB differs by sample, so it needs a built-in attack with no bounds or "
                "threat of its own; give eps as a bare number"
            )
        return (
            self.free is None and self.bounds is None and not (self.relative or self.fixed_inputs)
        )

    def parse(self, amount: float | str, norm: str | None = None, name: str = "eps") -> float:
        value, unit = parse_number(amount, name) if isinstance(amount, str) else (amount, "")
        if not unit and value < 0 and name == "eps":
            raise InputError(f"eps must not be negative; for decibels write {value:g}dB")
        if not unit:
            return super().parse(amount, norm, name)
        ratio = amplitude_ratio(value, unit)
        if name != "eps":
            raise InputError(f"the {name} is the same for all samples, so it takes no dB")
        return TimesRms(self._gain(self.norm_for(norm)) * ratio)

    def physical_eps(self) -> dict[str, float | None]:
        if not self.relative:
            return {}
        return PowerRatio().physical_eps(self.largest_eps / self._gain(self.norm), self.norm)

    def _gain(self, norm: str) -> float:
        return Levels(1, 0, self.features()).gain(norm)
