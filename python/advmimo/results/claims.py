"""Turning runs into verdicts. A statistic is any function of a `Reading` of the runs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from advmimo.results.metrics import Metric
from advmimo.results.rows import Row
from advmimo.results.runs import Run, matching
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
    is_one_of_many: bool = False
    """One of the percentages that the paper quotes, which the terminal only counts."""

    def tested(self) -> "Verdict":
        try:
            return Verdict(self, self.test())
        except NotRunError:
            return Verdict(self, Finding("", NOT_RUN))
        except ZeroDivisionError:
            return Verdict(self, Finding("a ratio to zero", UNDECIDED))


class Verdict(NamedTuple):
    claim: Claim
    finding: Finding

    def as_row(self) -> Row:
        claim, (ours, verdict, estimate) = self
        numbers = estimate._asdict() if estimate else dict.fromkeys(Estimate._fields)
        texts = {"place": claim.place, "claim": claim.text, "paper": claim.paper, "ours": ours}
        return texts | {"verdict": verdict} | numbers


class NotRunError(LookupError):
    """The study lacks a run that a claim needs, or that run failed."""


class Reading:
    """Gives a metric's mean over the matching runs, perhaps without one `fold` of test inputs."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.fold: int | None = None
        self.folds = 1
        self._runs = runs
        self._matched: dict[tuple[Any, ...], list[Run]] = {}

    def __call__(self, metric: Metric, **where: Any) -> float:
        runs = self.runs(**where)
        by_fold = [run.measurements[metric].by_fold or [run[metric]] for run in runs]
        if self.fold is not None:
            return mean([mean_without(means, self.fold) for means in by_fold])
        self.folds = max(self.folds, *map(len, by_fold))
        return mean([run[metric] for run in runs])

    def runs(self, **where: Any) -> list[Run]:
        asked = tuple(where.items())
        if asked not in self._matched:
            self._matched[asked] = matching(self._runs, **where)
        if not self._matched[asked]:
            raise NotRunError(where)
        return self._matched[asked]


Statistic = Callable[[Reading], float]


def mean(values: Sequence[float]) -> float:
    if not values:
        raise NotRunError
    return sum(values) / len(values)


def estimate(runs: Sequence[Run], statistic: Statistic) -> Estimate:
    read = Reading(runs)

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
    runs: Sequence[Run],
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
        return estimate(runs, lambda read: statistic(read, case))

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
