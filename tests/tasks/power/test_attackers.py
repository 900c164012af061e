"""The power task's aims and threats, against plain NumPy and brute force."""

import itertools

import numpy as np
import pytest
import torch

from advmimo import attacks
from advmimo.experiments import evaluate
from advmimo.models.joint import Separate
from advmimo.tasks import power
from advmimo.tasks.power.aims import objective_of
from advmimo.tasks.power.misled_solver import misled_powers
from advmimo.tasks.power.networks import divergence, for_every_cell, new_network
from advmimo.tasks.power.training_attacker import WholeDrops
from advmimo.tasks.protocol import Sampling
from advmimo.training import Records
from tests.support import seeded

EDGE = 250 / power.INPUT_UNIT_M
AIMS, THREATS = ("budget", "sum_se", "weakest_user", "own_se"), ("per_cell", "shared", "offset")


@pytest.fixture(scope="module")
def model():
    return power.load_networks("model1", "mr")


def numpy_se(powers, gains):
    """`[n, 20]`, user by user."""
    signal, interference = (part.double().numpy() for part in gains)
    sent = np.maximum(powers.double().numpy(), 0)
    sent *= np.minimum(1, 500 / sent.sum(2, keepdims=True))
    se = []
    for j, k in np.ndindex(4, 5):
        heard = 1 + (sent * interference[..., j, k]).sum((1, 2))
        se.append(195 / 200 * np.log2(1 + sent[:, j, k] * signal[:, j, k] / heard))
    return np.stack(se, 1)


@torch.no_grad()
def powers_at(model, lies):
    pairs = zip(model, lies.expand(4, -1, -1), strict=True)
    return torch.stack([network(lie)[:, :5] for network, lie in pairs], 1)


def attacked(model, attack, samples=6, **settings):
    """The row, x, what the cells heard, and the true gains."""
    task = power.PowerTask(arch="model1", **settings)
    done = evaluate(task, model, [("it", attack)], samples=samples, keep_inputs=True)
    gains = task.test_set(model, Sampling(samples)).gains
    return done.rows[0], done.inputs["x"], done.inputs["x_adv"][0], gains


def test_objectives_are_those_of_plain_numpy():
    gains = power.load_test_drops().select(slice(6)).gains("mr")
    outputs = 220 * torch.rand(6, 4, 6) - 10
    se = numpy_se(outputs[..., :5], gains)
    expected = {"sum_se": -se.sum(1), "weakest_user": -se.min(1), "own_se": se[:, [3, 7]].mean(1)}
    for aim, values in expected.items():
        task = power.PowerTask(aim=aim, spoofed_users="3,7")
        objective = objective_of(aim, task, gains)
        assert objective(outputs).numpy() == pytest.approx(values, abs=1e-4)
        assert objective.select(slice(2, 4))(outputs[2:4]) == pytest.approx(values[2:4], abs=1e-4)


@pytest.mark.parametrize("threat", THREATS)
@pytest.mark.parametrize("aim", AIMS)
def test_each_aim_under_each_threat(model, aim, threat):
    settings = {"spoofed_users": "0,7,8", "stay_in_cell": True}
    settings |= {"solver_drops": 0} if aim == "sum_se" else {}
    pgd = attacks.PGD(eps=0.6, steps=6)
    row, x, lies, gains = attacked(model, pgd, aim=aim, threat=threat, **settings)
    is_one_lie = threat == "shared" or (threat == "offset" and aim != "budget")
    assert lies.shape == (x.shape if is_one_lie else (4, *x.shape))
    moves = (lies - x).unflatten(-1, (2, 20))
    assert 0.3 < moves.abs().max() <= 0.6 + 1e-6
    assert lies.abs().max() <= EDGE + 1e-6
    assert moves.abs().flatten(0, -2).amax(0).nonzero()[:, 0].tolist() == [0, 7, 8]
    is_rigid = torch.allclose(moves[..., [7, 8]], moves[..., :1], atol=1e-6)
    assert is_rigid == (threat == "offset")
    for start, heard in (("", lies), ("clean_", x)):
        se = numpy_se(powers_at(model, heard), gains)
        assert row[f"{start}sum_se"] == pytest.approx(se.sum(1).mean())
        assert row[f"{start}weakest_user_se"] == pytest.approx(se.min(1).mean())
        assert row[f"{start}own_se"] == pytest.approx(se[:, [0, 7, 8]].mean())
        assert row[f"{start}user_se_by_quantile"][20] == pytest.approx(np.median(se), abs=1e-3)
    key = {"budget": "worst_sum_se", "weakest_user": "weakest_user_se"}.get(aim, aim)
    gain = row[key] - row[f"clean_{key}"]
    assert gain > 0.01 if aim == "own_se" else gain < -0.01


@pytest.mark.parametrize("threat", THREATS)
def test_l2_budget_is_that_of_each_cells_input(model, threat):
    pgd = attacks.PGD(eps=0.5, norm="l2", steps=8)
    _, x, lies, _ = attacked(model, pgd, aim="sum_se", threat=threat, solver_drops=0)
    assert (lies - x).norm(dim=-1).max() == pytest.approx(0.5, abs=1e-5)


def test_the_second_attack_leaves_the_papers_row_alone(model):
    def rows(**settings):
        planned = [
            ("noise", attacks.RandomSign(eps=0.2, generator=seeded())),
            ("pgd", attacks.PGD(eps=0.2, steps=10)),
        ]
        return evaluate(power.PowerTask(**settings), model, planned, samples=10).rows

    both, aimed = rows(), rows(aim="sum_se", solver_drops=0)
    for row, alone in zip(both, rows(budget_only=True), strict=True):
        assert "worst_sum_se" not in alone
        assert alone.items() <= row.items()
        assert row["worst_sum_se"] <= row["clean_sum_se"]
    assert both[1]["worst_sum_se"] == aimed[1]["sum_se"] < both[1]["sum_se"] - 1


def test_more_freedom_does_more_harm(model):
    pgd = attacks.PGD(eps=0.2, steps=20)
    rows = [attacked(model, pgd, threat=threat)[0] for threat in THREATS]
    harms = [row["worst_sum_se"] for row in rows]
    assert harms == sorted(set(harms))
    assert rows[0]["success_rate"] >= rows[1]["success_rate"] > 0


def test_a_lie_that_helps_is_not_the_worst(model):
    class Helpful(attacks.PGD):
        def __call__(self, model, x, objective):
            return super().__call__(model, x, lambda outputs: -objective(outputs))

    row, *_ = attacked(model, Helpful(eps=0.2, steps=3), aim="sum_se", solver_drops=0)
    assert row["sum_se"] > row["clean_sum_se"] == row["worst_sum_se"]


def test_an_attack_of_ones_own_meets_the_budget_alone(model):
    seen = []

    def own(networks, x, objective):
        seen.append(objective.threshold)
        return attacks.fgsm(networks, x, objective, eps=0.1)

    (row,) = evaluate(power.PowerTask(), model, [("own", 0.1, own)], samples=4).rows
    assert seen == [pytest.approx(500)]
    assert "worst_sum_se" not in row


@pytest.mark.slow
@pytest.mark.parametrize(("threat", "spoofed"), [("offset", ""), ("shared", "3")])
def test_auto_beats_a_grid_over_two_numbers(model, threat, spoofed):
    settings = {"aim": "sum_se", "threat": threat, "spoofed_users": spoofed, "solver_drops": 0}
    _, x, lies, gains = attacked(model, attacks.Auto(eps=1.5, restarts=0, samples=1), 4, **settings)
    moved = torch.eye(20)[3] if spoofed else torch.ones(20)
    offsets = torch.cartesian_prod(*[torch.linspace(-1.5, 1.5, 7)] * 2)
    tried = (x + torch.outer(offset, moved).flatten() for offset in offsets)
    least = np.min([numpy_se(powers_at(model, each), gains).sum(1) for each in tried], 0)
    assert (numpy_se(powers_at(model, lies), gains).sum(1) <= least + 1e-3).all()


def test_the_solver_is_told_the_same_lie(model):
    fgsm = attacks.FGSM(eps=0.05)  # 35 m less this is still over 20 m
    whole, _, lies, gains = attacked(model, fgsm, 3, aim="sum_se")
    told = power.channel_gains(power.to_positions(lies, power.System()))
    solver = numpy_se(power.max_product_powers(told.interference), gains).sum(1)
    assert whole["solver_sum_se"] == pytest.approx(solver.mean(), abs=0.02)
    assert whole["solver_sum_se"] < whole["clean_solver_sum_se"] == whole["optimal_sum_se"]
    part, *_ = attacked(model, fgsm, 3, aim="sum_se", solver_drops=2)
    lead = (solver - numpy_se(powers_at(model, lies), gains).sum(1))[:2].mean()
    assert part["solver_sum_se"] - part["sum_se"] == pytest.approx(lead, abs=0.02)


def test_each_cells_solver_hears_its_own_lie_even_at_a_base_station():
    task = power.PowerTask(cells=2, users=2, antennas=8)
    x = power.to_inputs(power.draw_positions(task, 2, seeded()), task)
    lies = torch.stack([x + 0.1, x * torch.tensor([0, 1, 1, 1] * 2)])
    told = power.to_positions(lies, task)
    told[1, :, 0, 0, 0] += 20
    powers = misled_powers(power.to_positions(x, task), lies, task, lambda *_: None)
    for cell in range(2):
        assert torch.allclose(
            powers[:, cell], power.optimal_powers(told[cell], antennas=8)[:, cell], rtol=1e-6
        )


@pytest.mark.parametrize("is_separate", [False, True])
@pytest.mark.parametrize(("aim", "threat"), [("sum_se", "per_cell"), ("own_se", "shared")])
def test_training_meets_the_drop_that_it_learns_from(aim, threat, is_separate):
    task, drops = power.PowerTask(aim=aim, threat=threat), power.load_test_drops().select(slice(9))
    gains, optimum = drops.gains("mr"), drops.powers_mw("mr").float()
    attacker = WholeDrops(task, is_separate).attacker(gains)
    records = Records(power.to_inputs(drops.positions_m, task), optimum)
    batch, data = attacker.augment(records, attacker.data, seeded())
    _, cells, *moved = data
    solved = power.max_product_powers(moved[1]).float()
    assert np.sort(numpy_se(solved, moved)) == pytest.approx(
        np.sort(numpy_se(optimum, gains)), abs=1e-3
    )

    def learnt(of_all_cells):
        return of_all_cells if is_separate else of_all_cells[range(9), cells]

    assert torch.allclose(batch.targets[..., :5], learnt(solved), rtol=1e-3)
    network = new_network(task, "model1", seeded())
    network = Separate(for_every_cell(network, task)) if is_separate else network
    met = attacker.meet(network, batch, data)
    lies = attacks.fgsm(met.model, met.x, met.objective, eps=0.5, threat=attacker.threat).x_adv
    assert torch.allclose(network(met.to_inputs(lies)), learnt(met.model(lies)), atol=1e-3)


def test_divergence_minds_a_starved_user_more_than_a_surplus():
    optimum = torch.full((3, 6), 100.0)
    losses = divergence(optimum * torch.tensor([[1], [0.5], [1.5]]), optimum, 5)
    assert losses.tolist() == pytest.approx([0, 2 * np.log(2) - 1, 1 - 2 * np.log(1.5)], abs=1e-5)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("attack --aim sum_se --attack min_eps", "min_eps needs a threshold"),
        ("attack --threat shared --attack min_eps", "min_eps needs a threshold"),
        ("attack --solver-drops 5", "needs --aim sum_se"),
        ("attack --aim own_se --budget-only", "does not go with"),
    ],
)
def test_refusals(run, line, cause):
    assert cause in run(f"{line} --arch model1 --samples 4", status=1)


def test_training_refuses_what_only_adds_columns_to_an_attack(run, tmp_path):
    line = f"train --defense projection --budget-only --out {tmp_path / 'model.safetensors'}"
    assert "--budget-only is for attack" in run(line, status=1)


def test_the_output_names_the_liar_and_the_lie(run):
    text = run("attack --arch model1 --aim own_se --attack fgsm --samples 4")
    assert "Only user 0 is moved" in text
    assert "one lie that all cells hear" in text


@pytest.mark.slow
@pytest.mark.parametrize(("aim", "threat"), list(itertools.product(AIMS, THREATS)))
def test_trains_against_each_attacker_on_another_system(run, aim, threat):
    attacker = f"--aim {aim} --threat {threat} --spoofed-users 0,3"
    run(
        "train --arch model1 --cells 2 --users 2 --antennas 8 --samples 20 --steps 2 "
        f"--batch-size 8 --defense adversarial {attacker} --out m.safetensors"
    )
