"""Seeded graphs of every op that the kernels run, with random options and branches."""

import math
import random

import torch

from advmimo.graph.core import Graph
from advmimo.graph.ops import activations, arithmetic, convolution, layout, normalisation, pooling
from advmimo.graph.ops.base import Unsupported
from advmimo.graph.ops.dense import Linear
from advmimo.graph.ops.resampling import Upsample

MOST_NUMBERS = 3000


class Grower:
    """Each method adds some ops after a value of shape `row`, or raises `Unsupported`."""

    def __init__(self, seed):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        rank = self.random.choice([1, 2, 2, 3, 3])
        self.graph = Graph(tuple(self.random.randint(1, 11) for _ in range(rank)), [])
        self.value = 0

    @property
    def row(self):
        return self.graph.shape(self.value)

    def add(self, op, *inputs):
        self.value = self.graph.add(op, *(inputs or [self.value]))
        if math.prod(self.row) > MOST_NUMBERS:
            raise Unsupported
        return self.value

    def normal(self, *shape, spread=1.0):
        return spread * torch.randn(shape, generator=self.generator)

    def maybe(self, value):
        return self.random.choice([value, value, None])

    def sizes(self, low, high):
        if len(self.row) not in (2, 3):
            raise Unsupported
        return tuple(self.random.randint(low, high) for _ in self.row[1:])

    def axis(self):
        return self.random.randrange(len(self.row))

    def of_rank(self, module, name):
        return getattr(module, f"{name}{len(self.sizes(0, 0))}d")

    def groups(self):
        return self.random.choice([g for g in (1, 1, 2, 3, self.row[0]) if self.row[0] % g == 0])

    def linear(self):
        outputs, inputs = self.random.randint(1, 21), self.row[-1]
        weight = self.normal(outputs, inputs, spread=inputs**-0.5)
        self.add(Linear(weight, self.maybe(self.normal(outputs))))

    def convolve(self):
        groups, taps = self.groups(), self.sizes(1, 4)
        outputs, inputs = (
            groups * self.random.randint(1, max(19 // groups, 2)),
            self.row[0] // groups,
        )
        weight = self.normal(outputs, inputs, *taps, spread=(inputs * math.prod(taps)) ** -0.5)
        stride, padding = self.sizes(1, 3), self.sizes(0, 3)
        if self.random.random() < 0.4:
            stride, padding = self.sizes(1, 1), "same"
        mode = self.random.choice(["zeros"] * 5 + ["reflect", "replicate", "circular"])
        options = stride, padding, self.sizes(1, 2), groups, mode
        self.add(
            self.of_rank(convolution, "Conv")(weight, self.maybe(self.normal(outputs)), *options)
        )

    def transpose_convolve(self):
        groups, each = self.groups(), self.random.randint(1, 5)
        weight = self.normal(self.row[0], each, *self.sizes(1, 4), spread=0.3)
        options = self.sizes(1, 3), self.sizes(0, 2), self.sizes(0, 1), self.sizes(1, 2), groups
        bias = self.maybe(self.normal(groups * each))
        self.add(self.of_rank(convolution, "ConvTranspose")(weight, bias, *options))

    def pad_then_slide(self):
        slide, value = self.random.choice(
            [(self.convolve, 0.0), (self.convolve, 0.5), (self.average, 0.0), (self.pad, 0.0)]
        )
        self.add(layout.Pad(self.sizes(0, 2) + self.sizes(0, 2), value=value))
        slide()

    def max_pool(self):
        if self.random.random() < 0.3:
            self.add(layout.Pad((0, 1) * len(self.sizes(0, 0)), value=-math.inf))
            return self.add(self.of_rank(pooling, "MaxPool")(2, self.sizes(1, 2)))
        window = self.sizes(2, 3), self.sizes(1, 3), self.sizes(0, 1)
        return self.add(self.of_rank(pooling, "MaxPool")(*window, 1, self.random.random() < 0.5))

    def average(self):
        window = self.sizes(1, 3), self.sizes(1, 3), self.sizes(0, 1)
        flags = self.random.random() < 0.5, self.random.random() < 0.5
        self.add(self.of_rank(pooling, "AvgPool")(*window, *flags))

    def adaptive(self):
        name = self.random.choice(["AdaptiveAvgPool", "AdaptiveMaxPool"])
        self.add(self.of_rank(pooling, name)(self.sizes(1, 5)))

    def gate(self):
        """A reduction, broadcast back."""
        before = self.value
        kind = self.random.choice([pooling.Mean, pooling.Sum, pooling.Max])
        self.add(kind(tuple({self.axis(), self.axis()}), keepdim=True))
        self.add(activations.Sigmoid())
        self.join(before)

    def join(self, other=None):
        if other is None:
            alike = [v for v in range(self.value + 1) if self.graph.shape(v) == self.row]
            other = self.random.choice(alike)
        pair = self.random.sample([self.value, other], 2)
        kind = self.random.choice([arithmetic.Add] * 3 + [arithmetic.Subtract, arithmetic.Multiply])
        self.add(kind(), *pair)

    def divide(self):
        before = self.value
        self.add(activations.Tanh())
        self.add(arithmetic.Divide(), before, self.add(arithmetic.AddConstant(2.0)))

    def extreme(self):
        before, kind = self.value, self.random.choice([arithmetic.Maximum, arithmetic.Minimum])
        self.add(kind(), before, self.add(arithmetic.MultiplyByConstant(self.normal(self.row[-1]))))

    def residual(self):
        before, channels = self.value, self.row[0]
        weight = self.normal(channels, channels, *self.sizes(3, 3), spread=0.2)
        self.add(self.of_rank(convolution, "Conv")(weight, None, 1, 1))
        self.batch_norm()
        self.add(arithmetic.Add(), self.value, before)
        self.rectify()

    def concatenate(self):
        before, axis = self.value, self.axis()
        parts = [before, self.add(activations.Tanh())]
        parts.append(self.add(layout.Slice(axis, 0, self.random.randint(1, 4)), before))
        self.add(layout.Concatenate(axis), *self.random.sample(parts, self.random.randint(2, 3)))

    def pad(self):
        mode = self.random.choice(["constant", "reflect", "replicate", "circular"])
        sides = self.random.randint(-1, 2), self.random.randint(0, 2)
        self.add(layout.Pad(sides, mode, self.random.choice([0.0, -0.5]) * (mode == "constant")))

    def rearrange(self):
        row, axis, pick = self.row, self.axis(), self.random.randrange
        choices = [
            layout.Permute(tuple(self.random.sample(range(len(row)), len(row)))),
            layout.Reshape(row[::-1]),
            layout.Reshape((math.prod(row),)),
            layout.Reshape((1, *row[-2:-1], -1)),
            layout.Slice(axis, pick(3), pick(3, 12), pick(1, 3)),
            layout.Take(axis, tuple(pick(row[axis]) for _ in range(4))),
            layout.Flip(axis),
            layout.Dropout(0.5),
            Upsample(tuple(2 * size for size in row[1:])),
        ]
        self.add(self.random.choice(choices))

    def rectify(self):
        self.add(self.random.choice([activations.ReLU(), activations.LeakyReLU(0.2)]))

    def activate(self):
        choices = [
            *(activations.ELU(), activations.Tanh(), activations.SiLU(), activations.GELU()),
            *(
                activations.SELU(),
                activations.Softplus(),
                activations.PReLU(self.normal(self.row[0])),
            ),
            activations.Clamp(0.0, 0.75, self.random.random() < 0.5),
        ]
        self.add(self.random.choice(choices))

    def rescale(self):
        constant = self.normal(*self.random.choice([(), self.row[-1:], self.row]))
        choices = [
            arithmetic.AddConstant(constant),
            arithmetic.SubtractConstant(constant),
            arithmetic.MultiplyByConstant(constant),
            arithmetic.DivideByConstant(constant.abs() + 0.5),
            arithmetic.Affine(*self.normal(3, *self.row)),
        ]
        self.add(self.random.choice(choices))

    def batch_norm(self):
        weight, bias, mean, spread = self.normal(4, self.row[0])
        statistics = mean, spread.square() + 0.5
        self.add(normalisation.BatchNorm(self.row[0], 1e-5, 0.1, weight, bias, *statistics))

    def normalise(self):
        last = self.row[self.axis() :]
        gains = [self.maybe(each) for each in self.normal(2, *last)]
        choices = [
            normalisation.LayerNorm(last, *gains, 0.05),
            normalisation.GroupNorm(self.groups(), *self.normal(2, self.row[0]), 0.05),
            normalisation.Softmax(self.axis()),
            normalisation.LogSoftmax(self.axis()),
        ]
        self.add(self.random.choice(choices))


MOVES = (
    *("linear", "convolve", "convolve", "convolve", "transpose_convolve", "pad_then_slide"),
    *("max_pool", "average", "adaptive", "gate", "join", "divide", "extreme", "residual"),
    *("concatenate", "pad", "rearrange", "rearrange", "rectify", "rectify", "activate"),
    *("rescale", "batch_norm", "normalise"),
)


def random_graph(seed, classes=None):
    """With `classes`, it ends in a dense layer of that many outputs."""
    grower = Grower(seed)
    moves = grower.random.randint(1, 8)
    while moves:
        value, count = grower.value, len(grower.graph.nodes)
        try:
            getattr(grower, grower.random.choice(MOVES))()
            moves -= 1
        except Unsupported:
            grower.value = value
            del grower.graph.nodes[count:]
    if classes:
        width = math.prod(grower.row)
        grower.add(layout.Reshape((width,)))
        grower.add(
            Linear(grower.normal(classes, width, spread=width**-0.5), grower.normal(classes))
        )
    return grower.graph
