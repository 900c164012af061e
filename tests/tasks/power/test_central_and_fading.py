"""Central networks and networks of large-scale fading, against plain NumPy and brute force."""

import itertools

import numpy as np
import pytest
import torch
from scipy.io import savemat
from torch import nn

from advmimo import attacks, defenses
from advmimo.errors import InputError
from advmimo.experiments import CertifyRun, TrainingRun, evaluate, run_certify, train_model
from advmimo.experiments.subjects import open_subject
from advmimo.graph.weights import affine
from advmimo.io import Checkpoint, save_checkpoint
from advmimo.tasks import power
from advmimo.tasks.power.central import by_cell
from advmimo.tasks.power.fading import PathLoss, fading_within
from advmimo.tasks.power.foreign import decibels
from advmimo.tasks.power.misled_solver import misled_powers
from advmimo.tasks.power.networks import for_every_cell, new_network
from advmimo.tasks.power.shipped import FOLDER
from advmimo.tasks.power.simulation import seeded_gains
from advmimo.tasks.power.symmetry import Symmetries
from advmimo.tasks.power.training_attacker import WholeDrops
from advmimo.tasks.power.user_data import read_drops
from advmimo.tasks.protocol import Sampling
from advmimo.training import Records
from tests.support import seeded

SYSTEM = power.System()
DROPS = str(FOLDER / "test_drops.safetensors")
FADING = {"inputs": "fading", "precoder": "mmmse"}
LAYOUTS = {
    "all": lambda gains, cell: gains.reshape(len(gains), -1),
    "all_by_cell": lambda gains, cell: gains.transpose(0, 2, 1, 3).reshape(len(gains), -1),
    "all_by_user": lambda gains, cell: gains.transpose(0, 2, 3, 1).reshape(len(gains), -1),
    "serving": lambda gains, cell: np.hstack([gains[:, each, each] for each in range(4)]),
    "from_station": lambda gains, cell: gains[:, cell].reshape(len(gains), -1),
    "to_users": lambda gains, cell: gains[:, :, cell].reshape(len(gains), -1),
    "own": lambda gains, cell: gains[:, cell, cell],
}


def numpy_fading(positions, grid=(2, 2)):
    """`[n, bs, cell, ue]` in dB, to the nearest of nine copies of each base station."""
    stations = (np.array(list(np.ndindex(grid))) + 0.5) * 500
    copies = np.array(list(itertools.product((-1, 0, 1), repeat=2))) * 500 * np.array(grid)
    places = (stations[:, None] + copies)[None, :, None, None]
    metres = np.linalg.norm(np.asarray(positions)[:, None, :, :, None] - places, axis=-1).min(-1)
    return -35.3 - 37.6 * np.log10(metres)


@pytest.fixture(scope="module")
def drops():
    return power.load_test_drops()


@pytest.fixture(scope="module")
def truth(drops):
    """Gains in dB, and the optimum for M-MMSE."""
    return numpy_fading(drops.positions_m), drops.powers_mw("mmmse").numpy()


def regression(inputs, targets):
    """Someone's network: least squares, on inputs as they are."""
    targets = targets.reshape(len(inputs), -1) * 0.97
    weights = np.linalg.lstsq(np.c_[inputs, np.ones(len(inputs))], targets, rcond=None)[0]
    layer = nn.Linear(inputs.shape[1], targets.shape[1])
    layer.load_state_dict(
        {"weight": torch.tensor(weights[:-1].T), "bias": torch.tensor(weights[-1])}
    )
    return nn.Sequential(layer)


def assembled(networks, **settings):
    task = power.PowerTask(**FADING | settings)
    files = [(FOLDER / f"{at}.h5", Checkpoint(each, {})) for at, each in enumerate(networks)]
    model = task.model_source.assemble(files)
    return task.fitted_to(model, ["precoder"]), model


@pytest.fixture(scope="module")
def central(truth):
    gains, optimum = truth
    # The optimum's sum hardly depends on the gains, which would leave nothing to break.
    drift = 3 * (gains.mean((2, 3)) - gains.mean())[..., None]
    return regression(gains.reshape(len(gains), -1), optimum + drift)


@pytest.mark.parametrize("cells", [1, 4, 6])
def test_path_loss_is_that_to_the_nearest_copy_and_stays_in_its_enclosure(cells):
    system = power.System(cells=cells, users=3)
    x = power.to_inputs(power.draw_positions(system, 50, seeded()), system)
    eps = torch.full((x.shape[1],), 0.4).index_fill(0, torch.tensor([0, 3 * cells]), 0)
    lies = x + eps * (4 * torch.rand(x.shape, generator=seeded()) - 2).clamp(-1, 1)
    gains = PathLoss(system)(lies)
    expected = numpy_fading(power.to_positions(lies, system), system.grid)
    np.testing.assert_allclose(gains * 10 - 130, expected.reshape(50, -1), atol=1e-3)
    least, most = fading_within(x, eps, system)
    assert ((least <= gains) & (gains <= most)).all()
    assert (most - least)[:, 0].max() < 2e-3
    moved = most - least > 0.01
    assert max((most - gains)[moved].min(), (gains - least)[moved].min()) < 1e-3


def test_a_symmetry_of_gains_is_that_of_their_positions(drops):
    x, powers = power.to_inputs(drops.positions_m[:40], SYSTEM), drops.powers_mw("mr")[:40]
    moved, expected = Symmetries(SYSTEM)(x, powers, seeded())
    gains, found = Symmetries(SYSTEM, of_fading=True)(PathLoss(SYSTEM)(x), powers, seeded())
    torch.testing.assert_close(gains, PathLoss(SYSTEM)(moved), atol=1e-4, rtol=0)
    assert found.equal(expected)


def test_each_cells_network_of_gains_is_the_trained_one_on_the_shifted_drop():
    task = power.PowerTask(cells=6, users=2, inputs="fading")
    network = new_network(task, "model1", seeded())
    network[8].weight.data.normal_(generator=seeded())
    positions = power.draw_positions(task, 5, seeded())
    outputs = for_every_cell(network, task)(
        power.fading_to_inputs(power.fading_db(positions, task))
    )
    # Cell 3 is in the second column and the second row.
    shifted = (positions.view(5, 3, 2, 2, 2).roll((-1, -1), (1, 2)).view_as(positions) - 500) % (
        torch.tensor([1500, 1000])
    )
    expected = network(power.fading_to_inputs(power.fading_db(shifted, task)))
    torch.testing.assert_close(outputs[:, 3], expected, atol=1e-2, rtol=1e-4)


@pytest.mark.parametrize(
    ("links", "scaling"),
    list(zip(LAYOUTS, itertools.cycle(["db", "zscore", "db_over_noise"]))),
)
def test_users_networks_get_the_gains_that_they_were_fitted_on(links, scaling, truth):
    gains, optimum = truth
    inputs = [LAYOUTS[links](gains, cell) + 93.99 * (scaling != "db") for cell in range(4)]
    inputs = [(x - x.mean(0)) / x.std(0) if scaling == "zscore" else x for x in inputs]
    networks = [regression(x, optimum[:, cell]) for cell, x in enumerate(inputs)]
    statistics = DROPS if scaling == "zscore" else ""
    task, model = assembled(networks, links=links, scaling=scaling, statistics=statistics)
    expected = [net(torch.tensor(x).float()) for net, x in zip(networks, inputs, strict=True)]
    found = model(power.fading_to_inputs(torch.tensor(gains)))
    torch.testing.assert_close(found, torch.stack(expected, 1), atol=0.1, rtol=0)
    assert not task.central


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"inputs": "positions"}, "width is 80, .* give 40; .* --inputs fading and --links all or"),
        ({"links": "serving"}, "width is 80, .* give 20; .* --links all or all_by_cell"),
        ({}, "with --scaling db$"),
        ({"links": "all_by_user", "scaling": "db"}, "with --links all and --scaling db$"),
    ],
)
def test_a_wrong_reading_is_named_with_the_option_that_mends_it(settings, cause, central):
    with pytest.raises(InputError, match=cause):
        assembled([central], **settings)


def test_a_central_networks_outputs_may_have_sums_but_must_run_cell_by_cell(truth):
    gains, optimum = truth
    gains, sums = gains.reshape(len(gains), -1), optimum.sum(2, keepdims=True)
    task, model = assembled([regression(gains, np.dstack([optimum, sums]))], scaling="db")
    assert (task.central, model(torch.zeros(1, 80)).shape) == (True, (1, 4, 6))
    sums_last = np.hstack([optimum.reshape(-1, 20), sums[..., 0]])
    for targets, cause in (
        (optimum.transpose(0, 2, 1), "first user first"),
        (sums_last, "sums last"),
    ):
        with pytest.raises(InputError, match=cause):
            assembled([regression(gains, targets)], scaling="db")


def test_the_parts_of_a_central_network_give_its_outputs_under_any_last_layers(central):
    task, model = assembled([central], scaling="db")
    limited = defenses.Projection(5, 400).wrap(defenses.BackOff(0.9).wrap(model))
    x = torch.randn(7, 80, generator=seeded())
    for each in (model, limited, nn.Sequential(model, nn.Softmax(1))):
        torch.testing.assert_close(by_cell(each, task)(x), each(x))


def test_attack_and_certificate_in_db_meet_the_closed_form_of_a_linear_network(central, tmp_path):
    task, model = assembled([central], scaling="db", threat="per_cell", budget_only=True)
    attack = attacks.FGSM(eps=task.threat_model.parse("0.5dB"))
    found = evaluate(task, model, [("fgsm", attack)], samples=30, keep_inputs=True, is_fitted=True)
    with torch.no_grad():
        sums = central(found.inputs["fading_db"].flatten(1).float()).view(-1, 4, 5).sum(2)
        worst = sums + 0.5 * central[0].weight.view(4, 5, 80).sum(1).abs().sum(1)
    share = float((worst > 500).double().mean())
    assert 0 < share < 1
    assert (found.rows[0]["success_rate"], found.rows[0]["eps_db"]) == (pytest.approx(share), 0.5)

    save_checkpoint(path := tmp_path / "central.safetensors", model, {"task": "power"})
    run = CertifyRun(model=[str(path)], task_settings=FADING, eps=["0.5dB"], samples=30)
    (row,) = run_certify(run).rows
    assert row["success_rate"] == pytest.approx(share)
    # A bound allows for rounding, so a row just within the budget stays undecided.
    assert (worst <= 499.5).sum() <= round(120 * row["certified_rate"]) <= (worst <= 500).sum()


def test_a_certificate_in_metres_leaves_no_lie_that_breaks_a_proven_row(central, tmp_path):
    _, model = assembled([central], scaling="db")
    save_checkpoint(path := tmp_path / "central.safetensors", model, {"task": "power"})
    settings = FADING | {"misreported": "positions"}
    run = CertifyRun(model=[str(path)], task_settings=settings, eps=["3m"], samples=20)
    (row,) = run_certify(run).rows
    assert 0 < row["success_rate"] <= 1 - row["certified_rate"] + 1e-9 < 1


@pytest.mark.parametrize(
    ("aim", "threat", "misreported"),
    [
        ("budget", "auto", "gains"),
        ("budget", "offset", "positions"),
        ("sum_se", "offset", "gains"),
        ("weakest_user", "per_cell", "positions"),
    ],
)
def test_only_the_liars_reports_move_and_the_network_hears_them(aim, threat, misreported, central):
    settings = {"aim": aim, "threat": threat, "misreported": misreported, "spoofed_users": "7"}
    task, model = assembled(
        [central], scaling="db", **settings, **{"solver_drops": 0} if aim == "sum_se" else {}
    )
    size, key = (2, "fading_db") if misreported == "gains" else (10, "positions_m")
    eps = task.threat_model.parse("2dB" if misreported == "gains" else "10m")
    attack = [("pgd", attacks.PGD(eps=eps, steps=4))]
    kept = evaluate(task, model, attack, samples=5, keep_inputs=True, is_fitted=True).inputs
    lies = kept[f"{key}_adv"][0].expand(4, *kept[key].shape)
    moves = (lies - kept[key]).abs()
    by_user = moves.amax((0, 1, 2)) if misreported == "gains" else moves.amax((0, 1, 4))
    assert by_user.flatten().nonzero().tolist() == [[7]]
    assert float(by_user.max()) == pytest.approx(size, abs=1e-3)
    for cell, lie in enumerate(lies):
        gains = lie if misreported == "gains" else torch.tensor(numpy_fading(lie))
        expected = central(gains.flatten(1).float()).view(-1, 4, 5)[:, cell]
        torch.testing.assert_close(kept["powers_mw_adv"][0, :, cell], expected, atol=0.02, rtol=0)


def test_the_solver_takes_false_gains_as_it_takes_users_who_moved_towards_the_mast():
    task = power.PowerTask(cells=1, users=3, antennas=8, inputs="fading")
    offsets = torch.tensor([[[[100.0, 50], [-60, 120], [30, -150]]]]).double()
    nearer = 250 + offsets * torch.tensor([0.5, 1, 1.3]).view(3, 1)
    true, told = (power.fading_db(at, task) for at in (250 + offsets, nearer))
    false = seeded_gains(250 + offsets, task, ["mr"], 20, 0, [0], told - true)["mr"]
    torch.testing.assert_close(false, seeded_gains(nearer, task, ["mr"], 20, 0, [0])["mr"])
    misled = misled_powers(250 + offsets, power.fading_to_inputs(told), task, lambda *_: None)
    expected = power.optimal_powers(250 + offsets, antennas=8, shadowing_db=told - true)
    torch.testing.assert_close(misled, expected, atol=0.01, rtol=0)


def test_units_that_do_not_fit_the_lie_name_the_option():
    for settings, eps, cause in (
        ({}, "2dB", "--inputs fading"),
        (FADING, "5m", "--misreported positions"),
        (FADING, "0.2", "as in 2dB"),
        (FADING | {"misreported": "positions"}, "2dB", "--misreported gains"),
    ):
        with pytest.raises(InputError, match=cause):
            power.PowerTask(**settings).threat_model.parse(eps)


def test_gains_as_data_are_scored_in_se_only_with_their_positions(central, drops, truth, tmp_path):
    gains, positions = truth[0][:60], drops.positions_m[:60].numpy()
    np.savetxt(tmp_path / "table.csv", gains.reshape(60, -1), delimiter=",")
    np.savez(tmp_path / "both.npz", fading_db=gains.round(1), positions_m=positions)
    np.savez(tmp_path / "shadowed.npz", fading_db=gains + 1, positions_m=positions)
    task = power.PowerTask(**FADING)
    assert read_drops(tmp_path / "both.npz", task).positions_m.equal(drops.positions_m[:60])
    np.testing.assert_allclose(read_drops(tmp_path / "shadowed.npz", task).fading_db, gains + 1)
    task, model = assembled([central], scaling="db", data=tmp_path / "table.csv")
    found = evaluate(task, model, [("fgsm", attacks.FGSM(eps=0.2))], is_fitted=True).rows[0]
    assert (found["drops_examined"], "sum_se" in found) == (60, False)
    assert found["success_rate"] > 0
    task, model = assembled([central], scaling="db", data=tmp_path / "table.csv", aim="sum_se")
    with pytest.raises(InputError, match="--aim sum_se needs the users' positions"):
        task.test_set(model, Sampling())


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (lambda gains: -gains, "look like path loss"),
        (lambda gains: 10 ** (gains / 10), "look linear"),
        (lambda gains: gains + 94, "over the noise"),
        (lambda gains: gains.transpose(0, 2, 3, 1).reshape(-1, 80), "base station 1's gains first"),
        (lambda gains: gains.transpose(0, 2, 1, 3), "seem to be swapped"),
        (lambda gains: gains.transpose(0, 2, 3, 1), r"\[n, 4, 4, 5\]"),
        (lambda gains: np.where(gains == gains[3, 1, 0, 0], -9999, gains), "sample 4 .* column 21"),
    ],
)
def test_gains_in_another_unit_or_order_are_refused(saved, cause, truth, tmp_path):
    np.savez(path := tmp_path / "gains.npz", fading_db=saved(truth[0][:30]))
    with pytest.raises(InputError, match=cause):
        read_drops(path, power.PowerTask(**FADING))


@pytest.mark.parametrize("names", ["b{bs}_c{cell}_u{ue}", "cell{cell}_ue{ue}_bs{bs}"])
def test_a_header_puts_reversed_gains_in_order(names, truth, tmp_path):
    places = np.ndindex(4, 4, 5)
    header = [names.format(bs=bs, cell=cell, ue=ue) for bs, cell, ue in places]
    gains, path = truth[0][:30], tmp_path / "gains.csv"
    columns = gains.reshape(30, -1)[:, ::-1]
    np.savetxt(path, columns, delimiter=",", header=",".join(header[::-1]), comments="")
    np.testing.assert_allclose(read_drops(path, power.PowerTask(**FADING)).fading_db, gains)


@pytest.mark.parametrize("is_central", [True, False])
def test_training_hears_the_gains_of_the_positions_that_it_attacks(is_central, drops):
    task = power.PowerTask(inputs="fading", misreported="positions", central=is_central)
    x = power.to_inputs(drops.positions_m[:6], task)
    attacker = WholeDrops(task, False).attacker(None, x)
    records = Records(PathLoss(task)(x), drops.powers_mw("mr")[:6])
    batch, data = attacker.augment(records, attacker.data, seeded())
    network = new_network(task, "model1", seeded())
    network[8].weight.data.normal_(generator=seeded())
    met = attacker.meet(network, batch, data)
    lies = met.x + 0.1
    outputs = met.model(lies) if is_central else met.model(lies)[range(6), data[1]]
    torch.testing.assert_close(network(met.to_inputs(lies)), outputs, atol=1e-2, rtol=1e-4)
    assert met.to_inputs(met.x).equal(batch.inputs)


@pytest.mark.slow
def test_a_trained_central_network_of_gains_learns_and_never_meets_its_drops(truth, tmp_path):
    task = power.PowerTask(**FADING, central=True, arch="model1", data=DROPS)
    run = TrainingRun(samples=900, recipe={"steps": 300, "batch_size": 128})
    train_model(task, run, path := tmp_path / "central.safetensors")
    np.save(tmp_path / "gains.npy", truth[0])
    task, model, _ = open_subject("power", {"data": tmp_path / "gains.npy"}, path)
    assert (task.central, task.inputs, task.precoder) == (True, "fading", "mmmse")
    powers = model(power.fading_to_inputs(torch.tensor(truth[0][900:])))[..., :5].detach()
    optimum = truth[1][900:]
    assert np.square(powers.numpy() - optimum).mean() < np.square(100 - optimum).mean()
    counts = {
        key.key: each.value for key, each in task.test_set(model, Sampling()).baselines.items()
    }
    assert counts["drops_examined"] == 300


def test_the_unit_of_eps_tells_what_is_false(run, central):
    save_checkpoint("m.safetensors", central, {})
    command = "attack --model m.safetensors --inputs fading --scaling db --precoder mmmse --json"
    command += " --attack fgsm --samples 4 --budget-only"
    results = run(f"{command} --eps 5m --stay-in-cell")
    assert results["settings"]["misreported"] == "positions"
    assert results["rows"][0]["eps_metres"] == 5
    assert "every eps in metres" in run(f"{command} --eps 5m --eps 2dB", 1)
    assert "in dB" in run(f"{command} --eps 5m --misreported gains", 1)


@pytest.mark.parametrize("unit", ["w", "shares", "dbm"])
def test_powers_in_another_unit_give_the_same_model(central, truth, unit):
    layers = {
        "w": [affine(scale=1e-3).module()],
        "shares": [affine(scale=1 / 500).module()],
        "dbm": [decibels()],
    }
    network = nn.Sequential(central, *layers[unit])
    with pytest.raises(InputError, match=f"give --powers-in {unit}"):
        assembled([network], scaling="db")
    _, model = assembled([network], scaling="db", powers_in=unit)
    gains = torch.tensor(truth[0][:20]).float()
    expected = central(gains.flatten(1)).view(20, 4, 5)
    torch.testing.assert_close(model(power.fading_to_inputs(gains)), expected, rtol=0, atol=0.02)


@pytest.mark.parametrize("axes", [(3, 2, 1, 0), (1, 2, 3, 0)])
def test_gains_as_matlab_saves_them_beside_constants(truth, tmp_path, axes):
    gains = truth[0][:30]
    savemat(tmp_path / "g.mat", {"beta": gains.transpose(axes), "Pmax": 500})
    np.testing.assert_equal(
        read_drops(tmp_path / "g.mat", power.PowerTask(**FADING)).fading_db.numpy(), gains
    )
