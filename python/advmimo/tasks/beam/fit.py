"""Whether someone else's networks suit the data: their order, and how they take their input."""

import math
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.tasks.beam.models import scaling_statistics
from advmimo.tasks.beam.outputs import outputs_of
from advmimo.tasks.beam.positions import Positions, scaled_frame
from advmimo.tasks.beam.settings import SCALINGS, Settings
from advmimo.tasks.beam.users import SplitUsers, Users
from advmimo.tasks.evidence import is_clearly_above

_USERS_PROBED = 1000
_FACTORS = (1e-3, 1e-2, 0.1, 1 / 3, 3, 10, 100, 1e3)
# In shares of the best beam's gain.
_MARGIN = 0.05
_NEARLY_BEST = 0.9


def beats_constant_beam(users: SplitUsers, model: nn.Module, rows: Tensor) -> bool:
    rows = rows[:_USERS_PROBED]
    targets = users.targets(rows)
    gains = _gains(outputs_of(model, users.inputs[rows]), targets)
    return is_clearly_above((gains - _gains(targets.mean(0), targets)).mean(1))


def check_first_beam(users: SplitUsers, model: nn.Module) -> None:
    """Labels that never reach 0 may count from 1, and a neighbouring beam is often right too."""
    if not users.has_labels or users.settings.first_beam is not None:
        return
    rows = users.on_either_side
    targets = users.targets(rows)
    if targets[..., 0].any():
        return
    every = math.ceil(len(rows) / (4 * _USERS_PROBED))
    outputs, targets = outputs_of(model, users.inputs[rows[::every]]), targets[::every]
    from_0, from_1 = (_gains(outputs, each).mean(1) for each in (targets, targets.roll(-1, -1)))
    # Where neither beats a constant beam, `check_fit` finds the cause.
    constant = targets.mean(0).amax(-1).mean()
    if max(from_0.mean(), from_1.mean()) > constant and not is_clearly_above(from_0 - from_1):
        likely = "1" if is_clearly_above(from_1 - from_0) else "0 or 1"
        raise InputError(
            f"no label is 0, and the model is right for {from_0.mean():.0%} of users if they count "
            f"from 0 and {from_1.mean():.0%} if from 1; give --first-beam {likely}"
        )


def check_fit(users: SplitUsers, model: nn.Module, names: Sequence[str]) -> None:
    """Stops where the results would be those of a misuse: a low rate that no attack lowers.

    `names` has one for each base station's network.
    """
    rows = users.test[:_USERS_PROBED]
    inputs, targets = users.inputs[rows], users.targets(rows)
    outputs = outputs_of(model, inputs)
    gains, best = _gains(outputs, targets), targets.amax(-1)
    constant = _gains(users.targets(users.train[: 4 * _USERS_PROBED]).mean(0), targets)
    for station, name in enumerate(names):
        own, lead = gains[:, station], (gains - constant)[:, station]
        room = float((best - constant)[:, station].mean())
        # Where one beam is always the best, no network can be better.
        is_useless = room > 0.01 and lead.mean() < _MARGIN * room and not is_clearly_above(lead)
        if not is_useless and own.mean() >= _NEARLY_BEST * best[:, station].mean():
            continue
        others = dict(_other_readings(users, model, inputs, outputs[:, station], targets, station))
        cause = max(others, key=lambda key: float(others[key].mean()))
        # A sound network may gain a little from another reading, but does not halve its loss.
        needed = _MARGIN if is_useless else max(float((best[:, station] - own).mean()) / 2, _MARGIN)
        bar = constant[:, station] if is_useless else own
        is_found = is_clearly_above(others[cause] - bar, needed)
        if not (is_useless or is_found):
            continue
        verdict = f"no better than one constant beam's {constant[:, station].mean():.0%}"
        likely = f"it reaches {others[cause].mean():.0%} {cause}" if is_found else _to_check(users)
        raise InputError(
            f"{name}: its beams have {own.mean():.0%} of the best one's gain"
            f"{f', {verdict}' * is_useless}; {likely}"
        )


def _to_check(users: SplitUsers) -> str:
    suspects = {
        "the order of the base stations": users.stations > 1,
        "the inputs' scale and layout": users.positions is None,
        "--scaling and the coordinates' order": users.positions is not None,
        "the array's size and rotation": isinstance(users, Users),
        "--first-beam": users.has_labels,
    }
    *others, last = (name for name, applies in suspects.items() if applies)
    return f"check {', '.join([*others, 'and ' * bool(others) + last])}"


def _other_readings(
    users: SplitUsers,
    model: nn.Module,
    inputs: Tensor,
    outputs: Tensor,
    targets: Tensor,
    station: int,
) -> Iterator[tuple[str, Tensor]]:
    """Each with the gains `[n]` of one network's beams; `outputs` are that network's."""
    own = targets[:, station]
    for other in range(users.stations):
        if other != station:
            # Less what a constant beam gains by the change, since some base stations are easier.
            theirs = targets[:, other]
            easier = (theirs.mean(0).max() - own.mean(0).max()).clamp_min(0)
            cause = (
                f"for base station {other + 1} of {users.stations}, so check the networks' order"
            )
            yield cause, _gains(outputs, theirs) - easier
    if users.beams % users.settings.antennas_z == 0:
        by_axes = outputs.unflatten(1, (-1, users.settings.antennas_z)).transpose(1, 2).flatten(1)
        cause = "with the beams counted along z first; here they run along y first"
        yield cause, _gains(by_axes, own)
    for cause, changed in _other_inputs(users, inputs):
        yield cause, _gains(outputs_of(model, changed, finite=False)[:, station], own)


def _other_inputs(users: SplitUsers, inputs: Tensor) -> Iterator[tuple[str, Tensor]]:
    if users.positions is not None:
        yield from _other_scalings(users.positions, users.settings, inputs)
        return
    for factor in _FACTORS:
        remedy = "check their scale"
        if isinstance(users, Users):
            remedy = f"try --input-scale {users.scale / factor:.2g}"
        yield f"on inputs {factor:.3g} times as large, so {remedy}", factor * inputs
    blocks = users.stations if isinstance(users, Users) else 1
    if inputs.shape[1] % (2 * blocks) == 0:
        parts = inputs.unflatten(1, (blocks, 2, -1))
        here = "here the real ones come first"
        yield f"with real and imaginary parts in turn; {here}", parts.transpose(2, 3).flatten(1)
        yield f"with the imaginary parts first; {here}", parts.flip(2).flatten(1)


def _other_scalings(
    positions: Positions, settings: Settings, inputs: Tensor
) -> Iterator[tuple[str, Tensor]]:
    """The metres that reach a user's network as `inputs` would under another scaling or order."""
    metres, statistics = positions.area.metres, positions.coordinates
    if settings.scaling is not None:
        statistics = scaling_statistics(positions, settings)
    given = scaled_frame(settings.scaling or "none", statistics)
    for scaling in SCALINGS:
        taken = scaled_frame(scaling, statistics).inputs(metres.coordinates(inputs))
        yield f"with --scaling {scaling}", metres.inputs(given.coordinates(taken))
        swapped = taken[:, [1, 0, *range(2, taken.shape[1])]]
        cause = f"with --scaling {scaling} and the first two coordinates in the other order"
        yield cause, metres.inputs(given.coordinates(swapped))


def _gains(scores: Tensor, targets: Tensor) -> Tensor:
    """The targets `[..., beam]` of the beams with the highest scores."""
    chosen = scores.argmax(-1, keepdim=True).expand(*targets.shape[:-1], 1)
    return targets.gather(-1, chosen)[..., 0]
