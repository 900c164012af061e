"""The node that lowering makes."""

from functools import cached_property

import torch
from torch import Tensor

from advmimo.certify.matrices import as_scipy, as_torch
from advmimo.graph.ops.activations import Activation
from advmimo.graph.ops.base import Op, Shape
from advmimo.graph.relaxation import Boundable
from advmimo.graph.rounding import RoundingModel, times


class AffineMap(Op, Boundable):
    """activation(Σᵢ weightsᵢ · inputᵢ + bias), in float64 and on flat rows."""

    weights: list[Tensor]
    """Strided or CSR, `[outputs, inputs]` for each input."""
    bias: Tensor
    activation: Activation
    errors: RoundingModel
    """Of the model's own operations, for which it stands."""

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.activation.forward(self.product(*(x.flatten(1) for x in inputs)) + self.bias)

    def output_shape(self, *rows: Shape) -> Shape:
        return (len(self.bias),)

    @property
    def constant(self) -> Tensor:
        return self.bias

    @property
    def rounding(self) -> RoundingModel:
        return self.errors

    def matrices(self) -> list[Tensor]:
        return self.weights

    def product(self, *inputs: Tensor) -> Tensor:
        first, *others = map(times, self.weights, inputs)
        return sum(others, first)

    def bound_backward(self, coefficients: Tensor | None) -> list[Tensor]:
        if coefficients is None:
            return [matrix.to_dense() for matrix in self.weights]
        return [times(matrix, coefficients) for matrix in self._transposed]

    @cached_property
    def _transposed(self) -> list[Tensor]:
        return [
            own.T if own.layout is torch.strided else as_torch(as_scipy(own).T, own.device, 0)
            for own in self.weights
        ]
