"""Which rows a model is tested on."""

import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.runtime.seeding import stream
from advmimo.tasks.supervised.dataset import Dataset

DEFAULT_SAMPLES = 1000


def rows_to_test(
    data: Dataset, model: nn.Module, count: int | None, seed: int, first: bool
) -> Tensor:
    if count is not None and count > len(data):
        raise InputError(f"the data has {len(data):,} test rows, not {count:,}; lower --samples")
    order = torch.randperm(len(data), generator=stream(seed, "test rows"))
    return (torch.arange(len(data)) if first else order)[: count or DEFAULT_SAMPLES]
