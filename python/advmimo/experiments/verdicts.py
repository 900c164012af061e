"""Each row broken, safe or undecided at each budget, for objectives that have a threshold."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from advmimo import certify
from advmimo.attacks.testbed import Aim, Findings
from advmimo.backends.dispatch import Backend
from advmimo.errors import InputError
from advmimo.experiments.named_attacks import make_attack
from advmimo.objectives import Objective
from advmimo.results.metrics import Measurements
from advmimo.results.runs import Execution
from advmimo.runtime.progress import Progress
from advmimo.tasks.expectation import parts_of
from advmimo.tasks.optional_members import OptionalMembers
from advmimo.tasks.protocol import TestSet
from advmimo.threats.threat import Threat

ATTACK = "auto"
# A search starts afresh, so it is tried again only with this many times as long for each row.
_WORTH_ANOTHER_TRY = 2


class Target(NamedTuple):
    """A network that gets a perturbation of its own."""

    network: Any
    objective: Objective


class Level(NamedTuple):
    """What is known at one budget."""

    execution: Execution
    measurements: Measurements
    x_adv: Tensor


def targets_of(test_set: TestSet, model: nn.Module) -> list[list[Target]]:
    """For each aim."""
    found = []
    for aim in test_set.aims(model):
        if aim.threat is not None and aim.threat is not test_set.threat:
            raise InputError("there is no bound for an aim that has a threat of its own")
        found.append([Target(*part) for part in parts_of(aim, test_set.threat)])
    return found


@dataclass
class _Job:
    """One target at one budget. Each tensor has a row for each of the test set's."""

    threat: Threat
    x_adv: Tensor
    variable: Tensor
    broken: Tensor
    execution: Execution
    excess: Tensor
    """Of the bound over the threshold: at most 0 if safe, and infinite if no search can help."""
    seconds_a_row: float = 0.0
    """Of the linear bound."""
    last_try: float = 0.0
    """The seconds that its last search had for each row."""

    @property
    def undecided(self) -> Tensor:
        """The rows that a search may decide, nearest first."""
        rows = (~self.broken & (self.excess > 0) & self.excess.isfinite()).nonzero()[:, 0]
        return rows[self.excess[rows].argsort()]


class _Ladder:
    """One target's jobs, by rising budget.

    A row stays broken at every larger budget, and stays safe at every smaller one.
    """

    def __init__(self, test_set: TestSet, target: Target, backend: Backend) -> None:
        self._test_set, self._target, self._backend = test_set, target, backend
        self.jobs: list[_Job] = []

    def check(self, threat: Threat) -> None:
        """Refuses what cannot be bounded, before any time is spent on attacks."""
        self._verify(threat, torch.zeros(1, dtype=torch.long, device=self._test_set.x.device), 0.0)

    def attack(self, threat: Threat) -> None:
        """At a larger budget than any before."""
        x, (network, objective) = self._test_set.x, self._target
        broken = self.jobs[-1].broken if self.jobs else torch.zeros(len(x), dtype=torch.bool)
        rows = (~broken).nonzero()[:, 0].to(x.device)
        attack = make_attack(ATTACK, threat=threat.select(x, rows), backend=self._backend)
        found = attack(network, x[rows], objective.select(rows))
        assert found.success is not None
        parts = [found.x_adv, found.variable, found.success]
        last = self.jobs[-1] if self.jobs else None
        before = parts if last is None else [last.x_adv, last.variable, last.broken]
        x_adv, variable, broken = (
            old.index_put([rows], new) for old, new in zip(before, parts, strict=True)
        )
        how = Execution(found.backend, found.kernel, reason=found.reason)
        excess = torch.full_like(broken, torch.inf, dtype=torch.float64)
        self.jobs.append(_Job(threat, x_adv, variable, broken, how, excess))

    def bound(self, level: int) -> None:
        """With no search, the rows that are not yet decided."""
        job, started = self.jobs[level], time.monotonic()
        if len(rows := (~job.broken & (job.excess > 0)).nonzero()[:, 0]):
            self._settle(level, rows, 0.0)
            job.seconds_a_row = (time.monotonic() - started) / len(rows)

    def search(self, level: int, seconds: float) -> None:
        """A search starts with the linear bound, which is to take at most half of its time."""
        job = self.jobs[level]
        job.last_try = seconds / len(job.undecided)
        affordable = int(seconds / 2 / max(job.seconds_a_row, 1e-9))
        rows = job.undecided[: max(affordable, 1)].sort().values
        self._settle(level, rows, max(seconds - len(rows) * job.seconds_a_row, seconds / 2))

    def press_on(self, further: Sequence[Objective]) -> None:
        """With the rows that are broken, towards a greater harm."""
        for level, job in enumerate(self.jobs):
            attack = make_attack(ATTACK, threat=job.threat, backend=self._backend)
            network, x = self._target.network, self._test_set.x
            for rows, x_adv, variable in attack.pressed_on(network, x, further, job.broken):
                for each in self.jobs[level:]:
                    each.x_adv[rows], each.variable[rows] = x_adv, variable

    def _settle(self, level: int, rows: Tensor, seconds: float) -> None:
        found, is_enclosed = self._verify(self.jobs[level].threat, rows, seconds)
        excess = found.bound - cast(float, self._target.objective.threshold)
        self.jobs[level].excess[rows] = excess.minimum(self.jobs[level].excess[rows])
        for smaller in self.jobs[:level]:
            smaller.excess[rows[excess <= 0]] = 0
        if is_enclosed:
            self.jobs[level].excess[rows[found.broken]] = torch.inf
            return
        for job in self.jobs[level:]:
            is_new = found.broken & ~job.broken[rows]
            job.x_adv[rows[is_new]] = found.x_adv[is_new].to(job.x_adv)
            job.variable[rows[is_new]] = found.variable[is_new].to(job.variable)
            job.broken[rows[is_new]] = True

    def _verify(
        self, threat: Threat, rows: Tensor, seconds: float
    ) -> tuple[certify.Verdict[Tensor], bool]:
        """And whether it was of a region round the true one, whose points are no attacks."""
        x, (network, objective) = self._test_set.x, self._target
        bounded = network, x[rows], threat.select(x, rows)
        enclosure = OptionalMembers.of(self._test_set).enclosure
        inner, centres, threat = enclosure(*bounded) if enclosure else bounded
        options: dict[str, Any] = {
            "time_limit_s": seconds,
            "backend": self._backend,
            "attack": False,
        }
        found = certify.verify(inner, centres, objective.select(rows), threat=threat, **options)
        return found, inner is not network


def verdicts(
    test_set: TestSet,
    model: nn.Module,
    threats: Sequence[Threat],
    time_limit_s: float,
    backend: Backend,
    progress: Progress,
) -> list[Level]:
    """For `threats` by rising budget. A row is safe only if it is so under all of the aims."""
    aims = targets_of(test_set, model)
    ladders = [_Ladder(test_set, target, backend) for aim in aims for target in aim]
    for ladder in ladders:
        ladder.check(threats[-1])
    places = [(ladder, level) for level in range(len(threats)) for ladder in ladders]
    for done, (ladder, level) in enumerate(places):
        progress("Attacking", done, len(places))
        ladder.attack(threats[level])
    for done, (ladder, level) in enumerate(reversed(places)):
        progress("Bounding", done, len(places))
        ladder.bound(level)
    _share_out(places, time_limit_s, progress)

    first = test_set.aims(model)[0]
    if first.further:
        ladders[0].press_on(first.further)
    is_whole = not isinstance(test_set.threat.targets(first.model), Sequence)
    joint_aim = OptionalMembers.of(test_set).joint_aim
    joint = joint_aim(model) if joint_aim else None
    levels, earlier = [], list[Tensor]()
    for jobs in zip(*(ladder.jobs for ladder in ladders), strict=True):
        findings = _findings(jobs, len(aims), is_whole, test_set.threat.per_network)
        findings = findings._replace(ran_to_the_end=bool(first.further))
        if joint is not None:
            tried = [*earlier, *(job.variable for job in jobs)]
            findings = _at_once(joint, test_set.x, jobs[0].threat, tried, backend)
            earlier = findings.variables
        measured, x_adv = test_set.measure(findings)
        safe = torch.stack([(job.excess <= 0) & ~job.broken for job in jobs])
        proven = test_set.certified(safe.unflatten(0, (len(aims), -1)).all(0))
        levels.append(Level(findings.execution, measured | proven, x_adv))
    return levels


def _share_out(places: Sequence[tuple[_Ladder, int]], seconds: float, progress: Progress) -> None:
    """Each job that has undecided rows gets an equal share of the time that is left.

    Small budgets go first, since they seldom need all of theirs.
    """
    deadline, has_searched = time.monotonic() + seconds, True
    while has_searched:
        has_searched = False
        for at, (ladder, level) in enumerate(places):
            left = deadline - time.monotonic()
            waiting = sum(bool(len(own.jobs[step].undecided)) for own, step in places[at:])
            job, share = ladder.jobs[level], left / max(waiting, 1)
            if (rows := len(job.undecided)) and share / rows > _WORTH_ANOTHER_TRY * job.last_try:
                progress("Tightening", round(seconds - left), max(round(seconds), 1))
                ladder.search(level, share)
                has_searched = True


def _findings(jobs: Sequence[_Job], aims: int, is_whole: bool, per_network: bool) -> Findings:
    def by_aim(parts: list[Tensor]) -> list[Tensor]:
        return [each[0] if is_whole else each for each in torch.stack(parts).chunk(aims)]

    threat = replace(jobs[0].threat, per_network=per_network)
    candidates, variables = by_aim([j.x_adv for j in jobs]), by_aim([j.variable for j in jobs])
    return Findings(candidates, jobs[-1].execution, threat, variables, [threat] * aims)


def _at_once(
    aim: Aim, x: Tensor, threat: Threat, tried: list[Tensor], backend: Backend
) -> Findings:
    """One variable for all networks: for each row an attack's, or a better one of those `tried`."""
    assert isinstance(aim.model, nn.Module)
    assert not isinstance(aim.objective, Sequence)
    found = make_attack(ATTACK, threat=threat, backend=backend)(aim.model, x, aim.objective)
    variables = torch.stack([found.variable, *tried])
    with torch.no_grad():
        values = [aim.objective(aim.model(threat.inputs(x, each))) for each in variables]
    best = variables[torch.stack(values).argmax(0), torch.arange(len(x))]
    how = Execution(found.backend, found.kernel, reason=found.reason)
    return Findings([threat.inputs(x, best)], how, threat, [best], [threat])
