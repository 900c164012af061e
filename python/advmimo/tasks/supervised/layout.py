"""From samples as they are stored to the shape that a model takes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from advmimo.errors import InputError


def with_iq(rows: Tensor, iq: str | None) -> Tensor:
    """`[n, ...]` in one of `IQ_LAYOUTS`. With None, complex rows have I and Q first."""
    if not rows.is_complex():
        if iq is None:
            return rows
        rows = torch.complex(*rows.unbind(_axis_of_pairs(rows)))
        rows = rows[:, None] if rows.ndim == 1 else rows
    if iq == "complex":
        return rows
    parts = rows.real, rows.imag
    if iq == "stacked":
        return torch.cat(parts, -1)
    if iq == "interleaved":
        return torch.stack(parts, -1).flatten(-2)
    return torch.stack(parts, -1 if iq == "last" else 1)


def has_iq(rows: Tensor) -> bool:
    """Whether `with_iq` can find I and Q."""
    return rows.is_complex() or list(rows.shape[1:]).count(2) == 1


def _axis_of_pairs(rows: Tensor) -> int:
    if not has_iq(rows):
        raise InputError(
            "--iq needs complex samples, or real ones with one axis of length 2, but they have "
            f"shape {list(rows.shape[1:])}; leave it out, or use --shape"
        )
    return 1 + rows.shape[1:].index(2)


def reshaped(rows: Tensor, shape: Sequence[int] | None) -> Tensor:
    if shape is not None and math.prod(shape) != math.prod(rows.shape[1:]):
        raise InputError(
            f"--shape {shape_option(shape)} holds {math.prod(shape):,} numbers, but an input has "
            f"{math.prod(rows.shape[1:]):,}, in shape {list(rows.shape[1:])}"
        )
    return rows if shape is None else rows.reshape(len(rows), *shape)


def long_axes(shape: Sequence[int]) -> list[int]:
    """Two shapes with the same ones hold their numbers in the same order."""
    return [length for length in shape if length != 1]


def is_flat_form(one: Sequence[int], other: Sequence[int]) -> bool:
    """Whether one of two shapes is a flat row of as many numbers as the other has."""
    is_flat = min(len(long_axes(one)), len(long_axes(other))) <= 1
    return is_flat and math.prod(one) == math.prod(other)


def shape_option(shape: Sequence[int]) -> str:
    return ",".join(map(str, shape))
