"""A drop's optimum depends on that drop alone, and is found wherever its users stand."""

import numpy as np
import pytest
import torch
from torch import nn

from advmimo import InputError, Joint
from advmimo.models.layers import SumLimit
from advmimo.runtime.seeding import stream
from advmimo.tasks import power
from advmimo.tasks.power import choosing
from advmimo.tasks.power.geometry import base_stations
from advmimo.tasks.protocol import Sampling
from tests.support import linear, seeded

SMALL = power.System(antennas=16)


def test_removing_a_drop_from_a_file_leaves_the_other_records_as_they_were(tmp_path):
    def targets(positions, name):
        np.save(tmp_path / name, positions.numpy())
        task = power.PowerTask(data=[str(tmp_path / name)], antennas=16)
        return task.training_setup.records(None, torch.device("cpu"), lambda *_: None)[0].targets

    positions = power.draw_positions(SMALL, 12, seeded())
    assert torch.equal(targets(positions, "all.npy")[1:], targets(positions[1:], "rest.npy"))


def test_fading_follows_the_drop_and_the_seed_but_not_the_row():
    positions = power.draw_positions(SMALL, 3, seeded())

    def signal(drops, seed=0):
        return power.channel_gains(drops, "M-MMSE", antennas=16, seed=seed).signal

    torch.testing.assert_close(
        signal(positions.flip(0)).flip(0), signal(positions), rtol=1e-5, atol=0
    )
    assert not torch.allclose(signal(positions, seed=1), signal(positions), rtol=1e-3)


def test_a_test_set_gives_a_drop_its_own_fading_in_any_row(monkeypatch):
    monkeypatch.setattr(choosing, "SIMULATED_SE_DROPS", 2)
    model = Joint([nn.Sequential(linear(torch.zeros(5, 40), 90.0), SumLimit(5, 500.0))] * 4)
    task = power.PowerTask(antennas=16)
    signal = task.test_set(model, Sampling(4)).gains.signal
    positions = power.draw_positions(SMALL, 2000, stream(0, "test drops"))[:4]
    alone = power.channel_gains(positions, antennas=16).signal
    torch.testing.assert_close(signal, alone.to(signal), rtol=1e-5, atol=0)


@pytest.mark.parametrize("precoder", ["mr", "mmmse"])
@pytest.mark.parametrize(
    ("cells", "users"), [(1, 1), pytest.param(4, 1, marks=pytest.mark.slow), (4, 5)]
)
@pytest.mark.parametrize("metres", [pytest.param(1.01, marks=pytest.mark.slow), 2.0])
def test_users_beside_their_base_station_get_the_optimum(precoder, cells, users, metres):
    """So many users of so many cells. The problem is concave, so the KKT conditions settle it."""
    positions = power.draw_positions(power.System(), 1, seeded())
    offsets = positions - base_stations(power.System())[:, None]
    near = positions - offsets * (1 - metres / offsets.norm(dim=-1, keepdim=True))
    positions[:, :cells, :users] = near[:, :cells, :users]
    powers = power.optimal_powers(positions, precoder).requires_grad_()
    gains = power.channel_gains(positions, precoder)
    (slopes,) = torch.autograd.grad(power.sinr(powers, gains).log().sum(), powers)
    totals = powers.sum(-1, keepdim=True)
    prices = (powers * slopes).sum(-1, keepdim=True) / totals
    assert (powers > 0).all()
    assert (totals <= 500).all()
    assert (powers * (slopes - prices)).abs().max() < 1e-8
    assert (prices * totals > -1e-8).all()
    assert (prices * totals * (1 - totals / 500)).abs().max() < 1e-8


def test_gains_that_are_no_numbers_are_named():
    with pytest.raises(InputError, match="interference holds NaN"):
        power.max_product_powers(torch.full((1, 2, 2, 2, 2), torch.nan))
