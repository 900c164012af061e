"""Attacks on a task's model, scored by the task."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import torch
from torch import Tensor, nn

from advmimo.backends.isolation import evaluating
from advmimo.devices import resolve_device
from advmimo.errors import InputError, check_count
from advmimo.experiments.environment import environment
from advmimo.experiments.running import Runner
from advmimo.io.files import Format, PathLike
from advmimo.progress import Progress, silent
from advmimo.protocols import Attack, Row, Task

RESULTS_VERSION = 1
INPUTS_FORMAT = Format("set of adversarial inputs", 1)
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
        return {
            "format_version": RESULTS_VERSION,
            "settings": self.settings,
            "environment": environment(),
            "rows": self.rows,
        }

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
    undefended: nn.Module | None = None,
    samples: int | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
    keep_inputs: bool = False,
    progress: Progress = silent,
) -> Evaluation:
    """Runs each `(name, eps, attack)` on the same test inputs. The models move to `device`.

    With a `surrogate`, the attacks see only that, and `model` is scored on what they find.
    The clean utility of an `undefended` model is added to each row.
    """
    if samples is not None:
        check_count("samples", samples, most=MAX_SAMPLES)
    check_count("the number of attacks", len(attacks))
    device = resolve_device(device)
    known = model if surrogate is None else surrogate
    rows, kept = [], []
    with evaluating(model.to(device)), evaluating(known.to(device)):
        trial = task.trial(model, surrogate, samples, seed, device, progress)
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
                exported = {f"{key}_adv": value for key, value in trial.export(x_adv).items()}
                kept.append({"x_adv": x_adv} | exported)
    inputs = None
    if keep_inputs:
        inputs = {"x": trial.x, **trial.export(trial.x)}
        inputs |= {key: torch.stack([each[key] for each in kept]) for key in kept[0]}
    settings = {"task": task.name, **asdict(task), "samples": len(trial.x), "seed": seed}
    return Evaluation(task, settings | {"device": str(device)}, rows, inputs)
