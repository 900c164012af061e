"""Finding how a user's model takes the stored samples, or saying which option would tell."""

import math
from collections.abc import Sequence
from itertools import islice, permutations
from typing import Any

import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.graph.twin import twin_input_shape
from advmimo.models.fixed_inputs import FixedInputs
from advmimo.models.origin import origin_of, was_trained_here
from advmimo.models.widths import input_width, outputs_on
from advmimo.runtime.seeding import stream
from advmimo.tasks.evidence import is_clearly_above
from advmimo.tasks.supervised.dataset import Dataset, numbers
from advmimo.tasks.supervised.layout import (
    has_iq,
    is_flat_form,
    long_axes,
    reshaped,
    shape_option,
    with_iq,
)
from advmimo.tasks.supervised.settings import IQ_LAYOUTS

_TRIAL_ROWS, _ORDER_ROWS, _MOST_ORDERS = 3, 128, 24


def input_layout(data: Dataset, model: nn.Module) -> dict[str, Any]:
    """The settings `iq` and `shape` under which `model` takes the inputs, if only one way does."""
    settings, stored = data.settings, numbers(data.stored[0], data.probe[:_TRIAL_ROWS])
    is_open = stored.is_complex() and settings.iq is None and not was_trained_here(origin_of(model))
    fitting, failures, fixed = [], [], data.fixed_inputs(data.probe[:_TRIAL_ROWS])
    for iq in IQ_LAYOUTS if is_open else [settings.iq]:
        try:
            x = reshaped(with_iq(stored, iq), settings.row_shape)
        except InputError:
            if not is_open or iq != "complex":
                raise
            continue
        try:
            shape = _taken_shape(model, x, fixed, not is_open and settings.shape is None)
        except (InputError, AssertionError) as error:
            failures.append((x, error))
            continue
        is_same = shape == x.shape[1:]
        fitting.append({"iq": iq, "shape": settings.shape if is_same else shape_option(shape)})
    if not fitting:
        raise _misfit(model, data.stored[0].name, *failures[0], is_open)
    if len(fitting) > 1:
        ways = " or ".join(f"--iq {each['iq']}" for each in fitting)
        raise InputError(f"the inputs are complex, and the model could take {ways}; give one")
    return fitting[0]


def check_order(data: Dataset, model: nn.Module) -> None:
    """Where `input_layout` flattened or unflattened the samples, that no other order of the axes
    suits `model` clearly better, as MATLAB's or that of I and Q in pairs would."""
    rows = data.probe[torch.randperm(len(data.probe), generator=stream(0, "order"))[:_ORDER_ROWS]]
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


def _taken_shape(
    model: nn.Module, x: Tensor, fixed: FixedInputs | None, may_reshape: bool
) -> Sequence[int]:
    """That of a row of `x`, or else the one that the model's file states, if it differs by axes of
    length 1 or, where it `may_reshape`, if one of the two is flat."""
    shape = twin_input_shape(model) or x.shape[1:]
    is_by_order = may_reshape and is_flat_form(shape, x.shape[1:])
    if long_axes(shape) != long_axes(x.shape[1:]) and not is_by_order:
        raise InputError("its file states another shape")
    outputs = outputs_on(model, reshaped(x, shape), fixed)
    if outputs.shape[:1] != x.shape[:1] and len(x) > 1:
        raise InputError(f"for {len(x)} inputs it gives shape {list(outputs.shape)}")
    return shape


def _misfit(model: nn.Module, name: str, x: Tensor, error: Exception, is_open: bool) -> InputError:
    own = list(x.shape[1:])
    if isinstance(error.__cause__, TypeError) and "argument" in str(error.__cause__):
        return InputError(
            f"the model takes other arguments ({error.__cause__}); give a --fixed-input for each "
            "one after the first"
        )
    first = next((each for each in model.modules() if not list(each.children())), model)
    wanted = twin_input_shape(model)
    if wanted is None and isinstance(first, nn.Linear) and own != [input_width(model)]:
        wanted = (input_width(model),)
    has = f"a sample of {name} has shape {own}" + " with I and Q first" * is_open
    if wanted is None:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        return InputError(f"{has}, on which the model fails ({cause}); see --shape and --iq")
    if math.prod(wanted) != math.prod(own):
        mend = "name the right array or columns, as in --data FILE:NAME, or see --samples-in"
    elif iq := next((each for each in IQ_LAYOUTS[:2] if _gives(x, each, wanted)), None):
        mend = f"if its axis of length 2 is I and Q, give --iq {iq}"
    else:
        mend = f"if its numbers are in that order, give --shape {shape_option(wanted)}"
    return InputError(f"the model takes inputs of shape {list(wanted)}, but {has}; {mend}")


def _gives(x: Tensor, iq: str, wanted: Sequence[int]) -> bool:
    return has_iq(x) and long_axes(with_iq(x, iq).shape[1:]) == long_axes(wanted)
