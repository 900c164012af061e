"""Each op as affine forms and activations. To give an op a bound, register a rule for it here."""

import math
from collections.abc import Callable
from functools import singledispatch
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array, eye_array, kron
from torch import Tensor

from advmimo.certify.lowering.building import Builder
from advmimo.certify.lowering.forms import Form, Numbers, Places, picking
from advmimo.certify.lowering.windows import filter_matrix, pooled_places
from advmimo.graph.ops import activations, arithmetic, layout, normalisation, pooling
from advmimo.graph.ops.activations import Activation, ReLU
from advmimo.graph.ops.base import Op, Shape, Unsupported
from advmimo.graph.ops.convolution import Convolution, TransposedConvolution
from advmimo.graph.ops.dense import Linear
from advmimo.graph.rounding import ROUNDOFF, SOFTMAX_ROUNDINGS, operand_error

# Limits of up to this size lose little where they are added and taken off again.
_NEAR_LIMIT = 64.0


class Site(NamedTuple):
    """Where an op stands: the shapes of its inputs' rows and of its result's."""

    builder: Builder
    rows: list[Shape]
    result: Shape

    def each(self, values: Tensor | float) -> Numbers:
        """A constant, for each number of the result."""
        values = torch.as_tensor(values, dtype=torch.float64).detach().cpu()
        return values.expand(1, *self.result).flatten().numpy()

    def by_channel(self, values: Tensor) -> Numbers:
        return self.each(values.view(-1, *[1] * (len(self.result) - 1)))

    def broadcast(self, *forms: Form) -> list[Form]:
        return [
            _moved(self, form, np.broadcast_to(np.arange(form.width).reshape(row), self.result))
            for form, row in zip(forms, self.rows, strict=True)
        ]


@singledispatch
def lowered(op: Op, site: Site, *inputs: Form) -> Form:
    """The form of the op's result, flat."""
    raise NotImplementedError


def has_rule(op: Op) -> bool:
    return lowered.dispatch(type(op)) is not lowered.dispatch(Op)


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
    return _moved(site, Form.stacked(inputs), op.forward(*numbered).long().numpy() - 1, fill)


def _moved(site: Site, form: Form, places: Places, fill: float = 0.0) -> Form:
    if np.array_equal(places.ravel(), np.arange(form.width)):
        return form
    is_repeated = np.count_nonzero(places >= 0) > 2 * form.width
    return (site.builder.lightened(form) if is_repeated else form).taken(places, fill)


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
def _largest(
    op: pooling.MaxPool | pooling.AdaptiveMaxPool | pooling.Max, site: Site, x: Form
) -> Form:
    """A tournament of pairs. Padding is replaced by another number of its window."""
    places = pooled_places(op, site.rows[0], site.result)
    places = np.where((places >= 0) & (x.constant[places] != -math.inf), places, -1)
    places = np.where(places >= 0, places, places.max(1, keepdims=True)).T
    x = site.builder.lightened(x).taken(places, -math.inf)
    count, width = places.shape
    while count > 1:
        pairs = count // 2 * width
        first, second, odd = map(x.taken, np.split(np.arange(x.width), [pairs, 2 * pairs]))
        x, count = Form.stacked([_larger(site, first, second), odd]), count - count // 2
    return x


def _larger(site: Site, first: Form, second: Form, sign: int = 1) -> Form:
    """max(a, b) = b + relu(a - b), or with a `sign` of -1, min(a, b) = b - relu(b - a)."""
    lead = first.plus_exactly(second, -1) if sign > 0 else second.plus_exactly(first, -1)
    return second.plus_exactly(site.builder.activated(lead, ReLU()), sign)


@lowered.register
def _extreme(op: arithmetic.Maximum | arithmetic.Minimum, site: Site, *inputs: Form) -> Form:
    first, second = site.broadcast(*map(site.builder.lightened, inputs))
    return _larger(site, first, second, 1 if isinstance(op, arithmetic.Maximum) else -1)


@lowered.register
def _added(op: arithmetic.Add | arithmetic.Subtract, site: Site, *inputs: Form) -> Form:
    first, second = site.broadcast(*inputs)
    return first.plus(second, 1 if isinstance(op, arithmetic.Add) else -1)


@lowered.register
def _multiplied(op: arithmetic.Multiply | arithmetic.Divide, site: Site, a: Form, b: Form) -> Form:
    if isinstance(op, arithmetic.Divide):
        b = site.builder.activated(b, activations.Reciprocal())
    if a is b:
        return site.builder.activated(a, activations.Square())
    return _times(site.builder, *site.broadcast(*map(site.builder.lightened, (a, b))))


def _times(builder: Builder, a: Form, b: Form) -> Form:
    """4 a b = (a + b)² - (a - b)². Those terms' sizes are at least the product's.

    The squares' slack is that of the larger factor, so the two are first brought to one size.
    """
    balance = 2.0 ** round(math.log2(builder.usual_size(b) / builder.usual_size(a)) / 2)
    a, b = a.scaled(balance, 0), b.scaled(1 / balance, 0)
    both = Form.stacked([a.plus_exactly(b), a.plus_exactly(b, -1)])
    squares = builder.activated(both, activations.Square())
    plus, minus = map(squares.taken, np.arange(squares.width).reshape(2, -1))
    return plus.plus(minus, -1).scaled(0.25, 1)


@lowered.register
def _standardised(
    op: normalisation.LayerNorm | normalisation.GroupNorm, site: Site, x: Form
) -> Form:
    """Two passes, Welford's updates and E[x²] - E[x]² each get the mean of n numbers to within
    2n + 8 roundings of E|x|, and their variance to within 8 (n + 2) roundings of E[x²]."""
    builder, x = site.builder, site.builder.lightened(x)
    if isinstance(op, normalisation.LayerNorm):
        count, spread = math.prod(op.normalized_shape), site.each
    else:
        count, spread = x.width // op.num_groups, site.by_channel
    places = np.arange(x.width)
    average, groups = picking(places.reshape(-1, count), x.width, 1 / count), places // count
    mean = builder.activated(x.mapped(average, 2 * count + 8), activations.Identity())
    centred = x.plus_exactly(mean.taken(groups), -1)
    squares = builder.activated(Form.stacked([centred, mean]), activations.Square())
    of_centred, of_mean = map(squares.taken, np.split(np.arange(squares.width), [x.width]))
    # The mean's square cancels, and stays among the terms' sizes.
    variance = of_centred.mapped(average, 0).plus_exactly(of_mean).plus_exactly(of_mean, -1)
    deviation = builder.activated(variance.shifted(op.eps, 8 * (count + 2)), activations.Sqrt())
    gain = builder.activated(deviation, activations.Reciprocal())
    # torch may scale x and the mean apart, with the weight in the scale.
    x = _times(builder, centred.scaled(1.0, 8), gain.taken(groups))
    x = x if op.weight is None else x.scaled(spread(op.weight))
    return x if op.bias is None else x.shifted(spread(op.bias))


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


class RootOfSum(activations.Sqrt):
    """√max(x, 0), for a sum that no rounding makes negative, though its interval may be."""

    def forward(self, x: Tensor) -> Tensor:
        return x.clamp_min(0).sqrt()

    def has_bound(self, low: Tensor, high: Tensor) -> Tensor:
        return low <= high


@lowered.register
def _activated(op: Activation, site: Site, x: Form) -> Form:
    if isinstance(op, activations.Sqrt) and site.builder.is_never_negative(x):
        op = RootOfSum()
    return x if isinstance(op, activations.Identity) else site.builder.activated(x, op)


@lowered.register
def _rectified(op: activations.PReLU, site: Site, x: Form) -> Form:
    slopes = site.each(op.slopes(len(site.result)))
    if (slopes == slopes[0]).all():
        return site.builder.activated(x, activations.LeakyReLU(float(slopes[0])))
    x = site.builder.lightened(x)
    return x.scaled(slopes, 2).plus_exactly(site.builder.activated(x, ReLU()).scaled(1 - slopes, 0))


@lowered.register
def _clamped(op: activations.Clamp, site: Site, x: Form) -> Form:
    """The limits count as rounded once, as Python's numbers are."""
    low, high, builder = op.low, op.high, site.builder
    if max(-low, high) <= _NEAR_LIMIT and high - low >= 1 / _NEAR_LIMIT:
        place = x.shifted(-(low + high) / 2, 1).scaled(1 / (high - low), 0)
        share = builder.activated(place, activations.HardSigmoid(1.0))
        return share.scaled(high - low, 0).shifted(low, 2)
    for limit, sign in ((low, 1), (high, -1)):
        if math.isfinite(limit):
            edge = Form.of_constant(site.each(limit))._replace(roundings=1)
            # A far limit, which may be there only to stop an overflow, stays within the ReLU.
            pair = (edge, builder.lightened(x)) if sign * limit < -_NEAR_LIMIT else (x, edge)
            x = _larger(site, *pair, sign)
    return x


@lowered.register
def _shares(op: normalisation.Exponentiating, site: Site, x: Form) -> Form:
    """A share is 1 / Σⱼ exp(xⱼ - xᵢ), in which whatever the inputs have in common cancels."""
    x, builder, count = site.builder.lightened(x), site.builder, site.result[op.axis]
    places = np.arange(x.width).reshape(site.result)
    turns = range(1, count) or [0]
    rivals = np.stack([np.roll(places, turn, op.axis).ravel() for turn in turns], 1)
    leads = x.taken(rivals).plus_exactly(x.taken(places.repeat(len(turns))), -1)
    ratios = builder.activated(leads, activations.Exp())
    each = picking(np.arange(ratios.width).reshape(x.width, -1), ratios.width, count > 1)
    total = ratios.mapped(each, 0).shifted(1.0, 0)
    if isinstance(op, normalisation.Softmax):
        result = builder.activated(total, activations.Reciprocal())
    else:
        result = builder.activated(total, activations.Log()).scaled(-1.0, 0)
        # The largest input may be added and taken off, and is within |xᵢ| + |result| of 0.
        result = result.plus_exactly(x).plus_exactly(x, -1)
    # The model's own way errs by a share of 1, and not of the result alone.
    return result.shifted(1.0, 0).shifted(-1.0, count + SOFTMAX_ROUNDINGS)


def _numbers(tensor: Tensor) -> Numbers:
    return tensor.detach().cpu().double().numpy()
