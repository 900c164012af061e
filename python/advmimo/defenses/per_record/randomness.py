"""Seeding every global generator: from a known seed, one record more would shift others' draws."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from advmimo.runtime.seeding import global_generator_at


@contextmanager
def global_generators_at(seed: int, device: torch.device) -> Iterator[None]:
    """Those of torch, NumPy and `random`. Afterwards they go on from where they were."""
    with global_generator_at(seed, device):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        random.seed(f"python {seed}")
        np.random.seed(divmod(seed, 2**32))
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
