"""Ops that bend: each as activations, between affine forms."""

import math

import numpy as np
from torch import Tensor

from advmimo.certify.lowering.building import Builder
from advmimo.certify.lowering.forms import Form, picking
from advmimo.certify.lowering.sites import Site, lowered
from advmimo.certify.lowering.windows import pooled_places
from advmimo.graph.ops import activations, arithmetic, normalisation, pooling
from advmimo.graph.ops.activations import Activation, ReLU
from advmimo.graph.rounding import SOFTMAX_ROUNDINGS

# Limits of up to this size lose little where they are added and taken off again.
_NEAR_LIMIT = 64.0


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
        count = math.prod(op.normalized_shape)
    else:
        count = x.width // op.num_groups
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
    spread = site.each if isinstance(op, normalisation.LayerNorm) else site.by_channel
    x = x if op.weight is None else x.scaled(spread(op.weight))
    return x if op.bias is None else x.shifted(spread(op.bias))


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
