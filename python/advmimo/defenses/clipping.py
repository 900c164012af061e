"""The sum of per-record gradients, each taken with its record alone and clipped once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from advmimo.defenses.alone import has_backward_hooks, on_one, vectorised
from advmimo.defenses.gradients import DenseCall, DenseTaps, Ghost, WrittenOut, widened
from advmimo.defenses.snapshot import Snapshot, unchanged
from advmimo.errors import InputError
from advmimo.training.plan import Plan, Records, record_losses, trainable

# Of the gradients that are held at once: near the cache's size on a CPU, and enough to fill a GPU.
_CPU_ELEMENTS = 2**23
_GPU_ELEMENTS = 2**27

Gradients = Sequence[WrittenOut | Ghost]
"""One for each trained weight."""


def clip_factors(norms: Tensor, clip_norm: float) -> Tensor:
    return clip_norm / norms.clamp_min(clip_norm)


class GhostClipper:
    """The network and the loss only ever see one record, with its views as their batch.

    `torch.vmap` runs many records at once. A weight whose only use is in dense layers gets ghost
    clipping, which never writes out a record's gradient. What `vmap` cannot follow runs in a loop.
    """

    def __init__(self, network: nn.Module) -> None:
        self._network, self._weights = network, trainable(network)
        self._traces: dict[torch.Size, _Trace] = {}

    def clipped_sum(self, plan: Plan, views: Records, clip_norm: float) -> list[Tensor]:
        """For each trained weight. One clip covers all of a record's views and networks.

        A record whose gradient has no finite norm adds nothing.
        """
        with torch.enable_grad(), unchanged(self._network) as snapshot:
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
        size = _records_at_once(sum(weight.numel() for weight in self._weights), views)
        for first in range(0, len(views.inputs), size):
            found = []
            for record in zip(*views.select(slice(first, first + size)), strict=True):
                snapshot.restore()
                found.append(record_gradient(plan, *record))
            yield [WrittenOut(widened(torch.stack(each))) for each in zip(*found, strict=True)]

    def _at_once(self, plan: Plan, views: Records, snapshot: Snapshot) -> Iterator[Gradients]:
        shape = views.inputs.shape[1:]
        if shape not in self._traces:
            self._traces[shape] = _trace(plan, self._weights, views.inputs[0], views.targets[0])
            snapshot.restore()
        trace = self._traces[shape]
        size = _records_at_once(trace.elements, views)
        for first in range(0, len(views.inputs), size):
            if first:
                snapshot.restore()
            yield _batch_gradients(
                plan, self._weights, trace, views.select(slice(first, first + size))
            )


def record_gradient(plan: Plan, inputs: Tensor, targets: Tensor) -> list[Tensor]:
    """For each trained weight, from one record's views, `[view, ...]`."""
    weights = trainable(plan.network)
    try:
        (loss,) = on_one(lambda *views: [record_losses(plan, Records(*views))], inputs, targets)
        found = _gradients(loss, weights)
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


@dataclass(frozen=True)
class _Trace:
    """How one record's loss uses the trained weights, which are named by their places."""

    calls: list[DenseCall]
    """Every use of the weights that get ghost clipping."""
    written_out: list[int]
    elements: int
    """What a record's gradient takes to hold."""


def _trace(plan: Plan, weights: Sequence[Tensor], inputs: Tensor, targets: Tensor) -> _Trace:
    matrices = {i: w for i, w in enumerate(weights) if w.ndim == 2 and w.is_floating_point()}
    loss, tapped = _tapped_loss(plan, matrices, None, inputs, targets)
    other_uses = _gradients(loss, weights)
    written_out, elements = [], 0
    for place, weight in enumerate(weights):
        outputs = sum(call.output_shape.numel() for call in tapped.calls if call.weight == place)
        factors = outputs and outputs // len(weight) * sum(weight.shape)
        # Over a long sequence, the factors are larger than their product.
        if other_uses[place] is None and 0 < factors <= 2 * weight.numel():
            elements += factors
        else:
            written_out.append(place)
            elements += weight.numel()
    calls = [call for call in tapped.calls if call.weight not in written_out]
    return _Trace(calls, written_out, elements)


def _batch_gradients(
    plan: Plan, weights: Sequence[Tensor], trace: _Trace, views: Records
) -> Gradients:
    """Raises unless this batch uses the weights just as `trace` says."""
    count, ghosts = len(views.inputs), {call.weight: weights[call.weight] for call in trace.calls}
    # A record has its own copies and taps, so their gradients are that record's.
    copies = [_for_each(count, weights[place].detach()) for place in trace.written_out]
    taps = [
        _for_each(count, weights[0].new_zeros(call.output_shape, dtype=call.dtype))
        for call in trace.calls
    ]

    def of_record(
        own: list[Tensor], own_taps: list[Tensor], inputs: Tensor, targets: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        stand_ins = {id(weights[i]): copy for i, copy in zip(trace.written_out, own, strict=True)}
        with _standing_in(plan.network, stand_ins):
            loss, tapped = _tapped_loss(plan, ghosts, own_taps, inputs, targets)
        if tapped.calls != trace.calls:
            raise RuntimeError("the dense layers were called otherwise than in the trace")
        return loss, tapped.inputs

    losses, dense_inputs = vectorised(of_record, copies, taps, *views)
    leaves = [*copies, *taps]
    found = _gradients(losses.sum(), [*leaves, *weights])
    if any(each is not None for each in found[len(leaves) :]):
        raise RuntimeError("a weight was reached by a way that the trace did not see")
    filled = [
        widened(torch.zeros_like(leaf) if each is None else each)
        for leaf, each in zip(leaves, found, strict=False)
    ]
    gradients: dict[int, WrittenOut | Ghost] = {
        place: WrittenOut(each) for place, each in zip(trace.written_out, filled, strict=False)
    }
    for place in ghosts:
        uses = [index for index, call in enumerate(trace.calls) if call.weight == place]
        gradients[place] = Ghost(
            _rows_of_each([widened(dense_inputs[use]) for use in uses]),
            _rows_of_each([filled[len(copies) + use] for use in uses]),
        )
    return [gradients[place] for place in range(len(weights))]


def _tapped_loss(
    plan: Plan,
    dense_weights: Mapping[int, Tensor],
    taps: Sequence[Tensor] | None,
    inputs: Tensor,
    targets: Tensor,
) -> tuple[Tensor, DenseTaps]:
    attempts: list[DenseTaps] = []

    def losses(*views: Tensor) -> list[Tensor]:
        attempts.append(DenseTaps(dense_weights, taps))
        with attempts[-1]:
            return [record_losses(plan, Records(*views))]

    return on_one(losses, inputs, targets)[0], attempts[-1]


@contextmanager
def _standing_in(network: nn.Module, stand_ins: Mapping[int, Tensor]) -> Iterator[None]:
    """By a parameter's `id`. Unlike `functional_call` it lasts through a loss that reads them."""
    tables: list[dict[str, Any]] = [module._parameters for module in network.modules()]
    originals = [dict(table) for table in tables]
    try:
        for table in tables:
            table.update({name: stand_ins.get(id(each), each) for name, each in table.items()})
        yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            table.update(original)


def _gradients(loss: Tensor, leaves: Sequence[Tensor]) -> Sequence[Tensor | None]:
    if not loss.requires_grad:
        return [None] * len(leaves)
    return torch.autograd.grad(loss, leaves, allow_unused=True)


def _for_each(count: int, values: Tensor) -> Tensor:
    return values.expand(count, *values.shape).requires_grad_()


def _rows_of_each(uses: Sequence[Tensor]) -> Tensor:
    """Each `[record, ..., width]`, to `[record, row, width]`."""
    rows = [use.reshape(len(use), -1, use.shape[-1]) for use in uses]
    return torch.cat(rows, 1) if len(rows) > 1 else rows[0]


def _records_at_once(elements: int, views: Records) -> int:
    return max((_CPU_ELEMENTS if views.inputs.is_cpu else _GPU_ELEMENTS) // elements, 1)
