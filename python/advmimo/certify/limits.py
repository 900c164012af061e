"""The most that each built-in objective can be over a box, for graphs that the bounds take."""

import math
import time
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from advmimo.certify.branching import Effort, split_input_limit, split_neuron_limit
from advmimo.certify.linear import Box, Crown, Interval, chunks, node_intervals, nodes_of
from advmimo.graph.core import Graph
from advmimo.graph.ops.activations import Identity
from advmimo.graph.ops.dense import Dense, dense_rounding
from advmimo.graph.rounding import ROUNDOFF, SMALLEST, RoundingModel, relative_error
from advmimo.objectives import CHOICE_SHARPNESS, SumAbove

_CASE_LIMITS = (8, 64, 512)
_CASES_AT_ONCE = 512
_MOST_FEATURES_TO_SPLIT = 4
# A share e⁻ᵈ goes through 8 + 3d roundings, twice, and d averages at most the log of their number.
_SOFTMAX_ROUNDINGS = 160


class _Sum(Dense):
    """Of the outputs that its weight counts, among the `terms` of an objective's one sum."""

    terms: int = 0

    @cached_property
    def rounding(self) -> RoundingModel:
        return dense_rounding(self, terms=self.terms)


def output_interval(graph: Graph, box: Box) -> tuple[Tensor, Tensor]:
    activation, (low, high, _) = nodes_of(graph)[-1][0].activation, node_intervals(graph, box)[-1]
    (least, most), error = activation.interval(low, high), activation.rounding_error(low, high)
    return least - error, most + error


def sum_limit(
    networks: Sequence[tuple[Graph, Box]], objective: SumAbove, hopeless: Tensor, seconds: float
) -> Tensor:
    members = []
    for network, box in networks:
        graph = Graph(network.input_shape, [*network.nodes])
        counts = objective.weights((1, *graph.shape()), box.centre).flatten(1)
        terms = int(counts.sum()) * len(networks)
        graph.add(_Sum(counts, counts.new_zeros(1), Identity(), terms=terms))
        members.append((graph, box, node_intervals(graph, box)))
    limits = torch.stack([intervals[-1].high[:, 0] for _, _, intervals in members])
    deadline = time.monotonic() + seconds
    few_features = int((box.radius > 0).any(0).sum()) <= _MOST_FEATURES_TO_SPLIT
    # Every row gets a little effort before any gets much.
    for most_cases in _CASE_LIMITS:
        excess = torch.where(hopeless, 0, limits.sum(0) - objective.threshold)
        undecided = excess.argsort()[excess.sort().values > 0]
        for rows in undecided.split(max(_CASES_AT_ONCE // most_cases, 1)):
            for index, (graph, box, intervals) in enumerate(members):
                if time.monotonic() < deadline and len(rows):
                    known = [Interval(*(part[rows] for part in each)) for each in intervals]
                    goal = objective.threshold - limits[:, rows].sum(0) + limits[index, rows]
                    part, effort = box.select(rows), Effort(goal, most_cases, deadline)
                    if few_features and most_cases == _CASE_LIMITS[1]:
                        found = split_input_limit(graph, part, effort)
                    else:
                        found = split_neuron_limit(graph, part, known, effort)
                    limits[index, rows] = torch.fmin(limits[index, rows], found)
    return limits.sum(0)


def most_error(low: Tensor, high: Tensor, target: Tensor) -> Tensor:
    slack = ROUNDOFF * target.abs() + 4 * SMALLEST
    worst = torch.maximum((low - target).abs(), (high - target).abs()) + slack
    # Beyond the sum: the difference, which is squared, the square, and the division.
    roundings = math.prod(low.shape[1:]) + 8
    return worst.square().mean((1, 2)) * (1 + relative_error(roundings)) + 4 * SMALLEST


def most_cost(low: Tensor, high: Tensor, cost: Tensor) -> Tensor:
    """The worst softmax has the k dearest outputs at their highest and the rest at their lowest."""
    cost, order = cost.sort(-1, descending=True)
    low, high = (CHOICE_SHARPNESS * side.gather(-1, order) for side in (low, high))
    low, high = low - 3 * ROUNDOFF * low.abs(), high + 3 * ROUNDOFF * high.abs()
    cheapest = cost[..., -1:]

    def log_total(logs: Tensor) -> Tensor:
        raised = (high + logs).logcumsumexp(-1)
        lowered = (low + logs).flip(-1).logcumsumexp(-1).flip(-1)
        return torch.logaddexp(raised, pad(lowered[..., 1:], (0, 1), value=-math.inf))

    above_cheapest = (log_total((cost - cheapest).log()) - log_total(torch.zeros_like(cost))).exp()
    _, networks, width = cost.shape
    rounding = relative_error((networks + 1) * width + _SOFTMAX_ROUNDINGS) * cost.abs().amax(-1)
    return ((cheapest + above_cheapest).amax(-1) + rounding + 2 * width * SMALLEST).sum(1)


def possible_largest(graph: Graph, box: Box) -> Tensor:
    """An output is ruled out if it is surely below the one that leads at the centre."""
    if not isinstance(nodes_of(graph)[-1][0].activation, Identity):
        low, high = output_interval(graph, box)
        return ~(high < low.amax(1, keepdim=True))
    values = [box.centre]
    for op, own in nodes_of(graph):
        values.append(op.activation.forward(op.product(*(values[at] for at in own)) + op.constant))
    return ~(most_leads(graph, box, values[-1].argmax(1, keepdim=True)) < 0)


def most_leads(graph: Graph, box: Box, chosen: Tensor) -> Tensor:
    """`[n, outputs]`: how far each output can be above a row's `chosen` one, `[n, 1]`."""
    last, inputs = nodes_of(graph)[-1]
    if not isinstance(last.activation, Identity):
        low, high = output_interval(graph, box)
        return high - low.gather(1, chosen)
    crown = Crown(graph, box)
    margins = [weight - weight[chosen] for weight in last.bound_backward(None)]
    lead = crown.upper_bound(inputs, margins) + last.constant - last.constant[chosen]
    rounding = crown.rounding(last, inputs)
    return lead + rounding + rounding.gather(1, chosen)


def most_margin(graph: Graph, box: Box, labels: Tensor) -> Tensor:
    """`[n]`: the most of the best other output less that of the label, `[n, 1]`."""
    boxes = list(chunks(graph, box))
    pairs = zip(boxes, labels.split([len(each.centre) for each in boxes]), strict=True)
    leads = torch.cat([most_leads(graph, *pair) for pair in pairs])
    most = leads.scatter(1, labels, -math.inf).amax(1)
    return most + 2 * ROUNDOFF * most.abs()  # The difference is rounded too.
