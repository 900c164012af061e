"""Elementwise ops. The kernels run each one whose name csrc/common/activations.h has too."""

from typing import ClassVar

from torch import Tensor, nn
from torch.nn import functional as F

from advmimo.errors import match_choice
from advmimo.graph.ops.base import OPS, Op


class Activation(Op):
    """A function of each number alone, with at most one parameter, whose default is torch's."""

    aliases: ClassVar[tuple[str, ...]] = ()
    """What other libraries call it, where that differs by more than case and underscores."""

    @property
    def parameter(self) -> float:
        return float(getattr(self, self.field_names[0])) if self.field_names else 0.0


def activations() -> list[type[Activation]]:
    return [kind for kind in OPS.values() if issubclass(kind, Activation)]


def activation_named(name: str) -> type[Activation] | None:
    """The one that Keras or ONNX means: `leaky_relu`, `LeakyReLU` and `LeakyRelu` are the same."""
    named = (kind for kind in activations() if match_choice(name, (kind.name, *kind.aliases)))
    return next(named, None)


class Identity(Activation, name="identity", layer=nn.Identity):
    aliases = ("linear",)

    def forward(self, x: Tensor) -> Tensor:
        return x


class ELU(Activation, name="elu", layer=nn.ELU, function="elu"):
    alpha: float = 1.0

    def forward(self, x: Tensor) -> Tensor:
        return F.elu(x, self.alpha)


class ReLU(Activation, name="relu", layer=nn.ReLU, function="relu"):
    def forward(self, x: Tensor) -> Tensor:
        return x.relu()


class LeakyReLU(Activation, name="leaky_relu", layer=nn.LeakyReLU, function="leaky_relu"):
    negative_slope: float = 0.01

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(x, self.negative_slope)


class Tanh(Activation, name="tanh", layer=nn.Tanh, function="tanh"):
    def forward(self, x: Tensor) -> Tensor:
        return x.tanh()


class Sigmoid(Activation, name="sigmoid", layer=nn.Sigmoid, function="sigmoid"):
    def forward(self, x: Tensor) -> Tensor:
        return x.sigmoid()
