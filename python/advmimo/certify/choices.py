"""Which outputs can be the largest, with the region halved where few numbers move."""

import math

import torch
from torch import Tensor

from advmimo.certify.goals import Goal
from advmimo.certify.linear import Box, nodes_of
from advmimo.certify.planes import Planes, outputs_at
from advmimo.certify.refinement import Cases, has_centre_inside, is_worth_halving, refined
from advmimo.graph.ops.activations import Identity

_CASES_AT_ONCE = 512


def choices_within(planes: Planes, seconds: float) -> Tensor:
    """Bool `[n, outputs]`. A case is left once each of its choices is made somewhere in its row.

    Outputs of several axes make a choice along the last, for each place on the others.
    """
    lengths = [length for length in planes.graph.shape() if length > 1]
    if len(lengths) > 1:
        low, high = (
            torch.unflatten(side, 1, (-1, lengths[-1])) for side in planes.output_interval()
        )
        return ~(high < low.amax(2, keepdim=True)).flatten(1)
    possible = _possible_largest(planes)
    if seconds <= 0 or not is_worth_halving(planes.box):
        return possible
    made = torch.zeros_like(possible)

    def try_centres(rows: Tensor, box: Box) -> None:
        inside = has_centre_inside(box)
        made[rows[inside], outputs_at(planes.graph, box.centre[inside]).argmax(1)] = True

    def ruled_out(rows: Tensor, box: Box) -> Tensor:
        try_centres(rows, box)
        return (~_possible_largest(planes.over(box))).float()

    def need(cases: Cases) -> Tensor:
        """The widest go first."""
        has_doubt = (cases.floors.eq(0) & ~made[cases.rows]).any(1)
        return has_doubt * cases.box.radius.sum(1) / planes.box.radius.sum(1)[cases.rows]

    try_centres(torch.arange(len(made), device=made.device), planes.box)
    return refined(planes.box, (~possible).float(), ruled_out, need, seconds, _CASES_AT_ONCE) == 0


def _possible_largest(planes: Planes) -> Tensor:
    """`[n, outputs]`. An output is ruled out if it is surely below one that is likely to lead."""
    outputs = math.prod(planes.graph.shape())
    return torch.cat([_of_piece(piece) for _, piece in planes.pieces(outputs)])


def _of_piece(planes: Planes) -> Tensor:
    low, high = planes.output_interval()
    possible = ~(high < low.amax(1, keepdim=True))
    if not isinstance(nodes_of(planes.graph)[-1][0].activation, Identity):
        return possible
    each = torch.eye(low.shape[1], dtype=torch.float64, device=low.device)
    leader = outputs_at(planes.graph, planes.box.centre).argmax(1, keepdim=True)
    # The comparison itself rounds nothing.
    return possible & ~(planes.limits(Goal(each - each[leader], roundings=0)) < 0)
