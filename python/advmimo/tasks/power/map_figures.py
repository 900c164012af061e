"""The users of one drop, where they are and where the networks are told that they are."""

from collections.abc import Collection, Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from advmimo.results import drawing
from advmimo.results.reporting import Picture
from advmimo.results.rows import Row
from advmimo.results.stored import Results
from advmimo.tasks.power.attackers import AIM_NAMES, lie_text, model_keys, with_attacker
from advmimo.tasks.power.maps import CellMap
from advmimo.tasks.power.settings import CELL_WIDTH_M, MAX_POWER_MW

_MOST_MAPS = 4
_MOST_CELLS = 4
_ATTACKED: Row = {"facecolor": "#E8F1F8", "gid": "the attacked cell"}
_INFEASIBLE: Row = {"facecolor": "#FBE9DC", "gid": "made infeasible"}


def map_figures(results: Results) -> Iterator[Picture]:
    keys = [key for key in results.map_axes if key in (*model_keys(results), "attack", "eps")]
    for number, (stored_run, stored) in enumerate(results.maps[:_MOST_MAPS], start=1):
        run, data = with_attacker(results, stored_run), CellMap(**stored)
        is_one_lie = all(each == data.positions_m_adv[0] for each in data.positions_m_adv)
        caption = (
            f"Users before and after the attack aimed at {AIM_NAMES[run.point['aim']]}, with "
            f"{lie_text(run)} ({results.schema.point_text(run.coordinates, keys)}). The budget is "
            f"{MAX_POWER_MW:g} mW a cell. This is the first test drop that breaks, if any does."
        )
        name = "map_cells" + (f"_{number}" if number > 1 else "")
        yield Picture(name, caption, _one_lie(data) if is_one_lie else _lie_for_each_cell(data))


def _lie_for_each_cell(data: CellMap) -> Figure:
    shown = min(len(data.base_stations_m), _MOST_CELLS)
    figure, axes = drawing.panels(shown, 2, 3.2, sharex=True, sharey=True)
    for cell, panel in enumerate(axes):
        _draw(panel, data, cell, [cell], _ATTACKED)
        verdict = "infeasible" if cell in _infeasible(data) else "feasible"
        panel.set_title(f"{_powers(data, cell)}, {verdict}")
        panel.label_outer()
    drawing.legend(figure)
    return figure


def _one_lie(data: CellMap) -> Figure:
    figure, (panel,) = drawing.panels(1, 1, 4.4)
    _draw(panel, data, 0, _infeasible(data), _INFEASIBLE)
    if len(data.base_stations_m) <= _MOST_CELLS:
        for cell, (x, y) in enumerate(data.base_stations_m):
            # Outside the area, where no user is hidden.
            side = 1 if y >= np.mean(data.base_stations_m, 0)[1] else -1
            place = x, y + side * 0.6 * CELL_WIDTH_M
            panel.text(*place, _powers(data, cell), ha="center", va="center")
            panel.update_datalim([place])
    drawing.legend(figure, 2)
    return figure


def _draw(axes: Axes, data: CellMap, listener: int, shaded: Collection[int], shade: Row) -> None:
    for cell, corner in enumerate(np.array(data.base_stations_m) - CELL_WIDTH_M / 2):
        look = shade if cell in shaded else {"facecolor": "none"}
        axes.add_patch(
            Rectangle(corner, CELL_WIDTH_M, CELL_WIDTH_M, edgecolor="#999999", lw=0.6, **look)
        )
    true = np.array(data.positions_m).reshape(-1, 2)
    told = np.array(data.positions_m_adv[listener]).reshape(-1, 2)
    axes.plot(*np.stack([true, told]).transpose(2, 0, 1), color=drawing.GREY, lw=0.7)
    drawing.masts(axes, data.base_stations_m)
    axes.plot(*true.T, "o", color=drawing.BLUE, gid="true position")
    lies = told[(told != true).any(1)]
    axes.plot(*lies.T, "x", color=drawing.VERMILION, ms=4.5, gid="what the network is told")
    axes.set(xlabel="x (m)", ylabel="y (m)", aspect="equal")
    axes.grid(False)


def _infeasible(data: CellMap) -> list[int]:
    # The sums are rounded, so they decide only where the results hold no verdict.
    broken = data.infeasible_adv or [each > MAX_POWER_MW for each in data.sum_power_mw_adv]
    return [cell for cell, is_broken in enumerate(broken) if is_broken]


def _powers(data: CellMap, cell: int) -> str:
    return f"Cell {cell + 1}: {data.sum_power_mw[cell]:.1f} → {data.sum_power_mw_adv[cell]:.1f} mW"
