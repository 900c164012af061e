"""What a checkpoint keeps to know its training rows again, also after they were saved anew."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from advmimo.results.rows import Row
from advmimo.tasks.fingerprints import as_text, fingerprints, fixed_directions, from_text
from advmimo.tasks.supervised.networks import Scaling

_DIRECTIONS = 4
_CELLS_PER_DEVIATION = 64
_MOST_COLUMNS = 256
_MOST_CHANCE = 0.5
_STANDARD_ERRORS = 4.0
_NUMBERS_AT_ONCE = 2**22


def keys_of(inputs: Tensor) -> Tensor:
    """Int64 `[n]`: the fingerprints of inputs of any shape."""
    parts = inputs.split(max(_NUMBERS_AT_ONCE // inputs[0].numel(), 1))
    return torch.cat([fingerprints(_flat(part)) for part in parts])


class Seen(NamedTuple):
    """Fingerprints, of a training's rows and of their groups."""

    rows: Tensor
    groups: Tensor
    cells: Tensor
    """Of a fine grid, in which a row stays when it is rounded."""
    spread: Tensor
    """The inputs' deviation, which sizes that grid: one, or one for each column of a table."""
    chance: float
    """The share of new rows that fall into those cells all the same."""

    @classmethod
    def of(cls, inputs: Tensor, groups: Tensor) -> Self:
        some = _flat(inputs[: max(_NUMBERS_AT_ONCE // inputs[0].numel(), 2)])
        spread = Scaling.of(some if some.shape[1] <= _MOST_COLUMNS else some[:, None]).spread
        keys, cells = keys_of(inputs), _cells(inputs, spread)
        distinct = torch.stack([keys, cells]).unique(dim=1)[1]
        alone = int((distinct.unique(return_counts=True)[1] == 1).sum())
        return cls(keys, groups, cells, spread, 1 - alone / len(distinct))

    def stored(self) -> Row:
        prints = {name: as_text(getattr(self, name)) for name in self._fields[:3]}
        return prints | {"spread": self.spread.tolist(), "chance": self.chance}

    @classmethod
    def restore(cls, stored: Row) -> Self:
        rows, groups, cells = (from_text(stored[name]) for name in cls._fields[:3])
        return cls(rows, groups, cells, torch.tensor(stored["spread"]), stored["chance"])

    def may_be_rounded_in(self, inputs: Tensor, known: Tensor) -> bool:
        """Whether more rows lie beside a training row than chance explains, the `known` apart."""
        if len(self.spread) not in (1, _flat(inputs).shape[1]):
            return False
        near = int(torch.isin(_cells(inputs, self.spread), self.cells)[~known].sum())
        expected = self.chance * int((~known).sum())
        beyond = 1.25 * expected + _STANDARD_ERRORS * math.sqrt(expected)
        # Rows that repeat a few values can be known by chance, and the rest still be rounded.
        return near > max(beyond, int(known.sum())) or (
            self.chance > _MOST_CHANCE and not known.any()
        )


def _flat(inputs: Tensor) -> Tensor:
    return (torch.view_as_real(inputs) if inputs.is_complex() else inputs).reshape(len(inputs), -1)


def _cells(inputs: Tensor, spread: Tensor) -> Tensor:
    rows = _flat(inputs)
    width = rows.shape[1]
    directions = fixed_directions(b"directions", width, _DIRECTIONS)
    directions *= _CELLS_PER_DEVIATION / directions.norm(dim=0) / spread[:, None]
    parts = rows.split(max(_NUMBERS_AT_ONCE // width, 1))
    return fingerprints(torch.cat([(part.double() @ directions).round() for part in parts]))
