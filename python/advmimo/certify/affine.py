"""Each output between two affine functions of the attacker's variable."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.certify.linear import Box, Crown, chunks
from advmimo.certify.networks import Part, bounded_problem, relaxed_parts
from advmimo.graph.core import Graph
from advmimo.graph.rounding import LARGEST
from advmimo.models.isolation import Model
from advmimo.objectives import SumAbove
from advmimo.threats.threat import Amount, Bounds, Threat, as_threat


class AffineFunction(NamedTuple):
    """weights · v + offset for each row and output, of the flat variable v; float64."""

    weights: Tensor
    """`[n, outputs, d]`."""
    offset: Tensor
    """`[n, outputs]`."""

    def at(self, variable: Tensor) -> Tensor:
        """`[..., n, outputs]`, for points `[..., n, d]`."""
        return (self.weights @ variable.double()[..., None])[..., 0] + self.offset


class AffineBounds(NamedTuple):
    """lower ≤ output ≤ upper wherever the variable is in `box`, which holds the whole budget."""

    lower: AffineFunction
    upper: AffineFunction
    box: Box

    def interval(self) -> tuple[Tensor, Tensor]:
        """The least and the most of each output, `[n, outputs]` each."""
        lower, upper, box = self
        return lower.offset - box.most(-lower.weights), upper.offset + box.most(upper.weights)


def affine_bounds(
    model: Model,
    x: Tensor,
    *,
    eps: Amount | None = None,
    bounds: Bounds | None = None,
    threat: Threat | None = None,
) -> AffineBounds:
    """Affine functions of the attacker's variable below and above each output, rounding included.

    The arguments are those of `upper_bound`. A row's outputs are flattened, and those of a `Joint`
    lie network after network; all of its networks meet the same variable. An output with no bound
    has weights of 0 and infinite offsets.
    """
    region = bounded_problem(model, x, SumAbove(0.0), as_threat(threat, eps, bounds=bounds)).region
    with torch.inference_mode(False), torch.no_grad():
        parts = relaxed_parts(model, region)
        lower, upper = (_joined(side, 0) for side in zip(*map(_of_part, parts), strict=True))
    return AffineBounds(lower, upper, Box.joined([part.box for part in parts]))


def _of_part(part: Part) -> tuple[AffineFunction, AffineFunction]:
    networks = []
    for (graph, box), shift in zip(part.networks, part.shifts, strict=True):
        pieces = [_above_both_signs(graph, chunk, shift) for chunk in chunks(graph, box)]
        (weights, negated), (offset, less) = (each.chunk(2, 1) for each in _joined(pieces, 0))
        networks.append((AffineFunction(-negated, -less), AffineFunction(weights, offset)))
    lower, upper = (_joined(side, 1) for side in zip(*networks, strict=True))
    return lower, upper


def _above_both_signs(graph: Graph, box: Box, shift: Tensor) -> AffineFunction:
    """Above each output, and then above each one's negative."""
    each = torch.eye(math.prod(graph.shape()), dtype=torch.float64, device=shift.device)
    weights, offset = Crown(graph, box).above(torch.cat([each, -each]))
    # The box holds the variable plus `shift`, and then features that are fixed.
    known = torch.cat([shift.expand(len(offset), -1), box.centre[:, len(shift) :]], 1)[..., None]
    rounding = (known.shape[1] + 2) * 2.0**-52 * (weights.abs() @ known.abs())
    offset = offset + (weights @ known + rounding)[..., 0]
    weights = weights[..., : len(shift)]
    is_bounded = offset.abs() + weights.abs().sum(2) < LARGEST
    return AffineFunction(
        weights.where(is_bounded[..., None], 0), offset.where(is_bounded, math.inf)
    )


def _joined(
    functions: tuple[AffineFunction, ...] | list[AffineFunction], axis: int
) -> AffineFunction:
    return AffineFunction(*(torch.cat(same, axis) for same in zip(*functions, strict=True)))
