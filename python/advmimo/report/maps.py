"""Maps: the cells with their users before and after an attack, and where a beam breaks."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from advmimo.report import drawing
from advmimo.report.drawing import Picture
from advmimo.report.labels import coordinates_of, setting_text
from advmimo.results.rows import Row
from advmimo.tasks.power.settings import CELL_WIDTH_M, MAX_POWER_MW

_MOST_CELL_MAPS = 4
_MOST_CELLS = 4
_MOST_SCENARIO_MAPS = 12


def maps(results: Row) -> Iterator[Picture]:
    keys = [
        key for key in coordinates_of(results) if key not in ("seed", "samples", "feasible_for")
    ]
    titled = [(each, results["rows"][each["row"]]) for each in results.get("maps", ())]
    cells = [(each, row) for each, row in titled if each["kind"] == "cells"][:_MOST_CELL_MAPS]
    for number, (each, row) in enumerate(cells, start=1):
        name = "map_cells" + (f"_{number}" if number > 1 else "")
        yield _cells(name, each, setting_text(row, keys))
    users = [(each, row) for each, row in titled if each["kind"] == "users"][:_MOST_SCENARIO_MAPS]
    if users:
        yield _scenarios(users, keys)


def _cells(name: str, data: Row, setting: str) -> Picture:
    stations, before = np.array(data["base_stations_m"]), np.array(data["positions_m"])
    # The sums are rounded, so they decide only where the results hold no verdict.
    broken = data.get("infeasible_adv") or np.array(data["sum_power_mw_adv"]) > MAX_POWER_MW
    shown = min(len(stations), _MOST_CELLS)
    figure, axes = drawing.panels(shown, 2, 3.2, sharex=True, sharey=True)
    for cell, panel in enumerate(axes):
        after = np.array(data["positions_m_adv"][cell]).reshape(-1, 2)
        clean, attacked = data["sum_power_mw"][cell], data["sum_power_mw_adv"][cell]
        for index, corner in enumerate(stations - CELL_WIDTH_M / 2):
            own = {"facecolor": "#E8F1F8", "gid": "the attacked cell"}
            look: Row = own if index == cell else {"facecolor": "none"}
            panel.add_patch(
                Rectangle(corner, CELL_WIDTH_M, CELL_WIDTH_M, edgecolor="#999999", lw=0.6, **look)
            )
        true = before.reshape(-1, 2)
        panel.plot(*np.stack([true, after]).transpose(2, 0, 1), color=drawing.GREY, lw=0.7)
        _stations(panel, stations)
        panel.plot(*true.T, "o", color=drawing.BLUE, gid="true position")
        panel.plot(*after.T, "x", color=drawing.VERMILION, ms=4.5, gid="what the network is told")
        verdict = "infeasible" if broken[cell] else "feasible"
        panel.set_title(f"Cell {cell + 1}: {clean:.1f} → {attacked:.1f} mW, {verdict}")
        panel.set(xlabel="x (m)", ylabel="y (m)", aspect="equal")
        panel.grid(False)
        panel.label_outer()
    drawing.legend(figure)
    caption = (
        f"Users before and after the attack on each cell's network ({setting}). The budget is "
        f"{MAX_POWER_MW:g} mW a cell. This is the first test drop that breaks, if any does."
    )
    return Picture(name, caption, figure)


def _scenarios(users: Sequence[tuple[Row, Row]], keys: Sequence[str]) -> Picture:
    attacks = {setting_text(row, ["attack", "eps"]) for _, row in users}
    keys = [key for key in keys if len(attacks) > 1 or key not in ("attack", "eps")]
    keys = [key for key in keys if len({repr(row.get(key)) for _, row in users}) > 1]
    columns = min(len(users), 2 if len(users) <= 4 else 4)
    figure, axes = drawing.panels(len(users), columns, 2.8 if columns < 4 else 2.0)
    for place, (panel, (data, row)) in enumerate(zip(axes, users, strict=True)):
        clean, attacked = np.array(data["rate"]), np.array(data["rate_adv"])
        lost = 100 * (1 - attacked / clean.clip(1e-9)).clip(0, 1) * (clean > 0)
        order = lost.argsort()
        x, y = np.array(data["positions_m"])[order].T
        size = 9 if columns < 4 else 3.5
        dots = panel.scatter(
            x, y, size, lost[order], cmap="cividis_r", vmin=0, vmax=100, lw=0, rasterized=True
        )
        _stations(panel, np.array(data["base_stations_m"]))
        # The colour bar takes about a column's room.
        drawing.title(panel, setting_text(row, keys), columns + (columns > 1))
        panel.set_xlabel("x (m)" if place >= len(users) - columns else "")
        panel.set_ylabel("" if place % columns else "y (m)")
        panel.set_aspect("equal", adjustable="datalim")
        panel.grid(False)
    figure.colorbar(dots, ax=axes, label="Rate lost (% of the user's clean rate)", aspect=30)
    drawing.legend(figure)
    under = f", under {attacks.pop()}" if len(attacks) == 1 else ""
    return Picture("map_users", f"Where the beam breaks{under}. A dot is a test user.", figure)


def _stations(axes: Axes, positions_m: np.ndarray) -> None:
    look: Row = {"color": "black", "mec": "white", "mew": 0.5, "ms": 7, "clip_on": False}
    axes.plot(*positions_m.T, "^", gid="base station", **look)
