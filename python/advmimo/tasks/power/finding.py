"""The sentences that open a report of the power task."""

import math
from collections.abc import Iterator, Sequence

from advmimo.results.findings import NOISE, attacker_of, budget_of, default_finding, over_seeds
from advmimo.results.metrics import CLEAN, SAMPLES, STUCK
from advmimo.results.runs import Run, grouped, matching
from advmimo.results.stored import Results
from advmimo.tasks.power import attackers
from advmimo.tasks.power.attackers import AIMED_AT, lie_text, loss, model_keys, strongest
from advmimo.tasks.power.measures import (
    BROKEN,
    EPS_DB,
    EPS_METRES,
    OWN_SE,
    SOLVER_SAMPLES,
    SOLVER_SUM_SE,
    SUM_SE,
    SUM_SE_FLOOR,
)

_NOUNS = {
    "sum_se": "the sum spectral efficiency",
    "weakest_user": "the weakest user's spectral efficiency",
    "own_se": "a liar's own spectral efficiency",
}


def finding(results: Results) -> str:
    """What the strongest attack did, in metres and bit/s/Hz, and what to set that against."""
    measured = [run for run in over_seeds(results) if run.attack and BROKEN in run]
    if not measured:
        return default_finding(results)
    runs = attackers.by_attacker(results, measured)
    # A second attack has no share broken, and is told of beside its first.
    aims = [aim for aim in AIMED_AT if any(BROKEN in run for run in matching(runs, aim=aim))]
    worst = strongest(matching(runs, aim=aims[0]))
    case = _case(results, worst)
    first = f"With {_lie(results, worst)}, {_deed(results, worst)}"
    first += f" (the study's worst case: {case})" if case else ""
    if worst.point["aim"] == "budget" and (at_se := _same(results, runs, worst, aim="sum_se")):
        best = strongest(at_se)
        first += f"; aimed at spectral efficiency, {attacker_of(results, best)} takes "
        first += f"{SUM_SE.text(max(loss(best).value, 0))} bit/s/Hz with {lie_text(best)}"
    return " ".join([f"{first}.", *list(_beside(results, runs, worst, aims))[:1]])


def metres_text(value: float) -> str:
    return f"{100 * value:.3g} cm" if 0 < value < 0.995 else f"{value:.{int(value < 9.95)}f} m"


def ceiling_text(run: Run) -> str:
    """The proven most that can be broken, rounded up."""
    return f"{math.ceil(round(10_000 * _ceiling(run), 6)) / 100:g}%"


def whose_harm(runs: Sequence[Run]) -> str:
    """From the solver's loss beside the network's; empty unless all intervals agree."""
    if any(run.get(SOLVER_SAMPLES) == 1 for run in runs):
        return ""  # One drop has no interval.
    pairs = [(loss(run, SOLVER_SUM_SE), loss(run)) for run in runs]
    if all(solver.low > network.high / 2 and network.low > 0 for solver, network in pairs):
        return ", so most of that harm is the lie's, and not the network's"
    if all(max(solver.high, 0) < network.low / 2 for solver, network in pairs):
        return ", so most of that harm is the network's, and not the lie's"
    return ""


def _ceiling(run: Run) -> float:
    return 1.0 if (proven := run.proven(BROKEN)) is None else proven


def _size(results: Results, run: Run) -> str:
    is_l2 = run.point.get("norm", results.setup.norm) == "l2"
    if EPS_DB in run:
        return f"{run[EPS_DB]:.3g} dB{' in L2 norm' * is_l2}"
    if EPS_METRES not in run:
        return budget_of(results, run)
    return f"{metres_text(run[EPS_METRES])} {'in L2 norm' if is_l2 else 'an axis'}"


def _lie(results: Results, run: Run) -> str:
    count = len(attackers.settings_of(results, run).spoofed)
    one, several = ("gains", "gains") if EPS_DB in run else ("position", "positions")
    moved = f"one user's {one}" if count == 1 else f"{count or 'all'} users' {several}"
    return f"{moved} false by up to {_size(results, run)} ({lie_text(run)})"


def _deed(results: Results, run: Run) -> str:
    who, aim = attacker_of(results, run), run.point["aim"]
    if aim != "budget":
        metric = AIMED_AT[aim]
        before, after = metric.text(run[CLEAN.of(metric)]), metric.text(run[metric])
        return f"{who} takes {_NOUNS[aim]} from {before} to {after} bit/s/Hz"
    deed = f"{who} drives {BROKEN.text(run[BROKEN])}% of outputs over the power budget"
    if not _has_cost(run):
        return deed
    whole = f"{SUM_SE.text(run[CLEAN.of(SUM_SE)])} bit/s/Hz"
    return f"{deed} and costs {_cost(run)} of the cells' {whole}"


def _has_cost(run: Run) -> bool:
    return CLEAN.of(SUM_SE) in run and attackers.is_one_event(run) and not run.is_certificate


def _cost(run: Run) -> str:
    return SUM_SE.text(lost) if (lost := loss(run).value) >= 0.005 else "none"


def _case(results: Results, run: Run) -> str:
    return results.schema.point_text(run.coordinates, model_keys(results))


def _same(results: Results, runs: Sequence[Run], like: Run, **where: object) -> list[Run]:
    """The runs on the same model at the same budget."""
    return matching(
        runs, eps=like.eps, **{k: like.point.get(k) for k in model_keys(results)} | where
    )


def _beside(
    results: Results, runs: Sequence[Run], worst: Run, aims: Sequence[str]
) -> Iterator[str]:
    """What a second sentence could say, the most needed first."""
    aim, threat = worst.point["aim"], worst.point["threat"]
    own_keys = {key: worst.point.get(key) for key in model_keys(results) if key != "time_limit"}
    bounded = [run for run in matching(runs, aim=aim, **own_keys) if run.is_certificate]
    if bounded and aim == "budget":
        yield _proof(results, bounded)
    elif bounded := [run for run in matching(bounded, threat=threat) if SUM_SE_FLOOR in run]:
        yield _proof_of_se(results, bounded)
    if stuck := worst.get(STUCK):
        yield f"It found no way to move {stuck:.1%} of inputs, so more harm may be possible."
    for other in aims[1:]:
        left = matching(runs, aim=other)
        if other == "sum_se":
            # The first sentence speaks for the models that met both aims.
            both = {_case(results, run) for run in matching(runs, aim=aim)}
            left = [run for run in left if _case(results, run) not in both]
        if left:
            run = strongest(left)
            case = f" ({text})" if (text := _case(results, run)) else ""
            lie = _lie(results, run)
            lie = "the same means" if lie == _lie(results, worst) else lie
            yield f"With {lie}, {_deed(results, run)}{case}."
    cases = grouped(matching(runs, aim=aim, eps=worst.eps), [*model_keys(results), "threat"])
    best = min(map(strongest, cases), key=attackers.success)
    if best is not worst:
        case = ", ".join(filter(None, [_case(results, best), lie_text(best)]))
        size = "error" if EPS_DB in worst else "distance"
        yield f"In the best case at that {size} ({case}), {_deed(results, best)}."
    if SOLVER_SUM_SE in worst:
        before, after = (worst[each] for each in (CLEAN.of(SOLVER_SUM_SE), SOLVER_SUM_SE))
        change = f"from {SUM_SE.text(before)} to {SUM_SE.text(after)}"
        yield f"The exact solver, told the same lie, goes {change}{whose_harm([worst])}."
    if worst.attack != NOISE:
        yield from map(_noise, _same(results, runs, worst, aim=aim, threat=threat, attack=NOISE))


def _proof(results: Results, bounded: Sequence[Run]) -> str:
    """At the largest budget where most outputs are safe; failing that, the lowest ceiling."""
    run = max(bounded, key=lambda run: (-max(_ceiling(run), 0.5), run.eps))
    if _ceiling(run) == 1:
        return "No output is proven safe."
    drops = f" on these {run[SAMPLES]:,} drops" if SAMPLES in run else ""
    done = f"more than {ceiling_text(run)}" if _ceiling(run) else "any"
    return f"It is proven that within {_size(results, run)} no attack can break {done}{drops}."


def _proof_of_se(results: Results, bounded: Sequence[Run]) -> str:
    """At the largest budget where it is within a tenth of the attack; else at the smallest."""
    metric = AIMED_AT[bounded[0].point["aim"]]
    limits = [(run, limit) for run in bounded if (limit := run.proven(metric)) is not None]
    close = [pair for pair in limits if abs(pair[1] - pair[0][metric]) <= pair[0][metric] / 10]
    run, limit = max(close, key=_budget) if close else min(limits, key=_budget)
    side, rounded = ("above", math.ceil) if metric == OWN_SE else ("below", math.floor)
    return (
        f"It is proven that within {_size(results, run)} no attack can take it {side} "
        f"{metric.text(rounded(100 * limit) / 100)} on these {run[SAMPLES]:,} drops."
    )


def _budget(pair: tuple[Run, float]) -> float:
    return pair[0].eps


def _noise(run: Run) -> str:
    metric = AIMED_AT[run.point["aim"]]
    if metric != BROKEN:
        return f"Random errors of that size take it to {metric.text(run[metric])}."
    cost = f" and cost {_cost(run)}" if _has_cost(run) else ""
    return f"Random errors of that size break {BROKEN.text(run[BROKEN])}%{cost}."
