"""The gradient of each record's loss at the network's outputs, taken with that record alone."""

from typing import Any

import torch
from torch import Tensor

from advmimo.defenses.per_record.alone import at_once, on_one
from advmimo.defenses.per_record.gradients import gradients_of
from advmimo.defenses.per_record.snapshot import unchanged
from advmimo.models.interception import Args, Function, Interceptor, Kwargs
from advmimo.training.plan import Plan, losses_of, squared_error_gradient, trainable


def output_gradients(plan: Plan, outputs: Tensor, targets: Tensor) -> Tensor:
    """Raises if `vmap` cannot follow the loss, or if the loss reaches a weight by another way.

    Args:
        plan: Has the losses.
        outputs: `[record, view, ...]`. They may be overwritten.
        targets: `[record, view, ...]`.

    Returns:
        A tensor shaped as `outputs`.
    """
    if (errors := squared_error_gradient(plan, outputs, targets)) is not None:
        return errors
    with torch.enable_grad(), unchanged(plan.network, plan.loss, plan.attacked_loss) as snapshot:
        outputs = outputs.detach().requires_grad_()

        def losses(*views: Tensor) -> list[Tensor]:
            return [losses_of(plan, *views)]

        # Under `vmap` no tensor shows that it needs a gradient, so code that asks sets no hook.
        with _RefusingHooks():
            on_one(losses, outputs[0], targets[0])
        snapshot.restore()
        (values,) = at_once(losses, outputs, targets)
        found, *of_weights = gradients_of(values.sum(), [outputs, *trainable(plan.network)])
    if any(each is not None for each in of_weights):
        raise RuntimeError("the loss reads a weight")
    return torch.zeros_like(outputs) if found is None else found


class _RefusingHooks(Interceptor):
    def intercept(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        if func is Tensor.register_hook:
            raise RuntimeError("vmap would skip a hook on a tensor")
        return func(*args, **kwargs)
