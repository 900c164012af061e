"""A call's arguments made regular, and its result given back in their shapes and types."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from advmimo.arrays import as_tensor, can_read
from advmimo.attacks.result import Result
from advmimo.backends.dispatch import Backend, Run, run_search
from advmimo.backends.search import Search, check_values
from advmimo.errors import InputError
from advmimo.models.isolation import Model, weight_dtype
from advmimo.models.noise import Smoothed
from advmimo.objectives import LabelObjective, Objective, as_objective, can_select
from advmimo.threats.noisy import Noisy
from advmimo.threats.region import InputMap, Region, region_around
from advmimo.threats.threat import Amount, Threat

Models = Model | Sequence[Model]
Objectives = Callable[[Tensor], Tensor] | Sequence[Callable[[Tensor], Tensor]]
AnyResult = TypeVar("AnyResult", bound=Result[Any])


class Problem(NamedTuple):
    """Models, an objective for each, the region to search, and the backend to do it with."""

    models: list[Model]
    objectives: list[Objective]
    region: Region
    given_as_list: bool
    given_as_tensor: bool
    backend: Backend
    can_query: bool = False
    points_only: bool = False
    coarse: bool = False
    """These three are as in `Search`."""

    @property
    def has_threshold(self) -> bool:
        return self.objectives[0].threshold is not None

    @property
    def is_random(self) -> bool:
        """Then a search sees means over draws, and no verdict."""
        return self.region.chance is not None

    def under_noise(self, threat: Threat) -> "Problem":
        """With the noise of any `Smoothed` models as chance, after the map of `threat`."""
        smoothed = [each for each in self.models if isinstance(each, Smoothed)]
        if not smoothed:
            return self
        if len(smoothed) < len(self.models) or len({each.noise for each in smoothed}) > 1:
            raise InputError("the models of a list must all have the same noise, or none")
        region, x = self.region, self.region.x
        to_inputs = InputMap(Noisy.after(threat, x, smoothed[0].noise), x)
        networks = [each.network for each in smoothed]
        return self._replace(models=networks, region=region._replace(to_inputs=to_inputs))

    def run(self, search: Search) -> Run:
        search = search._replace(can_query=True) if self.can_query else search
        if self.points_only:
            search = search._replace(points_only=True, coarse=self.coarse)
        return run_search(self.models, self.objectives, search, self.backend)

    def check(self) -> None:
        """Refuses NaN and the like, for work that does not begin with `run`."""
        check_values(Search(self.region))

    def check_can_bisect(self, attack: str) -> None:
        """A search over budgets needs a verdict on each row, and to drop those that are settled."""
        if not self.has_threshold or not all(map(can_select, self.objectives)):
            raise InputError(f"{attack} needs an objective with a threshold and select(rows)")
        if not can_read(self.region.centre):
            raise InputError(
                f"a CUDA graph cannot capture {attack}, whose next search depends on which rows "
                "the last one broke; call it outside the graph"
            )

    def select(self, group: int, rows: Tensor | slice) -> "Problem":
        """One of the models, on some of the rows; a plain callable's objective needs them all."""
        objective = self.objectives[group]
        chosen = objective.select(rows) if can_select(objective) else objective
        region = self.region.select(rows)
        return self._replace(models=[self.models[group]], objectives=[chosen], region=region)

    def scaled(self, factors: Tensor) -> "Problem":
        """With each row's budget times its one of `factors` `[n]`."""
        return self._replace(region=self.region._replace(eps=self.region.eps * factors[:, None]))

    def drawn(self) -> "Problem":
        """With a new draw to score on. Ask for it only once the attacker's variable is final."""
        chance = self.region.chance
        return self if chance is None else self._replace(region=self.region.drawn(chance.generator))

    def scored(self, run: Run) -> Run:
        """The points of `run`, with their values and verdicts here."""
        found = self.run(Search(self.region, start=run.outcome.points.clone())).outcome
        return run._replace(outcome=found._replace(stuck=run.outcome.stuck & ~found.success))

    def as_given(self, stacked: Tensor) -> Any:
        """`[models, ...]`, with that axis only for a list of models, and in NumPy if x was."""
        values = stacked if self.given_as_list else stacked[0]
        return values if self.given_as_tensor else values.cpu().numpy()

    def inputs_at(self, variables: Tensor) -> Tensor:
        """`[models, n, ...]`: what each model sees, from the attacker's variable for each."""
        if (to_inputs := self.region.to_inputs) is None:
            return variables
        if isinstance(to_inputs.threat, Noisy):  # The model adds that itself.
            to_inputs = InputMap(to_inputs.threat.attacker, to_inputs.x)
        return torch.stack(list(map(to_inputs.checked, variables)))

    def result(self, kind: type[AnyResult], run: Run, **extras: Tensor) -> AnyResult:
        """`extras` are the further fields of `kind`, each `[models, ...]`."""
        if self.is_random:
            drawn = self.drawn()
            return drawn.result(kind, drawn.scored(run), **extras)
        points, value, success, broken, stuck = run.outcome
        region, as_given, has_threshold = self.region, self.as_given, self.has_threshold
        shaped = region.variable(points)
        variable = as_given(shaped)
        x_adv = variable if region.to_inputs is None else as_given(self.inputs_at(shaped))
        return kind(
            x_adv=x_adv,
            variable=variable,
            value=as_given(value),
            success=as_given(success) if has_threshold else None,
            broken=as_given(broken) if has_threshold else None,
            stuck=as_given(stuck),
            backend=run.backend,
            kernel=run.kernel,
            reason=run.reason,
            **{name: as_given(values) for name, values in extras.items()},
        )


def make_problem(
    model: Models, x: Amount, objective: Objectives, threat: Threat, backend: Backend = "auto"
) -> Problem:
    targets: Any = threat.targets(model)
    # A `ModuleList` with a forward of its own, such as a `Joint`, is one model.
    listed = isinstance(targets, (list, tuple)) or (
        isinstance(targets, nn.ModuleList) and type(targets).forward is nn.Module.forward
    )
    models = list(targets) if listed else [targets]
    if not models or not all(map(callable, models)):
        raise InputError("model must be a module or a callable, or a list of one or more")
    if isinstance(objective, (list, tuple)):
        objectives = [as_objective(each) for each in objective]
    else:
        objectives = [as_objective(cast(Objective, objective))] * len(models)
    if len(objectives) != len(models):
        raise InputError(f"there are {len(objectives)} objectives for {len(models)} models")
    if len(models) > 1 and len({each.threshold is None for each in objectives}) > 1:
        raise InputError("either all of the objectives have a threshold, or none")

    rows, is_tensor = as_tensor(x, "x", allow_complex=True), isinstance(x, Tensor)
    if not is_tensor and isinstance(models[0], nn.Module):
        weight = next(models[0].parameters(), rows)
        if not can_read(weight):
            raise InputError("in a CUDA graph, x must be a tensor on the model's device")
        rows = rows.to(weight.device)
    region = region_around(rows, threat, weight_dtype(models[0]) if threat.fixed_inputs else None)
    for each in objectives:
        # Some attacks select rows before they score any.
        if isinstance(each, LabelObjective):
            each.check_rows(len(rows))
    return Problem(models, objectives, region, listed, is_tensor, backend)
