"""Leaving out the points where an axis of attackers crosses a budget or norm of another's."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from advmimo.errors import AdvmimoError, InputError
from advmimo.experiments.attack_run import budgets_of
from advmimo.experiments.sweeps.point import Point
from advmimo.experiments.sweeps.sources import Sources
from advmimo.threats.units import TimesRms


def without_misfits(
    points: Sequence[Point], sources: Sources, of_attacker: Sequence[str]
) -> list[Point]:
    """Less those such as dBm for a digital attacker. `of_attacker` names a task's settings."""

    def attacked(point: Point) -> tuple[object, object]:
        rest = {k: v for k, v in point.settings.items() if k not in of_attacker}
        own = {k: v for k, v in point.settings.items() if k in of_attacker}
        return own, replace(point.run, task_settings=rest)

    def trained(point: Point) -> tuple[object, object]:
        return point.model.against, point.model.defenses.eps

    kept = _kept(points, attacked, sources.check_run)
    return _kept(kept, trained, sources.check_training_budget)


def check_comparable(points: Sequence[Point], sources: Sources) -> None:
    """Budgets that are relative to each row share no order, and no axis, with fixed ones."""
    kinds: dict[str, set[bool]] = {}
    for point in {repr((each.settings, each.eps)): each for each in points}.values():
        with suppress(AdvmimoError, OSError):  # Its own run reports that.
            if eps := budgets_of(point.run, sources.subject(point).task)[0]:
                kinds.setdefault(repr(point.settings), set()).add(isinstance(eps, TimesRms))
    if any(len(each) > 1 for each in kinds.values()):
        raise InputError("give every eps of the study in dB, or none of them")


def _kept(
    points: Sequence[Point],
    sides: Callable[[Point], tuple[object, object]],
    check: Callable[[Point], None],
) -> list[Point]:
    """`sides` gives a point's attacker, and what is asked of it.

    A point that fails `check` stays, to be reported, unless each side is sound in another point.
    """
    pairs = [(repr(attacker), repr(asked)) for attacker, asked in map(sides, points)]
    if len({attacker for attacker, _ in pairs}) < 2:
        return list(points)
    sound: set[tuple[str, str]] = set()
    for pair, point in dict(zip(pairs, points, strict=True)).items():
        try:
            check(point)
        except (AdvmimoError, OSError):
            continue
        sound.add(pair)
    attackers, asked = ({pair[side] for pair in sound} for side in (0, 1))
    return [
        point
        for point, pair in zip(points, pairs, strict=True)
        if pair in sound or pair[0] not in attackers or pair[1] not in asked
    ]
