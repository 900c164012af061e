"""The gradients of a batch's records for one weight: written out, or as a dense layer's factors."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


def widened(values: Tensor) -> Tensor:
    """In float32 at least, since a clip in 16 bits would be too coarse to hold."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def clip_factors(norms: Tensor, clip_norm: float) -> Tensor:
    return clip_norm / norms.clamp_min(clip_norm)


@dataclass(frozen=True)
class WrittenOut:
    gradients: Tensor
    """`[record, *weight]`."""

    def squared_norms(self) -> Tensor:
        return _squared_norms(self.gradients.reshape(len(self.gradients), -1))

    def weighted_sum(self, factors: Tensor, rows: Tensor | slice) -> Tensor:
        gradients = self.gradients[rows]
        total: Tensor = torch.tensordot(factors[rows].to(gradients), gradients, 1)
        return total


@dataclass(frozen=True)
class Ghost:
    """A record's gradient is Σ_t g_t a_tᵀ, over every row t that its forward gave the weight."""

    inputs: Tensor
    """a, `[record, t, in]`."""
    output_gradients: Tensor
    """g, `[record, t, out]`."""

    def squared_norms(self) -> Tensor:
        a, g = self.inputs, self.output_gradients
        terms = _squared_norms(a) * _squared_norms(g)
        if a.shape[1] == 1:
            return terms[:, 0]
        # Where the terms cancel, rounding could hide a norm of this size.
        allowance = (a.shape[2] + g.shape[2]) * torch.finfo(a.dtype).eps * terms.sum(1)
        return ((a @ a.mT) * (g @ g.mT)).sum((1, 2)).clamp_min(0) + allowance

    def weighted_sum(self, factors: Tensor, rows: Tensor | slice) -> Tensor:
        a, g = self.inputs[rows], self.output_gradients[rows]
        return (g * factors[rows, None, None].to(g)).flatten(0, 1).T @ a.flatten(0, 1)


def _squared_norms(vectors: Tensor) -> Tensor:
    """Along the last axis, with room for the squares that underflow."""
    lost = vectors.shape[-1] * torch.finfo(vectors.dtype).tiny
    return torch.square(torch.linalg.vector_norm(vectors, dim=-1)) + lost


Gradients = Sequence[WrittenOut | Ghost]
"""One for each trained weight."""


def of_dense_weight(inputs: Tensor, output_gradients: Tensor) -> WrittenOut | Ghost:
    """Over a long sequence, the factors are larger than their product."""
    rows, before, after = *inputs.shape[1:], output_gradients.shape[2]
    if rows * (before + after) > 2 * before * after:
        return WrittenOut(output_gradients.mT @ inputs)
    return Ghost(inputs, output_gradients)


def gradients_of(loss: Tensor, leaves: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """None for a leaf that `loss` does not use."""
    if not loss.requires_grad:
        return [None] * len(leaves)
    return torch.autograd.grad(loss, leaves, allow_unused=True)
