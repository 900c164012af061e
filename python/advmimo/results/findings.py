"""The sentences that open a report, for any task, and the parts to word a task's own with."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from advmimo.results.metrics import BROKEN, CLEAN, STUCK, VALUE, Measurement, Metric
from advmimo.results.runs import Run, grouped, matching
from advmimo.results.stored import Kind, Results

NOISE = "random_sign"
_MEMBERSHIP_AUC = Metric("membership_auc")


def default_finding(results: Results) -> str:
    """What the most harmful run did to the leading metric, and what to set that against."""
    if not results.runs:
        return "No run finished."
    if results.setup.kind is Kind.AUDIT:
        return (
            f"A record's loss tells whether it was trained on with an AUC of "
            f"{results.runs[0][_MEMBERSHIP_AUC]:.3f}, where guessing gives 0.5."
        )
    runs = over_seeds(results)
    for metric in results.schema.curves(runs)[:1]:
        worst = most_harmful(runs, metric)
        first = f"At {budget_of(results, worst)}, {attacker_of(results, worst)} "
        first += _harm_text(worst, metric) + where_text(results, worst)
        return f"{first}. {beside_text(results, runs, worst, metric)}".strip()
    return ""


def over_seeds(results: Results) -> list[Run]:
    """The runs, with the mean in place of those that differ only in their seeds."""
    if "seed" not in results.axes:
        return list(results.runs)

    def mean(same: Sequence[Run]) -> Run:
        means = {
            metric: Measurement(fmean(run[metric] for run in same))
            for metric in same[0].measurements
            if all(isinstance(run.get(metric), float) for run in same)
        }
        return replace(same[0], measurements=same[0].measurements | means)

    return list(map(mean, grouped(results.runs, [key for key in results.axes if key != "seed"])))


def harm(run: Run, metric: Metric) -> float:
    """How far the attack moved `metric`, in its own unit; more is worse."""
    if (clean := run.get(CLEAN.of(metric))) is None:
        return -run[metric] if metric.higher_is_better else run[metric]
    # A user's metric may not have declared its direction.
    return clean - run[metric] if metric.higher_is_better else abs(run[metric] - clean)


def most_harmful(runs: Sequence[Run], metric: Metric) -> Run:
    """Of those that did the most harm, the one with the least budget."""
    return max(runs, key=lambda run: (harm(run, metric), -run.eps))


def quantity(metric: Metric, value: float) -> str:
    """With its unit, as in "47.46 bit/s/Hz" or "88.2% of outputs"."""
    space = "" if metric.unit.startswith("%") else " "
    return f"{metric.text(value).replace('-', '−', value < 0)}{space}{metric.unit}".strip()


def budget_of(results: Results, run: Run) -> str:
    """Such as "eps 0.2 (29.09 m)"."""
    physical = [each for each in results.schema.columns([run]) if each.shown_as == "budget"]
    return f"eps {run.eps:.3g}" + "".join(f" ({quantity(m, run[m])})" for m in physical[:1])


def attacker_of(results: Results, run: Run) -> str:
    """As the subject of a sentence."""
    if run.is_certificate:
        return "the best attack found"
    name = results.schema.short_text("attack", run.attack)
    if run.attack == NOISE:
        return "noise"
    return name if name.isupper() else f"the attack “{name}”"


def _harm_text(run: Run, metric: Metric) -> str:
    """What the attacker does, as in "takes the accuracy from 93.1 to 12.0%"."""
    if metric == BROKEN:
        return f"breaks {_share_broken(metric, run[metric])}"
    noun = "objective's mean" if metric == VALUE else metric.noun
    clean = run.get(CLEAN.of(metric))
    start = "" if clean is None else f" from {quantity(replace(metric, unit=''), clean)}"
    return f"takes the {noun}{start} to {quantity(metric, run[metric])}"


def _share_broken(metric: Metric, value: float) -> str:
    return quantity(metric, value) + " of inputs" * (metric.unit == "%")


def _model_keys(results: Results) -> list[str]:
    return [key for key in results.axes if key not in ("attack", "eps", "seed")]


def where_text(results: Results, worst: Run) -> str:
    point = results.schema.point_text(worst.coordinates, _model_keys(results))
    return f", in the worst case of the study ({point})" if point else ""


def beside_text(results: Results, runs: Sequence[Run], worst: Run, metric: Metric) -> str:
    """The proof, the best case of a study, a warning or the noise, whichever there is first."""

    def text(value: float) -> str:
        return _share_broken(metric, value) if metric == BROKEN else quantity(metric, value)

    keys = _model_keys(results)
    same_model = matching(runs, eps=worst.eps, **{key: worst.point.get(key) for key in keys})
    if bounds := [each for run in same_model if (each := run.proven(metric)) is not None]:
        side = "below" if metric.higher_is_better else "above"
        passing = "break more than" if metric == BROKEN else f"take it {side}"
        return f"It is proven that no attack of that size can {passing} {text(bounds[0])}."
    cases = grouped(matching(runs, eps=worst.eps), keys)
    if len(cases) > 1:
        each_case = (most_harmful(case, metric) for case in cases)
        best = min(each_case, key=lambda run: harm(run, metric))
        point = results.schema.point_text(best.coordinates, keys)
        done = f"{attacker_of(results, best)} {_harm_text(best, metric)}"
        return f"In the best case at that budget ({point}), {done}."
    if stuck := worst.get(STUCK):
        return f"It found no way to move {stuck:.1%} of inputs, so more harm may be possible."
    for control in results.schema.baselines:
        if control.follows_budget and (level := worst.get(control.of(metric))) is not None:
            return f"With {control.name} of the same size it is {text(level)}."
    if worst.attack != NOISE and (noise := matching(same_model, attack=NOISE)):
        verb = "breaks" if metric == BROKEN else "takes it to"
        return f"Noise of the same size {verb} {text(noise[0][metric])}."
    return ""
