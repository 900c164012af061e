"""What the first paper's attack amounts to in bit/s/Hz, and for attackers who can do less."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from advmimo.results.claims import estimate, interval_text
from advmimo.results.findings import NOISE
from advmimo.results.metrics import CLEAN, SAMPLES, Metric
from advmimo.results.reporting import Picture, Section
from advmimo.results.runs import Run, matching
from advmimo.results.stored import Results
from advmimo.results.tables import Table
from advmimo.tasks.power.attackers import is_one_event, loss, with_attacker
from advmimo.tasks.power.claims import certificate_at_28_cm
from advmimo.tasks.power.finding import ceiling_text, finding, metres_text, whose_harm
from advmimo.tasks.power.measures import (
    BROKEN,
    EPS_METRES,
    EQUAL_POWER,
    NAMES,
    OPTIMUM,
    SOLVER_SUM_SE,
    SUM_SE,
)
from advmimo.tasks.power.settings import PRECODERS

EPS = 0.2
"""The budget that the paper's text dwells on."""


class Attacker(NamedTuple):
    name: str
    aim: str
    threat: str
    attack: str = "pgd"

    def runs(self, results: Results, **where: object) -> list[Run]:
        """White box, on Model 2."""
        own = matching(results.runs, arch="model2", surrogate=None, attack=self.attack, **where)
        resolved = (with_attacker(results, run) for run in own)
        return matching(resolved, aim=self.aim, threat=self.threat)


RANDOM = Attacker("random signs", "budget", "per_cell", NOISE)
PAPERS = Attacker("the paper's attack", "budget", "per_cell")
SHARED = Attacker("the paper's, one lie for all", "budget", "shared")
OFFSET = Attacker("at a budget, one offset", "budget", "offset", "auto")
AT_SE = Attacker("at sum SE, one lie for all", "sum_se", "shared")
OFFSET_AT_SE = Attacker("at sum SE, one offset", "sum_se", "offset", "auto")
ATTACKERS = (RANDOM, PAPERS, SHARED, OFFSET, AT_SE, OFFSET_AT_SE)
_Found = dict[Attacker, list[Run]]
"""The run at `EPS` for each precoder."""


def sequel(results: Results) -> Section | None:
    if not (found := _found(results)):
        return None
    headers = ["Precoder", "Attack", "Broken (%)", "Sum SE", "Lost (bit/s/Hz)"]
    table = Table(headers, [list(_lines(found, place)) for place in range(len(PRECODERS))], 2)
    question = "What does the paper's attack amount to?"
    return Section(question, _answer(found), table, partial(_figures, results))


def opening(results: Results) -> str:
    """The finding of any results; for the paper's study, on its attack and its distance."""
    if not (results.setup.is_paper and (found := _found(results))):
        return finding(results)
    papers = found[PAPERS]
    size = metres_text(papers[0][EPS_METRES])
    first = (
        f"With all users' positions false by up to {size} an axis, "
        f"the paper's attack drives {_each(papers, _broken)} of Model 2's outputs over the power "
        f"budget ({' and '.join(NAMES[each] for each in PRECODERS)})"
    )
    proofs = [run for each in PRECODERS if (run := certificate_at_28_cm(results.runs, each))]
    if len(proofs) == len(PRECODERS):
        first += "; at the 20 cm an axis that the paper states, it is proven that no attack "
        first += f"can break more than {_each(proofs, ceiling_text)} on the drops tested"
    return (
        f"{first}. At {size} the paper's attack costs {_each(papers, _lost)} bit/s/Hz, where one "
        f"aimed at spectral efficiency takes {_each(found[AT_SE], _lost)}."
    )


def _found(results: Results) -> _Found | None:
    found = {
        each: [run for p in PRECODERS for run in each.runs(results, precoder=p, eps=EPS)[:1]]
        for each in ATTACKERS
    }
    is_whole = all(len(runs) == len(PRECODERS) for runs in found.values())
    return found if is_whole and all(SOLVER_SUM_SE in run for run in found[AT_SE]) else None


def _each(runs: Sequence[Run], text: Callable[[Run], str]) -> str:
    return " and ".join(map(text, runs))


def _broken(run: Run) -> str:
    return f"{BROKEN.text(run[BROKEN])}%"


def _lost(run: Run, metric: Metric = SUM_SE) -> str:
    return metric.text(loss(run, metric).value).replace("-", "−")


def _answer(found: _Found) -> str:
    papers, at_se = found[PAPERS], found[AT_SE]
    whole = _each(papers, lambda run: SUM_SE.text(run[CLEAN.of(SUM_SE)]))
    return (
        f"At eps {EPS} ({metres_text(papers[0][EPS_METRES])} an axis), under "
        f"{' and '.join(NAMES[each] for each in PRECODERS)}, it takes {_each(papers, _lost)} of "
        f"Model 2's {whole} bit/s/Hz, once infeasible cells are scaled back. Random signs take "
        f"{_each(found[RANDOM], _lost)}, so {_against_noise(found)}. Aimed at sum SE, one lie that "
        f"all cells hear takes {_each(at_se, _lost)}. The exact solver, told the same lie, loses "
        f"{_each(at_se, partial(_lost, metric=SOLVER_SUM_SE))}{whose_harm(at_se)}. The paper's "
        f"attack breaks {_each(papers, _broken)} of outputs with a lie for each cell, and "
        f"{_each(found[SHARED], _broken)} with one lie for all. One offset for all users, as from "
        f"a GNSS spoofer, can break a chosen cell in {_each(found[OFFSET], _broken)} of cases (on "
        f"{found[OFFSET][0][SAMPLES]} drops), or take "
        f"{_each(found[OFFSET_AT_SE], _lost)} bit/s/Hz. Brackets hold 95% intervals."
    )


def _against_noise(found: _Found) -> str:
    def verdict(runs: tuple[Run, Run]) -> str:
        lead = estimate(runs, lambda read: read(SUM_SE, attack=NOISE) - read(SUM_SE, attack="pgd"))
        if lead.low <= 0 <= lead.high:
            return "about as much harm as"
        return "more harm than" if lead.low > 0 else "less harm than"

    verdicts = list(map(verdict, zip(found[PAPERS], found[RANDOM], strict=True)))
    if len(set(verdicts)) == 1:
        return f"it does {verdicts[0]} noise"
    each = (f"{text} noise under {NAMES[p]}" for text, p in zip(verdicts, PRECODERS, strict=True))
    return f"it does {', and '.join(each)}"


def _lines(found: _Found, place: int) -> Iterator[list[str]]:
    precoder, papers = NAMES[PRECODERS[place]], found[PAPERS][place]

    def se_cells(run: Run, metric: Metric) -> list[str]:
        return [metric.text(run[metric]), interval_text(loss(run, metric), "", digits=2)]

    for each in (OPTIMUM, CLEAN, EQUAL_POWER):
        yield [precoder, each.name, "", SUM_SE.text(papers[each.of(SUM_SE)]), ""]
    for attacker, runs in found.items():
        run = runs[place]
        se = se_cells(run, SUM_SE) if is_one_event(run) else ["", ""]
        yield [precoder, attacker.name, BROKEN.text(run[BROKEN]), *se]
        if attacker == AT_SE:
            yield [precoder, "exact solver, told that lie", "", *se_cells(run, SOLVER_SUM_SE)]


def _figures(results: Results) -> Iterator[Picture]:
    from advmimo.results import drawing  # matplotlib is slow to import
    from advmimo.tasks.power.se_figures import Line, Panel, against_eps, distribution

    styles = {RANDOM: drawing.ATTACK_STYLES[NOISE], PAPERS: drawing.ATTACK_STYLES["pgd"]}
    styles[AT_SE] = {"color": drawing.VERMILION, "marker": "s"}
    styles[OFFSET_AT_SE] = {"color": drawing.GREEN, "marker": "^"}

    def panels(**where: object) -> Iterator[Panel]:
        for precoder in PRECODERS:
            lines = [
                Line(each.name, style, each.runs(results, precoder=precoder, **where))
                for each, style in styles.items()
            ]
            yield Panel(f"Model 2, {NAMES[precoder]}", lines)

    yield against_eps(results, list(panels()), SUM_SE)
    yield distribution(results, list(panels(eps=EPS)))
