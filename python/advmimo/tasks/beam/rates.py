"""The rate of the beams that a model chooses, as an objective."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from advmimo.io.rays import Paths
from advmimo.tasks.beam import features
from advmimo.tasks.beam.radio import Radio


@dataclass(frozen=True)
class ChosenRate:
    """Of outputs `[user, bs, beam]`, in units of `unit`. It has no gradient."""

    gains: Tensor
    """`[user, bs, beam]`, whose sum stands in for the rate where there are no `paths`."""
    paths: Paths | None
    radio: Radio
    unit: float
    rows: Tensor
    """The users that are scored. Draws repeat them, and their gains are too large to copy."""
    threshold: None = None

    def __call__(self, outputs: Tensor) -> Tensor:
        beams = outputs.argmax(-1)
        if self.paths is None:
            chosen = self.gains[self.rows[:, None], range(beams.shape[1]), beams]
            return chosen.sum(1) / self.unit
        paths = self.paths.of_users(self.rows)
        return features.coordinated_rate(paths, self.radio, beams) / self.unit

    def select(self, rows: Tensor | slice) -> Self:
        return replace(self, rows=self.rows[rows])
