"""The second paper's figures.

Each figure of MSE has a twin of the rate, which is what a user feels.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import PurePath

from matplotlib.axes import Axes

from advmimo.results import drawing
from advmimo.results.drawing import spread
from advmimo.results.metrics import CLEAN, TRAINING_RECORDS, Metric
from advmimo.results.reporting import Picture
from advmimo.results.rows import Row
from advmimo.results.runs import Run, distinct, grouped, matching
from advmimo.results.schema import Schema
from advmimo.tasks.beam import measures
from advmimo.tasks.beam.claims import ATTACKS, EPS, PRIVACIES, PRIVACY_EPS, full_size
from advmimo.tasks.beam.measures import CONSTANT, EFFECTIVE_RATE, MSE, RATE, RATE_RATIO

_WORDS = Schema()
# By defence and privacy budget.
_STYLES: dict[tuple[str | None, int | None], Row] = {
    (None, None): {"color": drawing.BLUE, "marker": "o", "ls": "--"},
    ("iterative", None): {"color": drawing.BLUE, "marker": "s", "ls": "-"},
    (None, PRIVACY_EPS): {"color": drawing.VERMILION, "marker": "^", "ls": "--"},
    ("iterative", PRIVACY_EPS): {"color": drawing.VERMILION, "marker": "D", "ls": "-"},
}
_BANDS = "Shading spans the 95% intervals of all seeds."


def figures(every_run: Sequence[Run]) -> Iterator[Picture]:
    """Those that the runs are enough for."""
    every_run = [
        replace(run, point={**run.point, "scenario": PurePath(run.point["scenario"]).name})
        for run in every_run
    ]
    runs = full_size(every_run)
    if not runs:
        return
    first = runs[0].point["scenario"]
    if any(run.point.get("training_size") for run in every_run):
        yield _training_size(matching(every_run, scenario=first, defense=None, recipe="default"))
    for metric in (MSE, RATE_RATIO):
        yield _against_budget(runs, metric)
    if len(distinct(runs, "privacy_eps")) > 2:
        for metric in (MSE, RATE_RATIO):
            yield _against_privacy(matching(runs, scenario=first), metric)
    trained = matching(runs, defense="iterative")
    if set(PRIVACIES) <= set(distinct(trained, "privacy_eps")):
        yield _private_against_plain(trained)
    if by_table := full_size(every_run, "paper"):
        yield _recipes(runs, by_table)


def _training_size(runs: Sequence[Run]) -> Picture:
    figure, axes = drawing.panels(6, 3, sharex=True, sharey=True)
    exhaustive = replace(measures.EXHAUSTIVE, name="exhaustive search")
    for panel, (privacy, attack) in zip(axes, product(PRIVACIES, ATTACKS), strict=True):
        case = {"attack": attack, "privacy_eps": privacy}
        own = matching(runs, **case, seed=0)
        _budget_lines(panel, own, lambda run: run[TRAINING_RECORDS], EFFECTIVE_RATE)
        drawing.level(panel, own, RATE, measures.GENIE, "-.")
        drawing.level(panel, own, EFFECTIVE_RATE, exhaustive, "--")
        drawing.level(panel, own, RATE, CONSTANT)
        panel.set(title=_WORDS.point_text(case), xlabel="Training users")
        drawing.logarithmic(panel, "x")
        panel.label_outer()
    drawing.legend(figure, 5)
    caption = (
        "Fig. 5. Effective rate against the size of the training set, for undefended models on "
        f"{', '.join(distinct(runs, 'scenario'))}. Every size is trained for the same steps."
    )
    return Picture("fig5_training_size", caption, figure)


def _against_budget(runs: Sequence[Run], metric: Metric) -> Picture:
    cases = list(product(distinct(runs, "scenario"), ATTACKS))
    height = 1.45 if len(cases) > 3 else 2.2
    figure, axes = drawing.panels(len(cases), 3, height, sharex=True, sharey="row")
    for panel, (scenario, attack) in zip(axes, cases, strict=True):
        own = matching(runs, scenario=scenario, attack=attack)
        for (defense, privacy), style in _STYLES.items():
            model = {"defense": defense, "privacy_eps": privacy}
            same, name = matching(own, **model), _WORDS.point_text(model)
            drawing.line(panel, same, lambda run: run.eps, metric, gid=name, **style)
        drawing.level(panel, own, metric, CONSTANT)
        words = _WORDS.short_text("scenario", scenario), _WORDS.short_text("attack", attack)
        drawing.title(panel, ", ".join(words), 3)
        panel.set(xlabel="Attack eps (input units)", ylabel=metric.heading)
    for panel in axes:
        drawing.logarithmic(panel, "x")
        if metric is MSE:
            drawing.logarithmic(panel, "y")
        else:
            panel.set_ylim(0, 100)
        panel.label_outer()
    drawing.legend(figure, 3)
    caption = (
        f"Fig. 6{'' if metric is MSE else ', by rate'}. {metric.name} against the attack's budget. "
        f"Iterative training is at eps = {EPS}. {_BANDS}"
    )
    return Picture(f"fig6_{metric.name.lower()}", caption, figure)


def _against_privacy(runs: Sequence[Run], metric: Metric) -> Picture:
    levels = [*sorted(filter(None, distinct(runs, "privacy_eps"))), None]
    figure, axes = drawing.panels(6, 3, sharex=True, sharey=True)
    cases = [{"defense": d, "attack": attack} for d in (None, "iterative") for attack in ATTACKS]
    for panel, case in zip(axes, cases, strict=True):
        own = matching(runs, **case)
        _budget_lines(panel, own, lambda run: levels.index(run.point["privacy_eps"]), metric)
        drawing.level(panel, own, metric, CONSTANT)
        panel.set_xticks(range(len(levels)), [f"{each:g}" if each else "∞" for each in levels])
        panel.set(title=_WORDS.point_text(case), xlabel="Privacy ε (∞: non-private)")
    for panel in axes:
        if metric is MSE:
            drawing.logarithmic(panel, "y")
        panel.label_outer()
    drawing.legend(figure, 4)
    caption = (
        f"Fig. 7{'' if metric is MSE else ', by rate'}. {metric.name} for each attack budget and "
        f"privacy budget, on {runs[0].point['scenario']}. {_BANDS}"
    )
    return Picture(f"fig7_{metric.name.lower()}", caption, figure)


def _budget_lines(
    axes: Axes, runs: Sequence[Run], x: Callable[[Run], float], metric: Metric
) -> None:
    drawing.line(axes, runs, x, CLEAN.of(metric), gid=CLEAN.name, color="black", marker=".")
    budgets = sorted(distinct(runs, "eps"))
    for index, eps in enumerate(budgets):
        style = drawing.ordered_style(index, len(budgets))
        drawing.line(axes, matching(runs, eps=eps), x, metric, gid=f"eps {eps:g}", **style)
    axes.set_ylabel(metric.heading)


def _private_against_plain(runs: Sequence[Run]) -> Picture:
    figure, axes = drawing.panels(6, 3, 2.3, sharex="row", sharey="row")
    cases = list(product((MSE, RATE_RATIO), ATTACKS))
    for panel, (metric, attack) in zip(axes, cases, strict=True):
        for index, own in enumerate(grouped(matching(runs, attack=attack), ["scenario"])):
            pairs = [
                [matching(own, eps=eps, privacy_eps=privacy) for privacy in PRIVACIES]
                for eps in sorted(distinct(own, "eps"))
            ]
            points = [[spread(same, metric)[0] for same in pair] for pair in pairs if all(pair)]
            name = _WORDS.short_text("scenario", own[0].point["scenario"])
            panel.plot(*zip(*points, strict=True), lw=0.7, gid=name, **drawing.style_of(index))
        panel.set(title=_WORDS.short_text("attack", attack))
        panel.set_xlabel(f"Non-private {metric.noun} ({metric.unit})")
        if attack == ATTACKS[0]:
            panel.set_ylabel(f"Private {metric.noun} ({metric.unit})")
    for panel, (metric, _) in zip(axes, cases, strict=True):
        if metric is MSE:
            drawing.logarithmic(panel, "x")
            drawing.logarithmic(panel, "y")
        else:
            panel.set(xlim=(0, 100), ylim=(0, 100))
        ends, heights = panel.get_xlim(), panel.get_ylim()
        panel.plot(ends, ends, "k:", lw=0.9, gid="equal")
        if metric is MSE:
            panel.plot(ends, [end / 8 for end in ends], "k--", lw=0.9, gid="an eighth")
        panel.set(xlim=ends, ylim=heights)
    drawing.legend(figure, 4)
    caption = (
        f"Fig. 8. Adversarially trained models, private (ε = {PRIVACY_EPS}) against non-private. "
        "A point is an attack budget. Privacy helps below the dotted line for MSE, and above it "
        "for the rate."
    )
    return Picture("fig8_private", caption, figure)


def _recipes(runs: Sequence[Run], by_table: Sequence[Run]) -> Picture:
    figure, axes = drawing.panels(2, 2, 2.4, sharey=True)
    scenarios, clean = distinct(runs, "scenario"), CLEAN.of(RATE_RATIO)
    kinds = (
        ("advmimo's recipe", runs, clean, drawing.BLUE),
        ("Table II", by_table, clean, drawing.ORANGE),
        (CONSTANT.name, runs, CONSTANT.of(RATE_RATIO), drawing.GREY),
    )
    for panel, privacy in zip(axes, PRIVACIES, strict=True):
        for place, (name, source, metric, colour) in enumerate(kinds):
            look = {"color": colour, "hatch": drawing.HATCHES[place], "gid": name}
            for index, scenario in enumerate(scenarios):
                if same := matching(source, scenario=scenario, defense=None, privacy_eps=privacy):
                    drawing.bar(panel, index + (place - 1) / 4, spread(same, metric), 0.25, **look)
        names = [_WORDS.short_text("scenario", scenario) for scenario in scenarios]
        panel.set_xticks(range(len(names)), names, rotation=25, ha="right", rotation_mode="anchor")
        panel.set(title=_WORDS.point_text({"privacy_eps": privacy}), ylim=(0, 100))
        panel.grid(False, axis="x")
    axes[0].set_ylabel(RATE_RATIO.heading)
    drawing.legend(figure)
    return Picture("recipes", "The paper's training recipes beside ours, with no attack.", figure)
