"""Where a model would run on a sample's numbers in several orders, the one that it was made for."""

from collections.abc import Sequence
from itertools import islice, permutations

import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.runtime.seeding import stream
from advmimo.tasks.evidence import is_clearly_above
from advmimo.tasks.supervised.dataset import Dataset
from advmimo.tasks.supervised.layout import long_axes, shape_option
from advmimo.threats.relative import real_numbers

_ROWS, _MOST_ORDERS = 128, 24


def clearly_best(readings: Sequence[Dataset], model: nn.Module) -> int | None:
    """The place of the reading of one file on which `model` does clearly better than on each that
    has its numbers in another order. Alone, a reading has nothing to be better than."""
    if not readings:
        return None
    rows = _some_rows(readings[0])
    inputs = [each.inputs(rows) for each in readings]
    misses = [each.misses(model, x, rows) for each, x in zip(readings, inputs, strict=True)]
    best = min(range(len(misses)), key=lambda at: float(misses[at].mean()))
    rivals = [own for own in misses if not torch.equal(own, misses[best])]
    ties = [x for x, own in zip(inputs, misses, strict=True) if torch.equal(own, misses[best])]
    flat = real_numbers(inputs[best])
    is_clear = all(is_clearly_above(own - misses[best]) for own in rivals)
    is_one_order = all(torch.equal(real_numbers(x), flat) for x in ties)
    return best if rivals and is_clear and is_one_order else None


def check_order(data: Dataset, model: nn.Module) -> None:
    """Where `input_layouts` flattened or unflattened the samples, that no other order of the axes
    suits `model` clearly better, as MATLAB's or that of I and Q in pairs would."""
    rows = _some_rows(data)
    x, stored = data.inputs(rows), data.with_settings(shape=None).inputs(rows[:1])
    given, taken = long_axes(stored.shape[1:]), long_axes(x.shape[1:])
    axes = max(given, taken, key=len)
    if given == taken:
        return
    own = data.misses(model, x, rows)
    for order in islice(permutations(range(len(axes))), 1, _MOST_ORDERS):
        turned = [axes[at] for at in order]
        if axes is given:
            other = x.reshape(len(x), *axes).permute(0, *(1 + at for at in order))
        else:
            back = (1 + order.index(at) for at in range(len(axes)))
            other = x.reshape(len(x), *turned).permute(0, *back)
        if is_clearly_above(own - data.misses(model, other.reshape(x.shape), rows)):
            raise InputError(
                f"the model takes inputs of shape {list(x.shape[1:])}, but a sample of "
                f"{data.stored[0].name} has shape {list(stored.shape[1:])}, and the model does "
                f"better with its axes in the order {turned}; store them as the model takes them, "
                f"see --iq, or keep their order with --shape {shape_option(x.shape[1:])}"
            )


def _some_rows(data: Dataset) -> Tensor:
    return data.probe[torch.randperm(len(data.probe), generator=stream(0, "order"))[:_ROWS]]
