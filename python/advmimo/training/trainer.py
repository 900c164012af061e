"""Runs a plan, resumably."""

import secrets
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from advmimo.arrays import check_finite
from advmimo.backends.training_kernel import on_kernel
from advmimo.errors import InputError
from advmimo.io.container import Format
from advmimo.models.state import State, put_state, state_of, within
from advmimo.results.rows import Row
from advmimo.runtime.devices import resolve_device
from advmimo.runtime.progress import Progress, silent
from advmimo.runtime.seeding import global_generators_at, stream
from advmimo.training.optimisers import OPTIMISERS
from advmimo.training.plan import Adopting, Plan, Privacy, Records, Step, trainable

_STATE = Format("training state", 1)
_SAVE_EVERY_S = 20.0
_REPORT_EVERY_STEPS = 10


def train(
    plan: Plan,
    *,
    seed: int = 0,
    device: torch.device | str = "cpu",
    state_file: Path | None = None,
    progress: Progress = silent,
) -> nn.Module:
    """Trains a plan's network, in place.

    Args:
        plan: What to train, on what and how, with any defences applied.
        seed: Decides the batches, the augmentation and dropout. A private run draws these, and its
            noise, in secret, so no seed repeats it.
        device: Where to train. The network is moved there, and stays.
        state_file: Where the run is saved as it goes. If the file exists, the run continues from
            it.
        progress: Called as `progress(label, done, total)` while the job runs.

    Returns:
        The trained network in eval mode, with any layers that the plan's `wrap` puts round it.

    Raises:
        InputError: The records are empty or not finite, or the training diverged.

    Example:
        >>> import torch
        >>> from advmimo.training import Plan, Recipe, Records, train
        >>> x = torch.linspace(-1, 1, 64)[:, None]
        >>> network = torch.nn.Linear(1, 1, bias=False)
        >>> recipe = Recipe(steps=100, optimiser="sgd", learning_rate=0.5)
        >>> model = train(Plan(network=network, records=Records(x, 2 * x), recipe=recipe))
        >>> round(model.weight.item(), 1)
        2.0
    """
    device = resolve_device(device)
    inputs, targets = (tensor.to(device) for tensor in plan.records)
    if len(inputs) != len(targets) or not len(inputs):
        raise InputError(f"cannot train on {len(inputs)} inputs and {len(targets)} targets")
    for name, values in (("input", inputs), ("target", targets)):
        check_finite(values.abs() if values.is_complex() else values, f"the training {name}")
    network = plan.network.to(device).train()
    if plan.recipe.batch_size == 1 and any(
        isinstance(m, nn.BatchNorm1d) for m in network.modules()
    ):
        raise InputError("a network with BatchNorm needs a batch of two records or more")
    if not trainable(network):
        raise InputError("the network has no weight to train")
    with on_kernel(network, inputs) as kernel:
        _take_steps(
            replace(plan, kernel=kernel), Records(inputs, targets), seed, state_file, progress
        )
    return plan.wrap(network).eval()


def _take_steps(
    plan: Plan, records: Records, seed: int, state_file: Path | None, progress: Progress
) -> None:
    (inputs, targets), device = records, records.inputs.device
    network, parameters = plan.network, trainable(plan.network)
    optimiser = OPTIMISERS[plan.recipe.optimiser](parameters, plan.recipe.weight_decay)
    privacy = plan.privacy
    account = None if privacy is None else privacy.start(plan)
    generator = stream(seed, "batches", device=device)
    plan.memory.clear()
    state = _State(network, optimiser, None if privacy else generator, account, plan.memory)
    first = state.load(state_file, privacy) if state_file and state_file.exists() else 0

    steps, saved_at = plan.recipe.steps, time.monotonic()
    dropout_seed = stream(seed, "dropout").initial_seed() % 2**31
    progress("Training", first, steps)
    for number in range(first, steps):
        if privacy is None:
            size = (plan.recipe.batch_size,)
            # With replacement, so that a resumed run needs no place in an epoch.
            rows = torch.randint(len(inputs), size, generator=generator, device=device)
        else:
            rows = privacy.sample(len(inputs)).to(device)
            # With public draws, one record more would change the others' by shifting them.
            generator.manual_seed(secrets.randbits(63))
        batch = Records(inputs.index_select(0, rows), targets.index_select(0, rows))
        step_seed = secrets.randbits(63) if privacy else dropout_seed + number
        with global_generators_at(step_seed, inputs.device):
            step = Step(number, rows, generator)
            if privacy is None:
                views = plan.views(plan, plan.augment(batch, generator), step)
            else:
                views = privacy.views(plan, batch, step)
            optimiser.zero_grad()
            with torch.enable_grad():
                (privacy.gradient if privacy else plan.gradient)(plan, views)
        optimiser.param_groups[0]["lr"] = plan.recipe.rate_at(number)
        optimiser.step()
        done = number + 1
        finished = done == steps or (privacy is None and plan.finished(plan, done))
        if done % _REPORT_EVERY_STEPS == 0 or finished:
            if not all(parameter.isfinite().all() for parameter in parameters):
                raise InputError(f"training diverged by step {done}; lower the learning rate")
            if state_file is not None and time.monotonic() - saved_at > _SAVE_EVERY_S:
                state.save(state_file, done)
                saved_at = time.monotonic()
            progress("Training", done, steps)
        if finished:
            break
    optimiser.zero_grad()


@dataclass
class _State:
    """What a run needs to go on. Steps after the last save are lost unseen, and cost no privacy."""

    network: nn.Module
    optimiser: Optimizer
    generator: torch.Generator | None
    account: Row | None
    memory: dict[str, Tensor]

    def save(self, path: Path, done: int) -> None:
        own = state_of(self.network)
        tensors = {f"network/{name}": value for name, value in own.tensors.items()}
        for index, moments in self.optimiser.state_dict()["state"].items():
            tensors |= {f"optimiser/{index}/{name}": value for name, value in moments.items()}
        if self.generator is not None:
            tensors["generator"] = self.generator.get_state()
            tensors |= {f"memory/{name}": value for name, value in self.memory.items()}
        header = {"steps_done": done, "privacy": self.account, "numbers": own.numbers}
        _STATE.write(path, header, tensors)

    def load(self, path: Path, privacy: Privacy | None) -> int:
        with _STATE.read(path) as (header, tensors):
            if (account := header["privacy"]) != self.account:
                if not (account and isinstance(privacy, Adopting) and privacy.adopts(account)):
                    raise InputError("its steps were taken under another privacy account")
                self.account = account
            put_state(self.network, State(within(tensors, "network/"), header.get("numbers", {})))
            self.memory.update(within(tensors, "memory/"))
            state = self.optimiser.state_dict()
            for key, value in within(tensors, "optimiser/").items():
                index, name = key.split("/")
                state["state"].setdefault(int(index), {})[name] = value
            self.optimiser.load_state_dict(state)
            if self.generator is not None:
                self.generator.set_state(tensors["generator"])
            return int(header["steps_done"])
