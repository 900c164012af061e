"""Runs a plan, resumably."""

import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer

from advmimo.arrays import all_finite, check_finite
from advmimo.devices import resolve_device
from advmimo.errors import InputError
from advmimo.io.files import Format
from advmimo.progress import Progress, silent
from advmimo.seeding import stream
from advmimo.training.optimisers import OPTIMISERS
from advmimo.training.plan import Plan, Records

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
    """Trains `plan.network` in place on `device`, and returns it wrapped, in eval mode.

    With `state_file` the run is saved there as it goes, and continues from there if it exists.
    """
    device = resolve_device(device)
    inputs, targets = (tensor.to(device) for tensor in plan.records)
    if len(inputs) != len(targets) or not len(inputs):
        raise InputError(f"cannot train on {len(inputs)} inputs and {len(targets)} targets")
    check_finite(inputs, "the training input")
    check_finite(targets, "the training target")
    network = plan.network.to(device).train()
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimiser = OPTIMISERS[plan.recipe.optimiser](parameters, plan.recipe.weight_decay)
    generator = stream(seed, "batches", device=device)
    first = 0
    if state_file is not None and state_file.exists():
        first = _load_state(state_file, network, optimiser, generator)

    steps, saved_at = plan.recipe.steps, time.monotonic()
    progress("Training", first, steps)
    for step in _with_seeded_dropout(range(first, steps), seed, device):
        rows = plan.sample(plan, generator)
        batch = Records(inputs.index_select(0, rows), targets.index_select(0, rows))
        optimiser.zero_grad()
        with torch.enable_grad():
            plan.gradient(plan, plan.views(plan, plan.augment(batch, generator)))
        optimiser.param_groups[0]["lr"] = plan.recipe.rate_at(step)
        optimiser.step()
        done = step + 1
        if done % _REPORT_EVERY_STEPS == 0 or done == steps:
            if not all(all_finite(parameter.detach()) for parameter in parameters):
                raise InputError(f"training diverged by step {done}; lower the learning rate")
            if state_file is not None and time.monotonic() - saved_at > _SAVE_EVERY_S:
                _save_state(state_file, done, network, optimiser, generator)
                saved_at = time.monotonic()
            progress("Training", done, steps)
    optimiser.zero_grad()
    return plan.wrap(network).eval()


def _with_seeded_dropout(steps: range, seed: int, device: torch.device) -> Iterator[int]:
    """Dropout can only use the global generator, so each step seeds it; it is put back after."""
    first_seed = stream(seed, "dropout").initial_seed() % 2**31
    index = torch.empty(0, device=device).device.index
    with torch.random.fork_rng([index] if device.type == "cuda" else []):
        cuda = device.type == "cuda"
        generator = torch.cuda.default_generators[index] if cuda else torch.default_generator
        for step in steps:
            generator.manual_seed(first_seed + step)
            yield step


def _save_state(
    path: Path, done: int, network: nn.Module, optimiser: Optimizer, source: torch.Generator
) -> None:
    tensors = {f"network/{name}": value.clone() for name, value in network.state_dict().items()}
    for index, moments in optimiser.state_dict()["state"].items():
        tensors |= {f"optimiser/{index}/{name}": value for name, value in moments.items()}
    _STATE.write(path, {"steps_done": done}, tensors | {"generator": source.get_state()})


def _load_state(
    path: Path, network: nn.Module, optimiser: Optimizer, source: torch.Generator
) -> int:
    with _STATE.read(path) as (header, tensors):
        network.load_state_dict({name: tensors[f"network/{name}"] for name in network.state_dict()})
        state = optimiser.state_dict()
        for key, value in tensors.items():
            if key.startswith("optimiser/"):
                _, index, name = key.split("/")
                state["state"].setdefault(int(index), {})[name] = value
        optimiser.load_state_dict(state)
        source.set_state(tensors["generator"])
        return int(header["steps_done"])
