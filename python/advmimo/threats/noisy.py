"""A smoothed model's noise, as chance that lies between an attacker and the network."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from advmimo.models.noise import standard_noise
from advmimo.threats.threat import Threat

_DRAWS_PER_STEP = 4


@dataclass(frozen=True, kw_only=True)
class Noisy(Threat):
    """The map of an `InputMap` alone: the limits stay those of `attacker`."""

    attacker: Threat
    noise: float
    like: Tensor = field(repr=False)
    """No rows of the model's input, for their shape and type."""
    fixed_draw: Tensor | None = field(default=None, repr=False)

    @classmethod
    def after(cls, attacker: Threat, x: Tensor, noise: float) -> Self:
        """For an `attacker` on the rows `x`."""
        if attacker.is_plain:
            return cls(attacker=Threat(), noise=noise, like=x[:0])
        first = attacker.select(x, slice(1)).drawn(x[:1], torch.Generator(x.device))
        with torch.no_grad():
            inputs = first.inputs(x[:1], first.variable(x[:1]))
        return cls(attacker=attacker.select(x, slice(None)), noise=noise, like=inputs[:0])

    def inputs(self, x: Tensor, variable: Tensor) -> Tensor:
        assert self.fixed_draw is not None
        return self.attacker.inputs(x, variable) + self.fixed_draw

    def select(self, x: Tensor, rows: Tensor | slice) -> Self:
        drawn = None if self.fixed_draw is None else self.fixed_draw[rows]
        return replace(self, attacker=self.attacker.select(x, rows), fixed_draw=drawn)

    @property
    def is_random(self) -> bool:
        return self.fixed_draw is None

    @property
    def draws_per_step(self) -> int:
        return max(self.attacker.draws_per_step, _DRAWS_PER_STEP)

    def drawn(self, x: Tensor, generator: torch.Generator) -> Self:
        if not self.is_random:
            return self
        rows = self.like.new_empty(()).expand(len(x), *self.like.shape[1:])
        drawn = self.noise * standard_noise(rows, generator)
        return replace(self, attacker=self.attacker.drawn(x, generator), fixed_draw=drawn)
