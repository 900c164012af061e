"""For each built-in objective: its linear bound on some rows, and the search that tightens it."""

import math
import time
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from advmimo.backends.dispatch import Backend
from advmimo.certify.branching import split_neurons
from advmimo.certify.goals import Found, Goal, margin_goal, sum_goal
from advmimo.certify.input_search import (
    MOST_FEATURES,
    Assessment,
    halve_boxes,
    moving_features,
    split_inputs,
)
from advmimo.certify.limits import cost_rounding, most_cost, most_error
from advmimo.certify.linear import Box
from advmimo.certify.networks import Part, relaxed_parts
from advmimo.certify.objective_graphs import against_fixed, on_one_box, summed
from advmimo.certify.planes import Planes, outputs_at
from advmimo.errors import InputError
from advmimo.graph.core import Graph
from advmimo.graph.ops.activations import Exp, Square
from advmimo.models.isolation import Model
from advmimo.objectives import (
    CHOICE_SHARPNESS,
    ChoiceCost,
    Margin,
    Objective,
    SquaredError,
    SumAbove,
)
from advmimo.threats.region import Region

_NUMBERS_IN_PART = 2**23
# The twin is slow, so it takes over only for so long, and on networks of at most so many neurons.
_TWIN_SECONDS, _TWIN_NEURONS = 1.0, 2048


class Proof(ABC):
    """Of the rows of one `Part`."""

    @abstractmethod
    def limit(self) -> Tensor:
        """`[n]`: the linear bound."""

    @abstractmethod
    def search(self, rows: Tensor, threshold: float, limits: Tensor, deadline: float) -> Found:
        """For those `rows`, which have those `limits`. Points are of the first network's box."""


class _OfGoal(Proof):
    def __init__(self, planes: Planes, goal: Goal) -> None:
        self._planes, self._goal = planes, goal

    def limit(self) -> Tensor:
        return self._goal.combine(self._planes.limits(self._goal))

    def search(self, rows: Tensor, threshold: float, limits: Tensor, deadline: float) -> Found:
        planes, goal = self._planes.over(self._planes.box.select(rows)), self._goal.select(rows)
        thresholds = torch.full_like(limits, threshold)
        found = _split(planes, goal, thresholds, limits, deadline)
        is_small = planes.kernel is not None and sum(planes.kernel.widths) <= _TWIN_NEURONS
        if planes.backend == "auto" and is_small:
            end = min(deadline, time.monotonic() + _TWIN_SECONDS)
            _finish_in_float64(planes, goal, thresholds, found, end)
        return found


def _split(
    planes: Planes, goal: Goal, thresholds: Tensor, limits: Tensor, deadline: float
) -> Found:
    if moving_features(planes.box).sum(1).max() <= MOST_FEATURES:
        return split_inputs(planes, goal, thresholds, limits, deadline)
    return split_neurons(planes, goal, thresholds, deadline)


def _finish_in_float64(
    planes: Planes, goal: Goal, thresholds: Tensor, found: Found, deadline: float
) -> None:
    """Lowers `found.limit` for rows that only the kernel's own rounding kept from a proof."""
    scores = goal.score(outputs_at(planes.graph, found.point))
    is_left = (found.limit > thresholds) & (scores <= thresholds)
    twin, order = Planes(planes.graph, planes.box, "torch"), scores.argsort()
    for rows in order[is_left[order], None]:
        if time.monotonic() >= deadline:
            return
        own = goal.select(rows)
        if twin.limit_at(own, found.point[rows]) <= thresholds[rows]:
            whole = twin.over(planes.box.select(rows))
            limit = found.limit[rows].fmin(own.combine(whole.limits(own)))
            if limit > thresholds[rows]:
                limit = limit.fmin(_split(whole, own, thresholds[rows], limit, deadline).limit)
            found.limit[rows] = limit


class _OfIntervals(Proof):
    """For an objective with `data` `[n, networks, outputs]`, bounded from intervals."""

    def __init__(self, part: Part, data: Tensor, backend: Backend) -> None:
        self._part, self._data, self._backend = part, data, backend

    def _intervals(self) -> tuple[Tensor, Tensor]:
        return _stacked([Planes(*network, self._backend) for network in self._part.networks])

    def _on_one_box(self, rows: Tensor) -> tuple[list[Graph], Box]:
        networks = [(graph, box.select(rows)) for graph, box in self._part.networks]
        return on_one_box(networks), networks[0][1]


class _OfError(_OfIntervals):
    def limit(self) -> Tensor:
        return most_error(*self._intervals(), self._data)

    def search(self, rows: Tensor, threshold: float, limits: Tensor, deadline: float) -> Found:
        """With the squares as a node of the graph, the mean is a linear goal."""
        (graphs, box), targets = self._on_one_box(rows), self._data[rows].flatten(1)
        inputs, outputs, terms = box.centre.shape[1], self._data.shape[2], targets.shape[1]
        squares = [
            against_fixed(graph, Square(), inputs + terms, inputs + index * outputs)
            for index, graph in enumerate(graphs)
        ]
        planes = Planes(
            summed(squares, torch.ones_like(self._data[0])), box.beside(targets), self._backend
        )
        mean = _OfGoal(planes, Goal(targets.new_full((1, 1, 1), 1 / terms), roundings=4))
        return mean.search(torch.arange(len(rows), device=rows.device), threshold, limits, deadline)


class _OfCost(_OfIntervals):
    def limit(self) -> Tensor:
        return most_cost(*self._intervals(), self._data)

    def search(self, rows: Tensor, threshold: float, limits: Tensor, deadline: float) -> Found:
        """For one network, the cost is at most t if Σ exp(logit) · (cost - t) is at most 0."""
        (graphs, box), costs = self._on_one_box(rows), self._data[rows]
        if len(graphs) > 1:
            return self._search_joint(graphs, box, costs, threshold, limits, deadline)
        # Taking the leading logit off each keeps the exponentials near 1.
        logits = CHOICE_SHARPNESS * outputs_at(graphs[0], box.centre)
        leading, inputs = logits.amax(1, keepdim=True).expand_as(logits), box.centre.shape[1]
        graph = against_fixed(graphs[0], Exp(), inputs + logits.shape[1], inputs, CHOICE_SHARPNESS)
        level = threshold - cost_rounding(costs)[..., None]
        shares = _OfGoal(Planes(graph, box.beside(leading), self._backend), Goal(costs - level))
        each, unknown = (
            torch.arange(len(rows), device=rows.device),
            torch.full_like(limits, math.inf),
        )
        excess, points = shares.search(each, 0.0, unknown, deadline)
        return Found(limits.masked_fill(excess <= 0, threshold), points)

    def _search_joint(
        self,
        graphs: list[Graph],
        box: Box,
        costs: Tensor,
        threshold: float,
        limits: Tensor,
        deadline: float,
    ) -> Found:
        """A sum of softmaxes is no linear goal, so only the input can be split."""
        if moving_features(box).sum(1).max() > MOST_FEATURES:
            return Found(limits, box.centre)
        networks = [Planes(graph, box, self._backend) for graph in graphs]

        def assess(cases: Box, own: Tensor) -> Assessment:
            limit = most_cost(*_stacked([planes.over(cases) for planes in networks]), costs[own])
            return Assessment(limit, cases.centre)

        def score(points: Tensor, own: Tensor) -> Tensor:
            outputs = torch.stack([outputs_at(graph, points) for graph in graphs], 1)
            return ChoiceCost(costs[own])(outputs)

        thresholds = torch.full_like(limits, threshold)
        return halve_boxes(networks[0], assess, score, thresholds, limits, deadline)


def _stacked(networks: list[Planes]) -> tuple[Tensor, Tensor]:
    """The least and the most of each output, `[n, networks, outputs]` each."""
    lows, highs = zip(*(planes.output_interval() for planes in networks), strict=True)
    return torch.stack(lows, 1), torch.stack(highs, 1)


def parts_of(model: Model, objective: Objective, region: Region) -> list[Part]:
    """All rows, in order, so few at a time that their intervals and goals fit in memory."""
    if type(objective) not in (SumAbove, Margin, SquaredError, ChoiceCost):
        given = getattr(objective, "function", objective)
        name = getattr(given, "__name__", type(given).__name__)
        raise InputError(
            f"cannot bound the objective {name}; use SumAbove, Margin, SquaredError or ChoiceCost, "
            "or certify.smoothed_bound, which takes any objective that has an upper limit"
        )
    parts, is_margin = [], isinstance(objective, Margin)
    for part in relaxed_parts(model, region, on_logits=is_margin):
        shapes = [node.shape for graph, _ in part.networks for node in graph.nodes]
        numbers = sum(map(math.prod, shapes)) + is_margin * math.prod(shapes[-1]) ** 2
        count, size = len(part.box.centre), max(_NUMBERS_IN_PART // numbers, 1)
        for start in range(0, max(count, 1), size):
            own, first = slice(start, start + size), part.rows.start + start
            networks = [(graph, box.select(own)) for graph, box in part.networks]
            rows = slice(first, first + min(size, count - start))
            parts.append(part._replace(rows=rows, networks=networks, box=part.box.select(own)))
    return parts


def proof_of(
    part: Part, objective: Objective, rows: int, is_joint: bool, backend: Backend
) -> Proof:
    """`objective` is that of all `rows`, of which the part has some."""
    (graph, box), networks = part.networks[0], len(part.networks)
    shape = (rows, *((*[networks] * is_joint, *graph.shape()) or (1,)))
    if isinstance(objective, Margin):
        labels = objective.labels_for(shape, box.centre.device)[part.rows, 0]
        if networks > 1:
            raise InputError("a bound on Margin needs all classes from one network, not a Joint")
        goal = margin_goal(labels, math.prod(graph.shape()), objective.targeted)
        return _OfGoal(Planes(graph, box, backend), goal)
    if isinstance(objective, SumAbove):
        counts = objective.weights(shape[1:], box.centre).view(networks, -1)
        if networks > 1:
            graph, counts = summed(on_one_box(part.networks), counts), counts.new_ones(1, 1)
        return _OfGoal(Planes(graph, box, backend), sum_goal(counts[0]))
    assert isinstance(objective, SquaredError | ChoiceCost)
    if isinstance(objective, ChoiceCost) and graph.shape()[-1:] != (math.prod(graph.shape()),):
        raise InputError(
            "a bound on ChoiceCost needs one choice from each network, along the last axis, but a "
            f"network's outputs have shape {list(graph.shape())}"
        )
    data = objective.data_for(shape, box.centre)[part.rows]
    data = data.reshape(len(data), networks, math.prod(graph.shape()))
    return (_OfError if isinstance(objective, SquaredError) else _OfCost)(part, data, backend)
