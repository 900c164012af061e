"""What the second paper's text says, and how each saying is tested."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from operator import sub, truediv
from typing import Any

from advmimo.results.claims import (
    HOLDS,
    UNDECIDED,
    Claim,
    Finding,
    NotRunError,
    Reading,
    estimate,
    in_each_case,
    interval_text,
    mean,
    points,
    verdict_above,
)
from advmimo.results.metrics import CLEAN, Metric
from advmimo.results.rows import Row
from advmimo.results.runs import Run, distinct, grouped, matching
from advmimo.results.statistics import Estimate
from advmimo.results.stored import Results
from advmimo.tasks.beam.air_runs import digital
from advmimo.tasks.beam.measures import CONSTANT, MSE, RATE_RATIO

PRIVACY_EPS = 8
PRIVACIES = (None, PRIVACY_EPS)
ATTACKS = ("fgsm", "mi_fgsm", "pgd")
# The budget that the defended models were trained at.
EPS = 0.01
_RULES = (
    "The paper gives few numbers, so each row says what was measured. Unless it says otherwise: "
    f"PGD at {EPS}, privacy at ε = {PRIVACY_EPS}, advmimo's recipe, and points of the genie's "
    "rate. Each scenario is a case, with its seeds averaged. A comparison holds if its 95% "
    "interval, over test users, is on the claimed side in every case, and does not if it is "
    "wholly on the other in any. Eight times means 7.5 or more, for a model that has learnt."
)
_UNDER_PGD: Row = {"attack": "pgd", "eps": EPS}
_PLAIN: Row = {"defense": None, "privacy_eps": None}
_PRIVATE: Row = {"defense": None, "privacy_eps": PRIVACY_EPS}
_TRAINED: Row = {"defense": "iterative"}
_CLEAN_RATE = CLEAN.of(RATE_RATIO)
_ABOUT_EIGHT = 7.5
_SUCCESS_LOSS = 0.1
_STATIC_GROWTH = 1.1
_OfCase = Callable[[Reading, Row], float]


def full_size(runs: Sequence[Run], recipe: str = "default") -> list[Run]:
    """The paper's own runs, which are digital, on all the training users."""
    whole = matching(digital(runs), training_size=None)
    return [run for run in whole if run.point.get("recipe", "default") == recipe]


def main_run(runs: Sequence[Run]) -> Run | None:
    """The attack that the claims are mostly about, on the first scenario's undefended model."""
    return next(iter(matching(full_size(runs), **_UNDER_PGD, **_PLAIN)), None)


def claims(results: Results) -> Iterator[Claim]:
    """A scenario whose runs all failed is still a case, so no claim holds without it."""
    runs, by_table = full_size(results.runs), full_size(results.runs, "paper")
    failed = [failure.point.get("scenario") for failure in results.failures]
    scenarios = list(dict.fromkeys(distinct(runs, "scenario") + failed))
    budgets = sorted(distinct(runs, "eps"))
    # With no two budgets to compare, these match no run.
    ladder = [{"eps": eps} for eps in (budgets if len(budgets) > 1 else (math.inf, math.inf))]

    def cases(**choices: Sequence[Any]) -> list[Row]:
        """Every combination, in each scenario, and undefended unless `choices` say otherwise."""
        choices = {"scenario": scenarios, "defense": [None]} | choices
        return [dict(zip(choices, each, strict=True)) for each in product(*choices.values())]

    def claim(
        place: str,
        text: str,
        statistic: _OfCase,
        among: Sequence[Row],
        paper: str = "yes",
        words: Callable[[Estimate], str] = points,
        **side: Any,
    ) -> Claim:
        test = partial(in_each_case, runs, statistic, among, words, **side)
        return Claim(place, text, paper, test)

    for text, own, harm, defense in (
        ("the rise in MSE, after iterative training", runs, _mse_rise, _TRAINED),
        ("the rate lost, after iterative training", runs, _rate_lost, _TRAINED),
        ("the rise in MSE, undefended, with Table II's recipes", by_table, _mse_rise, {}),
    ):
        test = partial(_eightfold, own, cases(), harm, defense)
        yield Claim("V-C", f"DP is eight times more robust: {text}", "about 8×", test)

    text = "Adversarially trained, the private model has the higher rate under attack"
    yield claim("V-C", text, _compare(_PRIVATE | _TRAINED, _PLAIN | _TRAINED), cases())

    text = "Fewer of six FGSM attacks succeed on the private model (by taking a tenth of its rate)"
    yield Claim("V-B", text, "2 against 4", partial(_fewer_successes, runs, cases(), budgets))

    text = "Undefended, both models lose rate to each of the three attacks"
    yield claim("VI", text, _rate_lost, cases(privacy_eps=PRIVACIES, attack=ATTACKS, eps=[EPS]))

    text = "MI-FGSM and PGD take more rate than FGSM (non-private, undefended)"
    yield claim(
        "II", text, _compare(_PLAIN | {"attack": "fgsm"}, _PLAIN), cases(attack=ATTACKS[1:])
    )

    for name, kind in (("non-private", _PLAIN), ("private", _PRIVATE)):
        text = f"Iterative adversarial training raises the {name} model's rate under attack"
        yield claim("VI", text, _compare(kind | _TRAINED, kind), cases())

    text = f"Under FGSM from {EPS} up, the undefended MSE stays above the adversarially trained one"
    among = cases(privacy_eps=PRIVACIES, attack=["fgsm"], eps=[e for e in budgets if e >= EPS])
    ratio = _compare({}, _TRAINED, MSE, truediv)
    yield claim("V-B", text, ratio, among, "in every scenario", words=_times, limit=1.0)

    text = (
        "Past some eps the trained model's MSE is quasi-static (FGSM: under a tenth more at the "
        "largest budget than at the one before)"
    )
    among = cases(defense=["iterative"], privacy_eps=[None], attack=["fgsm"])
    growth = _compare(ladder[-1], ladder[-2], MSE, truediv)
    yield claim("V-B", text, growth, among, words=_times, limit=_STATIC_GROWTH, below=True)

    text = "A larger attack budget lowers the rate (the largest against the smallest)"
    yield claim("V-C", text, _compare(ladder[0], ladder[-1]), cases(privacy_eps=PRIVACIES))

    text = f"A larger privacy budget raises the rate (ε = {PRIVACY_EPS} against 1, no attack)"
    lead = _compare({"privacy_eps": PRIVACY_EPS}, {"privacy_eps": 1}, _CLEAN_RATE)
    yield claim("V-C", text, lead, cases(scenario=scenarios[:1], defense=[None, "iterative"]))

    text = "Its hyper-parameters are tuned: with no attack they beat a constant beam"
    tuned = partial(in_each_case, by_table, _over_constant, cases(privacy_eps=PRIVACIES), points)
    yield Claim("Table II", text, "optimum", tuned)


def rules(results: Results) -> str:
    """With the most that two seeds' rates differ, over the genie's, where there are several."""
    keys = ("scenario", "defense", "privacy_eps", "attack", "eps")
    rates = ([run[RATE_RATIO] for run in same] for same in grouped(full_size(results.runs), keys))
    text = f"{_RULES} The intervals leave out the chance in training"
    if spreads := [max(each) - min(each) for each in rates if len(each) > 1]:
        most = f"{100 * max(spreads):.1f} points"
        text += f": where there are several seeds, two of them differ by at most {most}"
    return f"{text}."


def _times(found: Estimate) -> str:
    return interval_text(found, "×", digits=2)


def _compare(
    first: Row, second: Row, metric: Metric = RATE_RATIO, by: Callable[[float, float], float] = sub
) -> _OfCase:
    """Two variants of a case, under PGD unless it or they say otherwise."""
    return lambda read, case: by(
        read(metric, **_UNDER_PGD | case | first), read(metric, **_UNDER_PGD | case | second)
    )


def _rate_lost(read: Reading, where: Row) -> float:
    return read(_CLEAN_RATE, **where) - read(RATE_RATIO, **where)


def _mse_rise(read: Reading, where: Row) -> float:
    return read(MSE, **where) - read(CLEAN.of(MSE), **where)


def _over_constant(read: Reading, case: Row) -> float:
    where = case | _UNDER_PGD
    return read(_CLEAN_RATE, **where) - read(CONSTANT.of(RATE_RATIO), **where)


def _eightfold(
    runs: Sequence[Run], scenarios: Sequence[Row], harm: _OfCase, defense: Row
) -> Finding:
    """The paper's one figure is for all scenarios together, so each harm is averaged over them."""

    def overall(read: Reading, measure: _OfCase, kind: Row) -> float:
        return mean([measure(read, _UNDER_PGD | case | kind | defense) for case in scenarios])

    def clean(read: Reading, where: Row) -> float:
        return read(_CLEAN_RATE, **where)

    # A difference, since a ratio's interval means little where the private harm is near zero.
    lead = estimate(
        runs,
        lambda read: overall(read, harm, _PLAIN) - _ABOUT_EIGHT * overall(read, harm, _PRIVATE),
    )
    found = estimate(runs, lambda read: overall(read, harm, _PLAIN) / overall(read, harm, _PRIVATE))
    plain, private = (100 * overall(Reading(runs), clean, kind) for kind in (_PLAIN, _PRIVATE))
    size = interval_text(found, "×", digits=2 if found.value < 100 else 0)
    text = f"{size}; the clean rate is {private:.0f}% with DP, {plain:.0f}% without"
    verdict = verdict_above(lead, 0)
    if verdict == HOLDS and overall(Reading(runs), _over_constant, _PRIVATE) <= 0:
        text, verdict = f"{text}, so the private model is no better than a constant beam", UNDECIDED
    return Finding(text, verdict, found)


def _fewer_successes(
    runs: Sequence[Run], scenarios: Sequence[Row], budgets: Sequence[float]
) -> Finding:
    """A count has no spread to jackknife, so its interval comes from the budgets left in doubt."""
    if not budgets:
        raise NotRunError

    def margin(read: Reading, where: Row) -> float:
        return _rate_lost(read, where) / read(_CLEAN_RATE, **where) - _SUCCESS_LOSS

    def successes(kind: Row) -> Estimate:
        cases = [s | kind | {"attack": "fgsm", "eps": eps} for s in scenarios for eps in budgets]
        margins = [estimate(runs, partial(margin, where=where)) for where in cases]
        ends = zip(*margins, strict=True)
        return Estimate(*(sum(each > 0 for each in end) / len(scenarios) for end in ends))

    plain, private = successes(_PLAIN), successes(_PRIVATE)
    fewer = Estimate(
        plain.value - private.value, plain.low - private.high, plain.high - private.low
    )
    text = f"{interval_text(private, '')} against {interval_text(plain, '')}, a scenario"
    return Finding(text, verdict_above(fewer, 0), fewer)
