"""Scoring attacks on the test drops."""

from dataclasses import dataclass
from typing import cast

from torch import Tensor, nn

from advmimo.attacks.testbed import Aim, Findings
from advmimo.backends.dispatch import Backend
from advmimo.results.metrics import CERTIFIED, CLEAN, Measurement, Measurements, plain
from advmimo.results.statistics import mean_interval
from advmimo.runtime.progress import Progress, silent
from advmimo.tasks.expectation import Expectation
from advmimo.tasks.power import measures, metrics
from advmimo.tasks.power.aims import aim_at
from advmimo.tasks.power.enclosure import enclosure
from advmimo.tasks.power.expectation import power_expectation
from advmimo.tasks.power.fading import inputs_to_fading
from advmimo.tasks.power.fit import powers_of
from advmimo.tasks.power.gains import Gains
from advmimo.tasks.power.geometry import base_stations, to_positions
from advmimo.tasks.power.misled_solver import misled_powers
from advmimo.tasks.power.se_limits import se_bounds
from advmimo.tasks.power.settings import Settings
from advmimo.tasks.power.threats import by_listener, false_reports, listeners
from advmimo.threats.threat import Threat


@dataclass(frozen=True)
class PowerTestSet:
    settings: Settings
    model: nn.Module
    x: Tensor
    """The true positions or gains, whichever the attacker makes false."""
    positions_m: Tensor | None
    """None where the data has only large-scale fading, and then SE is not known."""
    gains: Gains | None
    """Of the first drops of `x`, at their true positions; of all, if `aim` is at SE."""
    baselines: Measurements
    aim: str
    """That of the settings; but the sum SE in place of a budget that no output can pass."""
    progress: Progress = silent

    @property
    def threat(self) -> Threat:
        return false_reports(self.settings, self.aim)

    def aims(self, model: nn.Module) -> list[Aim]:
        """For the budget, a bound is on one cell's sum, whatever the lie does to the others."""
        if self.aim == "budget":
            return [Aim(listeners(model, self.settings), metrics.over_budget(self.settings.users))]
        return [self.search_aims(model)[0]._replace(threat=None)]

    def joint_aim(self, model: nn.Module) -> Aim | None:
        """Only where one lie was asked for; a certificate's default is a lie for each cell."""
        return self.search_aims(model)[0] if self.settings.threat == "shared" else None

    def enclosure(
        self, network: nn.Module, x: Tensor, threat: Threat
    ) -> tuple[nn.Module, Tensor, Threat]:
        return enclosure(network, x, threat, self.settings)

    def limits(
        self, model: nn.Module, threat: Threat, seconds: float, backend: Backend, progress: Progress
    ) -> Measurements:
        assert self.gains is not None
        found = se_bounds(
            model,
            self.x,
            self.gains,
            self.settings,
            eps=threat.largest_eps,
            norm=threat.norm,
            time_limit_s=seconds,
            backend=backend,
            progress=progress,
        )
        return metrics.proven_se(*found)

    def search_aims(self, model: nn.Module) -> list[Aim]:
        """The `aim`, and beside the budget the sum SE."""
        first = aim_at(self.aim, self.settings, model, self.gains)
        if self.aim != "budget" or self.settings.budget_only or self.gains is None:
            return [first]
        beside = aim_at("sum_se", self.settings, model, self.gains)
        return [first, beside._replace(aside_on=len(self.gains.signal))]

    def measure(self, findings: Findings) -> tuple[Measurements, Tensor]:
        """The inputs are `[cell, n, width]`, or `[n, width]` where all cells hear one lie."""
        (first,) = findings.candidates
        x_adv = by_listener(first, self.threat)
        powers = self._powers(self.model, x_adv)
        aim = plain({measures.OBJECTIVE: "sum_power" if self.aim == "budget" else self.aim})
        if self.gains is None:
            return aim | metrics.infeasibility(powers) | self.baselines, x_adv
        se = metrics.users_se(powers[: len(self.gains.signal)], self.gains)
        harm = metrics.infeasibility(powers) | metrics.se_measures(se, self.settings.spoofed)
        by_cell = {measures.CELL: se.sum(2).mean(0).tolist()}
        harm[measures.SUM_SE] = harm[measures.SUM_SE]._replace(by_group=by_cell)
        clean = self.utility(self.model)
        if self.aim == "sum_se":
            harm |= _worst(harm, clean)
        elif findings.asides:
            lies = by_listener(findings.asides[0], false_reports(self.settings, "sum_se"))
            harm |= _worst(self._se_measures(self.model, lies), clean)
        if self.settings.aim == "sum_se" and self.settings.solver_drops and not findings.noise_draw:
            harm |= self._misled_solver(x_adv, se.sum((1, 2)))
        return aim | harm | CLEAN.of_all(clean) | self.baselines, x_adv

    def utility(self, model: nn.Module) -> Measurements:
        return self._se_measures(model, self.x)

    def _powers(self, model: nn.Module, inputs: Tensor) -> Tensor:
        return powers_of(listeners(model, self.settings), inputs, self.settings)

    def _se_measures(self, model: nn.Module, inputs: Tensor) -> Measurements:
        if self.gains is None:
            return {}
        powers = self._powers(model, inputs[..., : len(self.gains.signal), :])
        return metrics.se_measures(metrics.users_se(powers, self.gains), self.settings.spoofed)

    def _misled_solver(self, lies: Tensor, network_se: Tensor) -> Measurements:
        """The network's sum SE on all drops, plus the solver's lead over it on the first ones.

        Drops differ far more than the two do, so the solver's own mean on a few of them could not
        be set beside the other figures.
        """
        assert self.gains is not None
        assert self.positions_m is not None
        first = slice(self.settings.solver_drops)
        truth = self.positions_m[first]
        powers = misled_powers(truth, lies[..., first, :], self.settings, self.progress)
        gains = self.gains.select(first)
        estimates = metrics.users_se(powers, gains).sum((1, 2)) - network_se[first]
        estimates += network_se.mean()
        interval = mean_interval(estimates) if 1 < len(estimates) < len(self.x) else None
        optimum = self.baselines[measures.OPTIMUM.of(measures.SUM_SE)].value
        return {measures.SOLVER_SUM_SE: Measurement(float(estimates.mean()), interval)} | plain(
            {CLEAN.of(measures.SOLVER_SUM_SE): optimum, measures.SOLVER_SAMPLES: len(estimates)}
        )

    def certified(self, evidence: Tensor) -> Measurements:
        return {CERTIFIED: metrics.share_of_outputs(evidence)}

    def expectation(self, model: nn.Module) -> Expectation:
        return power_expectation(self.settings, self.aim, model, self.x, self.gains)

    @property
    def has_front(self) -> bool:
        return self.settings.lies_through_path_loss

    def export(self, x_adv: Tensor) -> dict[str, Tensor]:
        if self.settings.lies_about_gains:
            extras = {"fading_db": inputs_to_fading(x_adv, self.settings)}
        else:
            extras = {"positions_m": to_positions(x_adv, self.settings)}
        extras["powers_mw"] = self._powers(self.model, x_adv)
        return extras | (
            {"base_stations_m": base_stations(self.settings)} if x_adv is self.x else {}
        )


def _worst(attacked: Measurements, clean: Measurements) -> Measurements:
    """The attacker may always tell the truth.

    It chooses once for all drops: a choice for each would give noise, or a surrogate's attack, a
    look at the model.
    """
    worse = min(attacked, clean, key=lambda each: cast(float, each[measures.SUM_SE].value))
    return {
        measures.WORST_SUM_SE: worse[measures.SUM_SE]._replace(by_group={}),
        measures.WORST_USER_SE: worse[measures.USER_SE],
        CLEAN.of(measures.WORST_SUM_SE): clean[measures.SUM_SE],
    }
