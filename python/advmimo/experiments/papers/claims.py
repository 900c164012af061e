"""Turning rows into verdicts. A statistic is any function of a `Reading` of the rows."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from advmimo.results.rows import Row
from advmimo.results.statistics import Estimate, jackknife, mean_without

HOLDS, FAILS, UNDECIDED, NOT_RUN = "holds", "does not hold", "undecided", "not run"


class Finding(NamedTuple):
    ours: str
    verdict: str
    estimate: Estimate | None = None


class Claim(NamedTuple):
    place: str
    """In the paper."""
    text: str
    paper: str
    test: Callable[[], Finding]

    def tested(self) -> Row:
        try:
            ours, verdict, estimate = self.test()
        except NotRunError:
            ours, verdict, estimate = "", NOT_RUN, None
        except ZeroDivisionError:
            ours, verdict, estimate = "a ratio to zero", UNDECIDED, None
        numbers = estimate._asdict() if estimate else dict.fromkeys(Estimate._fields)
        texts = {"place": self.place, "claim": self.text, "paper": self.paper, "ours": ours}
        return texts | {"verdict": verdict} | numbers


class NotRunError(LookupError):
    """The study lacks a run that a claim needs, or that run failed."""


def matching(rows: Iterable[Row], **where: Any) -> list[Row]:
    for key, value in where.items():
        rows = [row for row in rows if row.get(key) == value]
    return list(rows)


def distinct(rows: Iterable[Row], key: str) -> list[Any]:
    return list(dict.fromkeys(row.get(key) for row in rows))


class Reading:
    """Gives a metric's mean over the matching rows, perhaps without one `fold` of test inputs."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.fold: int | None = None
        self.folds = 1
        self._rows = rows
        self._matched: dict[tuple[Any, ...], list[Row]] = {}

    def __call__(self, key: str, **where: Any) -> float:
        rows = self.rows(**where)
        if self.fold is not None:
            return mean([mean_without(row[f"{key}_by_fold"], self.fold) for row in rows])
        self.folds = max(self.folds, *(len(row[f"{key}_by_fold"]) for row in rows))
        return mean([row[key] for row in rows])

    def rows(self, **where: Any) -> list[Row]:
        asked = tuple(where.items())
        if asked not in self._matched:
            self._matched[asked] = matching(self._rows, **where)
        if not self._matched[asked]:
            raise NotRunError(where)
        return self._matched[asked]


Statistic = Callable[[Reading], float]


def mean(values: Sequence[float]) -> float:
    if not values:
        raise NotRunError
    return sum(values) / len(values)


def estimate(rows: Sequence[Row], statistic: Statistic) -> Estimate:
    read = Reading(rows)

    def without(fold: int | None) -> float:
        read.fold = fold
        return statistic(read)

    without(None)
    return jackknife(without, read.folds)


def interval_text(found: Estimate, unit: str, scale: float = 1.0, digits: int = 1) -> str:
    value, low, high = (f"{scale * each:.{digits}f}".replace("-", "−") for each in found)
    return f"{value}{unit} ({low} to {high})"


def verdict_above(found: Estimate, floor: float) -> str:
    return HOLDS if found.low > floor else FAILS if found.high <= floor else UNDECIDED


def in_each_case(
    rows: Sequence[Row],
    statistic: Callable[[Reading, Any], float],
    cases: Sequence[Any],
    text: Callable[[Estimate], str],
    limit: float = 0.0,
    below: bool = False,
) -> Finding:
    """It holds if every case's interval is above `limit`, or else `below` it, and fails if any is
    wholly on the other side."""
    if not cases:
        raise NotRunError

    def of(case: Any) -> Estimate:
        return estimate(rows, lambda read: statistic(read, case))

    found = list(map(of, cases))
    verdicts = [verdict_above(each, limit) for each in found]
    if below:
        verdicts = [{HOLDS: FAILS, FAILS: HOLDS}.get(each, each) for each in verdicts]
    verdict = next(each for each in (FAILS, UNDECIDED, HOLDS) if each in verdicts)
    worst = max(found) if below else min(found)
    if len(found) == 1:
        return Finding(text(worst), verdict, worst)
    tally = f"true in {verdicts.count(HOLDS)} of {len(found)} cases"
    tally += f", false in {verdicts.count(FAILS)}" if FAILS in verdicts else ""
    return Finding(f"{tally}; the worst is {text(worst)}", verdict, worst)


def points(found: Estimate) -> str:
    return interval_text(found, " points", 100)
