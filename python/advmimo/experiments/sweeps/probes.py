"""What a user's task makes, as a digest: no source shows the data that its code reads."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from advmimo.experiments.digests import value_digest
from advmimo.models.isolation import evaluating
from advmimo.results.metrics import flattened
from advmimo.runtime.interrupts import interruptible
from advmimo.runtime.progress import silent
from advmimo.runtime.seeding import global_generator_at, stream
from advmimo.runtime.workers import one_thread
from advmimo.tasks.protocol import Sampling, Task
from advmimo.tasks.registry import with_settings
from advmimo.training import Records

_CPU = torch.device("cpu")
_ROWS_FOR_THE_LOSS = 8


def training_digest(
    task: Task, is_trained: bool, count: int | None, is_attacked: bool
) -> list[str | None]:
    """Of its shipped model; and for one that is trained, of all that the training takes."""

    def parts(task: Task) -> list[Callable[[], object]]:
        setup = task.training_setup
        records = functools.cache(lambda: setup.records(count, _CPU, silent)[0])

        def losses() -> object:
            first = Records(*(each[:_ROWS_FOR_THE_LOSS] for each in records()))
            batch = setup.augment(first, stream(0, "probe"))
            pair = _new_network(task)(batch.inputs), batch.targets
            return setup.loss(*pair), setup.attacked_loss(*pair), setup.objective(pair[1])

        def attacker() -> object:
            if setup.attacker is None:
                return replace(task.threat_model, unit=None)
            own = setup.attacker(records(), _CPU, silent)
            return replace(own.threat, unit=None), own.data

        training: list[Callable[[], object]] = [
            records,
            lambda: [setup.recipe(len(records().inputs), dp) for dp in (False, True)],
            lambda: _new_network(task),
            losses,
            *[attacker] * is_attacked,
        ]
        return [lambda: task.model_source.shipped(None), *(training if is_trained else [])]

    return _repeatable(task, parts)


def sampling_digest(
    task: Task, model: nn.Module | None, samples: int | None, seed: int
) -> list[str | None]:
    """Of its test inputs, objectives and scores; on an untrained network if there is no other."""

    def made(task: Task) -> object:
        tested = model or task.model_source.shipped(None)
        tested = tested or task.training_setup.deploy(_new_network(task))
        with evaluating(tested):
            drawn = task.test_set(tested, Sampling(samples, seed))
            objectives = [aim.objective for aim in drawn.aims(tested)]
            scores = flattened(drawn.utility(tested))
            return drawn.x, objectives, replace(drawn.threat, unit=None), scores

    return _repeatable(task, lambda task: [lambda: made(task)])


def _repeatable(
    task: Task, parts: Callable[[Task], list[Callable[[], object]]]
) -> list[str | None]:
    """A part that is drawn without a seed would never match, and the sweep would never resume."""
    first, second = ([_digest(part) for part in parts(with_settings(task))] for _ in range(2))
    return [one if one == other else None for one, other in zip(first, second, strict=True)]


def _digest(make: Callable[[], object]) -> str | None:
    with interruptible(), one_thread(), global_generator_at(0, _CPU):
        try:
            return value_digest(make())
        except Exception:
            return None  # The job that needs this part reports the error, if there is one.


def _new_network(task: Task) -> nn.Module:
    return task.training_setup.new_network(stream(0, "weights"), False).eval()
