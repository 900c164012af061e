"""Attacks on a task's model, scored by the task."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import torch
from torch import Tensor, nn

from advmimo.backends.isolation import evaluating
from advmimo.devices import resolve_device
from advmimo.errors import InputError, check_count
from advmimo.experiments.maps import maps_of
from advmimo.experiments.results import INPUTS_FORMAT, as_results
from advmimo.experiments.running import Runner
from advmimo.io.files import PathLike
from advmimo.progress import Progress, silent
from advmimo.protocols import Attack, Row, Task, Trial

MAX_SAMPLES = 1_000_000


@dataclass(frozen=True)
class Evaluation:
    task: Task
    settings: Row
    rows: list[Row]
    """A flat record for each attack."""
    inputs: dict[str, Tensor] | None
    """`x`, and `x_adv` with a leading axis that follows `rows`, if they were kept."""

    def as_json(self) -> Row:
        """Where the inputs were kept, `maps` has what a report draws of the last row."""
        return as_results(self.settings, self.rows, **maps_of(self.inputs, len(self.rows) - 1))

    def save_inputs(self, path: PathLike) -> None:
        if self.inputs is None:
            raise InputError("the inputs were not kept; evaluate with keep_inputs=True")
        INPUTS_FORMAT.write(path, {"results": self.as_json()}, self.inputs)


def evaluate(
    task: Task,
    model: nn.Module,
    attacks: Sequence[tuple[str, float, Attack]],
    *,
    surrogate: nn.Module | None = None,
    feasible_for: nn.Module | None = None,
    undefended: nn.Module | None = None,
    samples: int | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
    keep_inputs: bool = False,
    progress: Progress = silent,
) -> Evaluation:
    """Runs each `(name, eps, attack)` on the same test inputs. The models move to `device`.

    With a `surrogate`, the attacks see only that, and `model` is scored on what they find.
    A task that tests only inputs which `model` gets right asks the same of the surrogate, or else
    of `feasible_for`. The clean utility of an `undefended` model is added to each row.
    """
    if samples is not None:
        check_count("samples", samples, most=MAX_SAMPLES)
    check_count("the number of attacks", len(attacks))
    device = resolve_device(device)
    known = model if surrogate is None else surrogate
    if surrogate is not None and feasible_for is not None:
        raise InputError("the inputs are feasible for the surrogate already; drop feasible_for")
    other = known if feasible_for is None else feasible_for
    rows, kept = [], []
    with evaluating(model.to(device)), evaluating(other.to(device)):
        trial = task.trial(
            model, None if other is model else other, samples, seed, device, progress
        )
        runner = Runner(trial, known, progress)
        beside = {} if undefended is None else trial.utility(undefended.to(device).eval())
        beside = {f"undefended_{key}": value for key, value in beside.items()}
        for name, eps, attack in attacks:
            label = f"{name} at {eps:.3g}"
            candidates, how = runner.candidates(attack, eps, label)
            metrics, x_adv = trial.metrics(candidates)
            head = {
                "attack": name,
                "eps": eps,
                **task.physical_eps(eps, getattr(attack, "norm", "linf")),
                **how,
            }
            rows.append(head | metrics | beside)
            if keep_inputs:
                kept.append(x_adv)
    inputs = gathered_inputs(trial, kept) if keep_inputs else None
    settings = {"task": task.name, **asdict(task), "samples": len(trial.x), "seed": seed}
    return Evaluation(task, settings | {"device": str(device)}, rows, inputs)


def gathered_inputs(trial: Trial, attacked: Sequence[Tensor]) -> dict[str, Tensor]:
    """`x` and each row's `x_adv`, with what the trial exports for them."""
    kept = [{"x": x_adv, **trial.export(x_adv)} for x_adv in attacked]
    stacked = {f"{key}_adv": torch.stack([each[key] for each in kept]) for key in kept[0]}
    return {"x": trial.x, **trial.export(trial.x)} | stacked
