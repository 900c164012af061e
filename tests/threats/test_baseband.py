"""Ready threats for baseband signals, against closed forms and NumPy."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from advmimo import InputError, attacks
from advmimo.objectives import SumAbove
from advmimo.threats import Baseband, KnownChannel, Rayleigh, TimeShift, UnknownPhase
from tests.support import linear, seeded

N, T = 6, 16
NEVER = SumAbove(1e9)


def signals(*shape, seed=0):
    return torch.randn(*shape, generator=seeded(seed), dtype=torch.cfloat)


def arriving(threat, x, u, seed=0):
    return threat.drawn(x, seeded(seed)).inputs(x, u) - x


def iq(values, axis=1):
    return torch.stack([values.real, values.imag], axis)


def circulant(taps):
    return sum(tap * np.roll(np.eye(T), delay, 0) for delay, tap in enumerate(taps))


@pytest.mark.parametrize(
    ("channel", "taps"),
    [
        ((), [[1]] * N),
        (KnownChannel(gains=2j), [[2j]] * N),
        (KnownChannel(gains=signals(N, seed=1).numpy()), signals(N, 1, seed=1).numpy()),
        (KnownChannel(taps=[1, 0, -0.5j]), [[1, 0, -0.5j]] * N),
        (KnownChannel(taps=signals(N, 3, seed=2)), signals(N, 3, seed=2).numpy()),
    ],
)
def test_a_linear_model_loses_the_norm_of_its_matched_filter(channel, taps):
    x, w = signals(N, T), signals(T, seed=3)
    model = nn.Sequential(nn.Flatten(), linear(iq(w[None]).flatten(1)))
    threat = Baseband(channel)
    gains = [np.linalg.norm(circulant(each).conj().T @ w.numpy()) for each in taps]
    reach = torch.tensor(np.array(gains)).float() * x.norm(dim=1)
    clean = model(iq(x))[:, 0].detach()
    found = attacks.pgd(model, iq(x), NEVER, eps=threat.parse("-20dB"), threat=threat)
    torch.testing.assert_close(found.value, clean + 0.1 * reach, rtol=1e-4, atol=1e-4)
    assert found.kernel == "pass"
    sent = threat.waveform(x, found.variable)
    assert (sent.norm(dim=1) <= 0.1 * x.norm(dim=1) * (1 + 1e-6)).all()
    # Rows are dropped here, and their channels have to follow.
    limit = float(clean.max()) + 1
    smallest = attacks.MinEps(eps=9, threat=threat, restarts=0, samples=0, bisections=14)
    eps = smallest(model, iq(x), SumAbove(limit)).eps
    torch.testing.assert_close(eps.float(), (limit - clean) / reach, rtol=2e-2, atol=0)


@pytest.mark.parametrize(
    ("form", "options"),
    [
        (lambda z: z[:, 0], {}),
        (lambda z: iq(z[:, 0]), {}),
        (lambda z: iq(z[:, 0], -1), {}),
        (lambda z: iq(z[:, 0])[..., None].double(), {}),
        (lambda z: iq(z[:, :1], 2), {}),
        (lambda z: z.mT, {"time_axis": 0}),
        (lambda z: iq(z), {"iq_axis": 0, "time_axis": -1}),
        (lambda z: iq(z.mT, -1), {"iq_axis": -1, "time_axis": 0}),
    ],
)
def test_every_layout_hears_the_same(form, options):
    z, u = signals(N, 2, T), iq(signals(N, T, seed=1))
    z = z if "time_axis" in options else z[:, :1]
    taps = signals(N, z.shape[1], 3, seed=2)
    sent = torch.complex(*u.unbind(1)) * z.abs().square().sum(2).mean(1, keepdim=True).sqrt()
    matrices = np.array([[circulant(each) for each in row] for row in taps.numpy()])
    expected = z + torch.from_numpy(np.einsum("nast,nt->nas", matrices, sent.numpy())).to(z)
    x, threat = form(z), Baseband(KnownChannel(taps=taps), **options)
    torch.testing.assert_close(threat.inputs(x, u.to(x.real)), form(expected), rtol=0, atol=1e-4)


def test_fading_keeps_the_mean_power_and_follows_its_profile():
    x, u = torch.zeros(20_000, 2, 8, dtype=torch.cfloat), torch.zeros(20_000, 2, 8)
    u[:, 0, 0] = 2
    threat = Baseband(Rayleigh([3, -math.inf, -3]), relative=False, time_axis=1)
    heard = arriving(threat, x, u)
    powers = heard.abs().square()
    share = 1 / (1 + 10**-0.6)
    expected = 4 * torch.tensor([share, 0, 1 - share, 0, 0, 0, 0, 0])
    torch.testing.assert_close(powers.mean(0), expected.expand(2, -1), rtol=0.03, atol=1e-6)
    # An exponential power, and antennas that fade apart.
    assert (powers[..., 0] < 4 * share).double().mean() == pytest.approx(1 - 1 / math.e, abs=0.01)
    assert (heard[:, 0, 0] * heard[:, 1, 0].conj()).mean().abs() < 0.1


@pytest.mark.parametrize(("most", "degrees"), [(None, 180), (2, 30)])
def test_phase_and_timing_are_uniform(most, degrees):
    x, u = torch.zeros(16_000, 8, dtype=torch.cfloat), torch.zeros(16_000, 2, 8)
    u[:, 0, 0] = 1
    heard = arriving(Baseband([UnknownPhase(degrees), TimeShift(most)], relative=False), x, u)
    expected = (
        torch.full((8,), 1 / 8) if most is None else torch.tensor([1, 1, 1, 0, 0, 0, 1, 1]) / 5
    )
    torch.testing.assert_close(heard.abs().mean(0), expected, rtol=0, atol=0.01)
    angles = heard.sum(1).angle().rad2deg().sort().values
    assert (angles - torch.linspace(-degrees, degrees, len(x))).abs().max() < 0.03 * degrees


def test_under_unknown_timing_only_the_mean_of_a_linear_model_can_be_attacked():
    w = 1 + signals(T, seed=3)
    model, x = nn.Sequential(nn.Flatten(), linear(iq(w[None]).flatten(1))), torch.zeros(200, 2, T)
    threat = Baseband(TimeShift(), relative=False, draws=32)
    found = attacks.pgd(model, x, NEVER, eps=1, threat=threat, generator=seeded())
    best = float(w.mean().abs()) * math.sqrt(T)
    assert 0.97 * best < found.value.mean() < 1.01 * best < 0.9 * w.norm()


def test_noise_has_the_same_power_and_is_white():
    x = signals(400, 64) * torch.logspace(-3, 3, 400)[:, None]
    threat = Baseband(UnknownPhase())
    assert threat.parse("-10dB") == pytest.approx(0.1**0.5)
    assert Baseband(eps=0.1).physical_eps() == {"eps_db": -20}
    found = attacks.random_sign(
        lambda z: z.abs(), x, NEVER, eps=0.1, threat=threat, generator=seeded()
    )
    noise = (found.x_adv - x) / x.norm(dim=1, keepdim=True)
    torch.testing.assert_close(noise.norm(dim=1), torch.full((400,), 0.1))
    assert (torch.fft.fft(noise).abs().square().mean(0) / 0.01 - 1).abs().max() < 0.25


def attacked(threat, *row):
    return attacks.fgsm(lambda x: x.flatten(1), torch.ones(3, *row), NEVER, eps=1, threat=threat)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: attacked(Baseband(), 8), "must be complex, or have an axis of I and Q"),
        (lambda: attacked(Baseband(), 2), "needs an axis of samples"),
        (lambda: attacked(Baseband(), 2, 8, 2), "not clear; give iq_axis=0 or 2"),
        (lambda: attacked(Baseband(), 2, 8, 4), "not clear; give time_axis=1 or 2"),
        (lambda: attacked(Baseband(iq_axis=1), 2, 8), "iq_axis cannot be 1"),
        (lambda: attacked(Baseband(KnownChannel(gains=[1, 2])), 2, 8), "for 2 rows, but x has 3"),
        (lambda: attacked(Baseband(KnownChannel(gains=[[1, 2]])), 2, 8), "for 2 antennas"),
        (lambda: attacked(Baseband(Rayleigh([0] * 9)), 2, 8), "9 taps, but x only 8"),
        (lambda: KnownChannel(), "either gains"),
        (lambda: KnownChannel(taps=[1, math.nan]), "taps holds NaN"),
        (lambda: Rayleigh([0, math.nan]), "profile_db must be"),
        (lambda: Baseband(Rayleigh), "channel must be"),
        (lambda: Baseband(norm="linf"), "its norm is l2"),
        (lambda: Baseband(relative=False).parse("-10dB"), "takes bare numbers"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_universal_move_is_not_fitted_through_the_channels_of_other_rows():
    x, threat = torch.ones(3, 2, 4), Baseband(KnownChannel(gains=[1, 1j, -1]))
    model, objective = torch.nn.Flatten(), SumAbove(0.0)
    with pytest.raises(InputError, match="the threat's data is of x"):
        attacks.universal(model, x, objective, eps=0.1, threat=threat, fit_on=(-x, objective))
