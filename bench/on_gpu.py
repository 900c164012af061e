"""What the GPU's benchmarks share. ADVMIMO_REHEARSAL=1 runs them on the CPU, and small."""

import os

import pytest
import torch

import peers

REHEARSAL = bool(os.environ.get("ADVMIMO_REHEARSAL"))
DEVICE = "cpu" if REHEARSAL else "cuda"

needs_gpu = pytest.mark.skipif(not (REHEARSAL or torch.cuda.is_available()), reason="needs a GPU")
captured = (lambda attack: attack) if REHEARSAL else peers.captured


def finished(call):
    """The same call, which returns only once the device has done its work."""

    def wait():
        result = call()
        torch.get_device_module(DEVICE).synchronize()
        return result

    return wait
