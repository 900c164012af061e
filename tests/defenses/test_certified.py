"""Certified training: more is proven afterwards, under each objective and threat that it takes."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

from advmimo import InputError, attacks, certify, defenses
from advmimo.defenses.adversary import Prepared
from advmimo.defenses.certified_inputs import Reach
from advmimo.defenses.settings import DefenseSettings
from advmimo.experiments import TrainingRun, make_defenses, plan_for, train_model
from advmimo.io import load_checkpoint
from advmimo.models.joint import Separate
from advmimo.objectives import ChoiceCost, Margin, SquaredError, SumAbove
from advmimo.tasks import SimpleTask, power
from advmimo.tasks.beam.bounded_loss import bounded_loss as beam_loss
from advmimo.threats import Threat, Through
from advmimo.training import Plan, Recipe, Records, train, trainer
from advmimo.training.enclosure import Enclosure, OutputBounds
from tests.support import linear, seeded

Certified = defenses.CertifiedTraining


def network(outputs, *after):
    torch.manual_seed(1)
    layers = nn.Linear(6, 24), nn.ReLU(), nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, outputs)
    return nn.Sequential(*layers, *after)


def fragile_records(count, seed=0):
    """Feature 0 nearly always tells the class. The others always do, by less than the budget."""
    generator = seeded(seed)
    labels = torch.randint(2, (count,), generator=generator)
    x = (2.0 * labels[:, None] - 1) * torch.tensor([1, *[0.2] * 5])
    x += torch.randn(count, 6, generator=generator) * torch.tensor([0.5, *[0.01] * 5])
    return Records(x, labels)


def classifying(model=None, steps=60, **options):
    def loss(outputs, labels):
        logits = outputs.log() if isinstance(model[-1], nn.Softmax) else outputs
        return nn.functional.cross_entropy(logits, labels, reduction="none")

    model = model or network(2)
    recipe = Recipe(steps=steps, batch_size=32, learning_rate=3e-2)
    options = {"loss": loss, "objective": Margin} | options
    return Plan(network=model, records=fragile_records(300), recipe=recipe, **options)


def proven(model, **threat):
    x, labels = fragile_records(100, seed=1)
    bound = certify.upper_bound(model, x, Margin(labels), time_limit_s=0, **threat)
    return float((bound <= 0).float().mean())


@pytest.mark.parametrize(
    ("bound", "after", "threat"),
    [
        ("zonotope", [], Threat(eps=0.4)),
        ("interval", [nn.Softmax(1)], Threat(eps=0.4)),
    ],
)
def test_a_classifier_gives_up_the_features_that_no_proof_can_use(bound, after, threat):
    plan = classifying(network(2, *after))
    certified = train(Certified(threat=threat, bound=bound, weight=3).apply(plan))
    assert proven(certified, threat=threat) > 0.65
    assert proven(train(classifying()), threat=threat) < 0.5


def noting(noted):
    def loss(bounds, targets):
        noted.append((bounds, targets))
        return bounds.centre.flatten(1).sum(1)

    return loss


def test_the_budget_grows_and_a_threats_data_follows_the_batch():
    numbers, noted = torch.arange(1.0, 41), []
    threat = Through(lambda x, u, gain: x + gain[:, None] * u, 1, numbers)
    plan = Plan(
        network=linear([[1.0]]),
        records=Records(numbers[:, None], numbers[:, None]),
        recipe=Recipe(steps=8, batch_size=5, learning_rate=1e-9),
        bounded_loss=noting(noted),
    )
    train(Certified(eps=0.5, threat=threat, rows=3).apply(plan))
    shares = torch.stack([(each.ends()[1] / own - 1)[:, 0] / 0.5 for each, own in noted[1:]])
    wanted = torch.tensor([5 / 32, 1 / 2, 27 / 32, 1, 1, 1, 1, 1])[:, None].expand(-1, 3)
    torch.testing.assert_close(shares, wanted, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("objective", "worst"),
    [
        (SquaredError, [0.5, 3.0]),
        (lambda targets: SumAbove(9.0), [1.25, 2.25]),
        (lambda targets: SumAbove(9.0, 1), [1.0, 3.0]),
        (lambda targets: ChoiceCost([0.0, 1.0]), [1.0, 3.5]),
    ],
)
def test_the_attacked_loss_gets_the_worst_outputs(objective, worst):
    noted = []
    plan = Plan(
        network=linear([[1.0, 0], [-2, 4]]),
        records=Records(torch.ones(1, 2), torch.tensor([[5.0, 0.0]])),
        recipe=Recipe(steps=1),
        objective=objective,
        attacked_loss=lambda outputs, targets: noted.append(outputs) or outputs.sum(1),
    )
    Certified(eps=[0.5, 0]).apply(plan)
    torch.testing.assert_close(noted[0], torch.tensor([worst]))


@pytest.mark.parametrize("bound", ["zonotope", "interval"])
@pytest.mark.parametrize(
    ("threat", "ends"),
    [
        (Threat(), (0, 14)),
        (Threat(norm="l2"), (2, 12)),
        (Threat(bounds=(None, 1.5)), (0, 10.5)),
        (Threat(free=[True, False], norm="l2"), (4, 10)),
    ],
)
def test_the_bound_keeps_to_the_threats_limits(bound, threat, ends):
    noted, records = [], Records(torch.ones(1, 2), torch.zeros(1, 1))
    plan = Plan(network=linear([[3.0, 4]]), records=records, recipe=Recipe(steps=1))
    Certified(1.0, threat=threat, bound=bound).apply(replace(plan, bounded_loss=noting(noted)))
    assert [end.item() for end in noted[0][0].ends()] == pytest.approx(ends, abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "side_by_side"),
    [
        ({}, False),
        ({}, True),
        ({"threat": "offset"}, False),
        ({"threat": "shared", "spoofed_users": "1"}, True),
        ({"central": True}, False),
        ({"aim": "sum_se"}, False),
        ({"inputs": "fading", "misreported": "positions", "spoofed_users": "0"}, False),
    ],
)
def test_each_power_attacker_stays_within_the_bounded_inputs(settings, side_by_side):
    task = power.PowerTask(arch="model1", cells=4, users=2, antennas=4, **settings)
    made = make_defenses(task, DefenseSettings(defense=["certified"], eps="20m"))
    own = [lambda: nn.Sequential(nn.Linear(16, 8), nn.ELU(), nn.Linear(8, 2))] * 4 * side_by_side
    run = TrainingRun(samples=4, recipe={"steps": 1, "batch_size": 4}, model_class=own)
    plan, _ = plan_for(task, replace(run, defenses=made))
    assert isinstance(plan.network, Separate) == side_by_side
    batch, rows = plan.augment(plan.records, seeded()), torch.arange(4)
    adversary = Prepared([attacks.FGSM(eps=made[0].eps)])(plan, rows, batch.inputs)
    if adversary.attacker.augment:
        adversary, batch = adversary.augmented(plan.records, seeded())
    seen = adversary.inputs(plan.network, batch, plan.objective, seeded())[:, 0]
    enclosures = Reach(adversary, plan.network, batch).enclosures(1, zonotope=True)
    for each, own in zip(enclosures, seen.unbind(1) if side_by_side else [seen], strict=True):
        low, high = each.ends()
        assert (own >= low - 1e-5).all()
        assert (own <= high + 1e-5).all()
        assert (high - low).amin() < 1e-3 if "spoofed_users" in settings else (high > low).all()
    train(plan)


def test_a_beam_that_could_be_chosen_costs_by_the_gain_that_it_loses():
    def loss(radius, targets):
        centre = torch.tensor([[1.0, 0, 0]], requires_grad=True)
        bounds = OutputBounds([Enclosure(centre, radius=torch.tensor([radius]))], is_stacked=True)
        (value := beam_loss(bounds, torch.tensor([[targets]]))).sum().backward()
        assert centre.grad.isfinite().all()
        return value.item()

    gains = [1, 0.9, 0.1]
    assert loss([0, 0, 1.0], gains) > 5 * loss([0, 1.0, 0], gains) > 100 * loss([0, 0, 0.0], gains)
    assert loss([1.0, 1, 1], [0.0, 0, 0]) == 0


@dataclass(frozen=True, kw_only=True)
class Halving(SimpleTask):
    name = "halving"

    def draw(self, count, generator):
        x = torch.randn(count, 6, generator=generator)
        return Records(x, x[:, :1] / 2)

    def new_network(self, generator, private):
        return network(1)

    def training_objective(self, targets):
        return SquaredError(targets)


def test_a_resumed_run_ends_alike_and_its_checkpoint_names_the_defence(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_SAVE_EVERY_S", 0)
    settings = DefenseSettings(defense=["adversarial", "certified"], eps=0.2, bound_weight=2)
    made, out, seen = make_defenses(Halving(), settings), tmp_path / "model.safetensors", []
    run = TrainingRun(samples=50, recipe={"steps": 24, "batch_size": 8}, defenses=made)

    def interrupt(label, done, total):
        seen.append(done)
        if seen == [0, 10]:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_model(Halving(), run, out, progress=interrupt)
    resumed = train_model(Halving(), run, out, progress=interrupt).model
    assert seen == [0, 10, 10, 20, 24]
    unbroken = train_model(Halving(), run).model
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    recorded = load_checkpoint(out).info["defenses"][1]
    assert recorded.startswith("CertifiedTraining(eps=0.2, norm='linf'")
    assert "weight=2" in recorded


def noise(x, generator):
    return torch.randn(x.shape, generator=generator)


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ([nn.LayerNorm(2)], {}, "layer_norm layer; --defense smoothing"),
        ([], {"threat": Through(lambda x, u, _: x + u * u, 6)}, "affine"),
        ([], {"threat": Through(lambda x, u, _: u, 2)}, r"inputs of shape \[2\]"),
        ([], {"threat": Through(lambda x, u, _, noise: x + u + noise, 6, draw=noise)}, "chance"),
        ([], {"bound": "crown"}, "zonotope"),
        ([], {"ramp": 2}, "ramp"),
        ([], {"weight": 0}, "weight"),
    ],
)
def test_what_has_no_bound_is_refused_before_any_step(model, options, cause):
    with pytest.raises(InputError, match=cause):
        Certified(eps=0.1, **options).apply(classifying(network(2, *model)))


def test_an_objective_of_ones_own_needs_a_loss():
    with pytest.raises(InputError, match="bounded_loss"):
        Certified(eps=0.1).apply(classifying(objective=lambda labels: torch.sum))


def test_privacy_is_refused_in_either_order():
    private, certified = defenses.DifferentialPrivacy(8), Certified(eps=0.1)
    for first, second in (private, certified), (certified, private):
        with pytest.raises(InputError, match="certified training adds a gradient"):
            train(second.apply(first.apply(classifying())))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"defense": ["certified", "dp"], "privacy_eps": 8}, "does not clip"),
        ({"defense": ["certified", "denoiser"]}, "without its denoiser"),
        ({"defense": ["certified"], "attack_steps": 3}, "--attack-steps needs"),
        ({"defense": ["adversarial"], "bound": "interval"}, "--bound needs --defense certified"),
    ],
)
def test_options_that_do_not_go_together(options, cause):
    with pytest.raises(InputError, match=cause):
        DefenseSettings(**options)
