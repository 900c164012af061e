"""Which figures a report gets."""

from collections.abc import Iterator
from dataclasses import replace

from advmimo.results.reporting import Picture
from advmimo.results.stored import Results
from advmimo.tasks.beam import air_figures, air_runs, paper_figures, position_figure
from advmimo.tasks.beam.map_figure import user_maps


def figures(results: Results) -> Iterator[Picture]:
    if results.setup.is_paper:
        yield from paper_figures.figures(air_runs.digital(results.runs))
    elif (air := air_runs.over_the_air(results)).runs:
        yield from air_figures.figures(air)
    yield from position_figure.figures(results)
    # The paper's own section has those of a transmitter.
    maps = [
        (run, each)
        for run, each in results.maps
        if not (results.setup.is_paper and air_runs.is_over_the_air(run))
    ]
    if maps:
        yield user_maps(replace(results, maps=maps))
