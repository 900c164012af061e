"""Which figures a report gets."""

from collections.abc import Iterator

from advmimo.results.reporting import Picture
from advmimo.results.stored import Results
from advmimo.tasks.power.map_figures import map_figures
from advmimo.tasks.power.paper_figures import paper_figures
from advmimo.tasks.power.se_figures import se_figures


def figures(results: Results) -> Iterator[Picture]:
    if not results.setup.is_paper:
        yield from se_figures(results)
    elif results.runs:
        yield from paper_figures(results)
    yield from map_figures(results)
