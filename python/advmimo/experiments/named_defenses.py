"""The built-in defences, from the names and the options that a user types."""

from torch import nn

from advmimo import defenses
from advmimo.attacks.base import BudgetedAttack
from advmimo.defenses.protocol import Defense
from advmimo.defenses.settings import DefenseSettings
from advmimo.errors import InputError, choose
from advmimo.experiments.named_attacks import ATTACKS, make_attack
from advmimo.experiments.specification import setting_key
from advmimo.models.noise import without_noise
from advmimo.runtime.options import flag
from advmimo.settings import threat_settings
from advmimo.tasks.protocol import Task
from advmimo.threats.units import parse_number


def make_defenses(
    task: Task, settings: DefenseSettings, trained: nn.Module | None = None
) -> list[Defense]:
    """Builds defences from their names and options.

    Args:
        task: Gives the unit of a budget, the default attack and any limit on the outputs.
        settings: The defences' names and options.
        trained: The model that a denoiser goes in front of. Only that defence needs it.

    Returns:
        One defence for each name, in order, as a `TrainingRun` takes them.

    Raises:
        InputError: A defence or an option does not suit the task.
    """
    if (against := threat_settings(task.settings)) and not settings.attacks:
        raise InputError(
            f"{flag(setting_key(next(iter(against))))} describes an attacker; to train against "
            "one, give --defense adversarial, iterative, certified or denoiser"
        )
    setup = task.training_setup
    attacks = _training_attacks(task, settings) if settings.attacks else []
    rounds = defenses.IterativeTraining.rounds if settings.rounds is None else settings.rounds
    made: list[Defense] = []
    for name in settings.names:
        if name == "adversarial":
            made.append(defenses.AdversarialTraining(attacks, settings.clean_target))
        elif name == "iterative":
            made.append(defenses.IterativeTraining(attacks, settings.clean_target, rounds))
        elif name == "certified":
            bound, weight = settings.bound or "auto", settings.bound_weight or 1.0
            budget = attacks[0].eps, attacks[0].norm
            made.append(defenses.CertifiedTraining(*budget, bound=bound, weight=weight))
        elif name == "dp":
            assert settings.privacy_eps is not None
            made.append(defenses.DifferentialPrivacy(settings.privacy_eps, settings.privacy_delta))
        elif name == "denoiser":
            assert trained is not None
            own = setup.denoiser() if setup.denoiser else None
            network = setup.undeploy(without_noise(trained))
            made.append(defenses.Denoiser(network, attacks[0], autoencoder=own))
        elif name == "smoothing":
            made.append(defenses.Smoothing(_noise(task, settings)))
        elif setup.output_limit is None:
            raise InputError(f"the {task.name} task has no limit on its outputs for {name} to keep")
        elif name == "projection":
            made.append(defenses.Projection(*setup.output_limit))
        else:
            assert settings.back_off is not None
            made.append(defenses.BackOff(settings.back_off))
    return made


def _noise(task: Task, settings: DefenseSettings) -> float:
    """In input units. A unit means what it does for the budget of each feature."""
    value, unit = parse_number(typed := str(settings.noise), "noise")
    if not unit:
        return value
    if "dp" in settings.names and task.training_setup.units_depend_on_data:
        raise InputError(
            f"--noise {typed} would leak the data that it is relative to; give a bare number"
        )
    if threat_settings(task.settings):
        raise InputError(
            "the noise is on the model's input, whose unit need not be this attacker's; give "
            "--noise as a bare number"
        )
    return task.threat_model.parse(typed, "linf", "noise")


def _training_attacks(task: Task, settings: DefenseSettings) -> list[BudgetedAttack]:
    typed = task.default_eps if settings.eps is None else str(settings.eps)
    threat, setup = task.threat_model, task.training_setup
    if "dp" in settings.names and setup.units_depend_on_data and parse_number(typed, "eps")[1]:
        raise InputError(
            f"--eps {typed} would leak the data that it is relative to; give a bare number"
        )
    norm = threat.norm_for(settings.norm)
    eps = threat.parse(typed, norm)
    steps = setup.attack_steps if settings.attack_steps is None else settings.attack_steps
    names = dict.fromkeys(choose("attack", name, ATTACKS) for name in settings.attack or ["pgd"])
    return [make_attack(n, eps=eps, norm=norm, steps=steps, random_start=True) for n in names]
