"""From paths to channels, and to what the codebook's beams receive.

h[m, k] = Σ_l √(P_l / K) exp(j(φ_l - 2π k τ_l B / K)) exp(jπ(m_y sin θ_l sin ψ_l + m_z cos θ_l)),
with m = m_y + M_y m_z. A channel's rank is at most its number of paths and the codebook is
separable, so only `channels` ever makes an array of antennas by subcarriers.

Paths are `[..., path]`, and every result keeps their leading axes.
"""

import math

import torch
from torch import Tensor

from advmimo.io.rays import Paths
from advmimo.tasks.beam.radio import Radio


def path_gains(paths: Paths, radio: Radio, subcarriers: Tensor | None = None) -> Tensor:
    """Complex `[..., path, subcarrier]`: each path at antenna 0. One later than a symbol is 0."""
    if subcarriers is None:
        subcarriers = torch.arange(radio.used_subcarriers, device=paths.delay_s.device)
    symbols = paths.delay_s.double() * (radio.bandwidth_hz / radio.subcarriers)
    amplitude = torch.where(symbols < 1, paths.amplitude, 0) / math.sqrt(radio.subcarriers)
    turns = (symbols[..., None] * subcarriers).frac_().float()
    return _phasor(paths.phase_deg.deg2rad()[..., None] - math.tau * turns, amplitude[..., None])


def steering(paths: Paths, radio: Radio) -> tuple[Tensor, Tensor]:
    """Complex `[..., path, M_y]` and `[..., path, M_z]`, whose outer product is the response."""
    zenith = paths.zenith_deg.double().deg2rad()
    azimuth = (paths.azimuth_deg.double() - radio.rotation_deg).deg2rad()
    tilt = math.radians(radio.tilt_deg)
    along_y = zenith.sin() * azimuth.sin()
    along_z = zenith.cos() * math.cos(tilt) + zenith.sin() * azimuth.cos() * math.sin(tilt)

    def axis(cosine: Tensor, antennas: int) -> Tensor:
        turns = (cosine[..., None] / 2 * torch.arange(antennas, device=cosine.device)).frac_()
        return _phasor(math.tau * turns.float())

    return axis(along_y, radio.antennas_y), axis(along_z, radio.antennas_z)


def channels(paths: Paths, radio: Radio, subcarriers: Tensor | None = None) -> Tensor:
    """Complex `[..., antenna, subcarrier]`."""
    along_y, along_z = steering(paths, radio)
    response = (along_z[..., :, None] * along_y[..., None, :]).flatten(-2)
    return response.mT @ path_gains(paths, radio, subcarriers)


def codebook(radio: Radio) -> Tensor:
    """Gives the beams that a base station can choose from, as weights on its antennas.

    Along an axis with M antennas and Q beams, beam q has the weights

        f_q[m] = exp(-jπ m cos(πq / Q)) / √M

    The whole array's codebook is F = F_z ⊗ F_y. So antenna m is m_y + M_y m_z, and beam q is q_y +
    Q_y q_z.

    Args:
        radio: The numbers of antennas and beams.

    Returns:
        `[antenna, beam]`, complex64. Each column has norm 1.

    Example:
        >>> from advmimo.tasks import beam
        >>> beam.codebook(beam.Radio(antennas_y=4, antennas_z=2)).shape
        torch.Size([8, 16])
    """
    along_y, along_z = _axis_codebooks(radio)
    return torch.kron(along_z, along_y)


def beam_gains(paths: Paths, radio: Radio) -> Tensor:
    """`[..., beam]` in W: mean_k |h_kᴴ f|², as a sum over pairs of paths."""
    gains, (along_y, along_z) = path_gains(paths, radio), _beam_responses(paths, radio)
    # Scaled to the strongest path, because the product of four amplitudes can underflow.
    strongest = paths.amplitude[..., :1, None].clamp_min(1e-30)
    gains = gains / strongest
    overlap = gains @ gains.mH / radio.used_subcarriers
    first, second = torch.triu_indices(*overlap.shape[-2:], device=overlap.device)
    weights = overlap[..., first, second] * torch.where(first == second, 1, 2)
    # Twice as fast as by indexing.
    (z, other_z), (y, other_y) = (
        (along.index_select(-2, first), along.index_select(-2, second))
        for along in (along_z, along_y)
    )
    pairs_z, pairs_y = weights[..., None] * z * other_z.conj(), y * other_y.conj()
    total = pairs_z.real.mT @ pairs_y.real - pairs_z.imag.mT @ pairs_y.imag
    return (total.clamp_min_(0) * strongest**2).flatten(-2)


def received_power(paths: Paths, radio: Radio, beams: Tensor | None = None) -> Tensor:
    """|h_kᴴ f|² in W: `[..., subcarrier]` for `beams` `[...]`, or `[..., beam, subcarrier]`."""
    gains, (along_y, along_z) = path_gains(paths, radio), _beam_responses(paths, radio)
    if beams is not None:
        index = beams[..., None, None].expand(*along_y.shape[:-1], 1)
        along_z = along_z.gather(-1, index // along_y.shape[-1])
        along_y = along_y.gather(-1, index % along_y.shape[-1])
    received = (along_z[..., :, None] * along_y[..., None, :]).flatten(-2).mT @ gains
    power = received.real.square() + received.imag.square()
    return power if beams is None else power[..., 0, :]


def _axis_codebooks(radio: Radio) -> tuple[Tensor, Tensor]:
    """`[M, Q]` for y and z: f_q[m] = exp(-jπ m cos(πq / Q)) / √M."""

    def axis(antennas: int, beams: int) -> Tensor:
        cosines = (math.pi / beams * torch.arange(beams, dtype=torch.float64)).cos()
        phases = -math.pi * torch.arange(antennas, dtype=torch.float64)[:, None] * cosines
        return (_phasor(phases) / math.sqrt(antennas)).to(torch.complex64)

    return axis(radio.antennas_y, radio.beams_y), axis(radio.antennas_z, radio.antennas_z)


def _beam_responses(paths: Paths, radio: Radio) -> tuple[Tensor, Tensor]:
    """fᴴa for each path, along y and along z: `[..., path, Q]`."""
    (along_y, along_z), (beams_y, beams_z) = steering(paths, radio), _axis_codebooks(radio)
    return along_y @ beams_y.to(along_y).conj(), along_z @ beams_z.to(along_z).conj()


def _phasor(phase: Tensor, amplitude: Tensor | float = 1.0) -> Tensor:
    # Several times faster than torch.polar, whose sine and cosine are not vectorised.
    return torch.complex(amplitude * phase.cos(), amplitude * phase.sin())
