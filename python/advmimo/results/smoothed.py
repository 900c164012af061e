"""Results of a smoothed model. Its bounds hold with a confidence, and are never called proofs."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from advmimo.results.metrics import COMMON, Metric, fact
from advmimo.results.runs import Run

NOISE, CONFIDENCE = fact("smoothing_noise"), fact("smoothing_confidence")
DRAWS = fact("smoothing_draws")
"""Of the noise, for each input, on which the bound rests."""
REACH = fact("smoothing_reach")
"""The mean over the inputs of the L2 radius that holds the budget, in input units."""
FACTS = (NOISE, CONFIDENCE, DRAWS, REACH)
SCORING_DRAWS = 16
_KEY = re.compile(r"expected_(\w+)_(floor|ceiling)")


class ExpectedBound(NamedTuple):
    """A limit on the mean of `metric` over a model's noise."""

    metric: Metric
    is_floor: bool

    @property
    def side(self) -> str:
        return "floor" if self.is_floor else "ceiling"

    @property
    def column(self) -> Metric:
        """The bound's own metric."""
        key, name = f"expected_{self.metric.key}_{self.side}", f"Statistical {self.side}"
        return replace(self.metric, key=key, name=name, shown_as="column", bound=None)


def expected_bounds(runs: Sequence[Run], declared: Sequence[Metric]) -> list[ExpectedBound]:
    """Those that the runs hold, with the words of the `declared` metrics."""
    known = {metric.key: metric for metric in (*COMMON, *declared)}
    keys = dict.fromkeys(each.key for run in runs if CONFIDENCE in run for each in run.measurements)
    found = (match.groups() for match in map(_KEY.fullmatch, keys) if match)
    return [ExpectedBound(known.get(key, Metric(key)), side == "floor") for key, side in found]


def confidence_text(run: Run) -> str:
    return f"{100 * run[CONFIDENCE]:.10g}% confidence"


def noise_notes(runs: Sequence[Run]) -> list[str]:
    if NOISE not in runs[0]:
        return []
    return [
        f"The model adds noise of σ = {runs[0][NOISE]:.3g} to each input feature. Its scores are "
        f"means over {SCORING_DRAWS} draws that no attack met."
    ]
