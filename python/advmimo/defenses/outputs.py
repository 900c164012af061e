"""Defences that add a last layer, and so need no training."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from advmimo.errors import InputError
from advmimo.io.layers import end_widths, linear_layer
from advmimo.models.joint import each_network
from advmimo.models.layers import SumLimit
from advmimo.training.plan import Plan


class OutputDefense:
    def apply(self, plan: Plan) -> Plan:
        return replace(plan, wrap=lambda network: self.wrap(plan.wrap(network)))

    def wrap(self, model: nn.Module) -> nn.Module:
        """A trained `nn.Sequential`, or a `Joint` of them, with the layer added."""
        return each_network(model, lambda layers: [*layers, self._layer(nn.Sequential(*layers))])

    def _layer(self, network: nn.Module) -> nn.Module:
        raise NotImplementedError


@dataclass(frozen=True)
class Projection(OutputDefense):
    """No negative output among the first `count`, and their sum scaled down to `total`."""

    count: int
    total: float

    def _layer(self, network: nn.Module) -> nn.Module:
        return SumLimit(self.count, self.total)


@dataclass(frozen=True)
class BackOff(OutputDefense):
    """Every output times `factor`: the baseline that any other defence must beat."""

    factor: float

    def __post_init__(self) -> None:
        if not 0 < self.factor <= 1:
            raise InputError(
                f"the back-off factor must be above 0 and at most 1, not {self.factor}"
            )

    def _layer(self, network: nn.Module) -> nn.Module:
        layer = linear_layer(self.factor * torch.eye(end_widths(network)[1]))
        return layer.requires_grad_(False).to(next(network.parameters()))
