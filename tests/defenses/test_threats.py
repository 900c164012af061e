"""Training against a threat: its arrays follow the records, and a checkpoint tells it apart."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

from advmimo import InputError, attacks, defenses
from advmimo.defenses import private_attacks
from advmimo.defenses.audit import audit
from advmimo.defenses.description import describe
from advmimo.defenses.settings import DefenseSettings
from advmimo.experiments import TrainingRun, cached_model, make_defenses, plan_for, train_model
from advmimo.objectives import SumAbove
from advmimo.settings import setting
from advmimo.tasks import SimpleTask, power
from advmimo.threats import Baseband, KnownChannel, Rayleigh, Threat, Through
from advmimo.training import Attacker, Encounter, Plan, Recipe, Records, Step, train, trainer
from tests.support import linear, mlp, seeded

N = 40
NUMBERS = torch.arange(1.0, N + 1)
PRIVATE = defenses.DifferentialPrivacy(8)


def upward(targets):
    return SumAbove(1e9)


def front(x, u, gain):
    return x + torch.cat([0 * u, gain[:, None] * u], 1)


def marked(**options):
    """Feature 0 is a record's number, which is also its gain; the attacker moves feature 1."""
    network = linear([[0.0, 1.0]])
    inputs = torch.stack([NUMBERS, 0 * NUMBERS], 1)
    recipe = Recipe(steps=3, batch_size=8, learning_rate=1e-6)
    records = Records(inputs, torch.zeros(N, 1))
    return Plan(network=network, records=records, recipe=recipe, objective=upward, **options)


def seen_in_training(plan, *defences):
    for each in defences:
        plan = each.apply(plan)
    seen = []
    if plan.privacy is None:
        step = plan.gradient
        train(replace(plan, gradient=lambda own, views: seen.append(views) or step(own, views)))
    else:
        plan.privacy.start(plan)
        rows = torch.tensor([7, 3, 30])
        seen.append(plan.privacy.views(plan, plan.records.select(rows), Step(0, rows, seeded())))
    return torch.cat([each.inputs for each in seen])


class Subclassed(Through):
    """Privacy gives it one record at a time."""


@pytest.mark.parametrize("kind", [defenses.AdversarialTraining, defenses.IterativeTraining])
@pytest.mark.parametrize(
    ("threat", "first"), [(Through, []), (Through, [PRIVATE]), (Subclassed, [PRIVATE])]
)
def test_data_follows_the_batch(kind, threat, first):
    def mirrored(batch, generator):
        return batch._replace(inputs=-batch.inputs)

    attack = attacks.FGSM(eps=0.5, threat=threat(front, 1, NUMBERS.numpy()))
    seen = seen_in_training(marked(augment=mirrored), *first, kind(attack))
    assert torch.equal(seen[:, 1, 1], -0.5 * seen[:, 1, 0])
    assert not seen[:, 0, 1].any()


@pytest.mark.parametrize("kind", [defenses.AdversarialTraining, defenses.IterativeTraining])
def test_data_follows_the_records_that_an_audit_keeps(kind):
    numbers, met = torch.arange(60.0), []

    def noting(x, u, own):
        met.append(torch.equal(x[:, 0], own))
        return x + u

    plan = replace(marked(), records=Records(numbers[:, None].repeat(1, 2), numbers[:, None]))
    audit(kind(attacks.FGSM(eps=0.5, threat=Through(noting, 2, numbers))).apply(plan))
    assert set(met) == {True}


def test_data_follows_past_held_out_records_and_into_a_denoiser():
    attack = attacks.FGSM(eps=0.5, threat=Through(front, 1, NUMBERS))
    both = defenses.AdversarialTraining(attack), defenses.IterativeTraining(attack)
    seen = seen_in_training(marked(), *both)
    assert torch.equal(seen[:, 1:, 1], 0.5 * seen[:, 1:, 0])
    seen = seen_in_training(marked(), defenses.Denoiser(linear([[0.0, 1.0]]), attack))
    seen = seen.view(3, 8, 2)
    assert torch.equal(seen[:, :4, 1], 0.5 * seen[:, :4, 0])
    assert not seen[:, 4:, 1].any()


@pytest.mark.parametrize("first", [[], [PRIVATE]])
def test_a_tasks_attacker_augments_its_own_data_and_sets_the_aim(first):
    def augment(batch, data, generator):
        return batch._replace(inputs=2 * batch.inputs), (torch.ones_like(data[0]), 2 * data[0])

    def meet(network, batch, data):
        def sent(x_adv):
            return x_adv * torch.stack(data, 1)

        return Encounter(network, batch.inputs, lambda outputs: -outputs[:, 0], sent)

    attacker = Attacker(threat=Threat(free=[0, 1]), data=(NUMBERS,), augment=augment, meet=meet)
    defence = defenses.AdversarialTraining(attacks.FGSM(eps=0.5))
    seen = seen_in_training(marked(attacker=lambda: attacker), *first, defence)
    assert torch.equal(seen[:, 1], seen[:, 0, :1] * torch.tensor([2, -1]))


def test_under_privacy_a_front_never_meets_two_records(monkeypatch):
    monkeypatch.setattr(private_attacks, "in_turn", None)  # It takes the quick way, by vmap.

    def mixing(x, u, gain):
        return front(x, u, gain.mean().expand(len(x)))

    attack = attacks.FGSM(eps=1, threat=Through(mixing, 1, NUMBERS))
    seen = seen_in_training(marked(), PRIVATE, defenses.AdversarialTraining(attack))
    assert seen[:, 1, 1].tolist() == [8, 4, 31]
    attack = attacks.FGSM(eps=1, threat=Through(lambda x, u, _: x + u * x.mean(), 2))
    with pytest.raises(InputError, match="the training attack mixes the records"):
        seen_in_training(marked(), PRIVATE, defenses.AdversarialTraining(attack))


@pytest.mark.parametrize("first", [[], [PRIVATE]])
def test_a_random_threat_is_trained_on_at_a_new_draw(first):
    def draw(x, generator):
        return 1 + torch.rand(len(x), generator=generator)

    threat = Through(lambda x, u, _, gain: front(x, u, gain), 1, draw=draw)
    defence = defenses.AdversarialTraining(attacks.FGSM(eps=1, threat=threat))
    moves = seen_in_training(marked(), *first, defence)[:, 1, 1]
    assert ((moves >= 1) & (moves < 2)).all()
    assert len(moves.unique()) == len(moves)


def test_one_perturbation_for_the_batch_is_refused_under_privacy():
    plan = marked(attacker=lambda: Attacker(threat=Through(front, 1, NUMBERS), one_for_all=True))
    plan = replace(plan, objective=lambda targets: lambda outputs: outputs[:, 0].sin())
    defence = defenses.AdversarialTraining(attacks.PGD(eps=0.5, steps=10))
    seen = seen_in_training(plan, defence)[:, 1]
    moves = (seen[:, 1] / seen[:, 0]).view(3, 8)
    assert moves.abs().min() > 0
    assert moves.std(1).max() < 1e-6
    with pytest.raises(InputError, match="one perturbation to a whole batch"):
        seen_in_training(plan, PRIVATE, defence)


@pytest.mark.parametrize(
    ("threat", "message"),
    [
        (Through(front, 1, NUMBERS[:8]), "a row for each of x's 40"),
        (Through(lambda x, u, _: (x + u)[:, None], 2), "trains on records of shape"),
    ],
)
def test_a_threat_that_does_not_fit_is_named(threat, message):
    with pytest.raises(InputError, match=message):
        seen_in_training(marked(), defenses.AdversarialTraining(attacks.FGSM(eps=1, threat=threat)))


@dataclass(frozen=True, kw_only=True)
class Receiver(SimpleTask):
    name = "receiver"
    fading: bool = setting(False, "The attacker's channel fades.", threat=True)

    def draw(self, count, generator):
        x = torch.randn(count, 2, 4, generator=generator)
        return Records(x, x[:, 0, :1])

    def new_network(self, generator, private):
        return nn.Sequential(nn.Flatten(), mlp(8, 4, 1))

    def training_objective(self, targets):
        return SumAbove(1e9)

    @property
    def threat_model(self):
        return Baseband(Rayleigh() if self.fading else ())


def short_run(*defences):
    return TrainingRun(samples=N, recipe={"steps": 20, "batch_size": 8}, defenses=defences)


def test_a_tasks_threat_gives_the_norm_and_the_unit():
    settings = DefenseSettings(defense=["adversarial"], eps="-20dB")
    plan, _ = plan_for(Receiver(), short_run(*make_defenses(Receiver(), settings)))
    clean, attacked = seen_in_training(plan).flatten(2).unbind(1)
    ratios = (attacked - clean).norm(dim=1) / clean.norm(dim=1)
    assert ratios.max() < 0.10001
    assert ratios.mean() > 0.09


@pytest.mark.slow
@pytest.mark.parametrize("threat", ["shared", "offset", "per_cell"])
def test_private_training_gives_the_power_attackers_whole_batches(threat, monkeypatch):
    monkeypatch.setattr(private_attacks, "in_turn", None)
    drops = str(power.shipped.FOLDER / "test_drops.safetensors")
    task = power.PowerTask(arch="model1", data=[drops], aim="sum_se", threat=threat)
    run = short_run(PRIVATE, defenses.AdversarialTraining(attacks.FGSM(eps=0.2)))
    info = train_model(task, replace(run, recipe={"steps": 1, "batch_size": 8})).info
    assert info["trained_against"] == {"aim": "sum_se", "threat": threat}


def test_resuming_under_a_random_threat_is_exact(tmp_path, monkeypatch):
    def interrupt(label, done, total):
        if done == 10:
            raise KeyboardInterrupt

    monkeypatch.setattr(trainer, "_SAVE_EVERY_S", -1)
    task, out = Receiver(fading=True), tmp_path / "m.safetensors"
    run, starts = short_run(defenses.AdversarialTraining(attacks.FGSM(eps=0.3))), []
    with pytest.raises(KeyboardInterrupt):
        train_model(task, run, out, progress=interrupt)
    resumed = train_model(task, run, out, progress=lambda label, done, total: starts.append(done))
    whole = train_model(task, run)
    assert starts[0] == 10
    assert resumed.info["trained_against"] == {"fading": True}
    assert all(map(torch.equal, resumed.model.parameters(), whole.model.parameters()))


@pytest.mark.slow
def test_the_cache_tells_threats_apart_that_read_the_same():
    def against(threat):
        return defenses.AdversarialTraining(attacks.FGSM(eps=0.3, threat=threat))

    @dataclass(frozen=True, kw_only=True)
    class Plain(Receiver):
        threat_model = Threat()

    def weights(threat):
        return next(cached_model(Plain(), short_run(against(threat))).model.parameters())

    for one, other in (
        [Baseband(KnownChannel(gains=gain * NUMBERS)) for gain in (1, 0.1)],
        [Through(lambda x, u, _: x + u, (2, 4)), Through(lambda x, u, _: x + 2 * u, (2, 4))],
    ):
        assert describe(against(one)) == describe(against(other))
        assert not torch.equal(weights(one), weights(other))


def test_a_checkpoint_names_no_address_and_no_number_of_a_record():
    threat = Through(front, 1, NUMBERS.tolist(), draw=lambda x, generator: x, free=NUMBERS[:, None])
    attack = attacks.FGSM(eps=0.5, threat=threat, generator=seeded())
    assert describe(attack) == (
        "FGSM(eps=0.5, bounds=None, norm='linf', threat=Through(free=<array>, front=front, "
        "size=(1,), data=<array>, draw=<lambda>), generator=<torch._C.Generator object>, "
        "backend='auto')"
    )
    plain = defenses.IterativeTraining([attacks.PGD(eps=0.1, bounds=(0, 1))])
    assert describe(plain) == repr(plain)
