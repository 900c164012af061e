"""Fitting someone else's networks of large-scale fading: which gains they take, and how scaled."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.graph.weights import affine, linear
from advmimo.runtime.seeding import stream
from advmimo.tasks.power.fading import fading_db, inputs_to_fading
from advmimo.tasks.power.geometry import draw_positions
from advmimo.tasks.power.settings import (
    FADING_CENTRE_DB,
    FADING_SCALINGS,
    FADING_UNIT_DB,
    LINKS,
    LOCAL_LINKS,
    NOISE_DBM,
    Settings,
    System,
)
from advmimo.tasks.power.user_data import read_drops, stated_statistics

# Their means come within 0.03 dB.
_STATISTICS_GAINS = 2_000_000


def links_of(system: System, links: str) -> Tensor:
    """`[cell, width]`: where among all gains `[bs, cell, ue]` each network finds its inputs."""
    cells = system.cells
    places = torch.arange(cells * cells * system.users).view(cells, cells, -1)
    own, by_cell = places.diagonal().T, places.transpose(0, 1)
    if links in LOCAL_LINKS:
        return {"from_station": places, "to_users": by_cell, "own": own}[links].flatten(1)
    common = {
        "all": places,
        "all_by_cell": by_cell,
        "all_by_user": places.movedim(0, -1),
        "serving": own,
    }
    return common[links].flatten().expand(cells, -1)


def links_with(width: int, system: System) -> list[str]:
    return [links for links in LINKS if links_of(system, links).shape[1] == width]


def fading_adapter(settings: Settings, cell: int) -> nn.Sequential:
    """From the task's own inputs to those of that cell's network."""
    mean, std = (part[cell] for part in _statistics(settings))
    ops = [affine(scale=FADING_UNIT_DB / std, shift=(FADING_CENTRE_DB - mean) / std).module()]
    if settings.links != "all":
        # A dense layer, so that a dense chain can still be certified.
        picks = links_of(settings, settings.links)[cell]
        weight = nn.functional.one_hot(picks, settings.network_width).float()
        ops.insert(0, linear(weight, trainable=False).module())
    return nn.Sequential(*ops).eval()


def other_fading_readings(inputs: Tensor, settings: Settings) -> Iterator[tuple[str, Tensor]]:
    """Other inputs `[cell, n, width]` that the networks may take, with what to tell the user."""
    every_gain = inputs_to_fading(inputs, settings).flatten(1)
    for links in links_with(links_of(settings, settings.links).shape[1], settings):
        if settings.central and links in LOCAL_LINKS:
            continue
        gains = every_gain[:, links_of(settings, links)].transpose(0, 1)
        option = f"--links {links} and " * (links != settings.links)
        for scaling in FADING_SCALINGS:
            other = replace(settings, links=links, scaling=scaling, statistics="")
            mean, std = (part[:, None] for part in _statistics(other))
            cause = f"with {option}--scaling {scaling}"
            yield cause + ", without --statistics" * bool(settings.statistics), (gains - mean) / std
        if settings.statistics and links != settings.links:
            mean, std = (part[:, None] for part in _statistics(replace(settings, links=links)))
            yield f"with --links {links}", (gains - mean) / std
        low, high = float(gains.min()), float(gains.max())
        for centre, unit, how in (
            (float(gains.mean()), float(gains.std()), "one z-score for all gains"),
            (low, high - low, "gains scaled from 0 to 1"),
            (0, -1, "path loss, which is positive"),
            (0, 10, "bels"),
            (0, 100, "dB over 100"),
        ):
            cause = (
                f"on {how}; give {option}a --statistics file with mean and std, "
                f"which are about {centre:.4g} and {unit:.3g}"
            )
            yield cause, (gains - centre) / unit


def _statistics(settings: Settings) -> tuple[Tensor, Tensor]:
    """Each `[cell, width]`: a network takes (β - mean) / std, with β in dB."""
    places = links_of(settings, settings.links)
    if settings.scaling != "zscore":
        mean = torch.full(places.shape, NOISE_DBM if settings.scaling == "db_over_noise" else 0.0)
        return mean.double(), torch.ones_like(mean).double()
    if not settings.statistics:
        mean, std = _simulated_statistics(settings.system)
        return mean[places], std[places]
    path = settings.statistics
    if (stated := stated_statistics(path)) is None:
        gains = inputs_to_fading(read_drops(path, settings).inputs(settings), settings).flatten(1)
        return gains.mean(0)[places], gains.std(0)[places]
    mean, std = stated
    width = places.shape[1]
    is_usable = mean.isfinite().all() and std.isfinite().all() and (std != 0).all()
    if not {len(mean), len(std)} <= {1, width, places.numel()} or not is_usable:
        raise InputError(
            f"{path}: mean and std need one value, {width} for --links {settings.links}, or a row "
            "of those for each cell; and std must not be 0"
        )
    mean, std = (part.view(-1, min(len(part), width)).expand(places.shape) for part in (mean, std))
    return mean, std


@lru_cache(maxsize=4)
def _simulated_statistics(system: System) -> tuple[Tensor, Tensor]:
    """Of each gain, `[L L K]`. The users of a cell are alike."""
    drops = max(_STATISTICS_GAINS // (system.cells**2 * system.users), 20)
    gains = fading_db(draw_positions(system, drops, stream(0, "statistics")), system)
    std, mean = torch.std_mean(gains, (0, 3))
    return mean.repeat_interleave(system.users), std.repeat_interleave(system.users)
