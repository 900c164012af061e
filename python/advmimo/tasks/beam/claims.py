"""What the second paper's text says, and how each saying is tested."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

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
from advmimo.tasks.beam.measures import CONSTANT, MSE, RATE_RATIO

PRIVACY_EPS = 8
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


def full_size(runs: Sequence[Run], recipe: str = "default") -> list[Run]:
    whole = matching(runs, training_size=None)
    return [run for run in whole if run.point.get("recipe", "default") == recipe]


def claims(results: Results) -> Iterator[Claim]:
    """A scenario whose runs all failed is still a case, so no claim holds without it."""
    runs, by_table = full_size(results.runs), full_size(results.runs, "paper")
    failed = [failure.point.get("scenario") for failure in results.failures]
    scenarios = [{"scenario": each} for each in dict.fromkeys(distinct(runs, "scenario") + failed)]
    budgets = sorted(distinct(runs, "eps"))

    def each(
        statistic: Callable[[Reading, Row], float],
        cases: Sequence[Row] = scenarios,
        text: Callable[[Estimate], str] = points,
        limit: float = 0.0,
        below: bool = False,
    ) -> Callable[[], Finding]:
        return partial(in_each_case, runs, statistic, cases, text, limit, below)

    def crossed(*choices: Row) -> list[Row]:
        return [scenario | choice for scenario in scenarios for choice in choices]

    eightfold = "DP is eight times more robust"
    for text, own, harm, defense in (
        ("the rise in MSE, after iterative training", runs, _mse_rise, _TRAINED),
        ("the rate lost, after iterative training", runs, _rate_lost, _TRAINED),
        ("the rise in MSE, undefended, with Table II's recipes", by_table, _mse_rise, {}),
    ):
        yield Claim(
            "V-C",
            f"{eightfold}: {text}",
            "about 8×",
            partial(_eightfold, own, scenarios, harm, defense),
        )
    yield Claim(
        "V-C",
        "Adversarially trained, the private model has the higher rate under attack",
        "yes",
        each(_lead(_PRIVATE | _TRAINED, _PLAIN | _TRAINED)),
    )
    yield Claim(
        "V-B",
        "Fewer of six FGSM attacks succeed on the private model (by taking a tenth of its rate)",
        "2 against 4",
        partial(_fewer_successes, runs, scenarios, budgets),
    )
    yield Claim(
        "VI",
        "Undefended, both models lose rate to each of the three attacks",
        "yes",
        each(
            lambda read, case: _rate_lost(read, case | {"eps": EPS}),
            crossed(*(kind | {"attack": name} for kind in (_PLAIN, _PRIVATE) for name in ATTACKS)),
        ),
    )
    yield Claim(
        "II",
        "MI-FGSM and PGD take more rate than FGSM (non-private, undefended)",
        "yes",
        each(
            _lead({"attack": "fgsm"}, {}), crossed(*(_PLAIN | {"attack": a} for a in ATTACKS[1:]))
        ),
    )
    for name, kind in (("non-private", _PLAIN), ("private", _PRIVATE)):
        yield Claim(
            "VI",
            f"Iterative adversarial training raises the {name} model's rate under attack",
            "yes",
            each(_lead(kind | _TRAINED, kind)),
        )
    yield Claim(
        "V-B",
        f"Under FGSM from {EPS} up, the undefended MSE stays above the adversarially trained one",
        "in every scenario",
        each(
            _mse_ratio({}, _TRAINED),
            crossed(
                *(
                    kind | {"attack": "fgsm", "eps": eps}
                    for kind in (_PLAIN, _PRIVATE)
                    for eps in budgets
                    if eps >= EPS
                )
            ),
            _times,
            1.0,
        ),
    )
    yield Claim(
        "V-B",
        "Past some eps the trained model's MSE is quasi-static (FGSM: under a tenth more at the "
        "largest budget than at the one before)",
        "yes",
        each(
            lambda read, case: _mse_ratio({"eps": budgets[-1]}, {"eps": budgets[-2]})(read, case),
            crossed(_PLAIN | _TRAINED | {"attack": "fgsm"}) if len(budgets) > 1 else [],
            _times,
            _STATIC_GROWTH,
            below=True,
        ),
    )
    yield Claim(
        "V-C",
        "A larger attack budget lowers the rate (the largest against the smallest)",
        "yes",
        each(
            lambda read, case: _lead({"eps": budgets[0]}, {"eps": budgets[-1]})(read, case),
            crossed(_PLAIN, _PRIVATE) if len(budgets) > 1 else [],
        ),
    )
    yield Claim(
        "V-C",
        f"A larger privacy budget raises the rate (ε = {PRIVACY_EPS} against 1, no attack)",
        "yes",
        each(
            _lead({"privacy_eps": PRIVACY_EPS}, {"privacy_eps": 1}, _CLEAN_RATE),
            [
                first | {"defense": defense}
                for first in scenarios[:1]
                for defense in (None, "iterative")
            ],
        ),
    )
    yield Claim(
        "Table II",
        "Its hyper-parameters are tuned: with no attack they beat a constant beam",
        "optimum",
        partial(in_each_case, by_table, _over_constant, crossed(_PLAIN, _PRIVATE), points),
    )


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


def _lead(higher: Row, lower: Row, metric: Metric = RATE_RATIO) -> Callable[[Reading, Row], float]:
    def statistic(read: Reading, case: Row) -> float:
        return read(metric, **_UNDER_PGD | case | higher) - read(
            metric, **_UNDER_PGD | case | lower
        )

    return statistic


def _mse_ratio(upper: Row, lower: Row) -> Callable[[Reading, Row], float]:
    return lambda read, case: read(MSE, **case | upper) / read(MSE, **case | lower)


def _rate_lost(read: Reading, where: Row) -> float:
    return read(_CLEAN_RATE, **where) - read(RATE_RATIO, **where)


def _mse_rise(read: Reading, where: Row) -> float:
    return read(MSE, **where) - read(CLEAN.of(MSE), **where)


def _over_constant(read: Reading, case: Row) -> float:
    where = case | _UNDER_PGD
    return read(_CLEAN_RATE, **where) - read(CONSTANT.of(RATE_RATIO), **where)


def _eightfold(
    runs: Sequence[Run],
    scenarios: Sequence[Row],
    harm: Callable[[Reading, Row], float],
    defense: Row,
) -> Finding:
    """The paper's one figure is for all scenarios together, so each harm is averaged over them."""

    def overall(read: Reading, measure: Callable[[Reading, Row], float], kind: Row) -> float:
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
        return Finding(
            f"{text}, so the private model is no better than a constant beam", UNDECIDED, found
        )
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
