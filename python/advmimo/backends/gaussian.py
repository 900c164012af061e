"""NumPy's standard normal numbers, drawn faster on the CPU kernel."""

import numpy as np
import torch
from torch import Tensor

from advmimo.backends import extensions


def standard_normal(generator: np.random.Generator, count: int, dtype: torch.dtype) -> Tensor:
    """What `generator.standard_normal` gives, though it may leave the generator further on.

    Args:
        generator: The only source of randomness.
        count: How many numbers to draw.
        dtype: `torch.float32` or `torch.float64`.

    Returns:
        `[count]`, on the CPU.
    """
    values = torch.empty(count, dtype=dtype, device="cpu")
    kernels = extensions.load(values.device)
    if dtype == torch.float32 and not isinstance(kernels, str):
        bits = generator.bit_generator
        with bits.lock:
            kernels.module.fill_gaussian(bits.capsule, (values.data_ptr(), count))
    else:
        array = values.numpy()
        generator.standard_normal(dtype=array.dtype, out=array)
    return values
