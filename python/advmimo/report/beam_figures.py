"""The second paper's figures. Each of MSE has a twin of the rate, which is what a user feels."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath

from matplotlib.axes import Axes

from advmimo.experiments.papers.beam_claims import ATTACKS, EPS, PRIVACY_EPS, full_size
from advmimo.experiments.papers.claims import distinct, matching
from advmimo.report import drawing
from advmimo.report.drawing import Picture, spread
from advmimo.report.labels import EFFECTIVE_RATE, MSE, RATE, Metric, setting_text, short_text
from advmimo.results.rows import Row

_MODELS: list[tuple[Row, Row]] = [
    (
        {"defense": defense, "privacy_eps": privacy},
        {"color": colour, "marker": marker, "ls": dashes},
    )
    for privacy, colour, markers in (
        (None, drawing.BLUE, "os"),
        (PRIVACY_EPS, drawing.VERMILION, "^D"),
    )
    for defense, marker, dashes in zip((None, "iterative"), markers, ("--", "-"), strict=True)
]
_EPS_AXIS = "Attack eps (input units)"
_BANDS = "Shading spans the 95% intervals of all seeds."


def beam_figures(every_row: Sequence[Row]) -> Iterator[Picture]:
    """Those that the rows are enough for."""
    every_row = [row | {"scenario": PurePath(row["scenario"]).name} for row in every_row]
    rows = full_size(every_row)
    if not rows:
        return
    first = rows[0]["scenario"]
    if any(row.get("training_size") for row in every_row):
        yield _training_size(matching(every_row, scenario=first, defense=None, recipe="default"))
    for metric in (MSE, RATE):
        yield _against_budget(rows, metric)
    if len(distinct(rows, "privacy_eps")) > 2:
        for metric in (MSE, RATE):
            yield _against_privacy(matching(rows, scenario=first), metric)
    trained = matching(rows, defense="iterative")
    if {None, PRIVACY_EPS} <= set(distinct(trained, "privacy_eps")):
        yield _private_against_plain(trained)
    if by_table := full_size(every_row, "paper"):
        yield _recipes(rows, by_table)


def _training_size(rows: Sequence[Row]) -> Picture:
    figure, axes = drawing.panels(6, 3, sharex=True, sharey=True)
    cases = [(privacy, attack) for privacy in (None, PRIVACY_EPS) for attack in ATTACKS]
    for panel, (privacy, attack) in zip(axes, cases, strict=True):
        own = matching(rows, privacy_eps=privacy, attack=attack, seed=0)
        _budget_lines(panel, own, "training_records", EFFECTIVE_RATE)
        for key, name, dashes in (
            ("genie_rate", "genie", "-."),
            ("exhaustive_effective_rate", "exhaustive search", "--"),
            ("constant_rate", "constant beam", ":"),
        ):
            drawing.level(panel, own, EFFECTIVE_RATE._replace(key=key), name, dashes)
        case = {"attack": attack, "privacy_eps": privacy}
        panel.set(title=setting_text(case, list(case)), xlabel="Training users")
        panel.set_ylabel(EFFECTIVE_RATE.heading)
        drawing.logarithmic(panel, "x")
        panel.label_outer()
    drawing.legend(figure, 5)
    caption = (
        "Fig. 5. Effective rate against the size of the training set, for undefended models on "
        f"{', '.join(distinct(rows, 'scenario'))}. Every size is trained for the same steps."
    )
    return Picture("fig5_training_size", caption, figure)


def _against_budget(rows: Sequence[Row], metric: Metric) -> Picture:
    cases = [(scenario, attack) for scenario in distinct(rows, "scenario") for attack in ATTACKS]
    height = 1.45 if len(cases) > 3 else 2.2
    figure, axes = drawing.panels(len(cases), 3, height, sharex=True, sharey="row")
    for panel, (scenario, attack) in zip(axes, cases, strict=True):
        own = matching(rows, scenario=scenario, attack=attack)
        for model, style in _MODELS:
            name = setting_text(model, list(model))
            drawing.line(panel, matching(own, **model), "eps", metric, name, **style)
        drawing.level(panel, own, metric._replace(key=f"constant_{metric.key}"), "constant beam")
        drawing.title(
            panel, f"{short_text('scenario', scenario)}, {short_text('attack', attack)}", 3
        )
        panel.set(xlabel=_EPS_AXIS, ylabel=metric.heading)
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


def _against_privacy(rows: Sequence[Row], metric: Metric) -> Picture:
    levels = [*sorted(filter(None, distinct(rows, "privacy_eps"))), None]
    rows = [row | {"place": levels.index(row["privacy_eps"])} for row in rows]
    figure, axes = drawing.panels(6, 3, sharex=True, sharey=True)
    cases = [{"defense": d, "attack": attack} for d in (None, "iterative") for attack in ATTACKS]
    for panel, case in zip(axes, cases, strict=True):
        own = matching(rows, **case)
        _budget_lines(panel, own, "place", metric)
        drawing.level(panel, own, metric._replace(key=f"constant_{metric.key}"), "constant beam")
        panel.set_xticks(range(len(levels)), [f"{each:g}" if each else "∞" for each in levels])
        panel.set(title=setting_text(case, list(case)), xlabel="Privacy ε (∞: non-private)")
        panel.set_ylabel(metric.heading)
    for panel in axes:
        if metric is MSE:
            drawing.logarithmic(panel, "y")
        panel.label_outer()
    drawing.legend(figure, 4)
    caption = (
        f"Fig. 7{'' if metric is MSE else ', by rate'}. {metric.name} for each attack budget and "
        f"privacy budget, on {rows[0]['scenario']}. {_BANDS}"
    )
    return Picture(f"fig7_{metric.name.lower()}", caption, figure)


def _budget_lines(axes: Axes, rows: Sequence[Row], x: str, metric: Metric) -> None:
    clean = metric._replace(key=f"clean_{metric.key}")
    drawing.line(axes, rows, x, clean, "no attack", color="black", marker=".")
    budgets = sorted(distinct(rows, "eps"))
    for index, eps in enumerate(budgets):
        style = drawing.ordered_style(index, len(budgets))
        drawing.line(axes, matching(rows, eps=eps), x, metric, f"eps {eps:g}", **style)


def _private_against_plain(rows: Sequence[Row]) -> Picture:
    figure, axes = drawing.panels(6, 3, 2.3, sharex="row", sharey="row")
    cases = [(metric, attack) for metric in (MSE, RATE) for attack in ATTACKS]
    for panel, (metric, attack) in zip(axes, cases, strict=True):
        for index, own in enumerate(drawing.grouped(matching(rows, attack=attack), ["scenario"])):
            pairs = [
                [matching(own, eps=eps, privacy_eps=privacy) for privacy in (None, PRIVACY_EPS)]
                for eps in sorted(distinct(own, "eps"))
            ]
            points = [[spread(same, metric)[0] for same in pair] for pair in pairs if all(pair)]
            name = short_text("scenario", own[0]["scenario"])
            panel.plot(*zip(*points, strict=True), lw=0.7, gid=name, **drawing.style_of(index))
        panel.set(title=short_text("attack", attack))
        panel.set_xlabel(f"Non-private {metric.heading.replace('Rate', 'rate')}")
        if attack == ATTACKS[0]:
            panel.set_ylabel(f"Private {metric.heading.replace('Rate', 'rate')}")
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


def _recipes(rows: Sequence[Row], by_table: Sequence[Row]) -> Picture:
    figure, axes = drawing.panels(2, 2, 2.4, sharey=True)
    scenarios, clean = distinct(rows, "scenario"), RATE._replace(key="clean_rate_ratio")
    kinds = (
        ("advmimo's recipe", rows, clean, drawing.BLUE),
        ("Table II", by_table, clean, drawing.ORANGE),
        ("constant beam", rows, RATE._replace(key="constant_rate_ratio"), drawing.GREY),
    )
    for panel, privacy in zip(axes, (None, PRIVACY_EPS), strict=True):
        for place, (name, source, metric, colour) in enumerate(kinds):
            look = {"color": colour, "hatch": drawing.HATCHES[place], "gid": name}
            for index, scenario in enumerate(scenarios):
                if same := matching(source, scenario=scenario, defense=None, privacy_eps=privacy):
                    drawing.bar(panel, index + (place - 1) / 4, spread(same, metric), 0.25, **look)
        names = [short_text("scenario", scenario) for scenario in scenarios]
        panel.set_xticks(range(len(names)), names, rotation=25, ha="right", rotation_mode="anchor")
        panel.set(title=setting_text({"privacy_eps": privacy}, ["privacy_eps"]), ylim=(0, 100))
        panel.grid(False, axis="x")
    axes[0].set_ylabel(RATE.heading)
    drawing.legend(figure)
    return Picture("recipes", "The paper's training recipes beside ours, with no attack.", figure)
