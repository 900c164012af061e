"""Each output between two affine functions of the attacker's variable."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.backends.dispatch import Backend
from advmimo.certify.linear import Box
from advmimo.certify.networks import Part, bounded_problem, relaxed_parts
from advmimo.certify.planes import Planes
from advmimo.graph.rounding import LARGEST
from advmimo.models.isolation import Model
from advmimo.objectives import SumAbove
from advmimo.threats.threat import Amount, Bounds, Threat, as_threat
from advmimo.threats.units import Norm


class AffineFunction(NamedTuple):
    """The function weights · v + offset, for each row and output, in float64.

    v is the attacker's variable as d flat numbers: the attacked input itself, and not its change,
    unless the threat has a variable of its own.
    """

    weights: Tensor
    """`[n, outputs, d]`: the slope of each output along each number of v."""
    offset: Tensor
    """`[n, outputs]`: the value where v is 0, in the outputs' unit."""

    def at(self, variable: Tensor) -> Tensor:
        """Returns the values `[..., n, outputs]` at the points `variable` `[..., n, d]`."""
        return (self.weights @ variable.double()[..., None])[..., 0] + self.offset


class AffineBounds(NamedTuple):
    """What `affine_bounds` proved: lower ≤ output ≤ upper, everywhere within the budget."""

    lower: AffineFunction
    """The function that is never above an output."""
    upper: AffineFunction
    """The function that is never below an output."""
    box: Box
    """Where they hold: within `box.radius` of `box.centre`, `[n, d]` each, and under L2 also within
    `box.ball`. That region holds the whole budget."""

    def interval(self) -> tuple[Tensor, Tensor]:
        """Returns the least and the most that each output can be, `[n, outputs]` each."""
        lower, upper, box = self
        return lower.offset - box.most(-lower.weights), upper.offset + box.most(upper.weights)


def affine_bounds(
    model: Model,
    x: Tensor,
    *,
    eps: Amount | None = None,
    bounds: Bounds | None = None,
    norm: Norm | None = None,
    threat: Threat | None = None,
    backend: Backend = "auto",
) -> AffineBounds:
    """Encloses each output between two affine functions of the attacker's variable.

    Use them to build a bound on a quantity of your own. They allow for the model's rounding.

    Args:
        model: A network or a `Joint`, as in `upper_bound`. All of a `Joint`'s networks meet the
            same variable.
        x: The clean inputs `[n, ...]`, real.
        eps: The budget in the units of x, unless the threat has one.
        bounds: `(low, high)`, the range that the attacked input stays in.
        norm: "linf" or "l2"; by default the threat's own, or else "linf".
        threat: An affine `Threat` that is not random, as in `upper_bound`.
        backend: "auto", "native" or "torch", as in `upper_bound`.

    Returns:
        The `lower` and `upper` functions. A row's outputs are flattened, and those of a `Joint` lie
        network after network. An output with no bound has weights of 0 and infinite offsets.

    Example:
        >>> import torch
        >>> from advmimo import certify
        >>> lines = certify.affine_bounds(torch.nn.ReLU(), torch.tensor([[0.5, 2.0]]), eps=0.1)
        >>> least, most = lines.interval()
        >>> least.float(), most.float()
        (tensor([[0.4000, 1.9000]]), tensor([[0.6000, 2.1000]]))
    """
    whole = as_threat(threat, eps, norm, bounds)
    region = bounded_problem(model, x, SumAbove(0.0), whole).region
    with torch.inference_mode(False), torch.no_grad():
        parts = relaxed_parts(model, region)
        found = [_of_part(part, backend) for part in parts]
        lower, upper = (_joined(side, 0) for side in zip(*found, strict=True))
    return AffineBounds(lower, upper, Box.joined([part.box for part in parts]))


def _of_part(part: Part, backend: Backend) -> tuple[AffineFunction, AffineFunction]:
    networks = []
    for (graph, box), shift in zip(part.networks, part.shifts, strict=True):
        each = torch.eye(math.prod(graph.shape()), dtype=torch.float64, device=shift.device)
        both, planes = torch.cat([each, -each]), Planes(graph, box, backend)
        pieces = [_above(piece, both, shift) for _, piece in planes.pieces(len(both))]
        (weights, negated), (offset, less) = (each.chunk(2, 1) for each in _joined(pieces, 0))
        networks.append((AffineFunction(-negated, -less), AffineFunction(weights, offset)))
    lower, upper = (_joined(side, 1) for side in zip(*networks, strict=True))
    return lower, upper


def _above(planes: Planes, functions: Tensor, shift: Tensor) -> AffineFunction:
    """Above each of the `functions` of the outputs."""
    (weights, offset), box = planes.above(functions), planes.box
    # The box holds the variable plus `shift`, and then features that are fixed.
    known = torch.cat([shift.expand(len(offset), -1), box.centre[:, len(shift) :]], 1)[..., None]
    rounding = (known.shape[1] + 2) * 2.0**-52 * (weights.abs() @ known.abs())
    offset = offset + (weights @ known + rounding)[..., 0]
    weights = weights[..., : len(shift)]
    is_bounded = offset.abs() + weights.abs().sum(2) < LARGEST
    return AffineFunction(
        weights.where(is_bounded[..., None], 0), offset.where(is_bounded, math.inf)
    )


def _joined(functions: Sequence[AffineFunction], axis: int) -> AffineFunction:
    return AffineFunction(*(torch.cat(same, axis) for same in zip(*functions, strict=True)))
