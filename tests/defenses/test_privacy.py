"""The faults that void differential privacy silently, and the audit that would show them."""

import copy
import json
import math
from dataclasses import replace

import pytest
import safetensors
import torch
from torch import nn

from advmimo import InputError, Joint, attacks
from advmimo.defenses import (
    AdversarialTraining,
    Denoiser,
    DifferentialPrivacy,
    IterativeTraining,
    accounting,
    privacy,
)
from advmimo.defenses.accounting import calibrate
from advmimo.defenses.audit import audit, epsilon_lower_bound
from advmimo.defenses.clipping import GhostClipper
from advmimo.experiments import TrainingRun, open_subject, train_model
from advmimo.io import load_checkpoint, save_checkpoint
from advmimo.report import privacy_text
from advmimo.tasks import beam, power
from advmimo.tasks.registry import with_settings
from advmimo.training import Plan, Recipe, Records, Step, train, trainer
from advmimo.training.plan import record_losses
from tests.support import mlp, seeded

pytest.importorskip("opacus")
PGD = attacks.PGD(eps=0.3, steps=3)
CLIP = 0.05


def plan_of(*defenses, records=200, **recipe):
    torch.manual_seed(0)
    data = Records(torch.randn(records, 5), torch.randn(records, 2, 3))
    recipe = Recipe(**{"steps": 20, "batch_size": 50, "clip_norm": CLIP} | recipe)
    plan = Plan(network=Joint([mlp(5, 8, 3), mlp(5, 3)]), records=data, recipe=recipe)
    for defense in defenses:
        plan = defense.apply(plan)
    return plan


def views_of(plan, rows):
    return plan.views(plan, plan.records.select(rows), Step(0, rows, seeded()))


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def set_noise(monkeypatch, multiplier):
    """Keeps the claim, and changes the noise."""
    monkeypatch.setattr(privacy, "calibrate", lambda epsilon, *_: (multiplier, epsilon))


def released_gradients(plan, **options):
    seen, original = [], plan.privacy.gradient

    def gradient(current, views):
        original(current, views)
        seen.append((len(views.inputs), flat(p.grad for p in current.network.parameters())))

    plan.privacy.gradient = gradient
    train(plan, **options)
    return [size for size, _ in seen], torch.stack([gradient for _, gradient in seen])


@pytest.mark.parametrize(
    "defense",
    [
        AdversarialTraining(PGD),
        AdversarialTraining([PGD, attacks.FGSM(eps=1.0)]),
        IterativeTraining(PGD),
        *(AdversarialTraining(kind(eps=0.3)) for kind in (attacks.MIFGSM, attacks.Auto)),
    ],
)
def test_one_record_moves_the_sum_by_at_most_the_clip_norm(defense):
    """With all of its views, and in all of the networks together."""
    plan = plan_of(DifferentialPrivacy(1), defense)
    clipper, rows = GhostClipper(plan.network), torch.arange(12)
    whole = flat(clipper.clipped_sum(plan, views_of(plan, rows), CLIP))
    for missing in rows:
        rest = flat(clipper.clipped_sum(plan, views_of(plan, rows[rows != missing]), CLIP))
        assert 0.99 * CLIP < (whole - rest).norm() <= CLIP * (1 + 1e-5)


@pytest.mark.parametrize("defenses", [[], [AdversarialTraining(PGD)]])
def test_ghost_clipping_matches_gradients_taken_one_by_one(defenses):
    plan = plan_of(*defenses)
    plan = replace(
        plan, network=plan.network.double(), records=Records(*(t.double() for t in plan.records))
    )
    views, weights = views_of(plan, torch.arange(15)), list(plan.network.parameters())
    each = torch.stack(
        [
            flat(torch.autograd.grad(loss, weights, retain_graph=True))
            for loss in record_losses(plan, views)
        ]
    )
    limit = each.norm(dim=1).median().item()
    expected = (each * (limit / each.norm(dim=1, keepdim=True)).clamp_max(1)).sum(0)
    assert (
        flat(GhostClipper(plan.network).clipped_sum(plan, views, limit)) - expected
    ).abs().max() < 1e-8


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_an_attack_leaves_the_private_step_as_it_would_have_been(backend):
    plan = plan_of()
    clipper, views = GhostClipper(plan.network), views_of(plan, torch.arange(9))
    before = flat(clipper.clipped_sum(plan, views, CLIP))
    inputs, targets = plan.records
    result = attacks.pgd(plan.network, inputs, plan.objective(targets), eps=0.1, backend=backend)
    assert result.kernel != "step"
    assert torch.equal(flat(clipper.clipped_sum(plan, views, CLIP)), before)


def test_noise_has_its_size_and_never_repeats_whatever_is_seeded(monkeypatch):
    def seeding_attack(model, x, objective):
        torch.manual_seed(0)
        return PGD(model, x, objective)

    seeding_attack.row_by_row = True
    set_noise(monkeypatch, 1e4)
    runs = [
        released_gradients(
            plan_of(DifferentialPrivacy(1), AdversarialTraining(seeding_attack), batch_size=4),
            seed=7,
        )
        for _ in range(2)
    ]
    noise = torch.cat([gradients for _, gradients in runs])
    assert noise.std() == pytest.approx(1e4 * CLIP / 4, rel=0.06)
    # 93 numbers a step: unrelated steps correlate by about 0.1.
    assert (torch.corrcoef(noise) - torch.eye(40)).abs().max() < 0.6
    assert runs[0][0] != runs[1][0]


def test_dropout_and_augmentation_do_not_follow_the_public_seed(monkeypatch):
    set_noise(monkeypatch, 0.0)

    def augment(batch, generator):
        return batch._replace(inputs=torch.rand(batch.inputs.shape, generator=generator))

    def seeding_attack(model, x, objective):
        torch.manual_seed(0)
        return PGD(model, x, objective)

    def gradient(dropout, **changes):
        plan = plan_of(
            DifferentialPrivacy(1), AdversarialTraining(seeding_attack), records=8, steps=1
        )
        network = nn.Sequential(nn.Dropout(dropout), plan.network)
        return released_gradients(replace(plan, network=network, **changes), seed=7)[1]

    seeding_attack.row_by_row = True
    assert torch.equal(gradient(0), gradient(0))
    assert not torch.equal(gradient(0.5), gradient(0.5))
    assert not torch.equal(gradient(0, augment=augment), gradient(0, augment=augment))


def test_accounted_rate_is_the_one_used_and_empty_batches_count(monkeypatch):
    set_noise(monkeypatch, 1.0)
    plan = plan_of(
        DifferentialPrivacy(1), AdversarialTraining(PGD), records=7, batch_size=2, steps=600
    )
    account = plan.privacy.start(plan)
    assert (account["sample_rate"], account["steps"]) == (2 / 7, 600)
    sizes, gradients = released_gradients(plan)
    sizes = torch.tensor(sizes).double()
    assert len(sizes) == 600
    assert sizes.mean() == pytest.approx(2, abs=0.27)
    assert sizes.var() == pytest.approx(2 * 5 / 7, abs=0.45)
    assert gradients[sizes == 0].std() == pytest.approx(CLIP / 2, rel=0.08)


def test_default_delta():
    for records, delta in ((200, 1e-5), (50_000, 2e-6)):
        plan = plan_of(DifferentialPrivacy(1), records=records, batch_size=records // 4)
        assert plan.privacy.start(plan)["delta"] == pytest.approx(delta)


@pytest.mark.parametrize(
    ("epsilon", "rate", "steps"), [(1, 0.05, 300), (8, 0.128, 400), (3, 1.0, 10)]
)
def test_accountant_agrees_with_googles(epsilon, rate, steps):
    import dp_accounting

    noise, spent = calibrate(epsilon, 1e-5, rate, steps)
    event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
    theirs = dp_accounting.pld.PLDAccountant().compose(event, steps).get_epsilon(1e-5)
    assert 0.99 * epsilon <= spent <= epsilon
    assert theirs <= spent <= theirs + 0.03


@pytest.mark.parametrize("estimate", [0.3, 2.0, 40.0, 1e4])
@pytest.mark.parametrize("epsilon", [0.0101, 0.02, 1, 100])
def test_a_wrong_estimate_of_the_noise_costs_only_time(monkeypatch, estimate, epsilon):
    def spent(noise, *_):
        return 0.01 + 0.5 / noise + 20 / noise**2

    monkeypatch.setattr(accounting, "epsilon_spent", spent)
    monkeypatch.setattr(accounting, "_estimated_noise", lambda *_: estimate)
    noise, claimed = calibrate.__wrapped__(epsilon, 1e-5, 0.1, 100)
    assert 0.99 * epsilon <= claimed == spent(noise) <= epsilon
    assert calibrate.__wrapped__(300, 1e-5, 0.1, 100) == (0.3, spent(0.3))
    with pytest.raises(InputError, match="too small to reach"):
        calibrate.__wrapped__(0.01, 1e-5, 0.1, 100)


def test_a_usual_run_asks_the_accountant_once(monkeypatch):
    asked, spent = [], accounting.epsilon_spent
    monkeypatch.setattr(accounting, "epsilon_spent", lambda *run: asked.append(run) or spent(*run))
    calibrate.__wrapped__(2, 1e-5, 0.128, 250)
    assert len(asked) == 1


def test_what_would_void_the_guarantee_is_refused():
    private = DifferentialPrivacy(1)
    spoiled = plan_of(private)
    spoiled.records.inputs[3, 1] = math.nan
    with_norm = replace(plan_of(private), network=nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6)))
    denoiser = Denoiser(Joint([mlp(5, 3)] * 2), PGD)
    for plan, message in [
        (spoiled, r"NaN or infinity, first at \[3, 1\]"),
        (with_norm, r"'1' \(BatchNorm1d\) mixes.*LayerNorm"),
        (plan_of(private, denoiser), "private denoiser"),
        (plan_of(denoiser, private), "private denoiser"),
        (plan_of(private, AdversarialTraining(attacks.Universal(eps=0.1))), "row_by_row"),
        (plan_of(private, AdversarialTraining(lambda *case: PGD(*case))), "row_by_row"),
        (plan_of(AdversarialTraining(replace(PGD, generator=seeded())), private), "no generator"),
        (plan_of(IterativeTraining(PGD), private), "before iterative training"),
        (plan_of(DifferentialPrivacy(1, delta=0.01)), "one of 200 records to be published"),
    ]:
        before = copy.deepcopy(plan.network.state_dict())
        with pytest.raises(InputError, match=message):
            train(plan)
        torch.testing.assert_close(plan.network.state_dict(), before)
    with pytest.raises(InputError, match="only once"):
        plan_of(private, private)


def test_no_private_run_stops_on_what_it_has_seen(monkeypatch):
    set_noise(monkeypatch, 1.0)
    plan = plan_of(DifferentialPrivacy(1), IterativeTraining(PGD, tolerance=0.99))
    assert len(released_gradients(replace(plan, finished=lambda *_: True))[0]) == 20


@pytest.mark.parametrize("also", [[], [AdversarialTraining(PGD)], [IterativeTraining(PGD)]])
@pytest.mark.parametrize(
    "task",
    [
        power.PowerTask(arch="model1", cells=2, users=2, antennas=4),
        beam.BeamTask(rows="1-1", antennas_y=2, antennas_z=1, used_subcarriers=4),
    ],
    ids=["power", "beam"],
)
def test_both_tasks_take_empty_batches_and_any_order_of_defences(task, also, monkeypatch):
    set_noise(monkeypatch, 1.0)
    monkeypatch.setattr(privacy.GaussianMechanism, "sample", lambda self, count: torch.arange(0))
    run = TrainingRun(samples=20, recipe={"steps": 2}, defenses=[*also, DifferentialPrivacy(1)])
    assert train_model(task, run).info["data"]["records"] == 20


def test_a_claim_is_rounded_up_and_belongs_to_one_file(tmp_path):
    assert privacy_text({"epsilon": 7.954, "delta": 3.541e-6}) == "ε = 7.96, δ = 3.55e-06"
    assert privacy_text({"epsilon": 8.0, "delta": 1e-5}) == "ε = 8, δ = 1e-05"
    path = tmp_path / "cell.safetensors"
    save_checkpoint(
        path, mlp(40, 6), {"privacy": {"epsilon": 1}, "settings": {"spoofed_users": "0"}}
    )
    subject = open_subject("power", {}, [path] * 4)
    assert subject.info["privacy"] is None
    assert subject.task.settings.spoofed_users == ""


def test_the_papers_recipe_drops_batch_norm():
    task = beam.BeamTask(rows="1-3", antennas_y=2, antennas_z=1, used_subcarriers=4, recipe="paper")
    checkpoint = train_model(task, TrainingRun(defenses=[DifferentialPrivacy(2)]))
    assert not any(isinstance(module, nn.BatchNorm1d) for module in checkpoint.model.modules())
    assert checkpoint.info["recipe"]["optimiser"] == "sgd"
    assert checkpoint.info["privacy"]["steps"] == 15 * 3


def test_resuming_keeps_the_account_and_stores_nothing_else_about_the_data(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_SAVE_EVERY_S", 0)
    task, seen = power.PowerTask(arch="model1", cells=2, users=2, antennas=4), []

    def interrupt(label, done, total):
        seen.append(done)
        if seen == [0, 10]:
            raise KeyboardInterrupt

    def run(data_seed, name, progress=lambda *_: None):
        data = tmp_path / f"data{data_seed}.safetensors"
        power.simulate(40, data, system=task.settings.system, seed=data_seed, realisations=5)
        settings = TrainingRun(
            recipe={"steps": 30, "batch_size": 8}, defenses=[DifferentialPrivacy(2)]
        )
        train_model(with_settings(task, data=data), settings, tmp_path / name, progress=progress)
        return load_checkpoint(tmp_path / name)

    with pytest.raises(KeyboardInterrupt):
        run(1, "a.safetensors", interrupt)
    (state,) = tmp_path.glob("a.*.partial/state.safetensors")
    with safetensors.safe_open(state, "pt") as file:
        header = json.loads(file.metadata()["advmimo"])
        assert {key.partition("/")[0] for key in list(file.keys())} == {"network", "optimiser"}
    resumed = run(1, "a.safetensors", interrupt)
    assert seen == [0, 10, 10, 20, 30]
    assert header["privacy"] == resumed.info["privacy"]
    assert resumed.info["privacy"]["steps"] == 30
    assert not any("_module" in name for name in resumed.model.state_dict())
    # Other records, and nothing but the weights differs.
    assert run(2, "b.safetensors").info == resumed.info


def test_a_state_of_another_calibration_resumes_with_its_own_noise(tmp_path, monkeypatch):
    """As one that 0.1.0 wrote."""
    monkeypatch.setattr(trainer, "_SAVE_EVERY_S", 0)
    state = tmp_path / "state.safetensors"

    def ten_steps(epsilon, noise, spent, **recipe):
        monkeypatch.setattr(privacy, "calibrate", lambda *_: (noise, spent))
        plan, seen = plan_of(DifferentialPrivacy(epsilon), steps=30, **recipe), []

        def interrupt(label, done, total):
            seen.append(done)
            if len(seen) == 2:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            train(plan, state_file=state, progress=interrupt)
        with safetensors.safe_open(state, "pt") as file:
            account = json.loads(file.metadata()["advmimo"])["privacy"]
        return seen, plan.privacy.noise_multiplier, account["noise_multiplier"], account["epsilon"]

    assert ten_steps(2, 3.0, 1.998) == ([0, 10], 3.0, 3.0, 1.998)
    for other, recipe in (1.995, {}), (4, {}), (2, {"clip_norm": 1.0}), (2, {"batch_size": 51}):
        with pytest.raises(InputError, match="another privacy account"):
            ten_steps(other, 3.01, 0.995 * other, **recipe)
    assert ten_steps(2, 3.01, 1.99) == ([10, 20], 3.0, 3.0, 1.998)


def test_audit_stays_under_the_claim_until_the_noise_is_switched_off(monkeypatch):
    # The noise is secret, so the bound is random; at this ε it is about 0.4, give or take 0.15.
    honest = audit(plan_of(DifferentialPrivacy(1)))
    assert honest["epsilon_lower_bound"] < honest["epsilon"] <= 1
    set_noise(monkeypatch, 0.0)
    assert audit(plan_of(DifferentialPrivacy(1)))["epsilon_lower_bound"] > 3


def test_lower_bound_has_its_closed_form():
    """With δ = 0 and every guess right, (e^ε / (1 + e^ε))^n = 0.05."""
    right = 0.05 ** (1 / 100)
    assert epsilon_lower_bound(100, 100, 1000, 0) == pytest.approx(math.log(right / (1 - right)))
    assert epsilon_lower_bound(100, 100, 1000, 1e-4) < epsilon_lower_bound(100, 100, 1000, 0)
    assert epsilon_lower_bound(50, 100, 1000, 0) == 0


def test_membership_inference_catches_a_model_that_memorises():
    def run(steps):
        plan = plan_of(steps=steps, learning_rate=1e-2, batch_size=160)
        return audit(
            replace(plan, network=Joint(mlp(5, 128, 128, 3, activation=nn.ReLU) for _ in "ab"))
        )

    assert run(1)["membership_p_value"] > 0.01
    caught = run(400)
    assert caught["membership_auc"] > 0.9
    assert caught["membership_p_value"] < 1e-9
