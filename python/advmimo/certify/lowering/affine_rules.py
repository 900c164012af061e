"""Ops that are affine, and so only change a form."""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse import csr_array, eye_array, kron
from torch import Tensor

from advmimo.certify.lowering.forms import Form, Numbers, picking
from advmimo.certify.lowering.sites import Site, lowered, moved
from advmimo.certify.lowering.windows import filter_matrix, pooled_places
from advmimo.graph.ops import arithmetic, layout, normalisation, pooling
from advmimo.graph.ops.base import Op, Unsupported
from advmimo.graph.ops.convolution import Convolution, TransposedConvolution
from advmimo.graph.ops.dense import Linear
from advmimo.graph.rounding import ROUNDOFF, operand_error


@lowered.register
def _rearranged(op: layout.Rearrangement, site: Site, *inputs: Form) -> Form:
    """The op itself is asked where each number goes. Only padding brings in another."""
    ends = np.cumsum([form.width for form in inputs])
    numbered = [
        torch.arange(end - form.width + 1, end + 1, dtype=torch.float64).view(1, *row)
        for end, form, row in zip(ends.tolist(), inputs, site.rows, strict=True)
    ]
    fill = 0.0
    if isinstance(op, layout.Pad):
        fill, op = op.value, layout.Pad(op.sides, op.mode)
    if not math.isfinite(fill):
        inputs = (site.builder.lightened(inputs[0]),)
    return moved(site, Form.stacked(inputs), op.forward(*numbered).long().numpy() - 1, fill)


@lowered.register
def _linear(op: Linear, site: Site, x: Form) -> Form:
    matrix = csr_array(_numbers(op.weight))
    if (count := math.prod(site.result[:-1])) > 1:
        matrix = kron(eye_array(count), matrix, "csr")
    product = _product(site, matrix, x, operand_error(site.builder.device))
    return product if op.bias is None else product.shifted(site.each(op.bias), 1)


@lowered.register
def _filtered(op: Convolution | TransposedConvolution, site: Site, x: Form) -> Form:
    row, x = site.rows[0], site.builder.lightened(x)
    if isinstance(op, Convolution):
        row = op.pad.output_shape(row)
        x = lowered(op.pad, site._replace(result=row), x)
    matrix = filter_matrix(op, _numbers(op.weight), row, site.result)
    device = site.builder.device
    product = _product(site, matrix, x, max(operand_error(device), operand_error(device, "conv")))
    return product if op.bias is None else product.shifted(site.by_channel(op.bias), 1)


def _product(site: Site, matrix: csr_array, x: Form, operand_error: float = 0.0) -> Form:
    roundings = int(np.diff(matrix.indptr).max()) + 1
    if operand_error:
        # The hardware for short operands also truncates its sums, where float32 rounds them.
        roundings = 2 * (roundings + 1) + math.ceil(2 * operand_error / ROUNDOFF)
    return site.builder.lightened(x).mapped(matrix, roundings)


@lowered.register
def _averaged(
    op: pooling.AvgPool | pooling.AdaptiveAvgPool | pooling.Mean | pooling.Sum, site: Site, x: Form
) -> Form:
    places = pooled_places(op, site.rows[0], site.result)
    # Whether padding counts in the divisor is the op's to say.
    of_ones = op.forward(torch.ones(1, *site.rows[0], dtype=torch.float64)).flatten().numpy()
    weights = of_ones / np.maximum((places >= 0).sum(1), 1)
    total = _product(site, picking(places, x.width, weights[:, None]), x)
    # torch may divide by each side of the window in turn, or multiply by its reciprocal.
    return total._replace(roundings=total.roundings + 4)


@lowered.register
def _added(op: arithmetic.Add | arithmetic.Subtract, site: Site, *inputs: Form) -> Form:
    first, second = site.broadcast(*inputs)
    return first.plus(second, 1 if isinstance(op, arithmetic.Add) else -1)


@lowered.register
def _constant(op: arithmetic.Constant, site: Site, x: Form) -> Form:
    return Form.of_constant(site.each(op.value))._replace(roundings=1)


_WITH_CONSTANT: dict[type[Op], Callable[[Form, Numbers], Form]] = {
    arithmetic.AddConstant: Form.shifted,
    arithmetic.SubtractConstant: lambda x, other: x.shifted(-other),
    arithmetic.MultiplyByConstant: Form.scaled,
    arithmetic.DivideByConstant: lambda x, other: x.scaled(1 / other),
}


@lowered.register
def _with_constant(op: arithmetic.WithConstant, site: Site, x: Form) -> Form:
    return _WITH_CONSTANT[type(op)](x, site.each(op.other))


@lowered.register
def _affine(op: arithmetic.Affine, site: Site, x: Form) -> Form:
    centre, scale, shift = map(site.each, (op.centre, op.scale, op.shift))
    return x.shifted(-centre).scaled(scale).shifted(shift)


@lowered.register
def _batch_normalised(op: normalisation.BatchNorm, site: Site, x: Form) -> Form:
    if op.running_mean is None or op.running_var is None:
        raise Unsupported("its BatchNorm takes statistics from the batch")
    x = x.shifted(-site.by_channel(op.running_mean))
    x = x.scaled((site.by_channel(op.running_var) + op.eps) ** -0.5, 8)
    x = x if op.weight is None else x.scaled(site.by_channel(op.weight))
    return x if op.bias is None else x.shifted(site.by_channel(op.bias))


def _numbers(tensor: Tensor) -> Numbers:
    return tensor.detach().cpu().double().numpy()
