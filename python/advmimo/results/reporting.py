"""All that a task says about its results, so that a report can know no task."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from advmimo.results.claims import Claim, Verdict
from advmimo.results.findings import default_finding
from advmimo.results.metrics import SAMPLES, STUCK, Metric
from advmimo.results.rows import Row
from advmimo.results.runs import Run
from advmimo.results.schema import Schema
from advmimo.results.stored import Results
from advmimo.results.tables import Column, Table, column

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor


class Picture(NamedTuple):
    """A figure of a report, as a task's `figures` gives it."""

    name: str
    """The name of its files, with no suffix, and the one that `plot(name)` takes."""
    caption: str
    """The text that goes with it on the page."""
    figure: "Figure"
    """The matplotlib `Figure`."""


class Screen(NamedTuple):
    """An evaluation in the terminal. A column that is blank for every attack is left out."""

    above: Sequence[str]
    columns: Sequence[Column]
    """After the attack and its eps."""
    baselines: Sequence[Run] = ()
    """Lines under those of the attacks; one with an eps, under those of that budget."""
    below: Sequence[str] = ()
    tables: Sequence[tuple[str, Table]] = ()
    """Further ones, each with its title."""


class Section(NamedTuple):
    """A question that the results answer."""

    question: str
    answer: str
    table: Table
    figures: Callable[[], Iterable[Picture]] = tuple
    """Called only for the page, since drawing is slow."""


class Paper(NamedTuple):
    """What `advmimo reproduce` redoes."""

    study: Callable[..., str]
    """Its TOML, given those of `options` that are set."""
    claims: Callable[[Results], Iterable[Claim]]
    rules: Callable[[Results], str]
    """How the verdicts were reached, in a paragraph."""
    options: Sequence[str] = ()
    sequel: Callable[[Results], Section | None] = lambda results: None
    """What its attack amounts to in physical terms; None if the results lack those runs."""


def default_screen(task: Any, runs: Sequence[Run]) -> Screen:
    schema: Schema = task.reporting
    starts = tuple(f"{each.key}_" for each in schema.every_baseline)
    own = [each for each in schema.columns(runs) if each != STUCK]
    inputs = f", on {runs[0][SAMPLES]:,} test inputs" if SAMPLES in runs[0] else ""
    return Screen(
        [f"{task.name}{inputs}."],
        [column(each) for each in own if not each.key.startswith(starts)],
        list(map(runs[0].baseline, schema.every_baseline)),
    )


@dataclass(frozen=True, kw_only=True)
class Reporting(Schema):
    """All that a task declares of its results: its metrics, words and figures.

    A task has one on its class, as `reporting`. Each part is optional, so
    `Reporting(metrics=[Metric("error")])` is enough for a column and a curve.
    """

    screen: Callable[[Any, Sequence[Run]], Screen] = default_screen
    """`screen(task, runs)` gives the sentences and columns of an evaluation in the terminal."""
    finding: Callable[[Results], str] = default_finding
    """Gives one or two plain sentences, worked out from the numbers, that open a report."""
    brief: Callable[[Results], Sequence[Metric]] = lambda of: of.schema.curves(of.runs)[:1]
    """Gives the metrics of a sweep's table in the terminal; by default the first curve's."""
    map_of: Callable[[Mapping[str, "Tensor"], int], Row | None] = lambda inputs, index: None
    """`map_of(inputs, index)` gives, as JSON, the little of an evaluation's kept inputs that a map
    of run `index` needs."""
    figures: Callable[[Results], Iterable[Picture]] | None = None
    """Gives the task's own figures. They follow the curves; for a paper's study, they take their
    place."""
    has_own_curves: Callable[[Run], bool] = lambda run: False
    """True for a run that only `figures` should draw, as its budget is of another kind."""
    paper: Paper | None = None
    """For a built-in task, the study and the claims of `advmimo reproduce`."""

    def verdicts(self, results: Results) -> list[Verdict]:
        """Tests the claims of the task's paper.

        Args:
            results: Stored results of this task.

        Returns:
            A verdict on each claim; none unless the results are those of the paper's study.
        """
        claims = self.paper.claims(results) if self.paper and results.setup.is_paper else ()
        return [claim.tested() for claim in claims]

    def sequel(self, results: Results) -> Section | None:
        """Says what the paper's attack amounts to in physical terms.

        Args:
            results: Stored results of this task.

        Returns:
            The section that follows the claims; None unless the results are those of the paper's
            study, and have the runs for it.
        """
        return self.paper.sequel(results) if self.paper and results.setup.is_paper else None


DEFAULT_REPORTING = Reporting()
