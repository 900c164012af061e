"""A transmitter whose waveform is added to complex baseband signals."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from advmimo.errors import InputError, check_count
from advmimo.threats.channels import Stage
from advmimo.threats.threat import Threat
from advmimo.threats.units import Norm, PowerRatio


@dataclass(frozen=True)
class Baseband(Threat):
    """A transmitter of limited power, whose waveform is added to a model's I/Q samples.

    I and Q are the real and imaginary parts of a received signal. A row of x is complex, or has an
    axis of length 2 for them. Beside its T samples, any further axes are the receiver's antennas.
    The attacker has one antenna. Its variable u is `[n, 2, T]`, I and then Q, with ‖u‖₂ ≤ eps.

    Args:
        channel: What befalls the waveform on its way: a `KnownChannel`, `Rayleigh`, `UnknownPhase`
            or `TimeShift`, or a list of them. With none, it arrives as it was sent.
        relative: `eps` is the waveform's RMS over that of the row itself, so 0.1 is -20 dB.
            Otherwise it is the waveform's L2 norm, in the units of x.
        iq_axis: The axis of I and Q in a real row, not counting the rows' own axis; by default the
            one of length 2.
        time_axis: The axis of the samples, counted likewise; by default the only other one that is
            longer than 1.
        draws: How many draws of a random channel are averaged at each step.

    Example:
        >>> import torch
        >>> from advmimo import attacks, objectives, threats
        >>> threat, x = threats.Baseband(threats.UnknownPhase(most_deg=30)), torch.ones(1, 2, 8)
        >>> model, limit = torch.nn.Flatten(), objectives.SumAbove(17.0)
        >>> result = attacks.pgd(model, x, limit, eps=threat.parse("-20dB"), threat=threat)
        >>> round(float((result.x_adv - x).square().sum() / x.square().sum()), 3)  # of the power
        0.01
    """

    channel: Stage | Sequence[Stage] = ()
    _: KW_ONLY
    relative: bool = True
    iq_axis: int | None = None
    time_axis: int | None = None
    draws: int = 8
    norm: Norm = "l2"
    """Always "l2", since a waveform's budget is its power."""
    fixed_norm: bool = True
    variable_name: str = field(default="the transmitted waveform", repr=False)
    fixed_draw: tuple[Tensor | None, ...] | None = field(default=None, repr=False)
    """What each stage drew, in the threat that `drawn` returns."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.norm != "l2" or not self.fixed_norm:
            raise InputError("a waveform's budget is its power, so its norm is l2")
        given = self.channel if isinstance(self.channel, list | tuple) else [self.channel]
        if not all(isinstance(each, Stage) for each in given):
            raise InputError(
                "channel must be KnownChannel(...), Rayleigh(), UnknownPhase() or TimeShift(), or "
                "a list of them"
            )
        check_count("draws", self.draws, most=100_000)
        object.__setattr__(self, "channel", tuple(given))
        if self.unit is None or isinstance(self.unit, PowerRatio):
            object.__setattr__(self, "unit", PowerRatio() if self.relative else None)

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The stages of `channel`, in order."""
        assert isinstance(self.channel, tuple)
        return self.channel

    def variable(self, x: Tensor) -> Tensor:
        return x.real.new_zeros(len(x), 2, self._layout(x).shape[2])

    def waveform(self, x: Tensor, variable: Tensor) -> Tensor:
        """Works out what the attacker sends, before the channel.

        Args:
            x: The clean rows `[n, ...]`.
            variable: The attacker's u, `[n, 2, T]`, such as a result's `variable`.

        Returns:
            The waveform against each row, complex `[n, T]`, in the units of x.
        """
        sent = torch.complex(variable[:, 0], variable[:, 1])
        if not self.relative:
            return sent
        norms: Tensor = torch.linalg.vector_norm(x.flatten(1), dim=1, keepdim=True)
        return sent * (norms / math.sqrt(self._layout(x).shape[1]))

    def inputs(self, x: Tensor, variable: Tensor) -> Tensor:
        if self.is_random:
            raise InputError("the threat is random; use threat.drawn(x, generator).inputs(x, u)")
        layout, signal = self._layout(x), self.waveform(x, variable)[:, None]
        draws = self.fixed_draw or [None] * len(self.stages)
        for stage, drawn in zip(self.stages, draws, strict=True):
            signal = stage.apply(signal, drawn, layout.shape)
        return x + layout.like_x(signal)

    def select(self, x: Tensor, rows: Tensor | slice) -> Self:
        stages = tuple(stage.select(len(x), rows) for stage in self.stages)
        draws = self.fixed_draw and tuple(d if d is None else d[rows] for d in self.fixed_draw)
        return replace(super().select(x, rows), channel=stages, fixed_draw=draws)

    @property
    def has_data(self) -> bool:
        return any(stage.has_data for stage in self.stages)

    @property
    def is_random(self) -> bool:
        return self.fixed_draw is None and any(stage.is_random for stage in self.stages)

    @property
    def draws_per_step(self) -> int:
        return self.draws if self.is_random else 1

    def drawn(self, x: Tensor, generator: torch.Generator) -> Self:
        if not self.is_random:
            return self
        shape = self._layout(x).shape
        draws = (stage.draw(shape, generator) if stage.is_random else None for stage in self.stages)
        return replace(self, fixed_draw=tuple(d if d is None else d.to(x.device) for d in draws))

    def _layout(self, x: Tensor) -> "_Layout":
        row = tuple(x.shape[1:])
        if x.real.dtype not in (torch.float32, torch.float64):
            raise InputError(f"a baseband signal must have 32 or 64 bits a number, not {x.dtype}")
        if x.is_complex() and self.iq_axis is not None:
            raise InputError("x is complex, so it has no iq_axis")
        iq = None
        if not x.is_complex():
            pairs = [axis for axis, length in enumerate(row) if length == 2]
            if not pairs:
                raise InputError(
                    f"a row of x must be complex, or have an axis of I and Q; it is {list(row)}"
                )
            pairs = [a for a in pairs if self.time_axis not in (a, a - len(row))]
            iq = _axis("iq_axis", self.iq_axis, pairs, pairs, row)
        others = [axis for axis in range(len(row)) if axis != iq]
        if not others:
            raise InputError(f"a row of x needs an axis of samples; it is {list(row)}")
        long = [axis for axis in others if row[axis] > 1] or others[-1:]
        time = _axis("time_axis", self.time_axis, long, others, row)
        antennas = tuple(row[axis] for axis in others if axis != time)
        return _Layout((len(x), math.prod(antennas), row[time]), antennas, time, iq)


class _Layout(NamedTuple):
    shape: tuple[int, int, int]
    """Rows, antennas and samples."""
    antennas: tuple[int, ...]
    time: int
    iq: int | None
    """These two are axes of a row."""

    def like_x(self, signal: Tensor) -> Tensor:
        """From complex `[n, antennas or 1, T]`."""
        count, _, length = self.shape
        whole = signal.expand(self.shape).reshape(count, *self.antennas, length)
        if self.iq is None:
            return whole.movedim(-1, 1 + self.time)
        parts = torch.stack([whole.real, whole.imag], -1)
        return parts.movedim((-2, -1), (1 + self.time, 1 + self.iq))


def _axis(
    name: str, given: int | None, likely: list[int], allowed: list[int], row: tuple[int, ...]
) -> int:
    if given is None and len(likely) == 1:
        return likely[0]
    if isinstance(given, int) and -len(row) <= given < len(row) and given % len(row) in allowed:
        return given % len(row)
    choices = " or ".join(map(str, likely if given is None else allowed)) or "another"
    problem = "is not clear" if given is None else f"cannot be {given!r}"
    raise InputError(f"in a row of shape {list(row)} the {name} {problem}; give {name}={choices}")
