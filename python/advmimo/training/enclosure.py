"""Sets that hold all that a value can be under a threat, as functions with a gradient.

They steer training and prove nothing, so rounding is left out: `certify` makes the proof.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

# Keeps the gradient of a norm finite at 0.
_LEAST_SQUARE = 1e-30


@dataclass(frozen=True)
class Enclosure:
    """A zonotope and a box: centre + Σₖ ξₖ · generators[:, k] + η · radius, with |ξ|, |η| ≤ 1.

    The values of one network share each ξₖ, so what they have in common cancels; η is their own.
    """

    centre: Tensor
    """`[n, ...]`."""
    generators: Tensor | None = None
    """`[n, k, ...]`."""
    radius: Tensor | None = None
    """`[n, ...]`."""
    round_generators: int = 0
    """So many of the first ξ lie in an L2 ball of radius 1."""
    is_round: bool = False
    """η lies in such a ball."""

    @classmethod
    def between(cls, low: Tensor, high: Tensor) -> Self:
        return cls((low + high) / 2, radius=(high - low) / 2)

    @property
    def count(self) -> int:
        return 0 if self.generators is None else self.generators.shape[1]

    def reach(self) -> Tensor:
        """`[n, ...]`: how far each number can be from the centre."""
        total = torch.zeros_like(self.centre) if self.radius is None else self.radius
        if (rest := self.generators) is None:
            return total
        if self.round_generators:
            ball, rest = rest.tensor_split([self.round_generators], 1)
            total = total + root(ball.square().sum(1))
        return total + rest.abs().sum(1)

    def ends(self) -> tuple[Tensor, Tensor]:
        reach = self.reach()
        return self.centre - reach, self.centre + reach

    def moved(self, centre: Tensor, linear: Callable[[Tensor], Tensor]) -> Self:
        """With a new centre, and `linear`, a function of rows, applied to each generator."""
        if (each := self.generators) is not None:
            each = linear(each.flatten(0, 1)).unflatten(0, each.shape[:2])
        return replace(self, centre=centre, generators=each)

    def padded(self, count: int) -> Tensor:
        """Its generators, and zeros for the ξ up to `count` on which it does not depend."""
        rows, *row = self.centre.shape
        zeros = self.centre.new_zeros(rows, count - self.count, *row)
        if self.generators is None:
            return zeros
        return self.generators if count == self.count else torch.cat([self.generators, zeros], 1)


@dataclass(frozen=True)
class OutputBounds:
    """What a model's outputs can be, as a loss asks for it. Each answer has a gradient."""

    networks: Sequence[Enclosure]
    is_stacked: bool
    """The outputs have an axis for the networks, after that of the rows, as a `Joint`'s."""

    @property
    def centre(self) -> Tensor:
        return self._joined([each.centre for each in self.networks])

    def ends(self) -> tuple[Tensor, Tensor]:
        """The least and the most of each output."""
        centre, reach = self.centre, self._joined([each.reach() for each in self.networks])
        return centre - reach, centre + reach

    def farthest_from(self, targets: Tensor) -> Tensor:
        """Each output at that of its ends which is farther from its target."""
        low, high = self.ends()
        return torch.where(low + high > 2 * targets, high, low)

    def most_sum(self, weights: Tensor) -> Tensor:
        """`[n, ..., 1]`: the most of Σ weights · outputs, along the last axis."""

        def most(own: Enclosure) -> Tensor:
            def total(values: Tensor) -> Tensor:
                return (values * weights).sum(-1, keepdim=True)

            radius = None if own.radius is None else total(own.radius * weights.sign())
            return replace(own.moved(total(own.centre), total), radius=radius).ends()[1]

        return self._joined(list(map(most, self.networks)))

    def most_leads(self, chosen: Tensor) -> Tensor:
        """How far each output can be above the one at `chosen`, `[n, ..., 1]`, of the last axis."""

        def most(own: Enclosure, at: Tensor) -> Tensor:
            each, radius = own.generators, own.radius
            if each is not None:
                each = each - each.gather(-1, at[:, None].expand(*each.shape[:-1], 1))
            if radius is not None:
                radius = (radius + radius.gather(-1, at)).scatter(-1, at, 0)
            leads = own.centre - own.centre.gather(-1, at)
            return replace(own, centre=leads, generators=each, radius=radius).ends()[1]

        places = chosen.unbind(1) if self.is_stacked else [chosen]
        return self._joined(list(map(most, self.networks, places)))

    def reshaped(self, *row: int) -> Self:
        """With each network's outputs in the shape `row`."""

        def reshape(values: Tensor) -> Tensor:
            return values.reshape(len(values), *row)

        def one(own: Enclosure) -> Enclosure:
            radius = None if own.radius is None else reshape(own.radius)
            return replace(own.moved(reshape(own.centre), reshape), radius=radius)

        return replace(self, networks=list(map(one, self.networks)))

    def _joined(self, parts: list[Tensor]) -> Tensor:
        return torch.stack(parts, 1) if self.is_stacked else parts[0]


BoundedLoss = Callable[[OutputBounds, Tensor], Tensor]
"""What the outputs can be, and the targets, to `[rows]`."""


def compressed(loss: Tensor) -> Tensor:
    """A bound's loss as it is below 1, and its logarithm far above.

    A network's first intervals are wider than its outputs by orders of magnitude, and the quickest
    way to shrink so large a loss is to become constant.
    """
    return loss.asinh()


def root(squares: Tensor) -> Tensor:
    return squares.clamp_min(_LEAST_SQUARE).sqrt()
