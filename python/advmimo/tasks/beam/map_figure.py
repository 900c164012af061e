"""A map of where the beam breaks, and the look that it shares with the attacker's maps."""

import numpy as np
from matplotlib.axes import Axes

from advmimo.results import drawing
from advmimo.results.reporting import Picture
from advmimo.results.rows import Row
from advmimo.results.runs import Run, grouped
from advmimo.results.schema import Schema
from advmimo.results.stored import Results
from advmimo.tasks.beam import air_runs, measures
from advmimo.tasks.beam.maps import UserMap

ATTACKER: Row = {"ls": "", "marker": "*", "ms": 11, "color": drawing.VERMILION, "mec": "white"}
_MOST_MAPS = 12


def finish_map(axes: Axes, place: int, count: int, columns: int) -> None:
    """For the panel at `place` among `count`. Only the outer ones name their axes."""
    axes.set_xlabel("x (m)" if place >= count - columns else "")
    axes.set_ylabel("" if place % columns else "y (m)")
    axes.set_aspect("equal", adjustable="datalim")
    axes.grid(False)


def _attack_text(schema: Schema, run: Run) -> str:
    if not (air_runs.is_over_the_air(run) and measures.EPS_DB in run):
        return schema.point_text(run.coordinates, ["attack", "eps"])
    power = air_runs.signed(run[measures.EPS_DB])
    return f"{schema.short_text('attack', run.attack)}, over the air at {power} dB"


def user_maps(results: Results) -> Picture:
    users = [(run, UserMap(**each)) for run, each in results.maps[:_MOST_MAPS]]
    schema, runs = results.schema, [run for run, _ in users]
    attacks = {_attack_text(schema, run) for run in runs}
    keys = [key for key in results.map_axes if len(attacks) > 1 or key not in ("attack", "eps")]
    keys = [key for key in keys if len(grouped(runs, [key])) > 1]
    columns = min(len(users), 2 if len(users) <= 4 else 4)
    figure, axes = drawing.panels(len(users), columns, 2.8 if columns < 4 else 2.0)
    for place, (panel, (run, data)) in enumerate(zip(axes, users, strict=True)):
        clean, attacked = np.array(data.rate), np.array(data.rate_adv)
        lost = 100 * (1 - attacked / clean.clip(1e-9)).clip(0, 1) * (clean > 0)
        order = lost.argsort()
        x, y = np.array(data.positions_m)[order].T
        size = 9 if columns < 4 else 3.5
        dots = panel.scatter(
            x, y, size, lost[order], cmap="cividis_r", vmin=0, vmax=100, lw=0, rasterized=True
        )
        drawing.masts(panel, data.base_stations_m)
        if attacker := air_runs.place_of(run):
            panel.plot(*attacker, gid="attacker", **ATTACKER)
        # The colour bar takes about a column's room.
        drawing.title(panel, schema.point_text(run.coordinates, keys), columns + (columns > 1))
        finish_map(panel, place, len(users), columns)
    figure.colorbar(dots, ax=axes, label="Rate lost (% of the user's clean rate)", aspect=30)
    drawing.legend(figure)
    under = f", under {attacks.pop()}" if len(attacks) == 1 else ""
    return Picture("map_users", f"Where the beam breaks{under}. A dot is a test user.", figure)
