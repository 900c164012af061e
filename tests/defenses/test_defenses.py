"""Adversarial training, output defences and the denoiser, alone and through the commands."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from advmimo import Joint, attacks
from advmimo.defenses import AdversarialTraining, BackOff, Denoiser, IterativeTraining, Projection
from advmimo.defenses.outputs import unwrapped
from advmimo.io import load_checkpoint, load_model, save_checkpoint
from advmimo.models.layers import SumLimit
from advmimo.objectives import SquaredError, SumAbove
from advmimo.tasks import power
from advmimo.training import Plan, Recipe, Records, Step, train
from advmimo_cli.main import main
from tests.support import linear, mlp, seeded

PGD = attacks.PGD(eps=0.1, steps=3, random_start=True)


def fragile_plan(steps=500):
    """The target is in both inputs: noisily in a large one, and exactly in a small one."""
    targets = torch.randn(2000, 1, generator=seeded())
    noisy = targets + 0.3 * torch.randn(2000, 1, generator=seeded(1))
    recipe = Recipe(steps=steps, batch_size=128, learning_rate=0.3)
    records = Records(torch.cat([noisy, 0.1 * targets], 1), targets)
    return Plan(network=nn.Sequential(linear([[0.0, 0.0]])), records=records, recipe=recipe)


def attacked_error(model, plan):
    return attacks.pgd(
        model, plan.records.inputs, SquaredError(plan.records.targets), eps=0.1
    ).value.mean()


@pytest.mark.parametrize(
    "defense",
    [
        AdversarialTraining(PGD),
        AdversarialTraining([PGD, attacks.FGSM(eps=0.1)]),
        IterativeTraining(PGD, tolerance=0),
        AdversarialTraining(PGD, clean_target=True),
        AdversarialTraining(replace(PGD, random_start=False), clean_target=True),
    ],
)
def test_training_on_attacks_gives_up_the_fragile_feature(defense):
    plan = fragile_plan()
    plain, robust = train(fragile_plan()), train(defense.apply(plan))
    assert plain[0].weight[0, 1] > 8
    assert attacked_error(robust, plan) < attacked_error(plain, plan) / 3


def test_attack_runs_on_the_kernel_at_the_current_weights(needs_kernels):
    plan, calls = fragile_plan(steps=3), []

    def attack(model, x, objective):
        result = PGD(model, x, objective)
        calls.append((result.kernel, model[0].weight[0, 0].item()))
        return result

    train(AdversarialTraining(attack).apply(plan))
    assert {kernel for kernel, _ in calls} == {"loop"}
    assert len({weight for _, weight in calls}) == 3


def test_the_seed_decides_an_adversarial_run():
    runs = [train(AdversarialTraining(PGD).apply(fragile_plan(9)), seed=seed) for seed in (0, 0, 1)]
    assert torch.equal(runs[0][0].weight, runs[1][0].weight)
    assert not torch.equal(runs[0][0].weight, runs[2][0].weight)


def test_iterative_examples_belong_to_their_records_and_last_a_round():
    plan = IterativeTraining(PGD, rounds=2).apply(fragile_plan(steps=10))
    rows = torch.tensor([5, 1700, 5])
    views = [
        plan.views(plan, plan.records.select(rows), Step(n, rows, seeded(n))) for n in (0, 4, 5)
    ]
    assert 0 < (views[0].inputs[:, 1] - plan.records.inputs[rows]).abs().max() <= 0.1
    assert torch.equal(views[0].targets[:, 1], plan.records.targets[rows])
    assert torch.equal(views[0].inputs, views[1].inputs)
    assert not torch.equal(views[0].inputs, views[2].inputs)


def test_iterative_training_stops_once_the_loss_is_stable():
    done = []
    plan = IterativeTraining(PGD, rounds=10).apply(fragile_plan(steps=2000))
    train(plan, progress=lambda label, steps, total: done.append(steps))
    assert done[-1] in range(400, 2000, 200)


@pytest.mark.parametrize("count", [1, 5, 64])
def test_projection_leaves_nothing_infeasible_in_float32(count):
    outputs = torch.randn(50_000, count + 1) * 10 ** (6 * torch.rand(50_000, 1))
    outputs[:20_000] = torch.rand(20_000, count + 1)
    outputs[:20_000] *= (500 + 1e-4 * torch.randn(20_000, 1)) / outputs[:20_000, :count].sum(
        1, True
    )
    outputs[-3:, 0] = torch.tensor([math.nan, math.inf, 3e38])
    limited = SumLimit(count, 500.0)(outputs)
    powers = limited[:, :count]
    assert (powers >= 0).all()
    sums = (
        powers.sum(1),
        powers.double().sum(1),
        sum(powers.T),
        sum(powers.T.flip(0)),
        limited[:, -1],
    )
    assert all((total <= 500).all() for total in sums)
    inside = (outputs[:, :count] >= 0).all(1) & (outputs[:, :count].sum(1) < 499.9)
    assert torch.equal(powers[inside], outputs[inside, :count])
    assert (sums[0][:20_000] > 499.99).all()


def test_output_defences_wrap_every_network():
    model, x = Joint([mlp(4, 3), mlp(4, 3)]), torch.randn(9, 4)
    assert torch.allclose(BackOff(0.9).wrap(model)(x), 0.9 * model(x))
    assert Projection(3, 0.5).wrap(model)(x).sum(-1).max().item() == pytest.approx(0.5, rel=1e-5)
    plan = Projection(1, 0.5).apply(fragile_plan(steps=50))
    assert train(plan)(plan.records.inputs).max().item() == pytest.approx(0.5, rel=1e-5)


class Residual(nn.Module):
    """Its last dense layer is not its output, and its rows may have several axes."""

    def __init__(self, inputs=4):
        super().__init__()
        self.head, self.body = nn.Linear(inputs, 3), mlp(inputs, 7, inputs)

    def forward(self, x):
        x = x.flatten(1)
        return self.head(x + self.body(x)).exp()


class Ensemble(Joint):
    def forward(self, x):
        return super().forward(x).mean(1)


@pytest.mark.parametrize("join", [lambda networks: networks[0], Joint, Ensemble])
def test_defences_wrap_any_module(join):
    model, x = join([Residual(), Residual()]), torch.randn(9, 2, 2)
    assert torch.equal(BackOff(0.9).wrap(model)(x), 0.9 * model(x))
    assert torch.equal(Projection(3, 0.5).wrap(model)(x), SumLimit(3, 0.5)(model(x)))
    plan = Plan(network=model, records=Records(x, model(x).detach()), recipe=Recipe(steps=2))
    plan = Denoiser(model, attacks.FGSM(eps=0.1), (8,)).apply(plan)
    assert torch.equal(train(plan)(x), model(plan.network(x)))


def test_output_defences_come_off_a_stored_model_again(tmp_path):
    model, x = Joint([mlp(4, 5, 3), mlp(4, 3)]), torch.randn(9, 4)
    defended = Projection(3, 0.5).wrap(BackOff(0.9).wrap(model))
    save_checkpoint(tmp_path / "m.safetensors", defended)
    loaded = load_model(tmp_path / "m.safetensors")
    assert torch.equal(loaded(x), defended(x))
    assert torch.equal(unwrapped(loaded, 2)(x), model(x))


def test_denoiser_learns_in_front_of_a_network_that_stays_as_it_was():
    """The second input is always 0, so an attack on it can be removed entirely."""
    inputs = torch.randn(2000, 2) * torch.tensor([1.0, 0.0])
    network, attack = nn.Sequential(linear([[1.0, 5.0]])), attacks.FGSM(eps=[0.0, 0.5])
    plan = Plan(
        network=mlp(2, 1),
        records=Records(inputs, inputs[:, :1]),
        recipe=Recipe(steps=400, learning_rate=1e-2),
    )
    plan = replace(plan, objective=lambda targets: SumAbove(0.0))
    model = train(Denoiser(network, attack, (16,)).apply(plan))
    assert model[-1][0].weight.tolist() == network[0].weight.tolist() == [[1, 5]]
    assert network[0].weight.requires_grad
    fooled = attack(network, inputs, SumAbove(0.0)).x_adv
    assert (model(fooled) - inputs[:, :1]).abs().mean() < 0.1 * (
        network(fooled) - inputs[:, :1]
    ).abs().mean()


def test_published_autoencoders_only_stop_an_attacker_who_ignores_them(reference_data):
    def cells(name):
        return [
            load_model(reference_data / f"power/keras/{name}_maxprod_cell_{n}.h5") for n in "1234"
        ]

    x, objective = (
        torch.from_numpy(np.load(reference_data / "power/drops.npz")["x"]),
        SumAbove(500, slice(5)),
    )
    bare = cells("ORIG_NN_MR")
    defended = [nn.Sequential(*pair) for pair in zip(cells("DAE_MR_PGD"), bare, strict=True)]
    x_adv = attacks.pgd(bare, x, objective, eps=0.2).x_adv
    ignored = sum(
        (objective(net(rows)) > 500).sum() for net, rows in zip(defended, x_adv, strict=True)
    )
    assert ignored.item() / 20 == pytest.approx(3.3, abs=1)
    assert attacks.pgd(defended, x, objective, eps=0.2).broken.sum().item() / 20 == pytest.approx(
        63.8, abs=1
    )


def test_projected_model_is_attacked_on_its_se(run):
    run("train --arch model1 --defense projection --out p.safetensors")
    noise, pgd = run(
        "attack --model p.safetensors --attack random_sign --attack pgd --samples 60 --json"
    )["rows"]
    assert (pgd["objective"], pgd["success_rate"], pgd["clean_failure_rate"]) == ("sum_se", 0, 0)
    assert pgd["kernel"] != "loop"
    assert pgd["sum_se"] < noise["sum_se"] < pgd["clean_sum_se"]
    assert pgd["clean_sum_se"] == pytest.approx(pgd["undefended_sum_se"], abs=1e-3)
    table = run("attack --model p.safetensors --attack fgsm --samples 9")
    assert all(text in table for text in ("Defences: Projection", "undefended", "equal power"))


def test_back_off_trades_se_for_feasibility(run):
    run("train --arch model1 --defense back-off --back-off 0.9 --out b.safetensors")
    command = "attack --attack pgd --samples 100 --json"
    (plain,) = run(f"{command} --arch model1")["rows"]
    (backed,) = run(f"{command} --model b.safetensors")["rows"]
    assert backed["success_rate"] < plain["success_rate"] / 3
    assert backed["clean_sum_se"] < backed["undefended_sum_se"]


def test_adversarial_fine_tuning_makes_power_harder_to_break(run):
    drops = power.shipped.FOLDER / "test_drops.safetensors"
    options = f"--arch model1 --precoder mmmse --data {drops} --steps 150 --batch-size 256"
    run(f"train {options} --fine-tune --defense adversarial --out a.safetensors")
    command = "attack --attack pgd --samples 200 --json"
    (plain,) = run(f"{command} --arch model1 --precoder mmmse")["rows"]
    (robust,) = run(f"{command} --model a.safetensors")["rows"]
    assert robust["success_rate"] < plain["success_rate"] / 2
    assert robust["clean_sum_se"] > robust["equal_power_sum_se"]


@pytest.mark.slow
def test_denoiser_is_trained_for_every_cell_and_attacked_through(run):
    shipped = power.shipped.FOLDER / "test_drops.safetensors"
    run(
        f"train --arch model1 --defense denoiser --data {shipped} --steps 500 --batch-size 128 "
        "--learning-rate 0.02 --out d.safetensors"
    )
    model, bare = load_model("d.safetensors"), power.load_networks("model1")
    x = power.to_inputs(power.load_test_drops().positions_m[:200], power.System())
    assert (
        (model(x) - bare(x))[..., :5].square().mean((0, 2)) < 0.5 * bare(x)[..., :5].var()
    ).all()
    command = "attack --model d.safetensors --attack pgd --samples 100 --json"
    through, beside = (run(line)["rows"][0] for line in (command, f"{command} --surrogate model1"))
    assert through["success_rate"] > beside["success_rate"]


def test_private_adversarial_beam_model_and_its_audit(run):
    pytest.importorskip("opacus")
    options = (
        "--task beam --rows 1-4 --antennas-y 2 --antennas-z 1 --used-subcarriers 4 --steps 10 "
        "--batch-size 64 --defense adversarial --eps 0.01 --defense dp --privacy-eps 8"
    )
    assert "differentially private for each of its 352" in run(
        f"train {options} --out m.safetensors"
    )
    info = load_checkpoint("m.safetensors").info
    assert 7.9 < info["privacy"]["epsilon"] <= 8
    assert [name.partition("(")[0] for name in info["defenses"]] == [
        "AdversarialTraining",
        "DifferentialPrivacy",
    ]
    assert {"task", "data", "recipe", "settings"} <= info.keys()
    assert "by the accountant" in run(f"audit {options}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--privacy-eps 8", "--privacy-eps needs --defense dp"),
        ("--defense dp", "needs --privacy-eps"),
        ("--defense dp --privacy-eps 0", "above 0"),
        ("--eps 0.1", "--eps needs --defense adversarial"),
        ("--task beam --defense dp --privacy-eps 8 --defense adversarial --eps -20dB", "leak"),
        ("--stay-in-cell", "describes an attacker"),
        ("--task beam --rows 1-1 --recipe paper --batch-size 1", "a batch of two"),
        ("--defense distillation", "unknown defense"),
        ("--defense back_off --back-off 1.5", "at most 1"),
        ("--task beam --defense projection", "no limit on its outputs"),
        ("--fine-tune --defense dp --privacy-eps 1 --data DROPS", "private fine-tuning"),
    ],
)
def test_bad_defence_options_are_named(tmp_path, capsys, options, message):
    options = options.replace("DROPS", str(power.shipped.FOLDER / "test_drops.safetensors"))
    assert main(["train", "--out", str(tmp_path / "m.safetensors"), *options.split()]) == 1
    assert message in capsys.readouterr().err
