"""An affine map as a first node, before a network's own."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from scipy.sparse import csr_array, eye_array, hstack
from torch import Tensor

from advmimo.certify.fronts.following import Dependence, Follower
from advmimo.certify.fronts.recording import Seen, recorded
from advmimo.certify.linear import Box
from advmimo.certify.lowering.building import MOST_FILL
from advmimo.certify.lowering.node import AffineMap
from advmimo.certify.matrices import as_scipy, as_torch
from advmimo.graph.core import Graph, Node
from advmimo.graph.ops.activations import Identity
from advmimo.graph.ops.base import Unsupported
from advmimo.graph.rounding import ROUNDOFF, SMALLEST, RoundingModel
from advmimo.threats.region import Region

MOST_SLOPES = 2**24
"""Of one row's map; and of all rows' together where they differ, leaving out those of 0."""
_SLOPES_AT_ONCE = 2**20
# Below this share of the largest, a slope is float64's noise, as a Fourier transform leaves it.
_NOISE = 2.0**-44


class Front(NamedTuple):
    """For some rows: input = matrix · variable + offset ± error."""

    rows: slice
    matrix: csr_array
    """`[inputs, d]`."""
    offset: Tensor
    """Float64 `[rows, inputs]`."""
    error: Tensor
    """`[inputs]`."""
    is_identity: bool = False

    def before(self, graph: Graph) -> Graph:
        """`graph` behind this map. It reads the variable, and then `offset`."""
        (width, variables), device = self.matrix.shape, self.offset.device
        matrix = hstack([self.matrix, eye_array(width)], "csr")
        # A rounding for the cast to the model's precision, and one for the bounds' own float64.
        errors = RoundingModel(
            shares=[as_torch(2 * ROUNDOFF * abs(matrix), device, MOST_FILL)],
            constant=(1 + 2 * ROUNDOFF) * self.error.nan_to_num(0, 0),
            underflow=torch.full_like(self.error, SMALLEST),
            bulk_weights=[torch.from_numpy(abs(matrix).sum(0)).to(device)],
            bulk_constant=1 + float(self.error.sum().nan_to_num(math.inf, math.inf)),
        )
        weights = [as_torch(matrix, device, MOST_FILL)]
        first = Node(AffineMap(weights, 0 * errors.constant, Identity(), errors), (0,), (width,))
        rest = (replace(node, inputs=tuple(at + 1 for at in node.inputs)) for node in graph.nodes)
        return Graph((variables + width,), [first, *rest])


def fronts(region: Region, moves: Box, width: int) -> list[Front]:
    """Rows that follow each other and have one matrix share a front.

    `moves` has the variable less the region's centre; a row of the input has `width` numbers.
    """
    count, variables = region.centre.shape
    if variables * width > MOST_SLOPES:
        raise Unsupported(
            f"it maps {variables:,} numbers to {width:,}, and the limit of their product is "
            f"{MOST_SLOPES:,}"
        )
    if not count:
        blank = moves.centre.new_zeros(1, width)
        return [Front(slice(0, 0), csr_array((width, variables)), blank[:0], blank[0])]
    runs: list[list[Front]] = []
    slopes, size = 0, max(_SLOPES_AT_ONCE // (variables * width), 1)
    for rows in (slice(at, min(at + size, count)) for at in range(0, count, size)):
        for front in _traced(region.select(rows), moves.select(rows), rows.start):
            if runs and not (front.matrix != runs[-1][0].matrix).nnz:
                runs[-1].append(front._replace(matrix=runs[-1][0].matrix))
                continue
            runs.append([front])
            if (slopes := slopes + front.matrix.nnz) > MOST_SLOPES:
                raise Unsupported(
                    f"its rows' maps have over {MOST_SLOPES:,} slopes in all; take at most "
                    f"{front.rows.start:,} rows at a time"
                )
    return list(map(_joined, runs))


def _joined(run: list[Front]) -> Front:
    rows, matrices, offsets, errors, are_identities = zip(*run, strict=True)
    whole = slice(rows[0].start, rows[-1].stop)
    error = torch.stack(errors).amax(0)
    return Front(whole, matrices[0], torch.cat(offsets), error, all(are_identities))


def _traced(region: Region, moves: Box, first_row: int) -> Iterator[Front]:
    assert region.to_inputs is not None
    variable, reach = region.variable(region.centre.clone()), moves.centre.abs() + moves.radius
    start = _of_variable(variable)

    def spread(slopes: Tensor) -> Tensor:
        sizes = slopes.abs().movedim(0, -1)
        most = sizes @ reach.amax(0)
        if moves.ball is None:
            return most
        return most.minimum((sizes.square() @ moves.ball.radius.amax(0).square()).sqrt())

    follower = Follower(Seen.of(variable), start, spread)
    calls, result = recorded(region.to_inputs.__call__, variable)
    for call in calls:
        follower.follow(call)
    unmoved = (each.new_zeros(len(each), *result.view.shape) for each in start)
    slopes, bounds = (each.flatten(2) for each in follower.dependence(result) or unmoved)
    if bounds[1:][start.bounds[1:].flatten(2)[..., 0] == 0].any():
        raise Unsupported("a row's input depends on the variable of another row")
    matrices, values = slopes.permute(1, 2, 0), result.value.flatten(1).double()
    if not (matrices.isfinite().all() and values.isfinite().all()):
        raise Unsupported("it gives NaN or infinity")
    is_noise = matrices.abs() < _NOISE * matrices.abs().amax((1, 2), keepdim=True)
    errors = bounds[0] + ((matrices.abs() * is_noise) @ reach[..., None])[..., 0]
    matrices = matrices * ~is_noise
    _check_at_a_point(region, moves, matrices, values, errors)
    centre = region.centre.double()[..., None]
    offsets, each = values - (matrices @ centre)[..., 0], start.slopes.flatten(2).permute(1, 2, 0)
    is_identity = torch.equal(matrices, each) and not (offsets.any() or errors.any())
    # The model may round its input; the rest of that rounding grows with the variable.
    errors = errors + 2 * ROUNDOFF * (values.abs() + (matrices.abs() @ centre.abs())[..., 0])
    for row, (matrix, offset, error) in enumerate(zip(matrices, offsets, errors, strict=True)):
        rows = slice(first_row + row, first_row + row + 1)
        yield Front(rows, as_scipy(matrix), offset[None], error, is_identity)


def _of_variable(variable: Tensor) -> Dependence:
    """A row has one of two marks for each bit of its number, which shows where rows mix."""
    count, features, device = len(variable), variable[0].numel(), variable.device
    each = torch.eye(features, dtype=torch.float64, device=device)[:, None].expand(-1, count, -1)
    places = torch.arange(count.bit_length(), device=device)
    bits = torch.arange(count, device=device) >> places[:, None] & 1
    bounds = torch.cat([0 * bits[:1], bits, 1 - bits]).double()[..., None].expand(-1, -1, features)
    return Dependence(each.reshape(-1, *variable.shape), bounds.reshape(-1, *variable.shape))


def _check_at_a_point(
    region: Region, moves: Box, matrices: Tensor, start: Tensor, errors: Tensor
) -> None:
    """No proof rests on this. It shows what a trace cannot see, such as noise from NumPy."""
    share = 0.5 if moves.ball is None else 0.5 / math.sqrt(region.centre.shape[1])
    points = (region.centre + share * (moves.centre + moves.radius)).to(region.centre.dtype)
    move = (points.double() - region.centre)[..., None]
    off = region.inputs(points).flatten(1) - start - (matrices @ move)[..., 0]
    noise = _NOISE * (start.abs() + (matrices.abs() @ move.abs())[..., 0])
    if (off.abs() > errors + noise).any():
        raise Unsupported("it is random, has state, or computes outside torch")
