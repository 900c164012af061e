"""The operations of torch that are linear, and in which of their arguments."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advmimo.certify.fronts.recording import Call
from advmimo.graph.rounding import ROUNDOFF, operand_error


class Linearity(NamedTuple):
    """Arguments are given by their places. Any that is in no field must be a constant."""

    terms: tuple[int, ...] = (0,)
    """It is linear in all of these together."""
    factors: tuple[int, ...] = ()
    """It adds their product, so one of them may vary."""
    divisor: int | None = None
    roundings: Callable[[Call], int] = lambda call: 0
    """The most that a real term meets."""
    function: Callable[..., Tensor] | None = None
    """By default, torch's of its name."""
    on_sizes: Callable[..., Tensor] | None = None
    """What it does to absolute values, where that is not `function`."""


def _few(call: Call) -> int:
    """A constant's, a reciprocal's or a factor's, and the operation's own."""
    return 3


def _cast(call: Call) -> int:
    return 1


def _reduced(call: Call) -> int:
    return int(call.args[0].view.numel() // max(call.result.view.numel(), 1)) + 2


def _product(length: Callable[[Call], int]) -> Callable[[Call], int]:
    def roundings(call: Call) -> int:
        device = call.result.view.device
        short = max(operand_error(device), operand_error(device, "conv"))
        return (length(call) + 4) * (2 if short else 1) + math.ceil(2 * short / ROUNDOFF)

    return roundings


def _same(values: Tensor, *_: Any, **__: Any) -> Tensor:
    return values


def _copied(target: Tensor, source: Tensor | float, *_: Any) -> Tensor:
    return torch.zeros_like(target) + source


_MOVES = (
    *("clone", "index", "index_select", "gather", "roll", "flip", "repeat", "tril", "triu"),
    *("diag_embed", "reflection_pad1d", "reflection_pad2d", "replication_pad1d"),
    "replication_pad2d",
)
_PRODUCT = Linearity((), (0, 1), roundings=_product(lambda call: call.args[0].view.shape[-1]))
_ADDED_PRODUCT = Linearity((0,), (1, 2), None, _product(lambda call: call.args[1].view.shape[-1]))

LINEAR: dict[str, Linearity] = {
    **dict.fromkeys(_MOVES, Linearity()),
    **dict.fromkeys(("cat", "stack"), Linearity(roundings=_cast)),
    **dict.fromkeys(("constant_pad_nd", "masked_fill"), Linearity((0, 2))),
    **dict.fromkeys(("neg", "conj_physical", "_conj_physical"), Linearity(on_sizes=_same)),
    **dict.fromkeys(("copy", "fill"), Linearity((0, 1), roundings=_cast, function=_copied)),
    **dict.fromkeys(("sum", "mean"), Linearity(roundings=_reduced)),
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _PRODUCT),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _ADDED_PRODUCT),
    "zero": Linearity(function=torch.zeros_like),
    "_to_copy": Linearity(roundings=_cast, function=_same),
    "where": Linearity((1, 2), roundings=_cast),
    "complex": Linearity((0, 1), function=lambda real, imag: real + 1j * imag, on_sizes=torch.add),
    "add": Linearity((0, 1), roundings=_few),
    "sub": Linearity((0, 1), roundings=_few, on_sizes=torch.add),
    "rsub": Linearity(
        (0, 1), roundings=_few, on_sizes=lambda own, other, alpha=1: other + abs(alpha) * own
    ),
    "mul": Linearity((), (0, 1), roundings=_few),
    "div": Linearity((0,), divisor=1, roundings=_few),
    "addcmul": Linearity((0,), (1, 2), roundings=lambda call: 5),
    "cumsum": Linearity(roundings=lambda call: call.args[0].view.shape[call.args[1]]),
    "index_put": Linearity((0, 2), roundings=lambda call: 1 + _accumulated(call)),
    "convolution": Linearity((2,), (0, 1), None, _product(lambda call: call.args[1].view.numel())),
}
FOURIER = ("_fft_c2c", "_fft_r2c", "_fft_c2r")
OF_SHAPE_ALONE = {
    *("zeros_like", "ones_like", "full_like", "empty_like"),
    *("new_zeros", "new_ones", "new_full", "new_empty"),
}


def _accumulated(call: Call) -> int:
    """The most terms that `index_put` can add to one number."""
    if not any(call.args[3:]):
        return 0
    return math.prod(index.view.numel() for index in call.args[1] if index is not None)


def fourier_roundings(length: int) -> int:
    """A transform's error, in the L2 norm, is within so many roundings of its result's norm.

    A radix-2 pass takes under 7. Another length may take three transforms of up to 4 times its
    own, and products with chirps, as in Bluestein's method.
    """
    passes = length.bit_length()
    return 8 * passes if length.bit_count() == 1 else 64 * (passes + 2)
