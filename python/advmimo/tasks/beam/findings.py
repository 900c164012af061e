"""The sentences that open a report of the beam task."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from advmimo.results import findings
from advmimo.results.claims import FAILS, HOLDS, NOT_RUN
from advmimo.results.findings import most_harmful, over_seeds, quantity
from advmimo.results.metrics import CLEAN, Metric
from advmimo.results.runs import Run, matching
from advmimo.results.stored import Kind, Results
from advmimo.tasks.beam import air_runs, claims
from advmimo.tasks.beam.air_runs import decibel_words, place_words, signed
from advmimo.tasks.beam.measures import (
    ACCURACY,
    EPS_DB,
    EPS_DBM,
    EPS_METRES,
    GAIN_RATIO,
    JAMMER,
    POWER_LOST,
    RATE,
    RATE_RATIO,
    REPLAY,
)
from advmimo.tasks.beam.settings import KNOWLEDGE

_KNOWN = dict(
    zip(
        KNOWLEDGE,
        (
            "the user's pilots and their phases",
            "the user's pilots but not their phases",
            "nothing of the user",
        ),
        strict=True,
    )
)


def finding(results: Results) -> str:
    if not results.runs or results.setup.kind is Kind.AUDIT:
        return findings.default_finding(results)
    if results.setup.is_paper:
        return _of_the_paper(results)
    digital = replace(results, runs=air_runs.digital(results.runs))
    air = air_runs.over_the_air(results)
    if digital.runs and air.runs:
        return f"{_digital(digital)[0]} {_over_the_air(air)[0]}"
    return " ".join(_digital(digital) if digital.runs else _over_the_air(air)).strip()


def harm_words(run: Run) -> str:
    """What an attack does, as the predicate of a sentence."""
    share = _share(run)
    shares = f"from {share.text(run[CLEAN.of(share)])} to {quantity(share, run[share])}"
    if share == ACCURACY:
        return f"takes the share of users who get the best beam {shares}"
    if share == GAIN_RATIO:
        words = f"takes the chosen beams' gain {shares} of the best beams'"
        if POWER_LOST not in run:
            return words
        clean, lost = run[CLEAN.of(POWER_LOST)], quantity(POWER_LOST, run[POWER_LOST])
        return f"{words}, and the power lost from {POWER_LOST.text(clean)} to {lost}"
    rates = f"from {RATE.text(run[CLEAN.of(RATE)])} to {quantity(RATE, run[RATE])}"
    return f"takes the data rate {rates} ({shares} of what the best beams give)"


def change_words(run: Run) -> str:
    """A digital budget, as in "a change to the pilots 25.3 dB weaker than they are (eps 0.01)"."""
    if EPS_METRES in run:
        return f"a position error of eps {quantity(EPS_METRES, run[EPS_METRES])}"
    size = f" that is {decibel_words(run[EPS_DB], 'they are')}" if EPS_DB in run else ""
    return f"a change to the networks' inputs{size} (eps {run.eps:.3g})"


def _share(run: Run) -> Metric:
    return replace(next(m for m in (RATE_RATIO, ACCURACY, GAIN_RATIO) if m in run), unit="%")


def _digital_harm(results: Results, run: Run) -> str:
    return f"With {change_words(run)}, {findings.attacker_of(results, run)} {harm_words(run)}"


def _digital(results: Results) -> tuple[str, str]:
    runs = over_seeds(results)
    share = _share(runs[0])
    # A study may hold both scenarios and arrays, whose shares are of different things.
    runs = [run for run in runs if share in run]
    worst = most_harmful(runs, share)
    first = f"{_digital_harm(results, worst)}{findings.where_text(results, worst)}."
    return first, findings.beside_text(results, runs, worst, share)


def _over_the_air(results: Results) -> tuple[str, str]:
    runs, keys = over_seeds(results), air_runs.case_keys(results)
    worst = most_harmful(runs, RATE_RATIO)
    knowledge, place = worst.point["knowledge"], air_runs.place_of(worst)
    subject = f"A transmitter at {place_words(place)}" if place else "A transmitter"
    subject += " sending noise" if worst.attack == findings.NOISE else ""
    subject += f" that knows {_KNOWN[knowledge]}" if worst.attack != findings.NOISE else ""
    power = "no power"
    if EPS_DB in worst:
        level = decibel_words(worst[EPS_DB], "a user's pilot")
        power = f"a signal {level} ({signed(worst[EPS_DBM])} dBm)"
    named = [key for key in keys if key != "attacker_at" or not place]
    case = results.schema.point_text(worst.coordinates, named)
    where = f", in the worst case of the study{f' ({case})' if case else ''}" if keys else ""
    same = matching(runs, eps=worst.eps, **{key: worst.point.get(key) for key in keys})
    return f"{subject}, with {power}, {harm_words(worst)}{where}.", _lesser(worst, same)


def _lesser(worst: Run, same: Sequence[Run]) -> str:
    """What attackers who know otherwise leave, with the same power at the same place."""
    share = _share(worst)
    others = [
        f"one that knows {_KNOWN[run.point['knowledge']]} leaves {quantity(share, run[share])}"
        for run in air_runs.strongest(same, ["knowledge"])
        if run.point["knowledge"] != worst.point["knowledge"]
    ]
    jammer, replay = (quantity(share, worst[each.of(share)]) for each in (JAMMER, REPLAY))
    controls = f"a jammer that sends noise leaves {jammer}, and a replay of the pilot {replay}"
    return f"At that power {', '.join([*others, controls])}."


def _of_the_paper(results: Results) -> str:
    tally = Counter(claim.tested().finding.verdict for claim in claims.claims(results))
    tested = tally.total() - tally[NOT_RUN]
    undecided = tested - tally[HOLDS] - tally[FAILS]
    first = (
        f"Of the paper's claims, {tested} could be tested here: {tally[HOLDS]} found true, "
        f"{tally[FAILS]} false and {undecided} undecided."
    )
    if (run := claims.main_run(results.runs)) is None:
        return first
    scenario = results.schema.short_text("scenario", run.point["scenario"])
    return f"{_digital_harm(results, run)} on {scenario}, undefended. {first}"
