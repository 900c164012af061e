"""The first paper's figures, and success against distance."""

from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes

from advmimo.experiments.papers.claims import matching
from advmimo.experiments.papers.power_claims import (
    BLACK_BOX,
    NAMES,
    PANELS,
    TRANSFER_BUDGETS,
    WHITE_BOX,
)
from advmimo.report import drawing
from advmimo.report.curves import draw_panel
from advmimo.report.drawing import Picture
from advmimo.report.labels import BROKEN
from advmimo.results.rows import Row
from advmimo.tasks.power.settings import INPUT_UNIT_M

_INFEASIBLE = "Infeasible outputs (%)"
_MARKS = "Whiskers are 95% intervals of the mean, and diamonds the figures in the paper's text."


def power_figures(rows: Sequence[Row]) -> Iterator[Picture]:
    if not rows:
        return
    white, black = matching(rows, surrogate=None), matching(rows, surrogate="model1")
    cases = [(*panel, eps) for panel, budgets in PANELS.items() for eps in budgets]
    figure, axes = drawing.panels(len(cases), 2, 1.75, sharey=True)
    for panel, case in zip(axes, cases, strict=True):
        _by_cell(panel, white, case, WHITE_BOX.get(case, {}), f"{NAMES[case[0]]}, ")
    drawing.legend(figure)
    yield Picture("fig1_white_box", f"Fig. 1. White-box attacks, by cell. {_MARKS}", figure)

    cases = [("model2", p, eps) for eps in TRANSFER_BUDGETS for p in ("mr", "mmmse")]
    figure, axes = drawing.panels(len(cases), 2, 1.75, sharey=True)
    for panel, case in zip(axes, cases, strict=True):
        _by_cell(panel, black, case, BLACK_BOX[case], "")
    drawing.legend(figure)
    caption = f"Fig. 2. Attacks made on Model 1 and scored on Model 2, by cell. {_MARKS}"
    yield Picture("fig2_black_box", caption, figure)
    yield _distance(white)


def _by_cell(
    axes: Axes, rows: Sequence[Row], case: tuple[str, str, float], paper: Row, model: str
) -> None:
    arch, precoder, eps = case
    cells = 0
    for place, (attack, style) in enumerate(drawing.ATTACK_STYLES.items()):
        for row in matching(rows, arch=arch, precoder=precoder, eps=eps, attack=attack):
            look = {"color": style["color"], "hatch": drawing.HATCHES[3 - place]}
            rates = [100 * rate for rate in row["success_rate_by_cell"]]
            cells, offset = len(rates), (place - 1.5) * 0.2
            for cell, rate in enumerate(rates):
                drawing.bar(axes, cell + offset, (rate,) * 3, 0.2, gid=NAMES[attack], **look)
            drawing.bar(axes, cells + offset, drawing.spread([row], BROKEN), 0.2, **look)
            if attack in paper:
                _paper_mark(axes, cells + offset, paper[attack], "the paper")
    axes.set_xticks(range(cells + 1), [*(f"cell {cell + 1}" for cell in range(cells)), "mean"])
    axes.set_title(f"{model}{NAMES[precoder]}, eps = {eps} ({eps * INPUT_UNIT_M:.0f} m an axis)")
    axes.set_ylim(0, 100)
    axes.grid(False, axis="x")
    axes.set_ylabel(_INFEASIBLE if axes.get_subplotspec().is_first_col() else "")  # type: ignore[union-attr]


def _distance(rows: Sequence[Row]) -> Picture:
    figure, axes = drawing.panels(len(PANELS), 2, 2.1, sharex=True, sharey=True)
    drops = {}
    for panel, (arch, precoder) in zip(axes, PANELS, strict=True):
        if bounded := matching(rows, arch=arch, precoder=precoder, attack="certify"):
            draw_panel(panel, bounded, BROKEN, ["attack"], {})
            drops[arch] = f"{bounded[0]['samples']} drops for {NAMES[arch]}"
        for (*model, eps), shares in WHITE_BOX.items():
            if model == [arch, precoder]:
                _paper_mark(panel, eps, shares["pgd"], "the paper's PGD, at its stated distance")
                name = "the same, with eps in input units"
                _paper_mark(panel, eps * INPUT_UNIT_M, shares["pgd"], name, "black")
        panel.set(title=f"{NAMES[arch]}, {NAMES[precoder]}", ylabel=_INFEASIBLE)
        panel.set(xlabel="Position error (m an axis)", xlim=(0.07, 85))
        drawing.logarithmic(panel, "x")
        panel.label_outer()
    drawing.legend(figure, 3)
    caption = (
        "Success against distance. The share that can be broken is at least the attack's and at "
        f"most the proven ceiling; {' and '.join(drops.values())}."
    )
    return Picture("distance", caption, figure)


def _paper_mark(axes: Axes, x: float, percent: float, name: str, fill: str = "white") -> None:
    axes.plot(x, percent, "D", mfc=fill, mec="black", ms=4, zorder=5, clip_on=False, gid=name)
