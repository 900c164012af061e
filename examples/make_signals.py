"""Test data for published networks: modulated signals, and massive MIMO channels.

    python examples/make_signals.py modulations signals.h5
    python examples/make_signals.py channels csi.npy

The first has the layout and the class numbers of RadioML 2018: X [n, 1024, 2], one-hot Y and the
SNR Z, sorted by class and SNR. The second has CsiNet's: 32 angles by 32 delays, as real and then
imaginary parts about 0.5, in flat rows. Both are simple models, not those datasets' own channels.
"""

import sys
from pathlib import Path

import h5py
import numpy as np

LENGTH, SAMPLES_A_SYMBOL, ROLL_OFF, CLASSES = 1024, 8, 0.35, 24
SNRS_DB = range(-10, 31, 5)
SIDE = 32


def psk(points):
    return np.exp(2j * np.pi * np.arange(points) / points)


def qam(side):
    levels = 2 * np.arange(side) - side + 1
    return np.add.outer(levels, 1j * levels).ravel()


def pulses(constellation, rng):
    """Random symbols, through a root raised cosine."""
    impulses = np.zeros(2 * LENGTH, complex)
    impulses[::SAMPLES_A_SYMBOL] = rng.choice(constellation, 2 * LENGTH // SAMPLES_A_SYMBOL)
    into_edge = np.abs(np.fft.fftfreq(2 * LENGTH)) * SAMPLES_A_SYMBOL - (1 - ROLL_OFF) / 2
    response = np.cos(np.pi / 2 * np.clip(into_edge / ROLL_OFF, 0, 1))
    return np.fft.ifft(np.fft.fft(impulses) * response)


def gmsk(rng):
    bits = np.repeat(rng.choice([-1, 1], 2 * LENGTH // SAMPLES_A_SYMBOL), SAMPLES_A_SYMBOL)
    symbols = np.linspace(-2, 2, 4 * SAMPLES_A_SYMBOL + 1)
    gaussian = np.exp(-2 * (np.pi * 0.35 * symbols) ** 2 / np.log(2))
    frequency = np.convolve(bits, gaussian / gaussian.sum(), "same")
    return np.exp(0.5j * np.pi * np.cumsum(frequency) / SAMPLES_A_SYMBOL)


def oqpsk(rng):
    signal = pulses(qam(2), rng)
    return signal.real + 1j * np.roll(signal.imag, SAMPLES_A_SYMBOL // 2)


MODULATIONS = {
    0: lambda rng: pulses(np.arange(2), rng),  # OOK
    1: lambda rng: pulses(np.arange(4), rng),  # 4ASK
    3: lambda rng: pulses(psk(2), rng),
    4: lambda rng: pulses(psk(4), rng),
    5: lambda rng: pulses(psk(8), rng),
    12: lambda rng: pulses(qam(4), rng),
    22: gmsk,
    23: oqpsk,
}


def received(signal, snr_db, rng):
    """At a random time and phase, in white noise, with a power of 1 in all."""
    signal = signal[rng.integers(LENGTH) :][:LENGTH] * np.exp(2j * np.pi * rng.random())
    signal *= 10 ** (snr_db / 20) / np.sqrt(np.mean(np.abs(signal) ** 2))
    signal += rng.normal(0, np.sqrt(0.5), (LENGTH, 2)) @ [1, 1j]
    signal /= np.sqrt(np.mean(np.abs(signal) ** 2))
    return np.stack([signal.real, signal.imag], -1)


def write_modulations(path, each=20):
    rng = np.random.default_rng(0)
    cases = [(label, snr) for label in MODULATIONS for snr in SNRS_DB for _ in range(each)]
    labels, snrs = np.array(cases).T
    with h5py.File(path, "x") as file:
        file["X"] = np.float32([received(MODULATIONS[at](rng), snr, rng) for at, snr in cases])
        file["Y"] = np.eye(CLASSES, dtype=np.int64)[labels]
        file["Z"] = snrs[:, None]


def write_channels(path, count=1000, paths=12):
    """A room: paths that arrive within about 10 ns, in the second bin of 50 ns, at 32 antennas."""
    rng, bins = np.random.default_rng(0), np.arange(SIDE)
    delays = 1 + rng.exponential(0.2, (count, paths, 1))
    gains = rng.normal(size=(count, paths, 2)) @ [1, 1j] * np.exp((1 - delays[..., 0]) / 0.4)
    sines = np.sin(rng.uniform(-1, 1, (count, 1, 1)) + rng.normal(0, 0.1, (count, paths, 1)))
    by_angle = np.fft.fft(np.exp(1j * np.pi * sines * bins))
    channels = np.einsum("np,npd,npa->nad", gains, np.sinc(bins - delays), by_angle)
    parts = np.stack([channels.real, channels.imag], 1).reshape(count, -1)
    with Path(path).open("xb") as file:
        np.save(file, np.float32(0.5 + 0.5 * parts / np.abs(parts).max(1, keepdims=True)))


if __name__ == "__main__":
    {"modulations": write_modulations, "channels": write_channels}[sys.argv[1]](sys.argv[2])
