"""The first paper's figures, and success against distance."""

from collections.abc import Iterator, Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from advmimo.results import drawing
from advmimo.results.curves import draw_panel
from advmimo.results.metrics import SAMPLES
from advmimo.results.reporting import Picture
from advmimo.results.rows import Row
from advmimo.results.runs import CERTIFY, Run, matching
from advmimo.results.schema import ATTACK_NAMES
from advmimo.results.stored import Results
from advmimo.tasks.power.claims import BLACK_BOX, PANELS, WHITE_BOX, WHITE_BOX_CASES, papers_runs
from advmimo.tasks.power.measures import BROKEN, CELL, NAMES
from advmimo.tasks.power.settings import INPUT_UNIT_M

_Case = tuple[str, str, float]
_INFEASIBLE = "Infeasible outputs (%)"
_MARKS = "Whiskers are 95% intervals of the mean, and diamonds the figures in the paper's text."


def paper_figures(results: Results) -> Iterator[Picture]:
    white, black = (matching(papers_runs(results), surrogate=each) for each in (None, "model1"))
    caption = f"Fig. 1. White-box attacks, by cell. {_MARKS}"
    yield Picture("fig1_white_box", caption, _success(white, WHITE_BOX_CASES, WHITE_BOX))
    caption = f"Fig. 2. Attacks made on Model 1 and scored on Model 2, by cell. {_MARKS}"
    by_eps = sorted(BLACK_BOX, key=lambda case: case[-1])
    yield Picture("fig2_black_box", caption, _success(black, by_eps, BLACK_BOX))
    yield _distance(results)


def _success(runs: Sequence[Run], cases: Sequence[_Case], paper: Mapping[_Case, Row]) -> Figure:
    figure, axes = drawing.panels(len(cases), 2, 1.75, sharey=True)
    has_both_models = len({arch for arch, _, _ in cases}) > 1
    for panel, case in zip(axes, cases, strict=True):
        _by_cell(panel, runs, case, paper.get(case, {}), f"{NAMES[case[0]]}, " * has_both_models)
    drawing.legend(figure)
    return figure


def _by_cell(axes: Axes, runs: Sequence[Run], case: _Case, paper: Row, model: str) -> None:
    arch, precoder, eps = case
    cells = 0
    for place, (attack, style) in enumerate(drawing.ATTACK_STYLES.items()):
        for run in matching(runs, arch=arch, precoder=precoder, eps=eps, attack=attack):
            look = {"color": style["color"], "hatch": drawing.HATCHES[3 - place]}
            rates = [100 * rate for rate in run.measurements[BROKEN].by_group[CELL]]
            cells, offset = len(rates), (place - 1.5) * 0.2
            for cell, rate in enumerate(rates):
                drawing.bar(axes, cell + offset, (rate,) * 3, 0.2, gid=ATTACK_NAMES[attack], **look)
            drawing.bar(axes, cells + offset, drawing.spread([run], BROKEN), 0.2, **look)
            if attack in paper:
                _paper_mark(axes, cells + offset, paper[attack], "the paper")
    axes.set_xticks(range(cells + 1), [*(f"cell {cell + 1}" for cell in range(cells)), "mean"])
    axes.set_title(f"{model}{NAMES[precoder]}, eps = {eps} ({eps * INPUT_UNIT_M:.0f} m an axis)")
    axes.set_ylim(0, 100)
    axes.grid(False, axis="x")
    axes.set_ylabel(_INFEASIBLE if axes.get_subplotspec().is_first_col() else "")  # type: ignore[union-attr]


def _distance(results: Results) -> Picture:
    figure, axes = drawing.panels(len(PANELS), 2, 2.1, sharex=True, sharey=True)
    drops = {}
    for panel, (arch, precoder) in zip(axes, PANELS, strict=True):
        if bounded := matching(results.runs, arch=arch, precoder=precoder, attack=CERTIFY):
            draw_panel(panel, results, bounded, BROKEN, ["attack"])
            drops[arch] = f"{bounded[0][SAMPLES]} drops for {NAMES[arch]}"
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
