"""Choosing test drops that a model gets right, and scoring attacks on them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.joint import members
from advmimo.objectives import SumAbove
from advmimo.progress import Progress
from advmimo.protocols import Row
from advmimo.seeding import stream
from advmimo.tasks.power.gains import Gains
from advmimo.tasks.power.geometry import draw_positions, to_inputs, to_positions
from advmimo.tasks.power.metrics import infeasibility, infeasible, se_by_cell
from advmimo.tasks.power.settings import MAX_POWER_MW, Settings, System
from advmimo.tasks.power.shipped import load_test_drops
from advmimo.tasks.power.simulation import channel_gains
from advmimo.tasks.power.solver import max_product_powers

DEFAULT_SAMPLES = 500
# Where no gains are shipped, SE is that of this many drops, which are simulated on the spot.
SIMULATED_SE_DROPS = 50
_DROPS_AT_ONCE = 2000
_LEAST_FEASIBLE_SHARE = 0.01


@dataclass(frozen=True)
class PowerTrial:
    system: System
    model: nn.Module
    x: Tensor
    gains: Gains
    """Of the first drops of `x`, at their true positions."""
    baselines: Row

    @property
    def objectives(self) -> list[SumAbove]:
        return [SumAbove(MAX_POWER_MW, outputs=slice(0, self.system.users))]

    def target(self, model: nn.Module) -> list[nn.Module]:
        return members(model)

    def metrics(self, candidates: Sequence[Tensor]) -> tuple[Row, Tensor]:
        """Each cell's network sees its own input, of the one candidate `[cell, n, 2 L K]`."""
        (x_adv,) = candidates
        powers = _powers(self.model, x_adv, self.system)
        by_cell = se_by_cell(powers[: len(self.gains.signal)], self.gains)
        rates = {"sum_se": float(by_cell.sum()), "sum_se_by_cell": by_cell.tolist()}
        return infeasibility(powers) | rates | self.baselines, x_adv

    def export(self, x_adv: Tensor) -> dict[str, Tensor]:
        return {"positions_m": to_positions(x_adv, self.system)}


def new_trial(
    settings: Settings,
    model: nn.Module,
    surrogate: nn.Module | None,
    samples: int,
    seed: int,
    device: torch.device,
    progress: Progress,
) -> PowerTrial:
    """`samples` drops that are feasible in every cell, for the surrogate too if there is one.

    The shipped drops come first, in an order that the seed sets; then fresh ones as needed.
    """
    system, generator = settings.system, stream(seed, "test drops")
    pool = load_test_drops() if system == System() else None
    if pool is not None:
        order = torch.randperm(len(pool), generator=generator)
        first = pool.positions_m[order]
    else:
        first = draw_positions(system, _DROPS_AT_ONCE, generator)
    models = [model] if surrogate is None else [model, surrogate]
    positions, failures, usable = _draw_until_enough(
        first, models, samples, system, generator, device
    )
    chosen = usable.nonzero()[:samples, 0]
    x = to_inputs(positions[chosen], system).to(device)

    if pool is not None and chosen[0] < len(pool):
        known = order[chosen[chosen < len(pool)]]
        gains = Gains(*(part[known].to(device) for part in pool.gains(settings.precoder)))
        optimum = pool.powers_mw(settings.precoder)[known].to(device)
    else:
        progress("Simulating for SE", 0, 1)
        subset = positions[chosen[:SIMULATED_SE_DROPS]].to(device)
        gains = channel_gains(subset, settings.precoder, antennas=system.antennas, seed=seed)
        optimum = max_product_powers(gains.interference)
        progress("Simulating for SE", 1, 1)
    allocations = {
        "clean_sum_se": _powers(model, [x[: len(optimum)]] * system.cells, system),
        "optimal_sum_se": optimum,
        "equal_power_sum_se": torch.full_like(optimum, MAX_POWER_MW / system.users),
    }
    baselines: Row = {
        "samples": samples,
        "se_samples": len(optimum),
        "drops_examined": len(positions),
        "clean_infeasible_drops": int(failures.any(1).sum()),
        "clean_failure_rate": float(failures.double().mean()),
        "clean_failure_rate_by_cell": failures.double().mean(0).tolist(),
    }
    baselines |= {key: float(se_by_cell(p, gains).sum()) for key, p in allocations.items()}
    return PowerTrial(system, model, x, gains, baselines)


def _draw_until_enough(
    batch: Tensor,
    models: Sequence[nn.Module],
    samples: int,
    system: System,
    generator: torch.Generator,
    device: torch.device,
) -> tuple[Tensor, Tensor, Tensor]:
    """Every position drawn, the first model's failures `[n, cell]`, and the usable drops `[n]`."""
    parts, examined, found = [], 0, 0
    while True:
        inputs = [to_inputs(batch, system).to(device)] * system.cells
        failures = torch.stack([infeasible(_powers(m, inputs, system)) for m in models]).cpu()
        usable = ~failures.any(2).any(0)
        parts.append((batch, failures[0], usable))
        examined, found = examined + len(batch), found + int(usable.sum())
        if found >= samples:
            positions, failed, usable = (torch.cat(column) for column in zip(*parts, strict=True))
            return positions, failed, usable
        if found < _LEAST_FEASIBLE_SHARE * examined:
            raise InputError(
                f"with no attack only {found} of {examined:,} drops are feasible in every cell; "
                "the networks must take z-scored positions and give mW that sum to at most "
                f"{MAX_POWER_MW:g}"
            )
        batch = draw_positions(system, _DROPS_AT_ONCE, generator)


@torch.no_grad()
def _powers(model: nn.Module, inputs: Tensor | Sequence[Tensor], system: System) -> Tensor:
    """`[n, cell, ue]` in mW, from an input `[n, 2 L K]` for each cell."""
    cells = [
        torch.cat([network(part)[:, : system.users] for part in x.split(_DROPS_AT_ONCE)])
        for network, x in zip(members(model), inputs, strict=True)
    ]
    return torch.stack(cells, 1)
