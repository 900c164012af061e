"""Any task's test set for a smoothed model: attacked through its noise, and scored on other."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any, cast

import torch
from torch import Tensor, nn

from advmimo.attacks.problem import make_problem
from advmimo.attacks.testbed import Aim, Findings, Rehearsal
from advmimo.backends.scoring import Scorer
from advmimo.models.joint import map_networks
from advmimo.models.noise import Smoothed, standard_noise, without_noise
from advmimo.models.origin import keep_origin, origin_of
from advmimo.results import smoothed
from advmimo.results.metrics import CLEAN, Measurement, Measurements, plain
from advmimo.runtime.seeding import stream
from advmimo.tasks.optional_members import OptionalMembers
from advmimo.tasks.protocol import Sampling, Task, TestSet
from advmimo.threats.threat import Threat


def open_test_set(task: Task, model: nn.Module, sampling: Sampling, *others: object) -> TestSet:
    """The task's own, unless the model or one of the `others` that take part is smoothed."""
    if any(isinstance(each, Smoothed) for each in (model, sampling.second_model, *others)):
        return SmoothedTestSet(task, model, sampling)
    return task.test_set(model, sampling)


class _Draws:
    """The draw of noise that every network gets for now, however often a test set calls it."""

    def __init__(self, seed: int) -> None:
        self._seed, self._current = seed, ("noise that picks the inputs", 0)

    def each(self, purpose: str) -> Iterator[int]:
        for index in range(smoothed.SCORING_DRAWS):
            self._current = purpose, index
            yield index

    def like(self, x: Tensor) -> Tensor:
        return standard_noise(x, stream(self._seed, *self._current, device=x.device))

    def held(self, model: nn.Module) -> nn.Module:
        """`model` in the form that its task knows, with any noise of its own from these draws."""
        if not isinstance(model, Smoothed):
            return model
        held = map_networks(model.network, lambda each: _OnDraw(each, model.noise, self.like))
        keep_origin(held, origin_of(model))
        return held.eval()


class _OnDraw(nn.Module):
    def __init__(self, network: nn.Module, noise: float, draw: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.network, self._noise, self._draw = network, noise, draw

    def forward(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        return self.network(x + self._noise * self._draw(x), *args, **kwargs)


class SmoothedTestSet:
    """It has no `survey`, whose attacks would not know of the noise."""

    def __init__(self, task: Task, model: nn.Module, sampling: Sampling) -> None:
        self._draws, self._model, self._seed = _Draws(sampling.seed), model, sampling.seed
        self._held, second = self._draws.held(model), sampling.second_model
        second = None if second is None else self._draws.held(second)
        self.own = task.test_set(self._held, sampling._replace(second_model=second))
        self.x, self.threat = self.own.x, self.own.threat
        self._optional = OptionalMembers.of(self.own)

    def aims(self, model: nn.Module) -> Sequence[Aim]:
        return [_smoothed(aim, model) for aim in self.own.aims(self._for_aims(model))]

    def search_aims(self, model: nn.Module) -> Sequence[Aim]:
        aims = self.own.search_aims(self._for_aims(model))
        return [_smoothed(aim, model, self._optional.has_front) for aim in aims]

    def rehearsal(self, model: nn.Module) -> Rehearsal | None:
        rehearse = self._optional.rehearsal
        found = rehearse(without_noise(model)) if rehearse else None
        if found is None:
            return None
        aims = [_smoothed(aim, model) for aim in found.aims]
        return found._replace(aims=aims, judge=found.judge and _smoothed(found.judge, model))

    def measure(self, findings: Findings) -> tuple[Measurements, Tensor]:
        if not isinstance(self._model, Smoothed):
            return self.own.measure(findings)
        findings, each_draw = self._with_one_candidate(findings), []
        for index in self._draws.each("noise that is scored"):
            measured, x_adv = self.own.measure(findings._replace(noise_draw=index))
            each_draw.append(measured)
        found = _mean(each_draw)
        # A test set may have kept these from its first draw.
        found |= {metric: each for metric, each in self._clean.items() if metric in found}
        return found | plain({smoothed.NOISE: self._model.noise}), x_adv

    def utility(self, model: nn.Module) -> Measurements:
        if not isinstance(model, Smoothed):
            return self.own.utility(model)
        held = self._draws.held(model)
        return _mean([self.own.utility(held) for _ in self._draws.each("noise that is scored")])

    def certified(self, evidence: Tensor) -> Measurements:
        return self.own.certified(evidence)

    def export(self, x_adv: Tensor) -> Mapping[str, Tensor]:
        return self.own.export(x_adv)

    @cached_property
    def _clean(self) -> Measurements:
        return CLEAN.of_all(self.utility(self._model))

    def _for_aims(self, model: nn.Module) -> nn.Module:
        """Where aims put a front before the networks, the noise must lie behind that."""
        if isinstance(model, Smoothed) and self._optional.has_front:
            return map_networks(model.network, lambda each: Smoothed(each, model.noise))
        return without_noise(model)

    @torch.no_grad()
    def _with_one_candidate(self, findings: Findings) -> Findings:
        """Each row's worst, by other draws than are scored: or luck would pass for harm."""
        if len(findings.candidates) == 1:
            return findings
        harm, total = self._optional.harm or self._last_aim, torch.zeros(())
        chance = stream(self._seed, "chance that chooses an aim")
        found = list(zip(findings.candidates, findings.variables, findings.threats, strict=True))
        for _ in self._draws.each("noise that chooses an aim"):
            inputs = (
                threat.drawn(self.x, chance).inputs(self.x, variable) if threat.is_random else x_adv
                for x_adv, variable, threat in found
            )
            total = total + torch.stack(list(map(harm, inputs)))
        worst = total.nan_to_num(torch.inf).argmax(0)
        axis = found[0][0].ndim - self.x.ndim
        rows = torch.arange(len(self.x), device=worst.device)

        def chosen(options: Sequence[Tensor]) -> list[Tensor]:
            stacked = torch.stack(list(options)).movedim(1 + axis, 1)
            return [stacked[worst.to(stacked.device), rows].movedim(0, axis)]

        candidates, threats = chosen(findings.candidates), findings.threats[:1]
        are_alike = len({each.shape for each in findings.variables}) == 1
        variables = chosen(findings.variables) if are_alike else candidates
        return findings._replace(candidates=candidates, variables=variables, threats=threats)

    def _last_aim(self, x_adv: Tensor) -> Tensor:
        """`[n]`: its objective on the present draw, summed over the networks that it has."""
        aim = self.own.aims(self._held)[-1].under(self.threat)
        bare = Threat(eps=0.0, fixed_inputs=self.threat.fixed_inputs)
        each = x_adv if x_adv.ndim > self.x.ndim else x_adv[None]
        problem = make_problem(aim.model, each[0], aim.objective, bare)
        inputs = each.expand(len(problem.models), *each.shape[1:])
        values = []
        for network, objective, x in zip(problem.models, problem.objectives, inputs, strict=True):
            region = make_problem(network, x, objective, bare).region
            values.append(Scorer(network, objective, region).value(region.centre))
        return torch.stack(values).sum(0)


def _smoothed(aim: Aim, model: nn.Module, has_noise: bool = False) -> Aim:
    """With the noise of `model`. If the aim has that within, an attack need only average."""
    if not isinstance(model, Smoothed):
        return aim
    noise = 0.0 if has_noise else model.noise
    if isinstance(aim.model, Sequence):
        return aim._replace(model=[Smoothed(each, noise) for each in aim.model])
    return aim._replace(model=Smoothed(aim.model, noise))


def _mean(draws: Sequence[Measurements]) -> Measurements:
    """An interval stays as wide as that of one draw, which errs on the safe side."""
    return {
        metric: Measurement(*_averaged([draw[metric] for draw in draws if metric in draw]))
        for metric in draws[0]
    }


def _averaged(values: Sequence[Any]) -> Any:
    """Number by number, in any nesting. What is the same in all, such as a count, is kept."""
    first = values[0]
    if all(each == first for each in values):
        return first
    if any(each is None for each in values):
        return None
    if isinstance(first, Mapping):
        return {key: _averaged([each[key] for each in values]) for key in first}
    if isinstance(first, list | tuple):
        parts = [_averaged(same) for same in zip(*values, strict=True)]
        return parts if isinstance(first, list) else tuple(parts)
    return first if isinstance(first, str) else fmean(cast(Sequence[float], values))
