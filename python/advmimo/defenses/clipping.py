"""The sum of per-record gradients, each taken with its record alone and clipped once."""

from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor, nn

from advmimo.defenses.kernel_clipping import clipped_on_kernel, clipping_kernel
from advmimo.defenses.per_record.alone import has_backward_hooks, on_one
from advmimo.defenses.per_record.gradients import (
    Gradients,
    WrittenOut,
    clip_factors,
    gradients_of,
    widened,
)
from advmimo.defenses.per_record.snapshot import Snapshot, unchanged
from advmimo.defenses.per_record.tracing import Trace, batch_gradients, trace_record
from advmimo.errors import InputError
from advmimo.training.plan import Plan, Records, record_losses, trainable

# Of the gradients that are held at once: near the cache's size on a CPU, and enough to fill a GPU.
_CPU_ELEMENTS = 2**23
_GPU_ELEMENTS = 2**27


class GhostClipper:
    """The network and the loss only ever see one record, with its views as their batch.

    `torch.vmap` runs many records at once. A weight whose only use is in dense layers gets ghost
    clipping, which never writes out a record's gradient. What `vmap` cannot follow runs in a loop.
    Where the plan has a kernel, only the loss is left to `vmap`.
    """

    def __init__(self, network: nn.Module) -> None:
        self._network, self._weights = network, trainable(network)
        self._traces: dict[torch.Size, Trace] = {}

    def clipped_sum(self, plan: Plan, views: Records, clip_norm: float) -> list[Tensor]:
        """For each trained weight. One clip covers all of a record's views and networks.

        A record whose gradient has no finite norm adds nothing.
        """
        if len(views.inputs) and (kernel := clipping_kernel(plan, views.inputs[0])):
            with suppress(Exception):
                return clipped_on_kernel(kernel, plan, views, clip_norm)
        with (
            torch.enable_grad(),
            unchanged(self._network, plan.loss, plan.attacked_loss) as snapshot,
        ):
            if len(views.inputs) and not has_backward_hooks(self._network):
                with suppress(Exception):
                    return self._sum(self._at_once(plan, views, snapshot), clip_norm)
                self._traces.clear()
            return self._sum(self._in_turn(plan, views, snapshot), clip_norm)

    def _sum(self, parts: Iterator[Gradients], clip_norm: float) -> list[Tensor]:
        sums = [widened(torch.zeros_like(weight)) for weight in self._weights]
        for gradients in parts:
            norms = torch.stack([each.squared_norms() for each in gradients]).sum(0).sqrt()
            factors, finite = clip_factors(norms, clip_norm), norms.isfinite()
            rows = slice(None) if finite.all() else finite
            for total, each in zip(sums, gradients, strict=True):
                total += each.weighted_sum(factors, rows)
        return sums

    def _in_turn(self, plan: Plan, views: Records, snapshot: Snapshot) -> Iterator[Gradients]:
        for chunk in _chunks(views, sum(weight.numel() for weight in self._weights)):
            found = []
            for record in zip(*chunk, strict=True):
                snapshot.restore()
                found.append(record_gradient(plan, *record))
            yield [WrittenOut(widened(torch.stack(each))) for each in zip(*found, strict=True)]

    def _at_once(self, plan: Plan, views: Records, snapshot: Snapshot) -> Iterator[Gradients]:
        shape = views.inputs.shape[1:]
        if shape not in self._traces:
            self._traces[shape] = trace_record(
                plan, self._weights, views.inputs[0], views.targets[0]
            )
            snapshot.restore()
        trace = self._traces[shape]
        for index, chunk in enumerate(_chunks(views, trace.elements)):
            if index:
                snapshot.restore()
            yield batch_gradients(plan, self._weights, trace, chunk)


def record_gradient(plan: Plan, inputs: Tensor, targets: Tensor) -> list[Tensor]:
    """For each trained weight, from one record's views, `[view, ...]`."""
    weights = trainable(plan.network)
    try:
        (loss,) = on_one(lambda *views: [record_losses(plan, Records(*views))], inputs, targets)
        found = gradients_of(loss, weights)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"differential privacy takes each record's gradient alone, which fails: {error}"
        ) from error
    return [
        torch.zeros_like(weight) if each is None else each.to_dense()
        for weight, each in zip(weights, found, strict=True)
    ]


def _chunks(views: Records, elements_a_record: int) -> Iterator[Records]:
    size = max((_CPU_ELEMENTS if views.inputs.is_cpu else _GPU_ELEMENTS) // elements_a_record, 1)
    return (views.select(slice(at, at + size)) for at in range(0, len(views.inputs), size))
