"""The gradient of each record's loss at the network's outputs, taken with that record alone."""

from typing import Any

import torch
from torch import Tensor

from advmimo.defenses.per_record.alone import at_once, on_one
from advmimo.defenses.per_record.gradients import gradients_of
from advmimo.defenses.per_record.snapshot import unchanged
from advmimo.models.interception import Args, Function, Interceptor, Kwargs
from advmimo.training.plan import Plan, losses_of, squared_error, trainable


def output_gradients(plan: Plan, outputs: Tensor, targets: Tensor) -> Tensor:
    """Raises if `vmap` cannot follow the loss, or if the loss reaches a weight by another way.

    Args:
        plan: Has the losses.
        outputs: `[record, view, ...]`. They may be overwritten.
        targets: `[record, view, ...]`.

    Returns:
        A tensor shaped as `outputs`.
    """
    is_squared_error = plan.loss is squared_error and (
        outputs.shape[1] == 1 or (plan.attacked_loss or plan.loss) is squared_error
    )
    if is_squared_error and (targets.shape, targets.dtype) == (outputs.shape, outputs.dtype):
        return _of_squared_error(outputs, targets)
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


def _of_squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """As in `losses_of`, the clean view has half of the weight, and the rest share the other."""
    views, slope = outputs.shape[1], 2 / outputs.shape[2:].numel()
    shares = [1.0] if views == 1 else [0.5] + [0.5 / (views - 1)] * (views - 1)
    slopes = outputs.new_tensor([slope * share for share in shares])
    return outputs.sub_(targets).mul_(slopes.view(-1, *[1] * (outputs.ndim - 2)))


class _RefusingHooks(Interceptor):
    def intercept(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        if func is Tensor.register_hook:
            raise RuntimeError("vmap would skip a hook on a tensor")
        return func(*args, **kwargs)
