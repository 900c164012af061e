"""What a choice of beams gives each user."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.results.metrics import Metric
from advmimo.tasks.beam import measures
from advmimo.tasks.beam.users import SplitUsers, Users

_MOST_LOST_DB = 60.0


class Scores(NamedTuple):
    """For each user; all but the last two are `[user, bs]`."""

    squared_error: Tensor
    top1: Tensor
    top3: Tensor
    lost_db: Tensor
    rate: Tensor


def worst_scores(scored: Sequence[Scores], guides: Sequence[Scores]) -> tuple[Scores, Tensor]:
    """Each user's figures from the candidates that `guides` have as the worst for them.

    Also `[user]`: the candidate with the lowest rate.
    """
    users, worst = torch.arange(len(scored[0].rate), device=scored[0].rate.device), []
    figures = zip(
        zip(*scored, strict=True), zip(*guides, strict=True), (1, -1, -1, 1, -1), strict=True
    )
    for values, guide, sign in figures:
        chosen = (sign * torch.stack(guide).reshape(len(guide), len(users), -1).sum(-1)).argmax(0)
        worst.append(torch.stack(values)[chosen, users])
    return Scores(*worst), chosen


def keys_for(users: SplitUsers, targets: Tensor) -> dict[Metric, Metric | None]:
    """The metrics that go by another name for these users, or by None where they do not apply."""
    lost: dict[Metric, Metric | None]
    lost = dict.fromkeys((measures.POWER_LOST, measures.POWER_LOST_BOUND))
    if isinstance(users, Users):
        return lost if users.positions is None else {}
    keys: dict[Metric, Metric | None]
    keys = dict.fromkeys((measures.RATE, measures.EFFECTIVE_RATE, measures.RATE_FLOOR))
    if users.has_labels:
        keys |= {measures.MSE: None, measures.TOP1: None, measures.RATE_RATIO: measures.ACCURACY}
        return keys | lost | {measures.RATE_FLOOR_RATIO: measures.ACCURACY_FLOOR}
    keys[measures.RATE_RATIO] = measures.GAIN_RATIO
    keys[measures.RATE_FLOOR_RATIO] = measures.GAIN_FLOOR_RATIO
    # Rates are no powers; nor are targets that mark the best beams, and leave the others 0.
    are_powers = users.settings.target == "gain" and targets[targets.any(-1)].median() > 0
    return keys if are_powers else keys | lost


def gain_of(gains: Tensor, beams: Tensor) -> Tensor:
    """`[user]`: the summed `gains` `[user, bs, beam]` of `beams` `[user, bs]`."""
    return gains.gather(-1, beams[..., None]).sum((1, 2))


def lost_db(gains: Tensor, received: Tensor) -> Tensor:
    """`[user]`: the best beams' summed power over that `received`. A null counts as 60 dB."""
    best = gains.amax(-1).sum(1).double()
    return (10 * (best / received).log10()).nan_to_num(0).clamp(0, _MOST_LOST_DB)
