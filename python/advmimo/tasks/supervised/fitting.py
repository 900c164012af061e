"""Finding how a user's model takes the stored samples, or saying which option would tell."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.graph.twin import twin_input_shape
from advmimo.models.fixed_inputs import FixedInputs
from advmimo.models.origin import origin_of, was_trained_here
from advmimo.models.widths import input_width, outputs_on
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

_TRIAL_ROWS = 3


def input_layouts(data: Dataset, model: nn.Module) -> list[dict[str, Any]]:
    """Each pair of the settings `iq` and `shape` under which `model` runs; at least one."""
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
    return fitting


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
    if str(error).startswith("the model's output"):  # No layout would mend that.
        return InputError(str(error))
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
