"""The simulator and the solver, against textbook formulas, SciPy and the book's own code."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from advmimo import InputError
from advmimo.tasks import power
from advmimo.tasks.power import channels, geometry
from advmimo.tasks.power.gains import average_gains
from advmimo.tasks.power.settings import NOISE_DBM, PRECODERS, System
from advmimo.tasks.power.simulation import seeded_gains
from advmimo.tasks.power.symmetry import Symmetries
from tests.support import seeded

every_precoder = pytest.mark.parametrize("precoder", PRECODERS)


@pytest.fixture(scope="module")
def book(reference_data):
    with np.load(reference_data / "power/book_reference.npz") as arrays:
        return {name: torch.from_numpy(arrays[name]) for name in arrays}


def test_users_are_uniform_in_their_cells_and_away_from_the_base_station():
    system = System()
    positions = power.draw_positions(system, 20_000, seeded())
    stations = geometry.base_stations(system)
    assert stations.tolist() == [[250, 250], [250, 750], [750, 250], [750, 750]]
    offsets = positions - stations[:, None]
    assert offsets.abs().max() <= 250
    assert 35 <= offsets.norm(dim=-1).min() < 35.1
    inputs = power.to_inputs(positions, system)
    assert inputs.std() == pytest.approx(1, abs=0.003)
    assert inputs[0, 20 + 5 * 2 + 3] == pytest.approx(offsets[0, 2, 3, 1] / 145.445)
    assert torch.allclose(power.to_positions(inputs, system), positions, atol=1e-4)


def textbook_gains(positions, system, precoder, draws):
    """Complex matrices, drawn channels and pilots, and no shortcut. Returns a, b and b's error."""
    rng = np.random.default_rng(0)
    cells, users, antennas = system.cells, system.users, system.antennas
    torus = 500 * np.array(system.grid)
    lag = np.arange(antennas) - np.arange(antennas)[:, None]

    def white(*shape):
        return (rng.normal(size=shape) + 1j * rng.normal(size=shape)) / math.sqrt(2)

    signal, power_mean, error = [], [], []
    for own, station in enumerate(geometry.base_stations(system).numpy()):
        dx, dy = np.moveaxis((positions - station + torus / 2) % torus - torus / 2, -1, 0)
        gain = 10 ** ((-35.3 - 37.6 * np.log10(np.hypot(dx, dy)) + 174 - 73.0103 - 7) / 10)
        angle = np.arctan2(dy, dx)[..., None, None]
        spread = (np.radians(10) * np.pi * lag * np.cos(angle)) ** 2 / 2
        r = gain[..., None, None] * np.exp(1j * np.pi * lag * np.sin(angle) - spread)
        values, vectors = np.linalg.eigh(r)
        root = vectors * np.sqrt(values.clip(0))[..., None, :]
        h = np.einsum("lkmn,dlkn->dlkm", root, white(draws, cells, users, antennas))
        estimator = r @ np.linalg.inv(r.sum(0) + np.eye(antennas) / (100 * users))
        pilots = h.sum(1) + white(draws, users, antennas) / math.sqrt(100 * users)
        estimate = np.einsum("lkmn,dkn->dlkm", estimator, pilots)
        v = estimate[:, own]
        if precoder == "mmmse":
            total = np.einsum("dlkm,dlkn->dmn", estimate, estimate.conj())
            total += (r - estimator @ r).sum((0, 1)) + np.eye(antennas) / 100
            v = np.linalg.solve(total, v.swapaxes(1, 2)).swapaxes(1, 2)
        w = v / np.linalg.norm(v, axis=-1, keepdims=True)
        products = np.einsum("dim,djkm->dijk", w.conj(), h)
        mean = products[:, range(users), own, range(users)].mean(0)
        products[:, range(users), own, range(users)] -= mean
        signal.append(abs(mean) ** 2)
        power_mean.append((abs(products) ** 2).mean(0))
        error.append((abs(products) ** 2).std(0) / math.sqrt(draws))
    return map(np.array, (signal, power_mean, error))


@every_precoder
@pytest.mark.parametrize(("cells", "users", "antennas"), [(1, 1, 1), (2, 3, 7), (6, 2, 12)])
def test_gains_match_a_textbook_simulation(precoder, cells, users, antennas):
    system = System(cells=cells, users=users, antennas=antennas)
    positions = power.draw_positions(system, 1, seeded())
    signal, interference, error = textbook_gains(positions[0].numpy(), system, precoder, 8000)
    gains = power.channel_gains(positions, precoder, 8050, antennas=antennas)
    np.testing.assert_allclose(gains.signal[0], signal, rtol=0.12)
    # Both are noisy, which makes a standard error up to √2 of the textbook's own.
    assert np.abs((gains.interference[0].numpy() - interference) / error).max() < 4.5 * math.sqrt(2)


def test_statistics_match_the_book(book):
    offsets = geometry.wrapped_offsets(book["positions_m"], System())
    assert pytest.approx(book["noise_dbm"].item()) == NOISE_DBM
    assert torch.allclose(channels.path_gain_db(offsets), book["gain_db"], rtol=1e-12)
    first_row = channels.correlation_at_lags(offsets, torch.arange(100.0).double())
    assert (first_row - book["corr_first_row"]).abs().max() < 1e-12
    estimator = channels.mmse_estimator(channels.real_correlation(offsets.transpose(2, 3), 100))
    trace = estimator.error_covariance.diagonal(dim1=-2, dim2=-1).sum(-1).mT
    assert torch.allclose(trace, book["trace_error_cov"], rtol=1e-8)


@every_precoder
@pytest.mark.slow
def test_gains_match_the_book_within_monte_carlo_error(book, precoder):
    positions, count = book["positions_m"], int(book["n_realisations"])
    gains = seeded_gains(positions, System(), [precoder], count, 0, range(len(positions)))[precoder]
    for name, ours in zip("ab", gains, strict=True):
        scores = (ours - book[f"{name}_{precoder}"]) / book[f"{name}_stderr_{precoder}"]
        scores /= math.sqrt(2)
        assert scores.abs().max() < 4.5
        assert scores.square().mean().sqrt() < 1.35
    powers = power.max_product_powers(gains.interference)
    assert torch.allclose(powers, book[f"rho_mw_{precoder}"], rtol=0.025)


@every_precoder
def test_solver_and_sinr_match_the_book(book, precoder):
    gains = power.Gains(book[f"a_{precoder}"], book[f"b_{precoder}"])
    powers = power.max_product_powers(gains.interference)
    assert torch.allclose(powers, book[f"rho_mw_{precoder}"], rtol=1e-6)
    assert torch.allclose(power.sinr(powers, gains), book[f"sinr_{precoder}"], rtol=1e-6)


@every_precoder
@pytest.mark.parametrize("loudness", [1, 300])
def test_solver_matches_scipy(precoder, loudness):
    """At 300 times the interference some cells leave power unused."""
    interference = power.load_test_drops().gains(precoder).interference[:4].double() * loudness
    solved = power.max_product_powers(interference)
    assert (solved.sum(-1) <= 500).all()
    assert loudness == 1 or (solved.sum(-1) < 490).any()
    for b, ours in zip(interference.view(-1, 20, 20).numpy(), solved, strict=True):
        best = minimize(
            lambda log, b=b: np.log1p(np.exp(log) @ b).sum() - log.sum(),
            np.full(20, 4.0),
            method="SLSQP",
            constraints={
                "type": "ineq",
                "fun": lambda log: 1 - np.exp(log).reshape(4, 5).sum(1) / 500,
            },
            options={"ftol": 1e-14, "maxiter": 1000},
        )
        np.testing.assert_allclose(ours.flatten(), np.exp(best.x), rtol=1e-3)


@pytest.mark.parametrize("of_powers", [torch.float32, torch.float64, torch.int64])
@pytest.mark.parametrize("of_gains", [torch.float32, torch.float64])
def test_spectral_efficiency_of_one_link(of_powers, of_gains):
    signal, interference = torch.tensor([[[2.0]]]), torch.tensor([[[[[0.5]]]]])
    gains = power.Gains(signal.to(of_gains), interference.to(of_gains))
    efficiency = power.spectral_efficiency(torch.tensor([[[6]]], dtype=of_powers), gains)
    assert efficiency.item() == pytest.approx(199 / 200 * math.log2(1 + 12 / 4))


@pytest.mark.parametrize("cells", [4, 6])
def test_symmetries_keep_the_optimum(cells):
    system = System(cells=cells, users=3, antennas=8)

    def solve(positions):
        return power.optimal_powers(positions, "mmmse", 4000, antennas=8).float()

    positions = power.draw_positions(system, 1, seeded())
    inputs, powers = power.to_inputs(positions, system), solve(positions)
    moved, expected = Symmetries(system)(inputs.repeat(6, 1), powers.repeat(6, 1, 1), seeded())
    assert torch.allclose(solve(power.to_positions(moved, system)), expected, rtol=0.06)
    assert not torch.allclose(expected, powers, rtol=0.3)


def test_there_are_1920_symmetries():
    inputs, powers = torch.randn(1, 40).repeat(30_000, 1), torch.ones(30_000, 4, 5)
    assert len(Symmetries(System())(inputs, powers, seeded())[0].unique(dim=0)) == 1920


def test_a_drop_does_not_depend_on_those_after_it():
    positions = power.draw_positions(System(antennas=8), 60, seeded())
    few, many = (power.optimal_powers(part, antennas=8) for part in (positions[:3], positions))
    assert torch.allclose(few, many[:3], rtol=1e-5)
    assert power.optimal_powers(positions[:0].numpy()).shape == (0, 4, 5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p[0], r"must be \[n, cell, ue, 2\]"),
        (lambda p: p * math.nan, "NaN"),
        (lambda p: p / 1000, "absolute and in metres"),
        (lambda p: p * 0 + 250, "within 1 m of a base station"),
    ],
)
def test_bad_positions_are_named(change, message):
    with pytest.raises(InputError, match=message):
        power.optimal_powers(change(power.draw_positions(System(), 1, seeded())))


def test_simulator_keeps_to_its_inputs_device():
    """The meta device, like a GPU, refuses to mix with the CPU."""
    positions = power.draw_positions(System(), 2, seeded()).to("meta")
    for gains in average_gains(positions, System(), PRECODERS, 150, [seeded()] * 2).values():
        assert gains.interference.shape == (2, 4, 5, 4, 5)
        assert power.spectral_efficiency(gains.signal, gains).is_meta
