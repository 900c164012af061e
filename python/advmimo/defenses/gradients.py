"""The gradients of a batch's records for one weight: written out, or as a dense layer's factors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


def widened(values: Tensor) -> Tensor:
    """In float32 at least, since a clip in 16 bits would be too coarse to hold."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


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


@dataclass(frozen=True)
class DenseCall:
    weight: int
    """Its place among the trained weights."""
    output_shape: torch.Size
    dtype: torch.dtype


class DenseTaps(TorchFunctionMode):
    """Takes `weights` out of autograd's graph wherever they are the weight of `F.linear`.

    It keeps each such call's input. A zero of `taps` is added to each one's output, and so gets
    the output's gradient. A weight that autograd still reaches has some other use.
    """

    def __init__(self, weights: Mapping[int, Tensor], taps: Sequence[Tensor] | None = None) -> None:
        super().__init__()
        self._places = {id(weight): place for place, weight in weights.items()}
        self._taps = taps
        self.calls: list[DenseCall] = []
        self.inputs: list[Tensor] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is Tensor.register_hook:
            raise RuntimeError("vmap would skip a hook on a tensor")
        place = self._places.get(id(args[1])) if func is F.linear and len(args) > 1 else None
        if place is None or not torch.is_grad_enabled():
            return func(*args, **(kwargs or {}))
        inputs, weight, *bias = args
        outputs = F.linear(inputs, weight.detach(), *bias, **(kwargs or {}))
        self.calls.append(DenseCall(place, outputs.shape, outputs.dtype))
        self.inputs.append(inputs.detach())
        return outputs if self._taps is None else outputs + self._taps[len(self.calls) - 1]
