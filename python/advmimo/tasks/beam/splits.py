"""Which users are for training, and which for testing."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.runtime.seeding import stream
from advmimo.tasks.splits import TEST_SHARE, in_test_groups, in_test_share

# Held-out strips, as shares of the users' extent along its longer side.
_STRIPS = ((0.25, 0.35), (0.65, 0.75))


class Split(NamedTuple):
    """Places among the users, in a random order."""

    train: Tensor
    test: Tensor


def split_users(kind: str, keys: Tensor, positions_m: Tensor | None, numbered: bool) -> Split:
    """`kind` is the task's `split`, and `keys` are the users' fingerprints `[n]`.

    A user's fingerprint alone decides its side of a random split. So adding, removing, moving or
    repeating users puts no other on the wrong side, which privacy needs too. A `numbered` split
    goes by the users' places, and holds only for data that never changes.
    """
    order = _numbered_order(len(keys)) if numbered else keys.argsort(stable=True)
    if kind == "all":
        return Split(order, order)
    if kind == "area":
        assert positions_m is not None
        held_out = _in_strips(positions_m[order])
    elif numbered:
        held_out = torch.arange(len(order)) < numbered_test_size(len(order))
    else:
        held_out = in_test_share(keys[order])
    if held_out.all() or not held_out.any():
        cause = "the held-out strips leave" if kind == "area" else "so few distinct users leave"
        raise InputError(f"{cause} no users to train or to test on")
    return Split(order[~held_out], order[held_out])


def split_groups(keys: Tensor, groups: Tensor, source: str) -> Split:
    """Holds out whole groups. `groups` has a key for each user's, read from `source`."""
    order = keys.argsort(stable=True)
    held_out = in_test_groups(groups[order], source)
    return Split(order[~held_out], order[held_out])


def numbered_split(count: int) -> Split:
    test, train = _numbered_order(count).tensor_split([numbered_test_size(count)])
    return Split(train, test)


def numbered_test_size(count: int) -> int:
    return math.ceil(TEST_SHARE * count)


def _numbered_order(count: int) -> Tensor:
    return torch.randperm(count, generator=stream(0, "split"))


def _in_strips(positions_m: Tensor) -> Tensor:
    offsets = positions_m[:, :2] - positions_m[:, :2].amin(0)
    along = offsets[:, offsets.amax(0).argmax()]
    share = along / along.max()
    return torch.stack([(low <= share) & (share < high) for low, high in _STRIPS]).any(0)
