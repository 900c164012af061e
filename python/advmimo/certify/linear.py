"""Backward linear bounds (CROWN) for a dense network on a box around each row."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.backends.layers import Layer, Network
from advmimo.certify.relaxation import Curve, Identity, curve_of
from advmimo.certify.rounding import LayerRounding, operand_error

# Float64 numbers in a chunk's largest temporary.
_CHUNK_ELEMENTS = 2**21


class Stage(NamedTuple):
    """A layer in float64."""

    weight: Tensor
    bias: Tensor
    curve: Curve
    rounding: LayerRounding


class Box(NamedTuple):
    """`[n, d]` each."""

    centre: Tensor
    radius: Tensor

    def select(self, rows: Tensor | slice) -> "Box":
        return Box(self.centre[rows], self.radius[rows])


class Range(NamedTuple):
    """Of a stage before its activation, `[n, width]` each."""

    low: Tensor
    high: Tensor
    rounding: Tensor
    """How far float32 may put a value from the exact sum of its terms."""

    def own_rounding(self) -> Tensor:
        """What float64 may lose of a line over this range, for each unit of its slope.

        `rounding` covers that for the line in use, but not for terms that cancel on the way to it.
        """
        reach = torch.maximum(-self.low, self.high) + self.rounding * 2**24
        return (self.low.shape[1] + 64) * 2.0**-50 * reach


class Slopes(NamedTuple):
    """Of the lines below and above a stage's activation, `[n, width]` each."""

    below: Tensor
    above: Tensor


def stages_of(network: Network) -> list[Stage]:
    stages = []
    for layer in network.layers:
        exact = layer.weight.detach().double()
        bias = exact.new_zeros(len(exact)) if layer.bias is None else layer.bias.detach().double()
        rounding = LayerRounding(layer, operand_error(exact.device))
        stages.append(Stage(exact, bias, curve_of(layer.activation, layer.parameter), rounding))
    return stages


def sum_stage(weight: Tensor, terms: int) -> Stage:
    """`weight` `[1, width]` counts outputs that are among the `terms` of one sum."""
    rounding = LayerRounding(Layer(weight, None), terms=terms)
    return Stage(weight, weight.new_zeros(1), Identity(), rounding)


def rounding_of(stages: Sequence[Stage], ranges: Sequence[Range], box: Box) -> Tensor:
    """The allowance for the stage after those that have `ranges`, and for the activation before."""
    rounding = stages[len(ranges)].rounding
    if not ranges:
        return rounding.allowance(box.centre.abs() + box.radius)
    curve, (low, high, _) = stages[len(ranges) - 1].curve, ranges[-1]
    size = torch.maximum(curve(low).abs(), curve(high).abs())
    return rounding.allowance(size, curve.error(low, high))


def chunks(box: Box, stages: Sequence[Stage]) -> Iterator[Box]:
    widest = max(max(stage.weight.shape) for stage in stages) if stages else 1
    size = max(_CHUNK_ELEMENTS // (2 * widest**2), 1)
    return (box.select(slice(at, at + size)) for at in range(0, max(len(box.centre), 1), size))


def linear_ranges(stages: Sequence[Stage], box: Box) -> list[Range]:
    parts = zip(*(_ranges_of_chunk(stages, part) for part in chunks(box, stages)), strict=True)
    return [Range(*map(torch.cat, zip(*same, strict=True))) for same in parts]


def _ranges_of_chunk(stages: Sequence[Stage], box: Box) -> list[Range]:
    ranges: list[Range] = []
    for weight, bias, _, _ in stages:
        both = torch.cat([weight, -weight])
        high, negated = upper_limit(both, stages, ranges, box).chunk(2, 1)
        rounding = rounding_of(stages, ranges, box)
        ranges.append(Range(bias - negated - rounding, bias + high + rounding, rounding))
    return ranges


def first_slopes(stages: Sequence[Stage], ranges: Sequence[Range]) -> list[Slopes]:
    """The chord on the curve's hollow side, and the midpoint's tangent on the other."""
    slopes = []
    for (_, _, curve, _), (low, high, _) in zip(stages, ranges, strict=False):
        middle = (low + high) / 2
        chord, tangent = curve.chord(low, high), curve.slope(middle)
        convex = curve(middle) <= (curve(low) + curve(high)) / 2
        slopes.append(
            Slopes(torch.where(convex, tangent, chord), torch.where(convex, chord, tangent))
        )
    return slopes


def upper_limit(
    weights: Tensor,
    stages: Sequence[Stage],
    ranges: Sequence[Range],
    box: Box,
) -> Tensor:
    """`[n, k]`: the most of `weights` `[k, width]` or `[n, k, width]` times the activations of the
    last stage that has a range, or times the input if none has."""
    slopes = first_slopes(stages, ranges)
    total = box.centre.new_zeros(len(box.centre), weights.shape[-2])
    for depth in reversed(range(len(ranges))):
        (weight, bias, curve, _), (low, high, rounding), (below, above) = (
            stages[depth],
            ranges[depth],
            slopes[depth],
        )
        lower = curve.offsets(low, high, below)[0] + below * bias - below.abs() * rounding
        upper = curve.offsets(low, high, above)[1] + above * bias + above.abs() * rounding
        margin = (below.abs() + above.abs()) * ranges[depth].own_rounding()
        lower, upper = lower - margin, upper + margin
        rising = weights.clamp_min(0)
        total = total + _dot(weights, lower) + _dot(rising, upper - lower)
        weights = torch.addcmul(weights * below[:, None], rising, (above - below)[:, None]) @ weight
    return total + _dot(weights, box.centre) + _dot(weights.abs(), box.radius)


def _dot(weights: Tensor, values: Tensor) -> Tensor:
    return values @ weights.T if weights.ndim == 2 else (weights @ values[..., None])[..., 0]
