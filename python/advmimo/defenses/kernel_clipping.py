"""Ghost clipping on the CPU training kernel, which takes each row through the layers by itself."""

import math
import secrets

import torch
from torch import Tensor

from advmimo.backends.training_kernel import KernelNetwork
from advmimo.defenses.per_record.alone import has_backward_hooks
from advmimo.defenses.per_record.gradients import clip_factors
from advmimo.defenses.per_record.output_gradients import output_gradients
from advmimo.training.plan import Plan, Records

# More would not stay in the cache between the passes, and fewer would pack the weights too often.
_MOST_ROWS = 1200
# Its square is infinite in float32. Further on, a factor would be too small to be rounded closely.
_LARGEST_NORM = 2.0**64


def clipping_kernel(plan: Plan, inputs: Tensor) -> KernelNetwork | None:
    """The plan's kernel, if it gives each record's own gradient.

    Args:
        plan: As `train` runs it.
        inputs: Any batch of its network's, `[n, ...]`.

    Returns:
        None where the gradients must be taken in torch.
    """
    kernel = plan.kernel
    if kernel is None or kernel.network is not plan.network or has_backward_hooks(plan.network):
        return None
    # It takes no lone row through a BatchNorm, which is its only layer that joins rows.
    return kernel if kernel.takes(inputs[:1]) else None


def clipped_on_kernel(
    kernel: KernelNetwork, plan: Plan, views: Records, clip_norm: float
) -> list[Tensor]:
    """The sum of the records' clipped gradients. It raises where `output_gradients` does.

    Args:
        kernel: From `clipping_kernel`.
        plan: Has the losses.
        views: `[record, view, ...]`, of one record or more.
        clip_norm: The most that a record's gradient can be, in the L2 norm over all weights.

    Returns:
        A tensor for each trained weight.
    """
    count = min(math.ceil(views.inputs.shape[:2].numel() / _MOST_ROWS), len(views.inputs))
    chunks = map(Records, *(part.tensor_split(count) for part in views))
    sums = _of_chunk(kernel, plan, next(chunks), clip_norm)
    for chunk in chunks:
        torch._foreach_add_(sums, _of_chunk(kernel, plan, chunk, clip_norm))
    return sums


def _of_chunk(kernel: KernelNetwork, plan: Plan, views: Records, clip_norm: float) -> list[Tensor]:
    inputs, targets = views
    # From a known key, one record more would shift the others' dropout.
    tape = kernel.forward(inputs.flatten(0, 1), secrets.randbits(64))
    outputs = tape.outputs.unflatten(0, inputs.shape[:2])
    tape.backward(output_gradients(plan, outputs, targets).flatten(0, 1))
    norms = tape.squared_norms(inputs.shape[1]).sqrt()
    return tape.gradients(clip_factors(norms, clip_norm).where(norms < _LARGEST_NORM, 0))
