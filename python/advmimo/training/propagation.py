"""The differentiable bound: an `Enclosure` of the input, taken through a graph op by op.

Each op's weights are the model's own tensors, so the result has a gradient in them. The zonotope
is that of Singh et al. (DeepZ, 2018), and the intervals those of Gowal et al. (IBP, 2018).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, singledispatchmethod

import torch
from torch import Tensor
from torch.nn import functional as F

from advmimo.graph.core import Graph
from advmimo.graph.ops import arithmetic, layout, pooling
from advmimo.graph.ops.activations import Activation, Clamp, Identity, Log, PReLU, Reciprocal, Sqrt
from advmimo.graph.ops.base import Op, Unsupported
from advmimo.graph.ops.convolution import Filters
from advmimo.graph.ops.dense import Linear
from advmimo.graph.ops.normalisation import BatchNorm
from advmimo.graph.ops.resampling import Resampling
from advmimo.training.enclosure import Enclosure, root

# Of an interval's size. Below it, float32's chord is mostly rounding.
_NARROW = 1e-4
# Under intervals, a last dense layer up to this size takes each input's error as a generator.
_MOST_LAST_WEIGHTS = 2**15
# Writing a number of a generator, and its gradient, takes as long as so many multiply-adds.
_WORK_OF_A_NUMBER = 24

Elementwise = Callable[[Tensor], Tensor]


def enclose(graph: Graph, x: Enclosure, *, zonotope: bool, in_training: bool = False) -> Enclosure:
    """Holds the graph's outputs for every input in `x`; or raises `Unsupported`, naming the op.

    Args:
        graph: As it is read, not folded.
        x: Around `[n, *graph.input_shape]`.
        zonotope: Keeps the values linear in the input, and in the error of each relaxation.
            Otherwise they are intervals from the first activation to the last dense layer.
        in_training: Batch statistics follow the weights, and the gradient takes that into account.
    """
    values, rules = [x], _Rules(zonotope, in_training, x.count)
    dense = [node for node in graph.nodes if isinstance(node.op, Linear)]
    for node in graph.nodes:
        rules.is_last_dense = bool(dense) and node is dense[-1]
        values.append(rules.through(node.op, *(values[at] for at in node.inputs)))
    return values[-1]


def zonotope_work(graph: Graph, generators: int) -> int:
    """About the multiply-adds of one row's zonotope, from so many generators of the input."""
    total = 0
    for node in graph.nodes:
        op, size = node.op, math.prod(node.shape)
        taps = op.weight[0].numel() if isinstance(op, Linear | Filters) else 0
        total += generators * size * (taps + _WORK_OF_A_NUMBER * (not isinstance(op, layout.View)))
        generators += taps if isinstance(op, Linear) and node is not graph.nodes[0] else 0
    return total


class _Rules:
    def __init__(self, zonotope: bool, in_training: bool, count: int) -> None:
        self._zonotope, self._in_training = zonotope, in_training
        self._count = count
        """Of the ξ so far, in all branches."""
        self.is_last_dense = False

    @singledispatchmethod
    def through(self, op: Op, *inputs: Enclosure) -> Enclosure:
        raise Unsupported(f"there is no bound to train against for its {op.name} layer")

    @through.register
    def _copy(self, op: Identity | layout.Dropout, x: Enclosure) -> Enclosure:
        return x

    @through.register
    def _dense(self, op: Linear, x: Enclosure) -> Enclosure:
        is_exact = self.is_last_dense and op.weight.numel() <= _MOST_LAST_WEIGHTS
        if x.radius is None or x.is_round or x.centre.ndim > 2 or not (self._zonotope or is_exact):
            return self._weighted(op, x)
        # Each input's own error becomes a generator, and can then cancel in later layers.
        y = x.moved(op.forward(x.centre), partial(F.linear, weight=op.weight))
        each = x.radius[:, :, None] * op.weight.T
        each = torch.cat([y.padded(self._count), each], 1) if self._count else each
        self._count = each.shape[1]
        return replace(y, generators=each, radius=None)

    @through.register
    def _filters(self, op: Filters, x: Enclosure) -> Enclosure:
        # Any other padding repeats numbers, which a ball does not allow for.
        is_round = x.is_round and getattr(op, "padding_mode", "zeros") == "zeros"
        return self._weighted(op, replace(x, is_round=is_round))

    def _weighted(self, op: Linear | Filters, x: Enclosure) -> Enclosure:
        def times(weight: Tensor, values: Tensor) -> Tensor:
            return replace(op, weight=weight, bias=None).forward(values)

        radius = x.radius
        if radius is not None and x.is_round:
            radius = root(times(op.weight.square(), radius.square()))
        elif radius is not None:
            radius = times(op.weight.abs(), radius)
        y = x.moved(op.forward(x.centre), partial(times, op.weight))
        return replace(y, radius=radius, is_round=False)

    @through.register
    def _averaged(
        self,
        op: layout.Rearrangement
        | Resampling
        | pooling.AvgPool
        | pooling.AdaptiveAvgPool
        | pooling.Mean
        | pooling.Sum,
        x: Enclosure,
    ) -> Enclosure:
        """No weight of these is negative, so a radius goes through them as any value does."""
        if getattr(op, "mode", None) == "bicubic":
            raise Unsupported("there is no bound to train against for its bicubic interpolation")
        linear = (replace(op, value=0.0) if isinstance(op, layout.Pad) else op).forward
        radius = None if x.radius is None else linear(x.radius)
        is_round = x.is_round and isinstance(op, layout.View)
        return replace(x.moved(op.forward(x.centre), linear), radius=radius, is_round=is_round)

    @through.register
    def _joined(
        self, op: layout.Concatenate | arithmetic.Add | arithmetic.Subtract, *inputs: Enclosure
    ) -> Enclosure:
        centre, each = op.forward(*(x.centre for x in inputs)), None
        if count := max(x.count for x in inputs):
            each = op.forward(*(x.padded(count).flatten(0, 1) for x in inputs))
            each = each.unflatten(0, (len(centre), count))
        radii = [torch.zeros_like(x.centre) if x.radius is None else x.radius for x in inputs]
        radius = (op if isinstance(op, layout.Concatenate) else arithmetic.Add()).forward(*radii)
        has_radius = any(x.radius is not None for x in inputs)
        ball = max(x.round_generators for x in inputs)
        return Enclosure(centre, each, radius if has_radius else None, ball)

    @through.register
    def _constant(self, op: arithmetic.Constant, x: Enclosure) -> Enclosure:
        return Enclosure(op.forward(x.centre))

    @through.register
    def _shifted(
        self, op: arithmetic.AddConstant | arithmetic.SubtractConstant, x: Enclosure
    ) -> Enclosure:
        return replace(x, centre=op.forward(x.centre))

    @through.register
    def _times(
        self, op: arithmetic.MultiplyByConstant | arithmetic.DivideByConstant, x: Enclosure
    ) -> Enclosure:
        return _scaled(x, op.forward(x.centre), op.forward)

    @through.register
    def _affine(self, op: arithmetic.Affine, x: Enclosure) -> Enclosure:
        return _scaled(x, op.forward(x.centre), lambda values: values * op.scale)

    @through.register
    def _normalised(self, op: BatchNorm, x: Enclosure) -> Enclosure:
        if op.running_mean is None or op.running_var is None:
            raise Unsupported("its batch_norm layer keeps no statistics, and so joins the rows")
        shape = (-1, *[1] * (x.centre.ndim - 2))
        mean, scale = op.running_mean.view(shape), (op.running_var.view(shape) + op.eps).rsqrt()
        if self._in_training:
            # The values of the running statistics, with the gradient of the batch's. Otherwise the
            # weights before would shrink for ever, and the statistics with them, to no effect.
            axes = [0, *range(2, x.centre.ndim)]
            variance, own = torch.var_mean(x.centre, axes, correction=0, keepdim=True)
            factor = (variance + op.eps).rsqrt()
            mean, scale = mean + (own - own.detach()), scale * (factor / factor.detach())
        scale = scale if op.weight is None else scale * op.weight.view(shape)
        centre = (x.centre - mean) * scale + (0 if op.bias is None else op.bias.view(shape))
        return _scaled(x, centre, lambda values: values * scale)

    @through.register
    def _rising(
        self,
        op: pooling.MaxPool
        | pooling.AdaptiveMaxPool
        | pooling.Max
        | arithmetic.Maximum
        | arithmetic.Minimum,
        *inputs: Enclosure,
    ) -> Enclosure:
        lows, highs = zip(*(x.ends() for x in inputs), strict=True)
        return Enclosure.between(op.forward(*lows), op.forward(*highs))

    @through.register
    def _activation(self, op: Activation, x: Enclosure) -> Enclosure:
        # An early bound would leave the domain of these, where there is no gradient to follow.
        if isinstance(op, Sqrt | Log | Reciprocal) or type(op).derivative is Activation.derivative:
            raise Unsupported(f"there is no bound to train against for its {op.name} layer")

        def turns(low: Tensor, high: Tensor, slope: Tensor) -> Sequence[Tensor]:
            if (known := op.turning_points(slope)) is not None:
                return known
            wide = low.double(), high.double(), slope.double()
            return [op.touching(*wide, wide[0].new_tensor(side))[0].to(low) for side in (-1, 1)]

        return self._relaxed(x, op.forward, turns)

    @through.register
    def _kinked(self, op: Clamp | PReLU, x: Enclosure) -> Enclosure:
        kinks = filter(math.isfinite, (op.low, op.high)) if isinstance(op, Clamp) else [0.0]
        return self._relaxed(x, op.forward, lambda low, *_: list(map(low.new_tensor, kinks)))

    def _relaxed(
        self,
        x: Enclosure,
        function: Elementwise,
        turns: Callable[[Tensor, Tensor, Tensor], Sequence[Tensor]],
    ) -> Enclosure:
        """Between two parallel lines: of the chord's slope, or for intervals of none.

        `turns` gives, from the ends and a slope, where else the function may be farthest from such
        a line. Its distance is stationary or kinked there, so those points need no gradient.
        """
        low, high = x.ends()
        at_low, at_high, slope = function(low), function(high), low.new_zeros(())
        if self._zonotope:
            width = (high - low).clamp_min(_NARROW * x.centre.detach().abs() + _NARROW**2)
            slope = (at_high - at_low) / width
        with torch.no_grad():
            points = turns(low, high, slope.expand_as(low))
        gaps = [at_low - slope * low, at_high - slope * high]
        inner = (point.clamp(low, high) for point in points)
        stacked = torch.stack([*gaps, *(function(point) - slope * point for point in inner)])
        error = Enclosure.between(stacked.amin(0), stacked.amax(0))
        if not self._zonotope:
            return error
        assert error.radius is not None
        each = None if x.generators is None else x.generators * slope[:, None]
        radius = error.radius if x.radius is None else error.radius + slope.abs() * x.radius
        return Enclosure(slope * x.centre + error.centre, each, radius, x.round_generators)


def _scaled(x: Enclosure, centre: Tensor, scale: Elementwise) -> Enclosure:
    radius = None if x.radius is None else scale(x.radius).abs()
    return replace(x.moved(centre, scale), radius=radius)
