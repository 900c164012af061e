"""Many records' gradients at once, by `vmap`, from a trace of how one record uses the weights."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from advmimo.defenses.per_record.alone import on_one, vectorised
from advmimo.defenses.per_record.gradients import (
    Ghost,
    Gradients,
    WrittenOut,
    gradients_of,
    of_dense_weight,
    widened,
)
from advmimo.defenses.per_record.recurrence import unrolled
from advmimo.models.interception import Args, Function, Interceptor, Kwargs
from advmimo.training.plan import Plan, Records, record_losses


@dataclass(frozen=True)
class DenseCall:
    """A call of `F.linear`. Here and below, a trained weight is named by its place among them."""

    weight: int
    bias: int | None
    output_shape: torch.Size
    dtype: torch.dtype


@dataclass(frozen=True)
class Trace:
    tapped: set[int]
    """The weights that have no use but in `calls`."""
    calls: list[DenseCall]
    elements: int
    """What a record's gradient takes to hold."""


def trace_record(plan: Plan, weights: Sequence[Tensor], inputs: Tensor, targets: Tensor) -> Trace:
    """From a record's views, `[view, ...]`."""
    real = [place for place, weight in enumerate(weights) if weight.is_floating_point()]
    loss, seen = _tapped_loss(plan, weights, real, None, inputs, targets)
    # The dense calls are out of the graph, so a weight that autograd reaches has some other use.
    free = {place for place, found in enumerate(gradients_of(loss, weights)) if found is None}
    calls = [call for call in seen.calls if call.weight in free]
    free -= {call.bias for call in seen.calls if call.weight not in free}
    calls = [call if call.bias in free else replace(call, bias=None) for call in calls]
    tapped = {place for call in calls for place in (call.weight, call.bias) if place is not None}
    elements = sum(
        call.output_shape[:-1].numel() * sum(weights[call.weight].shape) for call in calls
    )
    elements += sum(weight.numel() for place, weight in enumerate(weights) if place not in tapped)
    return Trace(tapped, calls, elements)


def batch_gradients(
    plan: Plan, weights: Sequence[Tensor], trace: Trace, views: Records
) -> Gradients:
    """Raises unless `vmap` can follow the plan, and it uses the weights just as `trace` says."""
    count = len(views.inputs)
    # A record has its own taps and its own copies of the rest, so their gradients are its own.
    taps = [
        _for_each(count, weights[call.weight].new_zeros(call.output_shape, dtype=call.dtype))
        for call in trace.calls
    ]
    copies = {
        place: _for_each(count, weight.detach())
        for place, weight in enumerate(weights)
        if place not in trace.tapped
    }

    def of_record(
        own_taps: list[Tensor], own: dict[int, Tensor], inputs: Tensor, targets: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        with _standing_in(plan.network, {id(weights[place]): own[place] for place in own}):
            loss, seen = _tapped_loss(plan, weights, trace.tapped, own_taps, inputs, targets)
        if seen.calls != trace.calls:
            raise RuntimeError("the dense layers were called otherwise than in the trace")
        return loss, seen.inputs

    losses, dense_inputs = vectorised(of_record, taps, copies, *views)
    leaves = [*taps, *copies.values()]
    found = gradients_of(losses.sum(), [*leaves, *weights])
    if any(each is not None for each in found[len(leaves) :]):
        raise RuntimeError("a weight was reached by a way that the trace did not see")
    filled = [
        widened(torch.zeros_like(leaf) if each is None else each)
        for leaf, each in zip(leaves, found, strict=False)
    ]
    gradients: dict[int, WrittenOut | Ghost] = dict(
        zip(copies, map(WrittenOut, filled[len(taps) :]), strict=True)
    )
    for place in trace.tapped:
        uses = [i for i, call in enumerate(trace.calls) if place in (call.weight, call.bias)]
        behind = _rows_of_each([filled[use] for use in uses])
        if weights[place].ndim == 2:
            before = _rows_of_each([widened(dense_inputs[use]) for use in uses])
            gradients[place] = of_dense_weight(before, behind)
        else:
            gradients[place] = WrittenOut(behind.sum(1) if behind.shape[1] > 1 else behind[:, 0])
    return [gradients[place] for place in range(len(weights))]


class _DenseTaps(Interceptor):
    """Takes the `tapped` weights out of autograd's graph wherever `F.linear` is given them.

    It keeps each such call's input. A zero of `taps` is added to each one's output, and so gets
    the output's gradient.
    """

    def __init__(
        self, weights: Sequence[Tensor], tapped: Collection[int], taps: Sequence[Tensor] | None
    ) -> None:
        super().__init__()
        self._places, self._taps = {id(weights[place]): place for place in tapped}, taps
        self.calls: list[DenseCall] = []
        self.inputs: list[Tensor] = []

    def intercept(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        if func is Tensor.register_hook:
            raise RuntimeError("vmap would skip a hook on a tensor")
        is_dense = func is F.linear and torch.is_grad_enabled()
        return (self._linear if is_dense else func)(*args, **kwargs)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if id(weight) not in self._places or weight.ndim != 2:
            return F.linear(input, weight, bias)
        bias_place = None
        if bias is not None and id(bias) in self._places and bias.shape == weight.shape[:1]:
            bias_place, bias = self._places[id(bias)], bias.detach()
        output = F.linear(input, weight.detach(), bias)
        taps = self._taps
        tap = output.new_zeros((), requires_grad=True) if taps is None else taps[len(self.calls)]
        self.calls.append(
            DenseCall(self._places[id(weight)], bias_place, output.shape, output.dtype)
        )
        self.inputs.append(input.detach())
        return output + tap


def _tapped_loss(
    plan: Plan,
    weights: Sequence[Tensor],
    tapped: Collection[int],
    taps: Sequence[Tensor] | None,
    inputs: Tensor,
    targets: Tensor,
) -> tuple[Tensor, _DenseTaps]:
    attempts: list[_DenseTaps] = []

    def losses(*views: Tensor) -> list[Tensor]:
        attempts.append(_DenseTaps(weights, tapped, taps))
        with attempts[-1], unrolled(plan.network):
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


def _for_each(count: int, values: Tensor) -> Tensor:
    return values.expand(count, *values.shape).requires_grad_()


def _rows_of_each(uses: Sequence[Tensor]) -> Tensor:
    """Each `[record, ..., width]`, to `[record, row, width]`."""
    rows = [use.reshape(len(use), -1, use.shape[-1]) for use in uses]
    return torch.cat(rows, 1) if len(rows) > 1 else rows[0]
