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
from advmimo.experiments.labelled_attacks import Labelled, labelled
from advmimo.experiments.results import INPUTS_FORMAT, as_results, figure_of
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
from advmimo.tasks.optional_members import OptionalMembers
from advmimo.tasks.protocol import Sampling, Task, TestSet
from advmimo.tasks.registry import check_task
from advmimo.threats.threat import Threat
from advmimo.threats.units import TimesRms

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Evaluation(Shown):
    """What some attacks or certificates found on one model.

    `run_attacks`, `run_certify` and `evaluate` give one. It prints as the command's table, and
    shows as one in Jupyter.
    """

    task: Task
    """The task, with the settings that the model implied."""
    settings: Row
    """What was run, as in JSON: the task's settings, the number of test inputs, the seed and
    more."""
    runs: list[Run]
    """One for each attack and budget."""
    inputs: dict[str, Tensor] | None
    """If they were kept: the clean `x` `[n, ...]`, the attacked `x_adv` with a leading axis that
    follows `rows`, and what the task adds, such as the same in physical units."""
    withholds: bool = False
    """A model is private, so `as_json` has no map of users and no path of the data."""
    surveys: Mapping[float, Row] = field(default_factory=dict)
    """By budget, what the test set's `survey` adds to a map."""

    @classmethod
    def of(
        cls,
        task: Task,
        test_set: TestSet,
        how: Sampling,
        runs: list[Run],
        kept: Sequence[Tensor],
        threats: Sequence[Threat] = (),
    ) -> Self:
        """Puts an evaluation together from its runs.

        Args:
            task: The task that was run.
            test_set: The test set that the runs share.
            how: The sampling that it was drawn with.
            runs: One for each attack and budget.
            kept: Each run's `x_adv`, or empty. What the test set exports is kept with them.
            threats: Each run's, so that the settings say what its budget limits.

        Returns:
            The evaluation, whose settings are those of the task and the sampling.
        """
        drawn = {"samples": len(test_set.x), "seed": how.seed, "device": str(how.device)}
        settings = {"task": task.name, **as_text(keyed(asdict(task.settings))), **drawn}
        if any(isinstance(run.eps, TimesRms) for run in runs):
            settings["eps_unit"] = "each sample's RMS"
        settings |= _limited(threats)
        if not kept:
            return cls(task, settings, runs, None, how.withholds)
        clean, *attacked = ({"x": x, **test_set.export(x)} for x in (test_set.x, *kept))
        stacked = {f"{key}_adv": torch.stack([row[key] for row in attacked]) for key in attacked[0]}
        return cls(task, settings, runs, clean | stacked, how.withholds)

    @cached_property
    def rows(self) -> list[Row]:
        """A flat dict for each run, as in JSON: `attack`, `eps` and each metric by its key."""
        return [run.as_row() for run in self.runs]

    def as_json(self) -> Row:
        """Gives the results as `--json` prints them, and as `write_report` takes them.

        Returns:
            A dict of `format_version`, `settings`, `environment` and `rows`. Where the inputs were
            kept, `maps` has what a report draws of the last row.
        """
        if self.withholds:
            paths = map(setting_key, path_settings(self.task, asdict(self.task.settings)))
            return as_results(self.settings | dict.fromkeys(paths, WITHHELD), self.rows, self.task)
        last = len(self.runs) - 1
        drawn = self.map_of(last)
        maps = {"maps": [{"row": last} | drawn]} if drawn else {}
        return as_results(self.settings, self.rows, self.task, **maps)

    def sheet(self) -> Sheet:
        """Lays the results out for reading.

        Returns:
            The tables and the lines round them that the terminal and a notebook show.
        """
        return evaluation_sheet(self.task, self.settings, self.runs)

    def plot(self, name: str | None = None) -> "Figure":
        """Draws one of the report's figures.

        Args:
            name: The figure's name; by default the first, which is the main metric against eps. An
                unknown name is refused with the list of those there are.

        Returns:
            A matplotlib `Figure`, which needs no pyplot.
        """
        return figure_of(self.as_json(), self.task.reporting, name, Kind.of(self.runs))

    def to_pandas(self, by: str | None = None) -> Any:
        """Gives the results as a table. It needs pandas.

        Args:
            by: A kind of group that the task measures, such as "cell", for a line for each group.

        Returns:
            A DataFrame with a line for each run, or for each run and group.
        """
        return runs_frame(self.rows, ["attack"], by)

    def map_of(self, index: int) -> Row | None:
        """Gives the data from which a report draws the map of one run.

        Args:
            index: The run's place in `runs`.

        Returns:
            A dict that JSON can hold; None if the inputs were not kept, or the task has no map.
        """
        drawn = self.task.reporting.map_of(self.inputs, index) if self.inputs else None
        return drawn and drawn | self.surveys.get(self.runs[index].eps, {})

    def save_inputs(self, path: PathLike) -> None:
        """Writes the kept `inputs`, with the results, as `--save` does.

        Args:
            path: The `.safetensors` file to write.

        Raises:
            InputError: The evaluation was made without `keep_inputs=True`.
        """
        if self.inputs is None:
            raise InputError("the inputs were not kept; evaluate with keep_inputs=True")
        INPUTS_FORMAT.write(path, {"results": self.as_json()}, self.inputs)


def testbed_of(test_set: TestSet, known: nn.Module, progress: Progress) -> Testbed:
    """The test set, for an attacker who knows the model `known`."""
    rehearse = OptionalMembers.of(test_set).rehearsal
    aims, rehearsal = test_set.search_aims(known), rehearse(known) if rehearse else None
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
    """Runs attack objects of your own on a task's model, all on the same test inputs.

    `run_attacks` does the same from names and files.

    Args:
        task: Gives the test inputs, the threat and the metrics.
        model: The model to score. It moves to `device`, as the other models do.
        attacks: Pairs of `(name, attack)`. A row's `eps` is its attack's: the largest, if it
            differs by feature. Give `(name, eps, attack)` for an attack that has no `eps`, which is
            then held to it, and for a smaller budget of `MinEps`.
        surrogate: For a black-box attack. The attacks see only this model, and `model` is scored on
            what they find.
        feasible_for: A task that tests only inputs which `model` gets right asks the same of this
            model. With a `surrogate` it asks that one, so give only one of the two.
        undefended: A model to compare with, whose scores under no attack are added to each row.
        samples: The number of test inputs; by default the task's.
        seed: Decides which test inputs are drawn.
        device: The torch device to run on.
        keep_inputs: Keep the clean and the attacked inputs, for `save_inputs` and a report's maps.
        survey_at: Budgets, in input units, at which the task may try further attackers for its map.
        disclose: Keep the map and the data's paths in the JSON, even of a private model.
        is_fitted: The task came from `open_subject` with this model, so its settings need not be
            checked against the model again.
        progress: Called as `progress(label, done, total)` while the job runs.

    Returns:
        An `Evaluation` with a run for each of the `attacks`, in order.

    Example:
        >>> from advmimo.attacks import FGSM
        >>> from advmimo.experiments import AttackRun, default_model, evaluate, open_subject
        >>> task = open_subject(AttackRun().task, {}).task  # the default task
        >>> attacks = [("weak", FGSM(eps=0.01)), ("strong", FGSM(eps=0.3))]
        >>> weak, strong = evaluate(task, default_model(task), attacks, samples=10).rows
        >>> weak["success_rate"] < strong["success_rate"]
        True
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
        survey = OptionalMembers.of(test_set).survey
        surveys = {eps: survey(known, eps) for eps in survey_at} if survey else {}
    return replace(Evaluation.of(task, test_set, sampling, runs, kept, threats), surveys=surveys)


def _limited(threats: Sequence[Threat]) -> Row:
    """What the budgets limit, where that is not each of the model's inputs."""
    norm = " or ".join(sorted({each.norm for each in threats}))
    names = dict.fromkeys(each.variable_name for each in threats if not each.is_plain)
    facts = {"norm": "" if norm == "linf" else norm, "attacker_variable": " or ".join(names)}
    return {key: text for key, text in facts.items() if text}
