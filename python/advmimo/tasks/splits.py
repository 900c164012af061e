"""Which rows of a user's data are held out: by their own values, or as whole groups."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advmimo.errors import InputError
from advmimo.tasks.fingerprints import FINGERPRINTS, fingerprints

TEST_SHARE = 0.2


def in_test_share(keys: Tensor) -> Tensor:
    """From the rows' `fingerprints`, so that no other row can change a row's side."""
    return keys < int(TEST_SHARE * FINGERPRINTS)


def group_keys(groups: NDArray[Any]) -> Tensor:
    """Int64 `[n]`, from each row's group: a name or a number. 3, 3.0 and "3" are one group."""
    names, places = np.unique(groups.reshape(len(groups)), return_inverse=True)
    texts = [_spelling(name).encode() + b"\n" for name in names.tolist()]
    keys = [fingerprints(torch.tensor([list(text)], dtype=torch.uint8)) for text in texts]
    return torch.cat(keys)[torch.from_numpy(places)]


def in_test_groups(keys: Tensor, source: str) -> Tensor:
    """Bool `[n]`, from `group_keys`: whole groups, with as near a fifth of the rows as may be."""
    groups, sizes = keys.unique(return_counts=True)
    if len(groups) < 2:
        raise InputError(f"--split-by {source} has one value only, so no group can be held out")
    count = int((sizes.cumsum(0)[:-1] - TEST_SHARE * len(keys)).abs().argmin()) + 1
    return keys < int(groups[count])


def _spelling(name: object) -> str:
    text = str(name).strip()
    return text.removesuffix(".0") if text.removesuffix(".0").lstrip("-").isdigit() else text
