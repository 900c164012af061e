"""The architectures, the shipped networks, and the published networks' attack rates."""

import numpy as np
import pytest
import torch
from torch import nn

from advmimo import Joint, attacks
from advmimo.experiments import evaluate
from advmimo.io import load_checkpoint, load_model
from advmimo.objectives import SumAbove
from advmimo.tasks import power
from advmimo.tasks.power import networks, shipped
from tests.support import seeded

OVER_BUDGET = SumAbove(500.0, outputs=slice(0, 5))
# Percent of the published networks' outputs that each attack makes infeasible.
RATES = {
    ("mr", 0.1): (25.7, 33.8, 37.1),
    ("mr", 0.2): (41.6, 69.6, 75.1),
    ("mmmse", 0.1): (32.8, 50.2, 53.1),
    ("mmmse", 0.2): (43.1, 84.0, 88.6),
}
every_precoder = pytest.mark.parametrize("precoder", ["mr", "mmmse"])


def published(reference_data, precoder):
    folder = reference_data / "power/keras"
    names = (f"ORIG_NN_{precoder.upper()}_maxprod_cell_{cell}.h5" for cell in (1, 2, 3, 4))
    return [load_model(folder / name) for name in names]


@every_precoder
def test_published_networks_give_their_recorded_outputs(reference_data, precoder):
    drops = np.load(reference_data / "power/drops.npz")
    positions = torch.from_numpy(drops["positions_m"]).view(-1, 2, 4, 5).movedim(1, -1)
    x = power.to_inputs(positions, power.System())
    np.testing.assert_allclose(x, drops["x"], atol=1e-5)
    outputs = Joint(published(reference_data, precoder))(x).detach().transpose(0, 1)
    np.testing.assert_allclose(outputs, drops[f"output_{precoder}"], rtol=1e-4)


@pytest.mark.parametrize("eps", [pytest.param(0.1, marks=pytest.mark.slow), 0.2])
@every_precoder
def test_published_networks_break_at_the_known_rates(path, reference_data, precoder, eps):
    x = torch.from_numpy(np.load(reference_data / "power/drops.npz")["x"])
    device = torch.get_default_device()
    case = (
        [net.to(device) for net in published(reference_data, precoder)],
        x.to(device),
        OVER_BUDGET,
    )
    results = [
        path(attacks.fgsm, *case, eps=eps),
        path(attacks.mi_fgsm, *case, eps=eps),
        path(attacks.pgd, *case, eps=eps, step_size=0.01),
    ]
    rates = [result.broken.sum().item() / 20 for result in results]
    assert rates == pytest.approx(RATES[precoder, eps], abs=1)


@pytest.mark.parametrize(("arch", "parameters"), [("model1", 6981), ("model2", 202_373)])
@every_precoder
def test_shipped_networks_have_the_published_architecture(arch, parameters, precoder):
    model = power.load_networks(arch, precoder)
    assert len(model) == 4
    for network in model:
        assert sum(p.numel() for p in network.parameters() if p.requires_grad) == parameters
        assert sum(p.numel() for p in network.parameters()) == parameters + 36
    outputs = model(torch.randn(9, 40))
    assert torch.allclose(outputs[..., :5].sum(-1), outputs[..., 5])
    info = load_checkpoint(shipped.FOLDER / f"{arch}_{precoder}.safetensors").info
    assert (info["settings"]["arch"], info["settings"]["precoder"]) == (arch, precoder)
    assert info["data"]["records"] >= 10_000
    assert info["data"]["seed"] != power.load_test_drops().seed


def test_shipped_files_fit_in_8_mb():
    assert sum(file.stat().st_size for file in shipped.FOLDER.iterdir()) <= 8e6


@every_precoder
def test_model2_closes_two_thirds_of_the_gap_to_the_optimum(precoder):
    task = power.PowerTask(precoder=precoder)
    (row,) = evaluate(
        task, task.model_source.shipped(None), [("none", 0.0, attacks.FGSM(eps=0))]
    ).rows
    assert row["success_rate"] == 0
    assert row["sum_se"] == pytest.approx(row["clean_sum_se"])
    gained, possible = (
        row[key] - row["equal_power_sum_se"] for key in ("sum_se", "optimal_sum_se")
    )
    assert 2 / 3 <= gained / possible < 1


class Doubled(nn.Sequential):
    def forward(self, x):
        return 2 * super().forward(x)


def with_hook(network):
    network.register_forward_hook(lambda module, inputs, outputs: 2 * outputs)
    return network


@pytest.mark.parametrize(
    "written", [lambda own: own, Doubled, with_hook, lambda own: nn.Sequential(nn.Tanh(), own)]
)
@pytest.mark.parametrize("cells", [4, 6, 9])
def test_each_cells_network_is_the_trained_one_on_the_shifted_drop(cells, written):
    system = power.PowerTask(cells=cells, users=2)
    trained = networks.new_network(system, "model1", seeded())
    trained[8].weight.data.normal_()
    trained = written(trained)
    positions = power.draw_positions(system, 5, seeded())
    outputs = networks.for_every_cell(trained, system)(power.to_inputs(positions, system))
    torus, stations = 500 * torch.tensor(system.grid), power.geometry.base_stations(system)
    for cell, station in enumerate(stations):
        shifted = (positions - station + stations[0]) % torus
        homes = torch.cdist(shifted[0].mean(1), stations).argmin(1)
        expected = trained(power.to_inputs(shifted[:, homes.argsort()], system))
        assert torch.allclose(outputs[:, cell], expected, atol=0.01)


def test_loss_is_the_mean_squared_relative_error():
    targets = networks.with_sum(torch.tensor([[10.0, 40.0]]))
    loss = power.PowerTask().training_setup.loss(torch.tensor([[12.0, 40.0, 45.0]]), targets)
    assert loss.item() == pytest.approx((0.2**2 + 0.1**2) / 3)
