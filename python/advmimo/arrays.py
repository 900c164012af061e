"""Taking arrays from users: tensors, NumPy arrays and nested lists."""

import cmath
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from advmimo.errors import InputError


def as_tensor(values: Tensor | ArrayLike, name: str, allow_complex: bool = False) -> Tensor:
    """A real tensor outside any graph. Python floats become float64, so none is rounded."""
    if not isinstance(values, Tensor):
        try:
            array = np.asarray(values)
            # torch takes neither negative strides nor read-only or byte-swapped memory.
            values = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} must be an array of numbers ({error})") from error
    if values.is_complex() and not allow_complex:
        raise InputError(f"{name} must be real, but is complex")
    return values.detach() if values.requires_grad or type(values) is not Tensor else values


def as_parts(values: Tensor) -> Tensor:
    """Complex numbers as real ones, with a last axis of their two parts. Others are returned."""
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def for_autograd(values: Tensor) -> Tensor:
    """A tensor that was made in inference mode cannot take part in a gradient, but its copy can."""
    return values.clone() if torch.is_grad_enabled() and values.is_inference() else values


def version_of(tensor: Tensor) -> int:
    """How often it was written to."""
    return 0 if tensor.is_inference() else tensor._version


def check_outputs(outputs: object) -> Tensor:
    """A model's outputs, if they are one tensor."""
    if isinstance(outputs, Tensor):
        return outputs
    if isinstance(outputs, Mapping) and outputs:
        remedy = f"return one of them, as in model(x)[{next(iter(outputs))!r}]"
    elif isinstance(outputs, (tuple, list)):
        remedy = "return one of them, as in model(x)[0]"
    else:
        remedy = "return a torch.Tensor"
    raise InputError(
        f"the model's output is of type {type(outputs).__name__}, not a tensor; make it {remedy}"
    )


def with_batch_axis(outputs: Tensor, x: Tensor) -> Tensor:
    """A model's outputs for x, with the axis that its `squeeze()` takes from a single row."""
    is_squeezed = isinstance(outputs, Tensor) and x.shape[0] == 1 and 1 not in outputs.shape
    return outputs.unsqueeze(0) if is_squeezed else outputs


def can_read(values: Tensor) -> bool:
    """False while a CUDA graph is being captured, when the host may not wait for a value."""
    return not (values.is_cuda and torch.cuda.is_current_stream_capturing())


def all_finite(values: Tensor) -> bool:
    # A finite sum settles it in one pass, with no temporary.
    return cmath.isfinite(values.sum().item()) or bool(values.isfinite().all())


def check_finite(values: Tensor, name: str) -> None:
    if can_read(values) and not all_finite(values):
        index = values.isfinite().logical_not().nonzero()[0].tolist()
        raise InputError(f"{name} holds NaN or infinity" + (f", first at {index}" if index else ""))


def in_memory(gradient: Tensor) -> Tensor:
    """For a kernel to read. Autograd may give a lazy negation, or zeros that have no memory."""
    plain = gradient.resolve_neg().contiguous()
    return plain if plain.data_ptr() else plain.clone()
