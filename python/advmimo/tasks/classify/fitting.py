"""Which of a user's labels each of a model's outputs stands for. Nothing is guessed in silence."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.models.origin import origin_of, was_trained_here
from advmimo.tasks.classify.labels import LabelledData, listed
from advmimo.tasks.classify.outputs import choices_of, class_count
from advmimo.tasks.evidence import is_clearly_above
from advmimo.tasks.supervised.outputs import outputs_of

# For which the best order of the names is searched.
_MOST_NAMES = 1024


def label_settings(data: LabelledData, model: nn.Module) -> dict[str, Any]:
    """The settings `classes` and `first_label`."""
    settings, x, fixed = data.settings, data.inputs(data.probe), data.fixed_inputs(data.probe)
    count = class_count(outputs_of(model, x[:2], fixed))
    if settings.class_count not in (None, count):
        raise InputError(f"the model has {count} classes, but --classes has {settings.class_count}")
    trained_on = origin_of(model).get("data", {}).get("classes")
    if (given := settings.class_list) and was_trained_here(origin_of(model)):
        # A private model keeps no names, and took them in sorted order.
        order = trained_on or (sorted(given) if data.labels.is_text else given)
        if any(name in order and order.index(name) != at for at, name in enumerate(given)):
            raise InputError(
                f"--classes has another order than the model was trained with ({listed(order)})"
            )
    found = {"classes": settings.class_list or trained_on or count}
    own = data.with_settings(**found)
    if own.is_one_hot or (settings.first_label is not None and not own.labels.is_text):
        return found
    choices = partial(choices_of, model, x, fixed)
    if own.settings.class_list is None and own.labels.is_text:
        if not was_trained_here(origin_of(model)):  # A private one keeps no names.
            _check_sorted_order(own, choices())
    elif own.settings.class_list is None or not own.is_matched_by_name:
        found["first_label"] = _first_label(own, count, choices)
    return found


def _first_label(data: LabelledData, count: int, choices: Callable[[], Tensor]) -> int:
    """0 or 1: the only one that the labels' range allows, or the one that the model agrees with."""
    low, high = data.distinct[0], data.distinct[-1]
    possible = [first for first in (0, 1) if first <= low and high < first + count]
    has = f"the labels of {data.labels.name} run from {low} to {high}"
    if not possible:
        mend = "give the label of each output in turn, as --classes A,B,..."
        if len(data.distinct) > count:
            mend = f"they have {len(data.distinct)} values, so check the second --data and --model"
        elif high - low < count:
            mend = f"give that of the first output, such as --first-label {low}"
        raise InputError(
            f"the model has {count} classes, 0 to {count - 1} or 1 to {count}, but {has}; {mend}"
        )
    if len(possible) == 1:
        return possible[0]
    labels, chosen = data.with_settings(classes=count).targets(data.probe), choices()
    gain = (chosen == labels - 1).double() - (chosen == labels).double()
    if not (is_clearly_above(gain) or is_clearly_above(-gain)):
        raise InputError(
            f"the model has {count} classes and {has}, so they may count from 0 or from 1; give "
            "--first-label 0 or --first-label 1"
        )
    return int(gain.mean() > 0)


def _check_sorted_order(data: LabelledData, choices: Tensor) -> None:
    """Names in sorted order are the custom, which the model's choices must bear out."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    names, labels = data.class_names, data.targets(data.probe)
    wanted = "give the names in the order of the model's outputs, as --classes"
    if len(names) > _MOST_NAMES:
        raise InputError(f"{wanted} A,B,...")
    confusion = torch.zeros(len(names), len(names))
    confusion.index_put_((choices, labels), torch.tensor(1.0), accumulate=True)
    best = torch.from_numpy(linear_sum_assignment(confusion.numpy(), maximize=True)[1])
    if (best[choices] == labels).sum() > (choices == labels).sum():
        raise InputError(
            f"the model does not agree best with the labels in sorted order ({listed(names)}); "
            f"{wanted} A,B,...; its choices suggest {','.join(names[at] for at in best)}"
        )
