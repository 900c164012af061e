"""Attacks on a task's model, scored by the task."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from advmimo.attacks.testbed import Testbed
from advmimo.errors import InputError, check_count
from advmimo.experiments.results import INPUTS_FORMAT, as_results, figure_of
from advmimo.experiments.running import Labelled, labelled
from advmimo.experiments.smoothed_test_set import open_test_set
from advmimo.experiments.specification import MAX_SAMPLES, keyed, setting_key
from advmimo.experiments.withholding import WITHHELD, path_settings
from advmimo.io.files import PathLike
from advmimo.live import as_text
from advmimo.models.isolation import evaluating
from advmimo.models.noise import Smoothed, without_noise
from advmimo.models.origin import is_private
from advmimo.results.layouts import evaluation_sheet
from advmimo.results.metrics import UNDEFENDED, plain
from advmimo.results.notebook import Shown, runs_frame
from advmimo.results.rows import Row
from advmimo.results.runs import Run
from advmimo.results.sheet import Sheet
from advmimo.results.stored import Kind
from advmimo.runtime.devices import resolve_device
from advmimo.runtime.interrupts import interruptible, stopping
from advmimo.runtime.progress import Progress, silent
from advmimo.runtime.seeding import global_generator_at
from advmimo.tasks.protocol import Sampling, Task, TestSet
from advmimo.tasks.registry import check_task
from advmimo.threats.threat import Threat
from advmimo.threats.units import TimesRms

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Evaluation(Shown):
    """It prints as the command's table, and shows as one in Jupyter."""

    task: Task
    settings: Row
    runs: list[Run]
    """One for each attack and budget."""
    inputs: dict[str, Tensor] | None
    """`x`, and `x_adv` with a leading axis that follows `rows`, if they were kept."""
    withholds: bool = False
    """A model is private, so `as_json` has no map of users and no path of the data."""
    surveys: Mapping[float, Row] = field(default_factory=dict)
    """By budget, what the test set's `survey` adds to a map."""

    @classmethod
    def of(
        cls, task: Task, test_set: TestSet, how: Sampling, runs: list[Run], kept: Sequence[Tensor]
    ) -> Self:
        """`kept` is each run's `x_adv`, or empty. What the test set exports is kept with them."""
        drawn = {"samples": len(test_set.x), "seed": how.seed, "device": str(how.device)}
        settings = {"task": task.name, **as_text(keyed(asdict(task.settings))), **drawn}
        if any(isinstance(run.eps, TimesRms) for run in runs):
            settings["eps_unit"] = "each sample's RMS"
        if not kept:
            return cls(task, settings, runs, None)
        clean, *attacked = ({"x": x, **test_set.export(x)} for x in (test_set.x, *kept))
        stacked = {f"{key}_adv": torch.stack([row[key] for row in attacked]) for key in attacked[0]}
        return cls(task, settings, runs, clean | stacked)

    @cached_property
    def rows(self) -> list[Row]:
        """A flat record for each run, as in JSON."""
        return [run.as_row() for run in self.runs]

    def as_json(self) -> Row:
        """Where the inputs were kept, `maps` has what a report draws of the last row."""
        if self.withholds:
            paths = map(setting_key, path_settings(self.task, asdict(self.task.settings)))
            return as_results(self.settings | dict.fromkeys(paths, WITHHELD), self.rows, self.task)
        last = len(self.runs) - 1
        drawn = self.map_of(last)
        maps = {"maps": [{"row": last} | drawn]} if drawn else {}
        return as_results(self.settings, self.rows, self.task, **maps)

    def sheet(self) -> Sheet:
        return evaluation_sheet(self.task, self.settings, self.runs)

    def plot(self, name: str | None = None) -> "Figure":
        """The first figure of its report, the main metric against eps; or that of this name."""
        return figure_of(self.as_json(), self.task.reporting, name, Kind.of(self.runs))

    def to_pandas(self, by: str | None = None) -> Any:
        """A DataFrame with a line for each run; with `by`, such as "cell", for each group too."""
        return runs_frame(self.rows, ["attack"], by)

    def map_of(self, index: int) -> Row | None:
        """What a report draws of that run, if the inputs were kept."""
        drawn = self.task.reporting.map_of(self.inputs, index) if self.inputs else None
        return drawn and drawn | self.surveys.get(self.runs[index].eps, {})

    def save_inputs(self, path: PathLike) -> None:
        if self.inputs is None:
            raise InputError("the inputs were not kept; evaluate with keep_inputs=True")
        INPUTS_FORMAT.write(path, {"results": self.as_json()}, self.inputs)


def testbed_of(test_set: TestSet, known: nn.Module, progress: Progress) -> Testbed:
    """The test set, for an attacker who knows the model `known`."""
    rehearse = getattr(test_set, "rehearsal", None)
    aims, rehearsal = test_set.search_aims(known), rehearse and rehearse(known)
    return Testbed(test_set.x, test_set.threat, aims, progress, rehearsal)


def evaluate(
    task: Task,
    model: nn.Module,
    attacks: Sequence[Labelled],
    *,
    surrogate: nn.Module | None = None,
    feasible_for: nn.Module | None = None,
    undefended: nn.Module | None = None,
    samples: int | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
    keep_inputs: bool = False,
    survey_at: Collection[float] = (),
    disclose: bool = False,
    is_fitted: bool = False,
    progress: Progress = silent,
) -> Evaluation:
    """Runs each `(name, attack)` on the same test inputs. The models move to `device`.

    A row's `eps` is its attack's: the largest, if it differs by feature. `(name, eps, attack)` is
    for an attack that has no `eps`, which is then held to it, and for a smaller budget of `MinEps`.
    With a `surrogate`, the attacks see only that, and `model` is scored on what they find.
    A task that tests only inputs which `model` gets right asks the same of the surrogate, or else
    of `feasible_for`. The clean utility of an `undefended` model is added to each row.
    At each budget of `survey_at`, a task may try further attackers, for the map of kept inputs.
    The JSON of a private model has no map and no path of the data, unless you `disclose` them.
    The task's settings are checked against the model, unless it `is_fitted` by `open_subject`.
    """
    check_task(task)
    if samples is not None:
        check_count("samples", samples, most=MAX_SAMPLES)
    check_count("the number of attacks", len(attacks))
    planned, progress = list(map(labelled, attacks)), stopping(progress)
    device = resolve_device(device)
    known = model if surrogate is None else surrogate
    if surrogate is not None and feasible_for is not None:
        raise InputError("the inputs are feasible for the surrogate already; drop feasible_for")
    other = known if feasible_for is None else feasible_for
    withholds = not disclose and (is_private(model) or is_private(other))
    runs, kept, threats = [], [], []
    with interruptible(), evaluating(model.to(device)), evaluating(other.to(device)):
        if not is_fitted:
            task = task.fitted_to(without_noise(model), asdict(task.settings))
        second = None if other is model else other
        sampling = Sampling(samples, seed, device, second, progress, withholds)
        test_set = open_test_set(task, model, sampling, undefended)
        testbed = testbed_of(test_set, known, progress)
        beside = {} if undefended is None else test_set.utility(undefended.to(device).eval())
        for attack in planned:
            # Noise that lies within an aim's model comes from torch's global generator.
            is_noisy = isinstance(known, Smoothed)
            with global_generator_at(seed, test_set.x.device) if is_noisy else nullcontext():
                findings = attack.run(testbed)
            how, threat = findings.execution, findings.threat
            measured, x_adv = test_set.measure(findings)
            measured = plain(threat.physical_eps()) | measured | UNDEFENDED.of_all(beside)
            runs.append(Run.of(attack.name, attack.eps, how, measured, is_certificate=False))
            threats.append(threat)
            if keep_inputs:
                kept.append(x_adv)
        survey = getattr(test_set, "survey", None)
        surveys = {eps: survey(known, eps) for eps in survey_at} if survey else {}
    evaluation = replace(Evaluation.of(task, test_set, sampling, runs, kept), surveys=surveys)
    return replace(evaluation, settings=evaluation.settings | limited(threats), withholds=withholds)


def limited(threats: Sequence[Threat]) -> Row:
    """What the budgets limit, where that is not each of the model's inputs."""
    norm = " or ".join(sorted({each.norm for each in threats}))
    names = dict.fromkeys(each.variable_name for each in threats if not each.is_plain)
    facts = {"norm": "" if norm == "linf" else norm, "attacker_variable": " or ".join(names)}
    return {key: text for key, text in facts.items() if text}
