"""The networks' inputs and targets, and the rate of a choice of beams.

Paths are `[bs, user, path]`. Users go through in chunks, so memory follows the result.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from advmimo.errors import choose
from advmimo.io.rays import Paths
from advmimo.tasks.beam.radio import Radio
from advmimo.tasks.beam.responses import beam_gains, path_gains, received_power

# Elements in a chunk's largest temporary.
_CHUNK_ELEMENTS = 2**20
_DELAY_OVERSAMPLING = 4


def pilots(
    paths: Paths, radio: Radio, scale: float, generator: torch.Generator | Tensor | None
) -> Tensor:
    """Gives the networks' input: the pilot that antenna 0 of each base station receives.

    For base station b and subcarrier k, with the channel h of `Scenario.channels` and the
    receiver's complex Gaussian noise n:

        y_bk = (h_b[0, k] + n_bk) / scale

    Each base station's y is then turned so that its strongest delay has phase 0 mid-band, since
    that common phase tells nothing of the beam.

    Args:
        paths: `[bs, user, path]`, from `Scenario.paths`.
        radio: The band and its subcarriers.
        scale: The amplitude in √W that becomes 1, such as `Scenario.input_scale`.
        generator: Draws the noise; None leaves it out. In its place, a seed for each user `[user]`
            makes a user's noise independent of who else is there.

    Returns:
        `[user, bs * 2 * subcarrier]`, float32: for each base station in turn, the real parts and
        then the imaginary ones.

    Example:
        >>> from advmimo.tasks import beam
        >>> room, radio = beam.load_scenario("room", rows=(1, 1)), beam.Radio()
        >>> beam.pilots(room.paths(radio), radio, room.input_scale(radio), None).shape
        torch.Size([97, 128])
    """

    def stacked(received: Tensor) -> Tensor:
        return as_inputs(without_common_phase(received))

    return _of_received(stacked, paths, radio, scale, generator)


def common_phases(
    paths: Paths, radio: Radio, scale: float, generator: torch.Generator | Tensor | None
) -> Tensor:
    """`[user, bs]` in radians: what `pilots` takes away, given the same arguments."""
    return _of_received(lambda each: _common_phase(each)[..., 0], paths, radio, scale, generator)


def omni_channels(paths: Paths, radio: Radio, scale: float) -> Tensor:
    """Complex `[user, bs, subcarrier]`: the channels to antenna 0, over `scale`."""
    return path_gains(paths, radio).sum(-2).transpose(0, 1) / scale


def as_inputs(received: Tensor) -> Tensor:
    """From complex `[user, bs, subcarrier]` to the layout of `pilots`."""
    return torch.cat([received.real, received.imag], -1).flatten(1)


def _of_received(
    compute: Callable[[Tensor], Tensor],
    paths: Paths,
    radio: Radio,
    scale: float,
    generator: torch.Generator | Tensor | None,
) -> Tensor:
    def chunk(part: Paths, users: slice) -> Tensor:
        received = omni_channels(part, radio, scale)
        if generator is not None:
            source = generator[users] if isinstance(generator, Tensor) else generator
            noise = _noise((*received.shape, 2), source).to(received.device)
            received += torch.view_as_complex(noise) * (radio.pilot_noise / scale)
        return compute(received)

    return _in_chunks(chunk, paths, paths.amplitude.shape[-1] * radio.used_subcarriers)


def _noise(shape: tuple[int, ...], source: torch.Generator | Tensor) -> Tensor:
    if not isinstance(source, Tensor):
        return torch.randn(shape, generator=source, device=source.device, dtype=torch.float32)
    noise, generator = torch.empty(shape, dtype=torch.float32), torch.Generator()
    for own, seed in zip(noise, source.tolist(), strict=True):
        own.normal_(generator=generator.manual_seed(seed))
    return noise


def without_common_phase(received: Tensor) -> Tensor:
    """Turns complex `[..., subcarrier]` so that its strongest delay has phase 0 mid-band.

    The common phase turns once a wavelength, and tells nothing of the beam. One subcarrier's phase
    would do as the reference, but it jumps wherever that subcarrier fades.
    """
    phase = _common_phase(received)
    return received * torch.complex(phase.cos(), -phase.sin())


def realigned(received: Tensor) -> Tensor:
    """`without_common_phase`, to within rounding, with a gradient that is cheap and finite.

    Which delay is the strongest is constant almost everywhere, so only its tap has a gradient.
    """
    count = received.shape[-1]
    with torch.no_grad():
        taps, peak = _strongest_delay(received)
        # Twice each subcarrier's distance from the middle, so that the turns stay whole numbers.
        offsets = torch.arange(1 - count, count, 2, device=peak.device)
        period = 2 * taps.shape[-1]
        phase = (peak * offsets % period).to(taps.real) * (math.tau / period)
        matched = torch.complex(phase.cos(), phase.sin())
    return received * (received * matched).sum(-1, keepdim=True).sgn().conj()


def _strongest_delay(received: Tensor) -> tuple[Tensor, Tensor]:
    """The taps `[..., delay]`, and the place `[..., 1]` of the strongest."""
    taps = torch.fft.ifft(received, _DELAY_OVERSAMPLING * received.shape[-1])
    return taps, (taps.real.square() + taps.imag.square()).argmax(-1, keepdim=True)


def _common_phase(received: Tensor) -> Tensor:
    taps, peak = _strongest_delay(received)
    step = math.pi * (received.shape[-1] - 1) / taps.shape[-1]
    return taps.gather(-1, peak).angle() - step * peak.to(taps.real)


def targets(paths: Paths, radio: Radio, kind: str = "gain") -> Tensor:
    """Gives the networks' targets: how good each beam is, as a share of the best.

    With h_k the channel on subcarrier k, a beam f of the `codebook` has

        gain = mean_k |h_kᴴ f|²
        rate = mean_k log2(1 + SNR |h_kᴴ f|²)

    Args:
        paths: `[bs, user, path]`, from `Scenario.paths`.
        radio: The arrays and the band. Its `snr` is the SNR.
        kind: gain or rate.

    Returns:
        `[user, bs, beam]`, from 0 to 1: each beam's gain or rate over that of the base station's
        best. All are 0 where a base station is not heard.
    """
    kind = choose("kind of target", kind, ("gain", "rate"))

    def chunk(part: Paths, users: slice) -> Tensor:
        if kind == "gain":
            merit = beam_gains(part, radio)
        else:
            merit = received_power(part, radio).mul_(radio.snr).log1p_().mean(-1)
        best = merit.amax(-1, keepdim=True)
        return (merit / torch.where(best > 0, best, 1)).transpose(0, 1)

    pairs = paths.amplitude.shape[-1] ** 2
    size = pairs * radio.beams_y if kind == "gain" else radio.codebook_size * radio.used_subcarriers
    return _in_chunks(chunk, paths, size)


def gains(paths: Paths, radio: Radio) -> Tensor:
    """`[user, bs, beam]` in W, averaged over the subcarriers."""
    size = paths.amplitude.shape[-1] ** 2 * radio.beams_y
    return _in_chunks(lambda part, _: beam_gains(part, radio).transpose(0, 1), paths, size)


def coordinated_rate(paths: Paths, radio: Radio, beams: Tensor) -> Tensor:
    """Gives the rate of each user when all base stations serve it together, with one beam each.

    With h_bk the channel from base station b on subcarrier k, and f_b that station's beam:

        R = mean_k log2(1 + SNR Σ_b |h_bkᴴ f_b|²)

    Args:
        paths: `[bs, user, path]`, from `Scenario.paths`.
        radio: The arrays and the band. Its `snr` is the SNR.
        beams: `[user, bs]`, int64: the chosen columns of the `codebook`, such as the argmax of a
            model's outputs.

    Returns:
        `[user]` in bit/s/Hz, before any time is taken off for pilots.

    Example:
        >>> from advmimo.tasks import beam
        >>> radio = beam.Radio()
        >>> paths = beam.load_scenario("room", rows=(1, 1)).paths(radio)
        >>> gains = beam.targets(paths, radio)
        >>> best = beam.coordinated_rate(paths, radio, gains.argmax(-1))
        >>> worst = beam.coordinated_rate(paths, radio, gains.argmin(-1))
        >>> bool((best > worst).all())
        True
    """

    def chunk(part: Paths, users: slice) -> Tensor:
        power = received_power(part, radio, beams[users].T).sum(0)
        return (radio.snr * power).log1p().mean(-1) / math.log(2)

    return _in_chunks(chunk, paths, paths.amplitude.shape[-1] * radio.used_subcarriers)


def rate_floor(paths: Paths, radio: Radio, possible: Tensor) -> Tensor:
    """`[user]`: no choice among the `possible` `[user, bs, beam]` has a lower coordinated rate.

    It is the worst of the first base station's beams, with each other's weakest on every
    subcarrier; so it is exact for one base station, and where the others have one choice.
    """

    def chunk(part: Paths, users: slice) -> Tensor:
        allowed = possible[users].transpose(0, 1)[..., None]
        power = torch.where(allowed, received_power(part, radio), math.inf)
        total = power[0] + power[1:].amin(-2, keepdim=True).sum(0)
        return (radio.snr * total).log1p().mean(-1).amin(-1) / math.log(2)

    return _in_chunks(chunk, paths, radio.codebook_size * radio.used_subcarriers)


def _in_chunks(compute: Callable[[Paths, slice], Tensor], paths: Paths, link_size: int) -> Tensor:
    """`compute` gives `[user, ...]`, with temporaries of `link_size` for each BS and user."""
    stations, users, _ = paths.amplitude.shape
    budget = _CHUNK_ELEMENTS if paths.amplitude.is_cpu else 32 * _CHUNK_ELEMENTS
    size = max(budget // (stations * link_size), 1)
    first = compute(paths.of_users(slice(size)), slice(size))
    result = first.new_empty(users, *first.shape[1:])
    result[:size] = first
    for start in range(size, users, size):
        part = slice(start, start + size)
        result[part] = compute(paths.of_users(part), part)
    return result
