"""What the paper's attack amounts to: the transmitter that would do the same harm."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from advmimo.results.findings import quantity
from advmimo.results.metrics import CLEAN, Metric
from advmimo.results.reporting import Picture, Section
from advmimo.results.rows import Row
from advmimo.results.runs import Run, grouped, matching
from advmimo.results.stored import Results
from advmimo.results.tables import Table
from advmimo.tasks.beam import air_runs, claims
from advmimo.tasks.beam.air_runs import KNOWS, place_words, signed
from advmimo.tasks.beam.findings import change_words
from advmimo.tasks.beam.measures import CONTROLS, EPS_DB, EPS_DBM, JAMMER, RATE, RATE_RATIO, REPLAY

QUESTION = "What does the paper's attack amount to?"
POWER_DB = -10.0
"""At which the defences are compared."""
_KEY = (
    "The table has the power needed, and the percent of the genie's rate that each model keeps "
    f"under the digital attack, or a transmitter at {signed(POWER_DB)} dB."
)
_MODELS: dict[str, Row] = {
    "Undefended": {"defense": None, "privacy_eps": None},
    "Iterative": {"defense": "iterative", "privacy_eps": None},
    "Private": {"defense": None, "privacy_eps": claims.PRIVACY_EPS},
    "Both": {"defense": "iterative", "privacy_eps": claims.PRIVACY_EPS},
}
_UNDEFENDED, *_DEFENDED = _MODELS
_NEEDS = dict(
    zip(
        KNOWS,
        (
            "if it knows the user's pilots and their phases",
            "without the phases",
            "if it knows nothing of the user",
        ),
        strict=True,
    )
)


def _whole(value: float) -> str:
    """With its sign."""
    return f"{'+' * (round(value) > 0)}{signed(value, 0)}"


class Power(NamedTuple):
    """Over a user's pilot."""

    db: float
    limit: str = ""
    """Either "under " or "over ", if it lies past the powers that were run."""

    def text(self, offset_db: float = 0.0) -> str:
        return f"{self.limit}{_whole(self.db + offset_db)}"


class _Attacker(NamedTuple):
    name: str
    runs: Sequence[Run]
    metric: Metric

    def power_to_leave(self, share: float) -> Power | None:
        """The least, against the undefended model; linear in dB between the powers that ran."""
        own = grouped(matching(self.runs, **_MODELS[_UNDEFENDED]), ["eps"])
        curve = sorted((same[0][EPS_DB], same[0][self.metric]) for same in own)
        if not curve:
            return None
        if curve[0][1] < share:
            return Power(curve[0][0], "under ")
        for (low, before), (high, after) in pairwise(curve):
            if after < share:
                return Power(low + (high - low) * (before - share) / (before - after))
        return Power(curve[-1][0], "over ")

    def leaves(self, model: str) -> float | None:
        """Over the air, at `POWER_DB`."""
        own = matching(self.runs, **_MODELS[model])
        at_power = (r for r in own if not air_runs.is_over_the_air(r) or r[EPS_DB] == POWER_DB)
        return next((run[self.metric] for run in at_power), None)


def sequel(results: Results) -> Section | None:
    paper = claims.main_run(results.runs)
    if paper is None:
        return None
    air = matching(air_runs.over_the_air(results).runs, scenario=paper.point["scenario"])
    if not matching(air, **_MODELS[_UNDEFENDED]):
        return None
    attackers = {
        level: _Attacker(words, matching(air, knowledge=level), RATE_RATIO)
        for level, words in KNOWS.items()
    }
    attackers |= {c.key: _Attacker(c.name, air, c.of(RATE_RATIO)) for c in reversed(CONTROLS)}
    powers = {key: each.power_to_leave(paper[RATE_RATIO]) for key, each in attackers.items()}
    same = {key: paper.coordinates[key] for key in ("scenario", "attack", "eps", "seed")}
    digital = matching(claims.full_size(results.runs), **same)
    rows = [
        (_Attacker(CLEAN.name, digital, CLEAN.of(RATE_RATIO)), None),
        (_Attacker(f"digital, eps {paper.eps:g}", digital, RATE_RATIO), None),
        *((attackers[key], power) for key, power in powers.items() if power),
    ]
    answer = " ".join(filter(None, (_answer(paper, air[0], powers), _of_defences(attackers), _KEY)))
    table = _table(rows, air[0][EPS_DBM] - air[0][EPS_DB])
    return Section(QUESTION, answer, table, partial(_figures, results, paper))


def _answer(paper: Run, air: Run, powers: dict[str, Power | None]) -> str:
    clean, place = paper[CLEAN.of(RATE)], air_runs.place_of(air)
    needs = {key: f"{power.text()} dB" for key, power in powers.items() if power}
    aimed = ", ".join(f"{needs[key]} {words}" for key, words in _NEEDS.items() if key in needs)
    return (
        f"It is {change_words(paper)}, made inside the base stations, and costs "
        f"{RATE.text(clean - paper[RATE])} of {quantity(RATE, clean)}. To do the same from "
        f"{place_words(place) if place else 'a typical place'}, a transmitter needs this power "
        f"over a user's pilot: {aimed}. A replayed pilot needs {needs[REPLAY.key]}, and a jammer "
        f"{needs[JAMMER.key]}."
    )


def _of_defences(attackers: dict[str, _Attacker]) -> str:
    """The range, over the levels of knowledge, of what each defence adds to the rate."""
    parts = []
    for model, words in zip(_DEFENDED, ("iterative training", "privacy", "both"), strict=True):
        pairs = [(attackers[k].leaves(model), attackers[k].leaves(_UNDEFENDED)) for k in KNOWS]
        if gains := [100 * (own - plain) for own, plain in pairs if own and plain]:
            ends = dict.fromkeys(map(_whole, (min(gains), max(gains))))
            parts.append(f"{' to '.join(ends)} with {words}")
    start = f"At {signed(POWER_DB)} dB the paper's defences change the rate left, in points, by"
    return f"{start} {', '.join(parts)}." if parts else ""


def _table(rows: Sequence[tuple[_Attacker, Power | None]], pilot_dbm: float) -> Table:
    models = [name for name in _MODELS if any(each.leaves(name) for each, _ in rows[2:])]

    def line(attacker: _Attacker, power: Power | None) -> list[str]:
        needs = [power.text(), power.text(pilot_dbm)] if power else ["", ""]
        shares = map(attacker.leaves, models)
        return [attacker.name, *needs, *("" if s is None else RATE_RATIO.text(s) for s in shares)]

    lines = [line(*row) for row in rows]
    headers = ["Attacker", "dB", "dBm", *models]
    return Table(headers, [lines[:2], lines[2:]])


def _figures(results: Results, paper: Run) -> Iterator[Picture]:
    from advmimo.tasks.beam import air_figures  # matplotlib is slow to import

    air = air_runs.over_the_air(results)
    ladder = matching(air.runs, scenario=paper.point["scenario"], **_MODELS[_UNDEFENDED])
    yield air_figures.against_power(air, [ladder], [], paper)
    yield from air_figures.surveys(air)
