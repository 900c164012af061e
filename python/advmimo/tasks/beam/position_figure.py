"""What an error in the position costs a network, and a lookup."""

from collections.abc import Iterator

from advmimo.results import drawing
from advmimo.results.curves import draw_panel, eps_axis
from advmimo.results.reporting import Picture
from advmimo.results.runs import distinct
from advmimo.results.stored import Results
from advmimo.tasks.beam.measures import ACCURACY, MISLED_LOOKUP, POWER_LOST


def figures(results: Results) -> Iterator[Picture]:
    """For the attacks on one model, at several budgets."""
    runs = results.runs
    if len(distinct(runs, "eps")) < 2 or not {*results.axes} <= {"attack", "eps", "seed"}:
        return
    for metric in (POWER_LOST, ACCURACY):
        if all(MISLED_LOOKUP.of(metric) in run for run in runs):
            figure, (axes,) = drawing.panels(1, 1, 2.6)
            draw_panel(axes, results, runs, metric, ["attack"])
            x, unit = eps_axis(results, runs[0])
            look = {"color": drawing.VERMILION, "marker": "^", "ls": "-"}
            drawing.line(axes, runs, x, MISLED_LOOKUP.of(metric), gid=MISLED_LOOKUP.name, **look)
            axes.set(xlabel=f"Position error ({unit})", ylabel=metric.heading)
            drawing.legend(figure, 3)
            caption = (
                f"{metric.name} against the error in the position. The lookup takes the beams of "
                "the nearest training user, from the true position or from the worst one."
            )
            yield Picture("position_error", caption, figure)
