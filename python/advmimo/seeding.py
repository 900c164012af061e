"""Independent random streams from one seed; the global generator is never used."""

import zlib

import numpy as np
import torch

from advmimo.errors import check_count


def stream(
    seed: int, purpose: str, index: int = 0, *, device: torch.device | str = "cpu"
) -> torch.Generator:
    """The generator of item `index` of `purpose`, unrelated to that of any other."""
    check_count("seed", seed, least=0, most=2**63 - 1)
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), index))
    return torch.Generator(device).manual_seed(int(sequence.generate_state(1, np.uint64)[0]))
