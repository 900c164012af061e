"""Dense layers: as a model has them, and with their neighbours folded in."""

from typing import Any, NamedTuple, Self

from torch import Tensor, nn
from torch.nn import functional as F

from advmimo.graph.ops.activations import Activation
from advmimo.graph.ops.base import Op, Shape, Unsupported, check_axes


class Linear(Op, name="linear", layer=nn.Linear, function="linear"):
    """Along a row's last axis."""

    weight: Tensor
    """`[outputs, inputs]`."""
    bias: Tensor | None = None

    @classmethod
    def from_module(cls, layer: Any) -> Self:
        # `layer.weight` finds a parameter only after a failed look-up, which takes a microsecond.
        own = layer._parameters
        weight = own.get("weight")
        if weight is not None and "bias" in own:
            return cls(weight, own["bias"])
        return cls(layer.weight, layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def output_shape(self, row: Shape) -> Shape:
        shape = self.weight.shape
        if not row or len(shape) != 2 or 0 in shape:
            raise Unsupported(f"it multiplies rows of shape {list(row)} by {list(shape)}")
        outputs, inputs = shape
        if inputs != row[-1]:
            check_axes((inputs,), row)
        if self.bias is not None and self.bias.shape != (outputs,):
            raise Unsupported(
                f"it adds a bias of shape {list(self.bias.shape)} to {outputs} outputs"
            )
        return (*row[:-1], outputs)

    def input_shape(self) -> Shape:
        return tuple(self.weight.shape[1:])

    def layer_arguments(self) -> dict[str, Any]:
        return {"in_features": self.weight.shape[1], "out_features": len(self.weight)}


class Rescaling(NamedTuple):
    """values · scale + shift, which the model computes apart from any layer; float64 `[width]`."""

    scale: Tensor
    shift: Tensor
    roundings: int = 4
    """The constant's, the operation's, a reciprocal's, and that of the folded weights."""


class Unfolded(NamedTuple):
    """A layer as the model itself computes it, and so rounds it, before anything cancels."""

    before: tuple[Rescaling, ...]
    weight: Tensor
    bias: Tensor | None
    after: tuple[Rescaling, ...] = ()


class Dense(Op):
    """activation(weight · (x + input_shift) + bias), on a flattened row. Only folding makes one."""

    weight: Tensor
    """`[outputs, inputs]`."""
    bias: Tensor | None
    activation: Activation
    input_shift: Tensor | None = None
    """`[inputs]`, of a first layer. Folded into the bias, a large shift would cancel badly."""
    unfolded: Unfolded | None = None
    """None if nothing was folded in."""

    @property
    def as_written(self) -> Unfolded:
        return self.unfolded or Unfolded((), self.weight, self.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(len(x), -1)
        x = x if self.input_shift is None else x + self.input_shift
        return self.activation.forward(F.linear(x, self.weight, self.bias))

    def output_shape(self, row: Shape) -> Shape:
        return (self.weight.shape[0],)
