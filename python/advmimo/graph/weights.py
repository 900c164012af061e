"""Ops that own their weights, for the readers and for new networks."""

from typing import Any

import torch
from torch import Tensor, nn

from advmimo.graph.ops.arithmetic import Affine
from advmimo.graph.ops.dense import Linear


def parameter(values: Tensor, trainable: bool = True) -> nn.Parameter:
    """A contiguous copy."""
    return nn.Parameter(values.detach().clone(memory_format=torch.contiguous_format), trainable)


def linear(weight: Tensor, bias: Tensor | None = None, *, trainable: bool = True) -> Linear:
    """From a weight `[outputs, inputs]`; the bias is 0 unless given."""
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    return Linear(parameter(weight, trainable), parameter(bias, trainable))


def random_linear(
    inputs: int, outputs: int, spread: float, generator: torch.Generator, bias: float = 0.0
) -> Linear:
    """Untrained and float32; its weights are normal, with the deviation `spread`."""
    weight = spread * torch.randn(outputs, inputs, generator=generator, dtype=torch.float32)
    return linear(weight, weight.new_full((outputs,), bias))


def affine(centre: Any = 0.0, scale: Any = 1.0, shift: Any = 0.0) -> Affine:
    """(x - centre) · scale + shift in float32, from numbers or from a value for each feature."""
    parts = (torch.as_tensor(part).float().reshape(-1) for part in (centre, scale, shift))
    return Affine(*(part.clone() for part in torch.broadcast_tensors(*parts)))
