"""All that an attacker can make of a training batch, as an `Enclosure` of the network's inputs."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from advmimo.attacks.base import BudgetedAttack
from advmimo.defenses.adversary import Adversary
from advmimo.errors import InputError
from advmimo.models.joint import Separate
from advmimo.threats.region import Region, region_around
from advmimo.training import Records
from advmimo.training.enclosure import Enclosure

_OTHER_DEFENSES = "use --defense adversarial, or smoothing"
# Of the change in the inputs: what rounding may leave of an affine map's curvature.
_MOST_BEND = 1e-2
# Numbers in the generators of one row, behind a map.
_MOST_ENTRIES = 2**20


class Reach:
    """Of an adversary that has one attack, on the `batch` that its arrays belong to."""

    def __init__(self, adversary: Adversary, network: nn.Module, batch: Records) -> None:
        (attack,) = adversary.attacks
        assert isinstance(attack, BudgetedAttack)
        self._attacker, self._threat = adversary.attacker, attack.threat_model
        self._network, self._batch = network, batch
        self._is_direct = self._threat.is_plain and self._attacker.meet is None

    def enclosures(self, share: float, zonotope: bool) -> list[Enclosure]:
        """Within that `share` of the budget: one, or one for each network of a `Separate`."""
        if self._attacker.enclose is not None:
            eps = share * self._threat.largest_eps
            found = [Enclosure.between(*self._attacker.enclose(self._attacker.data, eps))]
        else:
            found = [self._around(x, share, zonotope) for x in self._attacked]
        if type(self._network) is not Separate or self._attacker.meet is None:
            return found
        return [_of_network(found[0], index) for index in range(len(self._network))]

    def generators(self) -> int:
        """How many numbers the attacker chooses."""
        radius = _box(region_around(self._attacked[0], self._threat), 1)[1]
        return int((radius > 0).any(0).sum())

    def check(self, generator: torch.Generator) -> None:
        """Refuses a threat for which no proof would follow."""
        if self._threat.is_random:
            raise InputError(f"no proof covers a threat that has chance in it; {_OTHER_DEFENSES}")
        if self._threat.fixed_inputs:
            raise InputError("there is no bound for a model with further inputs")
        if self._batch.inputs.is_complex():
            raise InputError("there is no bound for complex inputs; give I and Q as real numbers")
        if self._is_direct or self._attacker.enclose is not None:
            return
        if (count := self.generators()) * (width := self._inputs[0].numel()) > _MOST_ENTRIES:
            raise InputError(
                f"the threat's map from {count:,} numbers to {width:,} is too large for certified "
                f"training; {_OTHER_DEFENSES}"
            )
        self._check_is_affine(generator)

    def _check_is_affine(self, generator: torch.Generator) -> None:
        """By trial, which is enough here: it only saves a training, and `certify` checks again."""
        region = region_around(x := self._attacked[0], self._threat)
        centre, radius = _box(region, 1)
        steps = (2 * torch.rand(2, *centre.shape, generator=generator) - 1).to(centre) * radius
        points = torch.stack([centre, *(centre + steps), centre - steps.sum(0)], 1)
        seen = self._seen(x, region, points)
        if seen.shape[2:] != self._inputs.shape[1:]:
            raise InputError(
                f"the threat gives inputs of shape {list(seen.shape[2:])}, but the network trains "
                f"on records of shape {list(self._inputs.shape[1:])}"
            )
        moves = seen[:, 1:] - seen[:, :1]
        rounding = 16 * torch.finfo(seen.dtype).eps * seen.abs().max()
        if not moves.sum(1).abs().max() <= _MOST_BEND * moves.abs().max() + rounding:
            raise InputError(
                "certified training needs inputs that are affine in what the attacker chooses, "
                f"and this threat's are not; {_OTHER_DEFENSES}"
            )

    @cached_property
    def _attacked(self) -> list[Tensor]:
        """The rows that the threat is placed around, for each attack that a batch takes."""
        if (meet := self._attacker.meet) is not None:
            return [meet(self._network, self._batch, self._attacker.data).x]
        inputs = self._batch.inputs
        return list(inputs.unbind(1)) if type(self._network) is Separate else [inputs]

    @property
    def _inputs(self) -> Tensor:
        """Shaped as what one such attack gives."""
        return self._batch.inputs if self._attacker.meet else self._attacked[0]

    def _around(self, x: Tensor, share: float, zonotope: bool) -> Enclosure:
        region = region_around(x, self._threat)
        (centre, radius), is_round = _box(region, share), region.norm == "l2"
        if self._is_direct and not zonotope:
            return Enclosure(centre.view(x.shape), radius=radius.view(x.shape), is_round=is_round)
        steps = _steps(radius)
        if self._is_direct:
            middle, each = centre.view(x.shape), steps.unflatten(2, x.shape[1:])
        else:
            seen = self._seen(x, region, torch.cat([centre[:, None], centre[:, None] + steps], 1))
            middle, each = seen[:, 0], seen[:, 1:] - seen[:, :1]
        return Enclosure(middle, each, round_generators=each.shape[1] * is_round)

    @torch.no_grad()
    def _seen(self, x: Tensor, region: Region, points: Tensor) -> Tensor:
        """The network's inputs `[n, k, ...]` for flat values `[n, k, d]` of the variable."""
        rows = torch.arange(len(x), device=x.device).repeat_interleave(points.shape[1])
        seen = self._threat.select(x, rows).inputs(x[rows], region.variable(points.flatten(0, 1)))
        if (meet := self._attacker.meet) is not None:
            data = tuple(each[rows] for each in self._attacker.data)
            seen = meet(self._network, self._batch.select(rows), data).to_inputs(seen)
        return torch.unflatten(seen.to(self._batch.inputs.dtype), 0, points.shape[:2])


def _of_network(whole: Enclosure, index: int) -> Enclosure:
    radius = None if whole.radius is None else whole.radius[:, index]
    return replace(whole.moved(whole.centre[:, index], lambda each: each[:, index]), radius=radius)


def _box(region: Region, share: float) -> tuple[Tensor, Tensor]:
    """The variable's centre and radius, `[n, d]`. A ball is not cut by the bounds."""
    region = region._replace(eps=region.eps * share)
    if region.norm == "l2":
        return region.centre, (torch.zeros_like(region.centre) + region.eps).to(region.centre)
    low, high = region.box(region.centre.dtype)
    return (low + high) / 2, (high - low) / 2


def _steps(radius: Tensor) -> Tensor:
    """`[n, k, d]`: a move to the edge along each of the k features that are free; at least one."""
    is_free = (radius > 0).any(0)
    is_free[0] |= ~is_free.any()
    features = torch.arange(len(is_free), device=radius.device)
    return radius[:, None] * (features[is_free, None] == features)
