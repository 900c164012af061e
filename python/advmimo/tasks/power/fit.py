"""What a network's powers tell of it: its cell, its precoder and how it takes its input.

All three follow from how well the powers correlate with the optimum on some drops. A reading is
only rejected for one that fits clearly better, so a weak network is taken at the user's word.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from advmimo.arrays import check_outputs
from advmimo.errors import InputError
from advmimo.runtime.seeding import stream
from advmimo.tasks.evidence import is_clearly_above
from advmimo.tasks.power.fading import PathLoss
from advmimo.tasks.power.geometry import draw_positions, to_inputs
from advmimo.tasks.power.settings import PRECODERS, Settings, System
from advmimo.tasks.power.shipped import load_test_drops
from advmimo.tasks.power.simulation import optimal_powers

_SHIPPED_DROPS, _DROPS_AT_ONCE = 600, 2000
# For a system with no shipped drops, they are simulated.
SIMULATED_DROPS, _REALISATIONS = 64, 25
_MARGIN = 0.08
# A weaker correlation than this says nothing of the precoder or the scaling.
_LEAST_TELLING = 0.5
GOOD_FIT = 0.92
"""No other input scaling need be tried for networks of positions that correlate this well."""
# A reading is sure if it leaves at most this share of what the other leaves unexplained. A
# half-trained MR network has learnt distances but not angles, which makes it look like M-MMSE.
_SURE_PRECODER = {"mr": 0.5, "mmmse": 0.25}
_SURE_SCALING = 0.67
_SURE_ERROR = 0.8


class Probe(NamedTuple):
    inputs: Tensor
    """`[n, 2 L K]`."""
    optima: dict[str, Tensor]
    """Each precoder's powers `[n, cell, ue]`."""

    def inputs_for(self, settings: Settings) -> Tensor:
        """The model's."""
        return PathLoss(settings)(self.inputs) if settings.takes_fading else self.inputs


class Verdict(NamedTuple):
    """On the precoder."""

    likelier: str | None
    is_sure: bool
    figures: str


@lru_cache(maxsize=4)
def probe_of(system: System) -> Probe:
    if system == System():
        drops = load_test_drops().select(slice(_SHIPPED_DROPS))
        optima = {precoder: drops.powers_mw(precoder) for precoder in PRECODERS}
        return Probe(to_inputs(drops.positions_m, system), optima)
    count = max(SIMULATED_DROPS, 5 * SIMULATED_DROPS // system.users)
    return probe_at(draw_positions(system, count, stream(0, "probe")), system)


def probe_at(positions_m: Tensor, system: System) -> Probe:
    optima = {
        precoder: optimal_powers(positions_m, precoder, _REALISATIONS, antennas=system.antennas)
        for precoder in PRECODERS
    }
    return Probe(to_inputs(positions_m, system), optima)


@torch.no_grad()
def powers_of(networks: Sequence[nn.Module], inputs: Tensor, system: System) -> Tensor:
    """`[n, cell, ue]` in mW, from inputs `[n, width]`, or from such inputs for each cell."""
    cells = (
        torch.cat([check_outputs(network(part)) for part in x.split(_DROPS_AT_ONCE)])
        for network, x in zip(networks, inputs.expand(len(networks), -1, -1), strict=True)
    )
    return torch.stack([outputs[:, : system.users] for outputs in cells], 1)


def check_order(powers: Tensor, probe: Probe, names: Sequence[str]) -> None:
    """`names` has one for each cell's network."""
    homes = []
    for cell, own in enumerate(powers.unbind(1)):
        fits = _fit(own[:, None], probe)
        best = int(fits.mean(0).argmax())
        leads = (fits[:, best], fits[:, best] - fits[:, cell])
        homes.append(best if all(is_clearly_above(lead, _MARGIN) for lead in leads) else cell)
    misplaced = [cell for cell, home in enumerate(homes) if home != cell]
    if not misplaced:
        return
    cell, remedy = misplaced[0], "give each cell's own, in the cells' order"
    if len(set(homes)) == len(homes):
        order = ", ".join(str(homes.index(home) + 1) for home in range(len(homes)))
        remedy = f"cells run along y first, so give them in the order {order}"
    raise InputError(
        f"{names[cell]} is given for cell {cell + 1}, but its powers are those of cell "
        f"{homes[cell] + 1}; {remedy}"
    )


def correlation(powers: Tensor, probe: Probe) -> float:
    """With the optimum, in the cell where it is weakest."""
    return float(_fit(powers, probe).mean(0).min())


def better_reading(powers: Tensor, others: Mapping[str, Tensor], probe: Probe) -> str | None:
    """The key of the other powers that fit best, if they fit clearly better."""
    fits = {key: _fit(other, probe).mean(1) for key, other in others.items()}
    key, own = max(fits, key=lambda key: float(fits[key].mean())), _fit(powers, probe).mean(1)
    if fits[key].mean() < _LEAST_TELLING:
        return None
    closer = _unexplained(fits[key]) < _SURE_SCALING * _unexplained(own)
    return key if is_clearly_above(fits[key] - own, 0 if closer else 2 * _MARGIN) else None


def closer_reading(
    powers: Tensor, others: Mapping[str, Tensor], probe: Probe
) -> tuple[str, float, float] | None:
    """The key of other powers that correlate as well and miss by clearly less; and both misses.

    Most of what a network of gains does is to follow its own users' gains. It still does under
    many a wrong reading, but by too much or too little, which no correlation shows.
    """
    least = max(float(_fit(powers, probe).mean()) - _MARGIN / 4, _LEAST_TELLING)
    misses = {
        key: _miss(other, probe)
        for key, other in others.items()
        if _fit(other, probe).mean() > least
    }
    key = min(misses, key=lambda key: float(misses[key].mean()), default=None)
    own = _miss(powers, probe)
    if key is None or not is_clearly_above(
        own - misses[key], (1 - _SURE_ERROR) * float(own.mean())
    ):
        return None
    return key, float(own.mean().sqrt()), float(misses[key].mean().sqrt())


def _miss(powers: Tensor, probe: Probe) -> Tensor:
    """`[n]`: the mean squared error in mW², from whichever optimum is closer."""
    errors = [(powers - optimum).square().mean((1, 2)) for optimum in probe.optima.values()]
    return min(errors, key=lambda each: float(each.mean())).double()


def unrelated_cells(powers: Tensor, probe: Probe) -> list[int]:
    """Those whose powers follow neither optimum, from 0."""
    fits = _fit(powers, probe).unbind(1)
    return [cell for cell, fit in enumerate(fits) if not is_clearly_above(fit, _MARGIN)]


def precoder_of(powers: Tensor, probe: Probe) -> Verdict:
    fits = {precoder: _agreement(powers, optimum) for precoder, optimum in probe.optima.items()}
    by_cell = [
        _verdict({p: fit[:, cell] for p, fit in fits.items()}) for cell in range(powers.shape[1])
    ]
    sure = {verdict.likelier: cell for cell, verdict in enumerate(by_cell) if verdict.is_sure}
    if len(sure) > 1:
        cells = " and ".join(f"cell {cell + 1}'s for {name}" for name, cell in sure.items())
        raise InputError(f"the powers are not all for one precoder: {cells}")
    return _verdict({precoder: fit.mean(1) for precoder, fit in fits.items()})


def _verdict(fits: Mapping[str, Tensor]) -> Verdict:
    worse, better = sorted(fits, key=lambda precoder: float(fits[precoder].mean()))
    figures = (
        f"the powers correlate {fits[better].mean():.2f} with the optimum for {better}, and "
        f"{fits[worse].mean():.2f} with that for {worse}"
    )
    if fits[better].mean() < _LEAST_TELLING or not is_clearly_above(
        fits[better] - fits[worse], _MARGIN
    ):
        return Verdict(None, False, figures)
    is_sure = _unexplained(fits[better]) < _SURE_PRECODER[better] * _unexplained(fits[worse])
    return Verdict(better, is_sure, figures)


def _unexplained(fit: Tensor) -> float:
    return 1 - float(fit.mean()) ** 2


def _fit(powers: Tensor, probe: Probe) -> Tensor:
    """`_agreement` with whichever optimum is closer in each cell."""
    fits = torch.stack([_agreement(powers, optimum) for optimum in probe.optima.values()])
    closer = fits.mean(1, keepdim=True).argmax(0, keepdim=True)
    return fits.gather(0, closer.expand(1, *fits.shape[1:]))[0]


def _agreement(powers: Tensor, optimum: Tensor) -> Tensor:
    """`[n, cell]`, whose mean over the drops is each cell's correlation."""
    return (_standardised(powers) * _standardised(optimum)).mean(-1)


def _standardised(powers: Tensor) -> Tensor:
    values = powers.double().nan_to_num(0, 0, 0)
    values = values - values.mean(0)
    return values / values.square().mean((0, 2), keepdim=True).sqrt().clamp_min(1e-9)
