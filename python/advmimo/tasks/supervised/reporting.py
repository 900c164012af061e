"""What both tasks tell a report, around their own metrics."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from advmimo.results.metrics import Metric
from advmimo.results.reporting import Picture, Reporting, Screen
from advmimo.results.runs import Run
from advmimo.results.schema import EpsAxis, Label
from advmimo.results.stored import Results
from advmimo.tasks.supervised.measures import EPS_DB, GROUPED_BY, NOISE
from advmimo.tasks.supervised.screen import THREAT_WORDS


def _figures(results: Results) -> Iterator[Picture]:
    from advmimo.tasks.supervised.figures import by_group  # matplotlib is slow to import

    return by_group(results)


def _brief(results: Results) -> list[Metric]:
    lead = results.schema.curves(results.runs)[:1]
    return [*lead, *map(NOISE.of, lead)]


def reporting_for(
    metrics: Sequence[Metric], screen: Callable[[Any, Sequence[Run]], Screen]
) -> Reporting:
    of_own = "dB of each sample's power"
    return Reporting(
        metrics=(EPS_DB, *metrics, GROUPED_BY),
        baselines=(NOISE,),
        labels=(Label("threat", words=THREAT_WORDS, stands_alone=True),),
        eps_axis=EpsAxis(EPS_DB.key, of_own, f"{of_own}, L2"),
        screen=screen,
        brief=_brief,
        figures=_figures,
    )
