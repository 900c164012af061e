"""A proven limit on the harm at each budget, for objectives that have no threshold."""

import time
from collections.abc import Sequence
from typing import Any

from torch import nn

from advmimo import certify
from advmimo.backends.dispatch import Backend
from advmimo.errors import InputError
from advmimo.experiments.evaluation import testbed_of
from advmimo.experiments.named_attacks import make_attack
from advmimo.experiments.verdicts import ATTACK, Level, targets_of
from advmimo.results.metrics import VALUE_BOUND, Measurements, plain
from advmimo.runtime.progress import Progress
from advmimo.tasks.optional_members import OptionalMembers
from advmimo.tasks.protocol import TestSet
from advmimo.threats.threat import Threat


def harm_limits(
    test_set: TestSet,
    model: nn.Module,
    threats: Sequence[Threat],
    time_limit_s: float,
    backend: Backend,
    progress: Progress,
) -> list[Level]:
    """As `verdicts`. Each budget gets an equal share of the time that the smaller ones left."""
    testbed, levels, left = testbed_of(test_set, model, progress), list[Level](), time_limit_s
    for threat in threats:
        eps, started = threat.largest_eps, time.monotonic()
        progress(f"Bounding at {eps:.3g}", 0, 1)
        share = left / (len(threats) - len(levels))
        proven = _proven(test_set, model, threat, share, backend, progress)
        left -= min(time.monotonic() - started, share)
        attack = make_attack(ATTACK, eps=eps, norm=threat.norm, backend=backend)
        found = attack.evaluate(testbed, eps, f"Attacking at {eps:.3g}")
        measured, x_adv = test_set.measure(found)
        levels.append(Level(found.execution, measured | proven, x_adv))
    return levels


def _proven(
    test_set: TestSet,
    model: nn.Module,
    threat: Threat,
    seconds: float,
    backend: Backend,
    progress: Progress,
) -> Measurements:
    """The task's own `limits`, or what it makes of the possible choices.

    For any other, as for a regression, it is `value_bound`: what the objective's mean cannot pass.
    """
    x, optional = test_set.x, OptionalMembers.of(test_set)
    if optional.limits:
        return optional.limits(model, threat, seconds, backend, progress)
    options: dict[str, Any] = {"threat": threat, "time_limit_s": seconds, "backend": backend}
    if optional.makes_a_choice and (
        found := test_set.certified(certify.possible_choices(model, x, **options))
    ):
        return found
    networks, objectives = zip(*targets_of(test_set, model)[0], strict=True)
    bound = certify.upper_bound(networks, x, objectives, **options)
    if not bound.isfinite().all():
        raise InputError("there is no finite bound at so large an eps; float32 may overflow")
    return plain({VALUE_BOUND: float(bound.mean())})
