"""An attacker who reaches the model only through something else, such as a channel."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from advmimo.arrays import as_tensor, can_read, for_autograd
from advmimo.errors import InputError, check_count
from advmimo.threats.threat import Threat


@dataclass(frozen=True)
class Through(Threat):
    """An attacker who reaches the model only through a function of yours, such as a channel.

    The attacker chooses a variable u, which starts at 0 and is what `eps` limits. The model sees
    `front(x, u, data)`, and a result's `variable` is u. The keywords of `Threat` apply to u.

    Args:
        front: `front(x, u, data)`, or with a `draw`, `front(x, u, data, drawn)`. It gives the
            model's input `[n, ...]` by torch operations, each row from its own. x may be complex,
            and of any shape.
        size: The shape of a row of u, which is real, and has the precision of x. Use `(k, 2)` for k
            complex numbers.
        data: A tensor or array with a row for each row of x, such as its channel; or a tuple or
            dict of them. It follows when rows are dropped or repeated. It is brought to the
            precision of x, but a tensor is never rounded.
        draw: `draw(x, generator)` gives `[n, ...]`: what the attacker does not know, such as
            fading. An attack averages over draws, and its result is on a new one.
        draws: How many draws are averaged at each step.

    Example:
        One antenna reaches two receivers, with the gains 1 and 0.5.

        >>> import torch
        >>> from advmimo import attacks, objectives, threats
        >>> x, gains = torch.zeros(1, 2), torch.tensor([[1.0, 0.5]])
        >>> threat = threats.Through(lambda x, u, h: x + h * u, size=1, data=gains)
        >>> model, limit = torch.nn.Identity(), objectives.SumAbove(1.0)
        >>> result = attacks.pgd(model, x, limit, eps=0.2, threat=threat)
        >>> result.variable, result.x_adv
        (tensor([[0.2000]]), tensor([[0.2000, 0.1000]]))
    """

    front: Callable[..., Tensor]
    size: Sequence[int] | int
    data: Any = field(default=None, repr=False)
    _: KW_ONLY
    draw: Callable[[Tensor, torch.Generator], Any] | None = None
    draws: int = 8
    fixed_draw: Any = field(default=None, repr=False)
    """What `draw` gave, in the threat that `drawn` returns."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.front):
            raise InputError(f"front must be callable, not {type(self.front).__name__}")
        if not (self.draw is None or callable(self.draw)):
            raise InputError(f"draw must be callable, not {type(self.draw).__name__}")
        check_count("draws", self.draws, most=100_000)
        size = tuple(self.size) if isinstance(self.size, Sequence) else (self.size,)
        for length in size or (0,):
            check_count("each length in size", length)
        object.__setattr__(self, "size", size)

    def variable(self, x: Tensor) -> Tensor:
        assert isinstance(self.size, tuple)
        return x.new_zeros(len(x), *self.size, dtype=_precision(x))

    def inputs(self, x: Tensor, variable: Tensor) -> Tensor:
        data = _for_rows(self.data, x, "data")
        if self.draw is None:
            return self.front(x, variable, data)
        if self.fixed_draw is None:
            raise InputError("the threat is random; use threat.drawn(x, generator).inputs(x, u)")
        return self.front(x, variable, data, _for_rows(self.fixed_draw, x, "the draw"))

    def select(self, x: Tensor, rows: Tensor | slice) -> Self:
        data = _for_rows(self.data, x, "data", rows)
        fixed_draw = _for_rows(self.fixed_draw, x, "the draw", rows)
        return replace(super().select(x, rows), data=data, fixed_draw=fixed_draw)

    @property
    def has_data(self) -> bool:
        return self.data is not None

    @property
    def is_random(self) -> bool:
        return self.draw is not None and self.fixed_draw is None

    @property
    def draws_per_step(self) -> int:
        return self.draws if self.is_random else 1

    def drawn(self, x: Tensor, generator: torch.Generator) -> Self:
        if self.draw is None or not self.is_random:
            return self
        if (drawn := self.draw(x, generator)) is None:
            raise InputError("draw must return a tensor with a row for each row of x, not None")
        return replace(self, fixed_draw=_for_rows(drawn, x, "the draw"))


def _precision(x: Tensor) -> torch.dtype:
    return x.real.dtype if x.is_complex() or x.is_floating_point() else torch.float32


def _for_rows(data: Any, x: Tensor, name: str, rows: Tensor | slice | None = None) -> Any:
    """`data` as tensors on x's device, in the same nesting; with `rows`, only those."""
    if data is None:
        return None
    if isinstance(data, dict):
        return {key: _for_rows(each, x, name, rows) for key, each in data.items()}
    if isinstance(data, tuple):
        parts = [_for_rows(each, x, name, rows) for each in data]
        return getattr(data, "_make", tuple)(parts)
    values = as_tensor(data, name, allow_complex=True)
    if values.shape[:1] != x.shape[:1]:
        raise InputError(
            f"{name} must have a row for each of x's {len(x)}, but has shape {list(values.shape)}"
            + ("; what all rows share belongs in the front" if name == "data" else "")
        )
    if values.is_complex() or values.is_floating_point():
        # NumPy's float64 is its default, and a tensor's is a choice.
        least = torch.complex64 if values.is_complex() else _precision(x)
        least = values.dtype if isinstance(data, Tensor) else least
        values = values.to(torch.promote_types(least, _precision(x)))
    if values.device != x.device:
        if not can_read(x):
            raise InputError(f"in a CUDA graph, {name} must be a tensor on x's device")
        values = values.to(x.device)
    return for_autograd(values) if rows is None else values[rows]
