"""What a certificate of a smoothed power model bounds, for each aim."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from advmimo.certify.reach import l2_reach
from advmimo.errors import InputError
from advmimo.tasks.expectation import Expectation, IsBroken
from advmimo.tasks.power import measures, metrics
from advmimo.tasks.power.aims import OfSpectralEfficiency
from advmimo.tasks.power.central import by_cell
from advmimo.tasks.power.enclosure import reach_of
from advmimo.tasks.power.fading import PathLoss, fading_within
from advmimo.tasks.power.gains import Gains
from advmimo.tasks.power.settings import MAX_POWER_MW, Settings
from advmimo.tasks.power.threats import false_reports
from advmimo.threats.threat import Threat


def power_expectation(
    settings: Settings, aim: str, model: nn.Module, x: Tensor, gains: Gains | None
) -> Expectation:
    """For true positions or gains `x`. Any aim but the budget needs their `gains`."""
    inputs = PathLoss(settings).to(x.device)(x) if settings.lies_through_path_loss else x
    reach = partial(_reach, settings, inputs)
    if aim == "budget":
        broken = IsBroken(metrics.over_budget(settings.users))
        parts = [(network, broken) for network in by_cell(model, settings)]
        return Expectation(measures.BROKEN, parts, 1.0, False, inputs, reach)
    if settings.threat_for(aim) == "per_cell":
        raise InputError(
            "all cells of a smoothed model add the same noise, which does not hide the differences "
            "between their lies; for a floor on SE give --threat shared or offset"
        )
    assert gains is not None
    if aim == "own_se":
        own = OfSpectralEfficiency(gains, lambda se: se[:, settings.spoofed].mean(1))
        most = _most_se(gains, settings.spoofed)
        return Expectation(measures.OWN_SE, [(model, own)], most, False, inputs, reach)
    metric, score = {
        "sum_se": (measures.SUM_SE, partial(torch.sum, dim=1)),
        "weakest_user": (measures.WEAKEST_USER_SE, partial(torch.amin, dim=1)),
    }[aim]
    se = OfSpectralEfficiency(gains, score)
    return Expectation(metric, [(model, se)], 0.0, True, inputs, reach)


def _most_se(gains: Gains, users: list[int]) -> float:
    """That of one of these users with all of its cell's power, while all others are silent."""
    most = 0.0
    for user in users:
        powers = torch.zeros_like(gains.signal)
        powers.view(len(powers), -1)[:, user] = MAX_POWER_MW
        most = max(most, float(metrics.users_se(powers, gains).max()))
    return most


def _reach(settings: Settings, inputs: Tensor, threat: Threat, x: Tensor) -> Tensor:
    """Of one cell's lie. An offset is one of the lies that move each user freely."""
    free = false_reports(replace(settings, threat="shared"), "sum_se")
    free = replace(free, eps=threat.eps, norm=threat.norm)
    if not settings.lies_through_path_loss:
        return l2_reach(free, x)
    least, most = fading_within(x, reach_of(x, free), settings)
    radius: Tensor = torch.maximum(most - inputs, inputs - least).double().norm(dim=1)
    return radius
