"""From a task and a training run to the plan that the trainer takes."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from advmimo.attacks.protocol import Attack
from advmimo.defenses import AdversarialTraining, CertifiedTraining, Denoiser, Smoothing
from advmimo.defenses.protocol import Defense
from advmimo.errors import InputError, check_choice
from advmimo.experiments.specification import TrainingOptions
from advmimo.io.state_dicts import Factory, made_by
from advmimo.models.isolation import evaluating
from advmimo.models.noise import without_noise
from advmimo.models.origin import classes_stood_in_for
from advmimo.models.state import copied
from advmimo.models.widths import outputs_on
from advmimo.results.rows import Row
from advmimo.runtime.devices import resolve_device
from advmimo.runtime.progress import Progress, silent
from advmimo.runtime.seeding import global_generators_at, stream
from advmimo.tasks.protocol import Task, Training
from advmimo.tasks.registry import check_task, is_built_in
from advmimo.training import Attacker, Plan, Recipe, Records
from advmimo.training.renewal import renewed

_PRETRAINED = (
    "private fine-tuning leaves the data of the first training unprotected; train that "
    "architecture with --from-scratch"
)


@dataclass(frozen=True, kw_only=True)
class TrainingRun(TrainingOptions):
    """How to train a task's model. What is left empty takes the task's default.

    Example:
        >>> from advmimo.attacks import PGD
        >>> from advmimo.defenses import AdversarialTraining
        >>> from advmimo.experiments import TrainingRun
        >>> defense = AdversarialTraining(PGD(eps=0.1, steps=5))
        >>> run = TrainingRun(recipe={"steps": 500}, defenses=[defense], seed=1)
        >>> [attack.eps for attack in run.attacks]
        [0.1]
    """

    recipe: Mapping[str, Any] = field(default_factory=dict)
    """Changes to the task's `Recipe`, by the names of its fields, such as `{"steps": 500}`."""
    defenses: Sequence[Defense] = ()
    """Applied to the plan in order, except that privacy goes first and smoothing last."""
    start_from: nn.Module | None = None
    """A trained model to fine-tune a copy of, by default with a fifth of the steps and, unless the
    training is certified, of the learning rate."""
    from_scratch: bool = False
    """Takes only the architecture of `start_from`, and trains it in full."""
    model_class: Sequence[Factory] = ()
    """Makes the network to train, in place of the task's; or one for each of its networks."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.recipe:
            check_choice("part of a recipe", name, [each.name for each in fields(Recipe)])
        if self.model_class and self.start_from is not None:
            raise InputError("give a model to start from or a model_class to train, not both")

    @property
    def fine_tunes(self) -> bool:
        """Whether the training starts from trained weights."""
        return self.start_from is not None and not self.from_scratch

    @property
    def attacks(self) -> list[Attack]:
        """The attacks that its built-in defences train against."""
        found: list[Attack] = []
        for each in self.defenses:
            found += each.every_attack if isinstance(each, AdversarialTraining) else []
            found += [each.attack] if isinstance(each, Denoiser | CertifiedTraining) else []
        return found


def own_factories(task: Task, private: bool) -> list[Factory]:
    """What makes the modules of a task that the user wrote, so that they need no --model-class."""

    def new() -> nn.Module:
        return task.training_setup.new_network(stream(0, "weights"), private)

    return [] if is_built_in(task) else [new, lambda: task.training_setup.deploy(new())]


def plan_for(task: Task, run: TrainingRun, progress: Progress = silent) -> tuple[Plan, Row]:
    """Prepares a training without running it, so that you can look at the plan or change it.

    Args:
        task: Gives the records, the network, the losses and the default recipe.
        run: The defences, and any changes to those defaults.
        progress: Called as `progress(label, done, total)` while the records are made.

    Returns:
        The `Plan` with the defences applied, for `training.train`; and a dict that says where its
        records came from. Of a private plan, that has only what may be published.
    """
    check_task(task)
    # Privacy first, so that no other defence sets records aside for a use that it forbids.
    defenses = sorted(run.defenses, key=lambda defense: not getattr(defense, "private", False))
    # And smoothing last, so that its noise reaches every view and lies before every layer.
    defenses.sort(key=lambda defense: isinstance(defense, Smoothing))
    private = any(getattr(defense, "private", False) for defense in defenses)
    # Before the records, which can take minutes, so that a bad value is named at once.
    training = task.training_setup
    _recipe(training, run, 1, private)
    if private and training.for_privacy is not None:
        training = training.for_privacy()
    behind = next((each.network for each in defenses if isinstance(each, Denoiser)), None)
    with global_generators_at(run.seed, torch.device("cpu")):
        network = _first_network(training, run, private) if behind is None else behind
    if training.for_network is not None:
        if behind is not None:
            network = training.undeploy(behind)
            defenses = [
                replace(each, network=network) if isinstance(each, Denoiser) else each
                for each in defenses
            ]
        training = training.for_network(network)
    device = resolve_device(run.device)
    records, source = training.records(run.samples, device, progress)

    def attacker() -> Attacker:
        if training.attacker is None:
            return Attacker(threat=task.threat_model)
        return training.attacker(records, device, progress)

    plan = Plan(
        network=network,
        records=records,
        recipe=_recipe(training, run, len(records.inputs), private),
        loss=training.loss,
        attacked_loss=training.attacked_loss,
        bounded_loss=training.bounded_loss,
        objective=training.objective,
        decide=training.decide,
        attacker=cache(attacker),
        augment=training.augment,
        wrap=training.deploy,
        voids_privacy=_PRETRAINED if run.fine_tunes else None,
    )
    _make_lazy_weights(plan, run.seed)
    # Privacy has trials of its own, which keep the records from code that could remember them.
    if not private and (run.model_class or run.start_from is not None or behind is not None):
        _check_fit(plan)
    for defense in defenses:
        plan = defense.apply(plan)
    # A simulation's seed would give the whole dataset away.
    public: Row = {key: source[key] for key in training.public_facts if key in source}
    return plan, public if plan.privacy else source


def _first_network(training: Training, run: TrainingRun, private: bool) -> nn.Module:
    if run.model_class:
        makers = [partial(made_by, factory, seeded=True) for factory in run.model_class]
        return training.in_output_units(training.from_classes(makers))
    if run.start_from is None:
        return training.new_network(stream(run.seed, "weights"), private)
    network = training.undeploy(without_noise(run.start_from))
    if run.from_scratch:
        return training.in_output_units(renewed(network, private))
    if names := classes_stood_in_for(network):
        logging.getLogger(__name__).warning(
            "The stored graph of %s does not train exactly as that module does; to train the "
            "module itself, give it as --model-class.",
            " and ".join(names),
        )
    return copied(network)


def _make_lazy_weights(plan: Plan, seed: int) -> None:
    """Before they are stored, digested or handed to an optimiser."""
    if any(map(nn.parameter.is_lazy, plan.network.parameters())):
        # No record, which a private run must keep from code that could remember it.
        zeros = Records(*(torch.zeros_like(part[:2]) for part in plan.records))
        with global_generators_at(seed, zeros.inputs.device), evaluating(plan.network):
            plan.network(plan.augment(zeros, stream(seed, "lazy")).inputs.zero_())


@torch.no_grad()
def _check_fit(plan: Plan) -> None:
    """That a network which the task did not make takes its inputs, and suits its loss."""
    cpu = torch.device("cpu")
    with global_generators_at(0, cpu):
        inputs, targets = plan.augment(plan.records.select(slice(2)).to(cpu), stream(0, "fit"))
        outputs = outputs_on(plan.network, inputs)
        try:
            plan.loss(outputs, targets)
        except (IndexError, RuntimeError, ValueError) as error:
            shape = list(outputs.shape[1:])
            raise InputError(
                f"the task's loss fails on the model's outputs of shape {shape}: {error}"
            ) from error


def _recipe(training: Training, run: TrainingRun, records: int, private: bool) -> Recipe:
    recipe = training.recipe(records, private)
    # A network has to change far more for a tight bound than to withstand an attack.
    if run.fine_tunes and not any(isinstance(each, CertifiedTraining) for each in run.defenses):
        recipe = replace(recipe, learning_rate=recipe.learning_rate / 5)
    # A denoiser has far less to learn than the network behind it.
    if run.fine_tunes or any(isinstance(each, Denoiser) for each in run.defenses):
        recipe = replace(recipe, steps=math.ceil(recipe.steps / 5))
    return replace(recipe, **run.recipe)
