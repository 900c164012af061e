"""Independent random streams from one seed."""

import random
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from advmimo.errors import check_count

_GLOBAL_GENERATOR = threading.RLock()


def stream(
    seed: int, purpose: str, index: int = 0, *, device: torch.device | str = "cpu"
) -> torch.Generator:
    """The generator of item `index` of `purpose`, unrelated to that of any other."""
    check_count("seed", seed, least=0, most=2**63 - 1)
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), index))
    return torch.Generator(device).manual_seed(int(sequence.generate_state(1, np.uint64)[0]))


@contextmanager
def global_generator_at(seed: int, device: torch.device) -> Iterator[None]:
    """For torch's layers, which can use no other. Threads take turns, and leave it as it was."""
    on_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
    with _GLOBAL_GENERATOR:
        state = generator.get_state()
        generator.manual_seed(seed)
        try:
            yield
        finally:
            generator.set_state(state)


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
