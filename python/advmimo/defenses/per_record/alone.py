"""Running a function of batches on each record alone, so that no record can reach another."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from advmimo.defenses.per_record.recurrence import unrolled
from advmimo.defenses.per_record.snapshot import unchanged
from advmimo.errors import InputError

OfBatch = Callable[..., Sequence[Tensor]]
"""From tensors `[n, ...]` to others, `[n, ...]`."""


def on_one(function: OfBatch, *record: Tensor) -> list[Tensor]:
    """What `function` gives for `record`. Neither has a batch axis."""
    with suppress(Exception):
        results = function(*(part[None].clone() for part in record))
        if all(result.shape[:1] == (1,) for result in results):
            return [result.squeeze(0) for result in results]
    # Code that calls `squeeze()` loses the axis of a batch of one, so it gets the record twice.
    results = function(*(torch.stack([part, part]) for part in record))
    if any(result.shape[:1] != (2,) for result in results):
        shapes = [list(result.shape) for result in results]
        raise InputError(f"differential privacy needs a row for each record, but 2 gave {shapes}")
    return [result[0] for result in results]


def vectorised(of_record: Callable[..., Any], *batch: Any, in_dims: Any = 0) -> Any:
    """`torch.vmap`. It raises on what it cannot follow, such as a branch on a value."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        return torch.vmap(of_record, in_dims, randomness="different")(*batch)


def has_backward_hooks(network: nn.Module) -> bool:
    """Under `vmap` they would be skipped without a word."""
    on_modules = any(each._backward_hooks or each._backward_pre_hooks for each in network.modules())
    return on_modules or any(weight._backward_hooks for weight in network.parameters())


def in_turn(function: OfBatch, *batch: Tensor, holder: object) -> list[Tensor]:
    """`function` of each record, one after another. Each finds `holder` as the first did."""
    results = []
    with unchanged(holder) as snapshot:
        for record in zip(*batch, strict=True):
            results.append(on_one(function, *record))
            snapshot.restore()
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


def on_zeros(function: Callable[..., object], *batch: Tensor) -> None:
    """Moves a counter or a power iteration, once the calls on the records have been undone.

    Code with no such state is free to refuse zeros.
    """
    with suppress(Exception):
        function(*(part.new_zeros(2, *part.shape[1:]) for part in batch))


def at_once(function: OfBatch, *batch: Tensor) -> list[Tensor]:
    """The same as `in_turn`, at nearly a batch's speed, if `vmap` can follow `function`."""
    return list(vectorised(partial(on_one, function), *batch))


class RowByRow(nn.Module):
    """`network` under `vmap`, where no row can change another's output, nor which steps are run."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        with unchanged(self.network), unrolled(self.network):
            return at_once(lambda rows: [self.network(rows)], x)[0]
