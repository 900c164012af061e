"""Knowing a row again, wherever it stands in a file, so that no model is tested on what it learnt.

Fingerprints tell which records a model was trained on, so a private checkpoint holds none.
"""

import base64
import hashlib
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

_BYTES = 6
FINGERPRINTS = 2 ** (8 * _BYTES)
"""They are spread evenly from 0 to this."""
_PLANES = 64
_ROWS_AT_ONCE = 2**14


def fingerprints(rows: Tensor) -> Tensor:
    """`[n, d]` to int64 `[n]`. Rows of equal values get the same one, on every machine."""
    # Adding 0 turns -0 into 0.
    values = (rows + 0).cpu().numpy()
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
    digests = (hashlib.blake2b(row.data, digest_size=_BYTES).digest() for row in values)
    return _from_bytes(b"".join(digests))


def likenesses(rows: Tensor) -> Tensor:
    """`[n, d]` to int64 `[n]`: the row's direction, which scaling and nearly all rounding keep."""
    planes = fixed_directions(b"planes", rows.shape[1], _PLANES)
    parts = rows.cpu().split(_ROWS_AT_ONCE)
    return fingerprints(torch.cat([part.double() @ planes > 0 for part in parts]).byte())


def fixed_directions(seed: bytes, width: int, count: int) -> Tensor:
    """Random float64 `[width, count]`. From a hash, because no library promises the same random
    numbers in its next version."""
    random = bytearray(hashlib.shake_128(seed).digest(width * count))
    return torch.frombuffer(random, dtype=torch.uint8).view(width, count).double() - 127.5


class SeenRows(NamedTuple):
    """What a checkpoint keeps of its data. Each is int64 `[rows]`, and may be empty."""

    training: Tensor
    training_likenesses: Tensor
    held_out: Tensor

    def stored(self) -> dict[str, str]:
        return {name: as_text(values) for name, values in self._asdict().items()}

    @classmethod
    def restore(cls, stored: dict[str, str]) -> Self:
        return cls(*(from_text(stored[name]) for name in cls._fields))

    def may_be_training(self, exact: Tensor, alike: Tensor) -> Tensor:
        """Bool `[n]`, from the rows' `fingerprints` and `likenesses`."""
        training = torch.isin(exact, self.training)
        unknown = ~training & ~torch.isin(exact, self.held_out)
        resembling = unknown & torch.isin(alike, self.training_likenesses)
        # Where many are training rows saved anew, rounding may have disguised any of the others.
        return training | (unknown if 5 * resembling.sum() > unknown.sum() else resembling)


def as_text(keys: Tensor) -> str:
    """A set of fingerprints, as a checkpoint holds it."""
    octets = keys.unique().numpy().astype("<i8").view(np.uint8).reshape(-1, 8)
    return base64.b64encode(octets[:, :_BYTES].tobytes()).decode()


def from_text(text: str) -> Tensor:
    return _from_bytes(base64.b64decode(text))


def _from_bytes(content: bytes) -> Tensor:
    octets = np.frombuffer(content, np.uint8).reshape(-1, _BYTES).astype(np.int64)
    return torch.from_numpy(octets @ 256 ** np.arange(_BYTES, dtype=np.int64))
