"""Conditions on results, such as `accuracy < 0.9`, by which a run fails a check."""

import difflib
import math
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from advmimo.errors import InputError, match_choice
from advmimo.results.metrics import COMMON
from advmimo.results.rows import Row
from advmimo.results.schema import Schema

_SIGNS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_FORM = re.compile(
    r"\s*(\w+)\s*([<>]=?)\s*([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d{1,3})?)\s*(%?)\s*",
    re.IGNORECASE,
)
_PART = re.compile(r"_(low|high|by_.+)$")
# 9 of 10, as a mean in float32, is under 0.9 by less than this share.
_ROUNDING = 2e-7


@dataclass(frozen=True)
class Condition:
    """A key of a JSON row, set against a number in that key's unit."""

    key: str
    sign: str
    limit: float
    is_percentage: bool = False
    """The limit was typed with a %, which is taken off."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """From such as `accuracy < 0.9` or `success_rate >= 5%`."""
        if not (found := _FORM.fullmatch(text.replace("−", "-"))):
            raise InputError(
                f"{text!r} is no condition; give a key, one of < <= > >=, and a number, in quotes: "
                '"accuracy < 0.9"'
            )
        key, sign, number, percent = found.groups()
        return cls(key, sign, float(number) / (100 if percent else 1), bool(percent))

    def check_unit(self, schema: Schema) -> None:
        """Tables show shares in percent and rows hold fractions, so 90 for 0.9 is a likely slip."""
        own = [*schema.metrics, *COMMON]
        metrics = [*own, *(each.of(metric) for each in schema.every_baseline for metric in own)]
        by_key = {metric.key: metric for metric in reversed(metrics)}
        key = match_choice(_PART.sub("", self.key.lower()), by_key)
        if key is None:
            return
        is_share = by_key[key].unit.startswith("%") and by_key[key].scale == 100
        if self.is_percentage and not is_share:
            raise InputError(f"{key} is no percentage; leave out the %")
        if is_share and self.limit > 1 and not self.is_percentage:
            raise InputError(
                f"{key} is a fraction; give {self.limit / 100:g} or {self.limit:g}%, "
                f"not {self.limit:g}"
            )

    def breaches(self, rows: Sequence[Row]) -> list[str]:
        """A line for each row that meets the condition. A list does if any of its entries does.

        A NaN meets every condition, and a key that no row has is an error, so that a check never
        passes for want of a number.
        """
        measured = list(dict.fromkeys(k for row in rows for k in row if [*_numbers(row[k])]))
        if (key := match_choice(self.key, measured)) is None:
            nearest = difflib.get_close_matches(self.key, measured, n=5, cutoff=0)
            raise InputError(
                f"no row has a number {self.key!r}; the nearest keys are {', '.join(nearest)}"
            )
        met = ((row, next(filter(self._holds, _numbers(row.get(key))), None)) for row in rows)
        return [
            f"{row['attack']} at eps {row['eps']:.3g}: {key} is {value:.6g} "
            f"({self.sign} {self.limit:g})"
            for row, value in met
            if value is not None
        ]

    def _holds(self, value: float) -> bool:
        is_tie = math.isclose(value, self.limit, rel_tol=_ROUNDING)
        return math.isnan(value) or _SIGNS[self.sign](self.limit if is_tie else value, self.limit)


def _numbers(value: object) -> Iterator[float]:
    for each in value if isinstance(value, list | tuple) else [value]:
        if isinstance(each, int | float):
            yield each
