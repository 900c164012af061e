"""What befalls a transmitter's waveform on its way to the receiver: the stages of a `Baseband`.

A stage takes and gives complex signals `[n, antennas or 1, T]`. The waveform is sent over and over,
so whatever is delayed past the end of the T samples comes in again at their start.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from advmimo.arrays import as_tensor, check_finite, for_autograd
from advmimo.errors import InputError, check_count, check_non_negative
from advmimo.threats.threat import Amount


class Stage:
    """One step of the way. `shape` is that of the received signals, `(n, antennas, T)`."""

    is_random: ClassVar[bool] = True
    """Whether the stage is left to chance, and so is unknown to the attacker."""

    @property
    def has_data(self) -> bool:
        """Whether it differs by row."""
        return False

    def draw(self, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        """Returns one draw `[n, ...]` from `generator`, for signals of `shape` (n, antennas, T)."""
        raise NotImplementedError

    def apply(self, signal: Tensor, drawn: Tensor | None, shape: Sequence[int]) -> Tensor:
        """Passes a waveform through this stage.

        Args:
            signal: Complex `[n, antennas or 1, T]`.
            drawn: What `draw` gave, or None for a stage that is not random.
            shape: That of the received signals, `(n, antennas, T)`.

        Returns:
            The signal after the stage, complex `[n, antennas or 1, T]`.
        """
        raise NotImplementedError

    def select(self, count: int, rows: Tensor | slice) -> Self:
        """Returns the stage for only these `rows`, of a batch of `count`."""
        return self


@dataclass(frozen=True, kw_only=True, eq=False)
class KnownChannel(Stage):
    """A stage of a `Baseband`: a channel that the attacker knows. Give `gains` or `taps`.

    Args:
        gains: For a flat channel, which only scales and turns the waveform: its complex amplitude
            gain, not in dB. One number, `[n]`, or `[n or 1, antennas]`.
        taps: For a channel with echoes: its complex impulse response, with the L taps a sample
            apart. `[L]`, `[n, L]`, or `[n or 1, antennas, L]`. Delays are cyclic.
    """

    gains: Amount | None = None
    taps: Amount | None = None
    is_random: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if (self.gains is None) == (self.taps is None):
            raise InputError("a known channel takes either gains, if it is flat, or taps")
        name, given = ("taps", self.taps) if self.gains is None else ("gains", self.gains)
        assert given is not None
        taps = as_tensor(given, name, allow_complex=True)
        if not taps.numel() or (name == "taps" and not taps.ndim):
            raise InputError(f"{name} has shape {list(taps.shape)}, which is no channel")
        check_finite(taps, name)
        taps = taps[..., None] if name == "gains" else taps
        rows = len(taps) if taps.ndim > 1 else 1
        object.__setattr__(self, "gains", None)
        object.__setattr__(self, "taps", taps.reshape(rows, -1, taps.shape[-1]))

    @property
    def has_data(self) -> bool:
        assert isinstance(self.taps, Tensor)
        return len(self.taps) > 1

    def apply(self, signal: Tensor, drawn: Tensor | None, shape: Sequence[int]) -> Tensor:
        taps = self._for(shape[0])
        if taps.shape[1] not in (1, shape[1]):
            raise InputError(f"the channel is for {taps.shape[1]} antennas, but x has {shape[1]}")
        return _filtered(signal, for_autograd(taps))

    def select(self, count: int, rows: Tensor | slice) -> Self:
        taps = self._for(count)
        if len(taps) == 1:
            return self
        own = taps[rows if isinstance(rows, slice) else rows.to(taps.device)]
        return replace(self, taps=own if len(own) else taps[:1])

    def _for(self, count: int) -> Tensor:
        assert isinstance(self.taps, Tensor)
        if len(self.taps) not in (1, count):
            raise InputError(f"the channel is for {len(self.taps)} rows, but x has {count}")
        return self.taps


@dataclass(frozen=True)
class Rayleigh(Stage):
    """A stage of a `Baseband`: random fading, which the attacker does not know.

    Each tap of the channel is a complex Gaussian number, drawn anew for each row and antenna. The
    mean power gain is 1.

    Args:
        profile_db: The mean power of each tap, a sample apart, in dB; `-inf` leaves one out. Only
            their ratios count. By default there is one tap, so the fading is flat.
    """

    profile_db: Sequence[float] = (0.0,)

    def __post_init__(self) -> None:
        levels = as_tensor(self.profile_db, "profile_db").double()
        if levels.ndim != 1 or not len(levels) or not levels.max().isfinite():
            raise InputError("profile_db must be a list with the power of each tap, in dB")
        object.__setattr__(self, "profile_db", tuple(levels.tolist()))

    def draw(self, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        size = (*shape[:2], len(self.profile_db))
        unit = torch.randn(size, generator=generator, device=generator.device, dtype=torch.cfloat)
        levels = unit.real.new_tensor(self.profile_db)
        return unit * (levels * (math.log(10) / 10)).softmax(0).sqrt()

    def apply(self, signal: Tensor, drawn: Tensor | None, shape: Sequence[int]) -> Tensor:
        assert drawn is not None
        return _filtered(signal, drawn)


@dataclass(frozen=True)
class UnknownPhase(Stage):
    """A stage of a `Baseband`: a random turn of the carrier's phase, the same at all antennas.

    Args:
        most_deg: The turn is uniform within ± this many degrees. The default, 180, is any phase.
    """

    most_deg: float = 180.0

    def __post_init__(self) -> None:
        check_non_negative("most_deg", self.most_deg)
        if self.most_deg > 180:
            raise InputError(f"most_deg is at most 180, which is any phase, not {self.most_deg}")

    def draw(self, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        shares = torch.rand(
            shape[0], 1, 1, generator=generator, device=generator.device, dtype=torch.float32
        )
        return (2 * shares - 1) * math.radians(self.most_deg)

    def apply(self, signal: Tensor, drawn: Tensor | None, shape: Sequence[int]) -> Tensor:
        assert drawn is not None
        angles = drawn.to(signal.real)
        return signal * torch.complex(angles.cos(), angles.sin())


@dataclass(frozen=True)
class TimeShift(Stage):
    """A stage of a `Baseband`: a random cyclic delay, the same at all antennas.

    Args:
        most: The delay is uniform within ± this many whole samples. By default it is any.
    """

    most: int | None = None

    def __post_init__(self) -> None:
        if self.most is not None:
            check_count("most", self.most, least=0)

    def draw(self, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        count, _, length = shape
        is_any = self.most is None or 2 * self.most >= length
        first, end = (0, length) if self.most is None or is_any else (-self.most, self.most + 1)
        size = (count, 1, 1)
        return torch.randint(first, end, size, generator=generator, device=generator.device)

    def apply(self, signal: Tensor, drawn: Tensor | None, shape: Sequence[int]) -> Tensor:
        assert drawn is not None
        sources = (torch.arange(shape[2], device=signal.device) - drawn) % shape[2]
        return signal.gather(2, sources.expand(signal.shape))


def _filtered(signal: Tensor, taps: Tensor) -> Tensor:
    length, taps = signal.shape[-1], taps.to(signal)
    if taps.shape[-1] > length:
        raise InputError(f"the channel has {taps.shape[-1]} taps, but x only {length} samples")
    if taps.shape[-1] == 1 or not len(signal):
        return signal * taps[..., :1]
    received: Tensor = torch.fft.ifft(torch.fft.fft(signal) * torch.fft.fft(taps, length))
    return received
