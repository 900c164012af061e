"""Who the attacker of a stored run was, in words, and what it took."""

from collections.abc import Sequence
from dataclasses import replace

from advmimo.results.claims import estimate
from advmimo.results.metrics import CLEAN, Metric
from advmimo.results.runs import Run, distinct, grouped
from advmimo.results.statistics import Estimate
from advmimo.results.stored import Results
from advmimo.tasks.power import measures
from advmimo.tasks.power.measures import BROKEN, OWN_SE, SUM_SE, USER_SE, WEAKEST_USER_SE
from advmimo.tasks.power.settings import Settings

AIM_NAMES = {
    "budget": "the budget",
    "sum_se": "sum SE",
    "weakest_user": "the weakest user",
    "own_se": "the liar's own SE",
}
LIE_NAMES = {
    "per_cell": "a lie for each cell",
    "shared": "one lie for all cells",
    "offset": "one offset",
    "auto": "the aim's default lie",
}
AIMED_AT = {"budget": BROKEN, "sum_se": SUM_SE, "weakest_user": WEAKEST_USER_SE, "own_se": OWN_SE}
ATTACKER_KEYS = ("aim", "threat")
_ONLY_ADD_COLUMNS = ("budget_only", "solver_drops")
_SECOND_ATTACK = {measures.WORST_SUM_SE: SUM_SE, measures.WORST_USER_SE: USER_SE}


def settings_of(results: Results, run: Run) -> Settings:
    """Those that describe the attacker. What older results lack has its default."""
    given = {**results.setup.settings, **run.point, "central": measures.CENTRAL in run}
    keys = ("cells", "users", "spoofed_users", "central", "inputs", "misreported", *ATTACKER_KEYS)
    return Settings(antennas=1, **{key: given[key] for key in keys if given.get(key) is not None})


def with_attacker(results: Results, run: Run, aim: str = "") -> Run:
    """With the aim and the threat that it really had among its coordinates."""
    settings = settings_of(results, run)
    # Where no output can pass the budget, the sum SE is attacked in its place.
    is_at_se = run.measurements.get(measures.OBJECTIVE, (None,))[0] == SUM_SE.key
    aim = aim or ("sum_se" if is_at_se else settings.aim)
    is_by_cell = run.is_certificate and (aim, settings.threat) == ("budget", "auto")
    threat = "per_cell" if is_by_cell else settings.threat_for(aim)
    return replace(run, point={**run.point, "aim": aim, "threat": threat})


def by_attacker(results: Results, runs: Sequence[Run]) -> list[Run]:
    """`with_attacker`, and a run of its own for each second attack that no run repeats."""
    firsts = [with_attacker(results, run) for run in runs]
    seconds = [
        _second_attack(with_attacker(results, run, "sum_se"))
        for run, first in zip(runs, firsts, strict=True)
        if first.point["aim"] == "budget" and measures.WORST_SUM_SE in run
    ]
    keys = [*model_keys(results), *ATTACKER_KEYS, "seed", "attack", "eps"]
    return [same[0] for same in grouped(firsts + seconds, keys)]


def _second_attack(run: Run) -> Run:
    of_first = (*AIMED_AT.values(), USER_SE, measures.EXCESS)
    kept = {metric: each for metric, each in run.measurements.items() if metric not in of_first}
    own = {new: kept[old] for old, new in _SECOND_ATTACK.items() if old in kept}
    return replace(run, measurements=kept | own)


def model_keys(results: Results) -> list[str]:
    """The axes that are left, once the attacker, its budget and the seed are given."""
    others = ("attack", "eps", "seed", *ATTACKER_KEYS, *_ONLY_ADD_COLUMNS)
    return [key for key in results.axes if key not in others]


def aimed_at(results: Results) -> list[Metric]:
    """The metric of each aim that some run took."""
    aims = distinct([with_attacker(results, run) for run in results.runs], "aim")
    return [AIMED_AT[aim] for aim in aims]


def brief(results: Results) -> list[Metric]:
    """Those, and what is proven of them."""
    aimed = aimed_at(results)
    return [*aimed, *(Metric(each.bound.key) for each in aimed if each.bound and each != BROKEN)]


def loss(run: Run, metric: Metric = SUM_SE) -> Estimate:
    """From no attack, in bit/s/Hz. The interval pairs the drops, which differ far more."""
    clean = CLEAN.of(metric)
    if run.measurements[metric].by_fold and run.measurements[clean].by_fold:
        return estimate([run], lambda read: read(clean) - read(metric))
    value, low, high = run.estimate(metric)
    return Estimate(run[clean] - value, run[clean] - high, run[clean] - low)


def success(run: Run) -> float:
    """How far a run from `with_attacker` got towards its aim; more is further."""
    metric = AIMED_AT[run.point["aim"]]
    if metric == BROKEN:
        return run[BROKEN]
    change = run[metric] - run[CLEAN.of(metric)]
    return change if metric == OWN_SE else -change


def strongest(runs: Sequence[Run]) -> Run:
    """Of runs with one aim. Among equals, that with the least budget."""
    return max(runs, key=lambda run: (success(run), -run.eps))


def is_one_event(run: Run) -> bool:
    """Not so where each output met its own offset: no spoofer gives all those at once."""
    return (run.point["aim"], run.point["threat"]) != ("budget", "offset")


def lie_text(run: Run) -> str:
    return LIE_NAMES[run.point["threat"]] if is_one_event(run) else "each output's worst offset"
