"""Attention: its core, and torch's layer with the projections around it."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from advmimo.graph.ops.base import Op, Shape, Unsupported
from advmimo.graph.ops.dense import Linear


class Attention(Op, name="attention"):
    """softmax(scale · query · keyᵀ + mask) · value, for each head's share of the last axis.

    Its inputs are the query, the key and the value, each `[..., time, features]`. A missing value
    is the key, and a missing key the query.
    """

    heads: int = 1
    mask: Tensor | None = None
    """Broadcasts to `[..., heads, queries, keys]`: added to the scores, or True where a query may
    look. The latter is the opposite of `nn.MultiheadAttention`'s `attn_mask`."""
    is_causal: bool = False
    scale: float | None = None
    """By default 1 / √(the features of a head's key)."""
    dropout: float = 0.0
    """Of the softmax's result, in training."""

    may_be_infinite = ("mask",)

    def forward(
        self, query: Tensor, key: Tensor | None = None, value: Tensor | None = None
    ) -> Tensor:
        return self._attend(0.0, *_three(query, key, value))

    def in_training(self, *inputs: Tensor) -> Tensor:
        return self._attend(self.dropout, *_three(*inputs))

    def output_shape(self, *rows: Shape) -> Shape:
        query, key, value = _three(*rows)
        self.check_share("dropout")
        if not (
            len(query) == len(key) >= 2
            and (*query[:-2], key[-2], query[-1]) == key
            and key[:-1] == value[:-1]
            and self.heads > 0
            and key[-1] % self.heads == value[-1] % self.heads == 0
        ):
            shapes = [list(row) for row in (query, key, value)]
            raise Unsupported(f"attention with {self.heads} heads cannot take rows of {shapes}")
        if self.mask is not None:
            scores = (1, *self._scores(query, key))
            sizes = zip(self.mask.shape[::-1], scores[::-1], strict=False)
            if not 2 <= self.mask.ndim <= len(scores) or any(n not in (1, m) for n, m in sizes):
                raise Unsupported(f"its attention has a mask of shape {list(self.mask.shape)}")
            if not (self.mask.is_floating_point() or self.mask.dtype is torch.bool):
                raise Unsupported(f"its attention has a mask of {self.mask.dtype}")
            if self.is_causal:
                raise Unsupported("its attention is causal and has a mask too")
        return (*query[:-1], value[-1])

    def workspace(self, *rows: Shape) -> int:
        return math.prod(self._scores(*_three(*rows)[:2]))

    def _scores(self, query: Shape, key: Shape) -> Shape:
        return (*query[:-2], self.heads, query[-2], key[-2])

    def _attend(self, dropout: float, *inputs: Tensor) -> Tensor:
        query, key, value = (x.unflatten(-1, (self.heads, -1)).transpose(-2, -3) for x in inputs)
        mixed = F.scaled_dot_product_attention(
            query, key, value, self.mask, dropout, self.is_causal, scale=self.scale
        )
        return mixed.transpose(-2, -3).flatten(-2)


class MultiheadAttention(Attention, name="multihead_attention"):
    """The first result of torch's layer, on rows `[time, features]`. Its tensors have its names."""

    in_proj_weight: Tensor | None = None
    """The next three in one, where they have one shape."""
    q_proj_weight: Tensor | None = None
    k_proj_weight: Tensor | None = None
    v_proj_weight: Tensor | None = None
    in_proj_bias: Tensor | None = None
    out_proj_weight: Tensor | None = None
    out_proj_bias: Tensor | None = None

    def output_shape(self, *rows: Shape) -> Shape:
        *before, after = self._projections()
        projected = map(Linear.output_shape, before, _three(*rows))
        return after.output_shape(super().output_shape(*projected))

    def workspace(self, *rows: Shape) -> int:
        projected = list(map(Linear.output_shape, self._projections(), _three(*rows)))
        return super().workspace(*projected) + sum(map(math.prod, projected))

    def _attend(self, dropout: float, *inputs: Tensor) -> Tensor:
        *before, after = self._projections()
        return after.forward(super()._attend(dropout, *map(Linear.forward, before, inputs)))

    def _projections(self) -> list[Linear]:
        """Of the query, the key, the value and the result."""
        apart = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        weights = [*_thirds(self.in_proj_weight, apart), self.out_proj_weight]
        biases = [*_thirds(self.in_proj_bias, [None] * 3), self.out_proj_bias]
        layers = [Linear(w, b) for w, b in zip(weights, biases, strict=True) if w is not None]
        if len(layers) < len(weights):
            raise Unsupported("its attention lacks the weight of a projection")
        return layers


def _thirds(joined: Tensor | None, apart: list[Any]) -> list[Any]:
    return apart if joined is None else list(torch.atleast_1d(joined).tensor_split(3))


def _three(query: Any, key: Any = None, value: Any = None) -> tuple[Any, Any, Any]:
    key = query if key is None else key
    return query, key, key if value is None else value
