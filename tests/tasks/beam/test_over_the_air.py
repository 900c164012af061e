"""A transmitter in a beam scenario: its physics, its power, and what it may know."""

import io
import json
import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from rich.console import Console
from safetensors.torch import load_file
from torch import nn

from advmimo import InputError, Joint, attacks
from advmimo.attacks.testbed import Findings
from advmimo.experiments import AttackRun, TrainingRun, cached_model, evaluate, train_model
from advmimo.experiments.attack_run import attack_model
from advmimo.experiments.named_attacks import ATTACKS, make_attack
from advmimo.io.checkpoints import save_checkpoint
from advmimo.io.rays import save_rays
from advmimo.models.origin import keep_origin, origin_of
from advmimo.report import print_evaluation
from advmimo.runtime.seeding import stream
from advmimo.tasks import beam
from advmimo.tasks.beam import air_test_set, features
from advmimo.tasks.beam.air_test_set import DRAWS
from advmimo.tasks.beam.measures import RATE
from advmimo.tasks.beam.settings import KNOWLEDGE
from advmimo.tasks.beam.transmitter import Transmitter
from advmimo.tasks.protocol import Sampling
from advmimo_cli.main import main

SMALL = {"rows": "40-50", "antennas_y": 4, "antennas_z": 2, "used_subcarriers": 16}
OPTIONS = ["--task=beam", *(f"--{key.replace('_', '-')}={value}" for key, value in SMALL.items())]
AIR = [*OPTIONS, "--threat=over_the_air"]


@cache
def air(knowledge="full", **settings):
    return beam.BeamTask(**SMALL, threat="over_the_air", knowledge=knowledge, **settings)


@pytest.fixture(autouse=True)
def _short_rehearsal(monkeypatch):
    monkeypatch.setattr(air_test_set, "REHEARSAL_USERS", 100)


@pytest.fixture(scope="module")
def trained():
    return train_model(air(), TrainingRun(recipe={"steps": 40, "batch_size": 128}))


@pytest.fixture(scope="module")
def model_option(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("air") / "model.safetensors"
    save_checkpoint(path, model=trained.model, info=trained.info, input_shape=[64])
    return f"--model={path}"


def attacked(task, model, name="pgd", eps=0.5, samples=20, **options):
    brief = {"steps": 4, "restarts": 1, "generator": torch.Generator().manual_seed(1)}
    attack = make_attack(name, eps=eps, samples=8, **brief)
    return evaluate(task, model, [(name, attack)], samples=samples, keep_inputs=True, **options)


def numpy_channel(task, rows):
    """`[user, bs, subcarrier]` at antenna 0, straight from the rays."""
    amplitude, phase, delay = (part[:, rows].double().numpy() for part in task.users.paths[:3])
    k = np.arange(task.used_subcarriers)
    angle = np.deg2rad(phase)[..., None] - 2 * np.pi * k * delay[..., None] * 0.5e9 / 1024
    return (amplitude[..., None] / 32 * np.exp(1j * angle)).sum(2).swapaxes(0, 1) / task.users.scale


def numpy_inputs(received):
    k = np.arange(count := received.shape[-1])
    delays = np.exp(2j * np.pi * np.outer(k - k.mean(), np.arange(4 * count)) / (4 * count))
    taps = received @ delays
    strongest = np.take_along_axis(taps, abs(taps).argmax(-1)[..., None], -1)
    turned = received * np.exp(-1j * np.angle(strongest))
    return np.concatenate([turned.real, turned.imag], -1).reshape(len(turned), -1)


@pytest.mark.parametrize("knowledge", ["full", "no_phase"])
def test_front_is_the_sum_of_the_rays_less_its_common_phase(trained, knowledge):
    task = air(knowledge, attacker_at="-3,-0.5")
    users, test_set = task.users, task.test_set(trained.model, Sampling(50))
    positions = users.scenario.rays.user_positions_m[users.served, :2]
    rows = torch.cdist(
        test_set.export(test_set.x)["positions_m"][:, :2].double(), positions.double()
    ).argmin(1)
    place = (positions - torch.tensor([-3, -0.5])).norm(dim=1).argmin()
    # The scenario is small enough for the receiver's noise to be drawn at once.
    noise = torch.randn(len(positions), 2, 16, 2, generator=stream(0, "receiver noise"))
    noise = torch.view_as_complex(noise)[rows].numpy() * task.pilot_noise / users.scale
    user, attacker = numpy_channel(task, rows) + noise, numpy_channel(task, place[None])
    assert np.allclose(numpy_inputs(user), test_set.x, atol=1e-5)

    generator = torch.Generator().manual_seed(0)
    u = 0.15 * torch.randn(50, 16, 2, generator=generator)
    threat = test_set.threat.drawn(test_set.x, generator)
    if knowledge == "no_phase":
        angles = threat.fixed_draw + users.common_phases[rows]
        attacker = attacker * np.exp(1j * angles.numpy())[..., None]
    w = 4 * torch.view_as_complex(u).numpy()[:, None]
    expected = numpy_inputs(user + attacker * w)
    assert abs(expected - test_set.x.numpy()).max() > 0.1
    assert np.allclose(threat.inputs(test_set.x, u), expected, atol=1e-5)


def test_gradient_is_exact_and_finite_where_nothing_is_received():
    received = torch.randn(3, 2, 8, dtype=torch.cdouble, generator=torch.Generator().manual_seed(0))
    assert torch.allclose(features.realigned(received), features.without_common_phase(received))
    assert torch.autograd.gradcheck(features.realigned, received.requires_grad_())
    silence = torch.zeros(1, 8, dtype=torch.cfloat, requires_grad=True)
    assert torch.autograd.grad(features.realigned(silence).real.sum(), silence)[0].isfinite().all()


def test_unknown_phases_are_uniform_and_independent():
    turns = air().transmitter.unknown_turns(
        torch.zeros(20_000, 1), torch.Generator().manual_seed(0)
    )
    for angles in (*turns.T, turns[:, 0] - turns[:, 1], 2 * turns[:, 0]):
        assert torch.exp(1j * angles).mean().abs() < 0.03


_SEARCHES = [name for name, kind in ATTACKS.items() if not kind.needs_threshold]


@pytest.mark.parametrize("knowledge", KNOWLEDGE)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.slow] * (n not in ("pgd", "random_sign")))
        for n in _SEARCHES
    ],
)
def test_waveform_never_passes_its_budget(trained, knowledge, name):
    done = attacked(air(knowledge), trained.model, name, samples=6)
    power = done.inputs["waveform_adv"].double().square().sum(-1).mean(-1)
    assert power.shape == (1, 6)
    assert 0.01 < power.max() <= 0.25 * (1 + 1e-6)


@pytest.mark.parametrize("knowledge", KNOWLEDGE)
def test_with_no_power_the_model_sees_its_clean_input(trained, knowledge):
    done = attacked(air(knowledge), trained.model, eps=0.0)
    assert torch.equal(done.inputs["x_adv"][0], done.inputs["x"])
    (row,) = done.rows
    for key in ("rate_ratio", "jammer_rate_ratio", "replay_rate_ratio"):
        assert row[key] == row["clean_rate_ratio"]
    assert row["eps_db"] is row["eps_dbm"] is None


def test_controls_send_noise_and_the_pilot_at_the_same_power(trained, monkeypatch):
    sent, heard = [], Transmitter.heard
    monkeypatch.setattr(Transmitter, "heard", lambda *each: sent.append(each[2]) or heard(*each))
    test_set = air("no_phase").test_set(trained.model, Sampling(50))
    test_set.measure(findings_of(test_set, [test_set.threat.variable(test_set.x)], 0.5))
    w = torch.view_as_complex(4 * torch.stack([u for u in sent if u.any()]))
    assert torch.allclose(w.abs().square().mean(-1), torch.tensor(0.25))
    noise, pilots = w.split(DRAWS)
    assert (pilots == 0.5).all()
    assert noise.mean(0).abs().square().mean() == pytest.approx(0.25 / DRAWS, rel=0.15)
    assert noise.real.pow(4).mean() / noise.real.var() ** 2 == pytest.approx(2.82, abs=0.2)


def findings_of(test_set, variables, eps):
    found = Findings.of([test_set.x] * len(variables), replace(test_set.threat, eps=eps))
    return found._replace(variables=variables)


def test_no_user_never_sees_a_test_user(trained):
    task, other = air("no_user"), replace(air("no_user"))
    users = task.users
    inputs, paths = users.inputs.clone(), type(users.paths)(*(p.clone() for p in users.paths))
    inputs[users.test], paths.azimuth_deg[:, users.test] = -3 * inputs[users.test], 10
    vars(other)["users"] = replace(users, inputs=inputs, paths=paths)
    ones, others = attacked(task, trained.model), attacked(other, trained.model, samples=7)
    assert ones.rows[0]["clean_rate"] != others.rows[0]["clean_rate"]
    waveforms = torch.cat([each.inputs["waveform_adv"][0] for each in (ones, others)])
    assert waveforms.any()
    assert (waveforms == waveforms[0]).all()


def test_no_phase_never_sees_the_phase_that_it_is_scored_on(trained, monkeypatch):
    """Neither the search nor the choice among its aims does: other scoring draws change nothing."""
    searched, heard = [], Transmitter.heard

    def watched(self, x, u, turns):
        searched.extend([turns] * u.requires_grad)
        return heard(self, x, u, turns)

    monkeypatch.setattr(Transmitter, "heard", watched)
    first = attacked(air("no_phase"), trained.model, eps=1.0, samples=60)
    scored = air("no_phase").test_set(trained.model, Sampling(60))._turns(air_test_set._SCORING)
    scored, seen = (set(map(tuple, torch.cat(each).tolist())) for each in (scored, searched))
    assert len(scored) == 60 * DRAWS
    assert scored.isdisjoint(seen)

    monkeypatch.setattr(air_test_set, "_SCORING", "other phases")
    second = attacked(air("no_phase"), trained.model, eps=1.0, samples=60)
    assert torch.equal(first.inputs["waveform_adv"], second.inputs["waveform_adv"])
    assert first.rows[0]["rate"] != second.rows[0]["rate"]


@pytest.mark.slow
def test_harm_grows_with_knowledge(trained):
    attack = [("pgd", attacks.PGD(eps=1.0, steps=10, generator=torch.Generator().manual_seed(0)))]
    rows = [evaluate(air(each), trained.model, attack, samples=100).rows[0] for each in KNOWLEDGE]
    full, no_phase, no_user = (row["rate_ratio"] for row in rows)
    assert full < no_phase < no_user < rows[0]["jammer_rate_ratio"] < rows[0]["clean_rate_ratio"]
    assert len({(row["jammer_rate_ratio"], row["replay_rate_ratio"]) for row in rows}) == 1
    assert all(row["kernel"] == "pass" and not row["stuck_rate"] for row in rows)


def test_saved_waveform_does_the_harm_that_is_reported(trained):
    done = attacked(air("no_phase"), trained.model)
    test_set = air("no_phase").test_set(trained.model, Sampling(20))
    rates = test_set.rates(done.inputs["waveform_adv"][0] / 4)
    assert torch.equal(rates, done.inputs["rate_adv"][0])
    assert float(rates.mean()) == pytest.approx(done.runs[0][RATE])


@pytest.mark.slow
def test_logits_and_a_surrogate(trained):
    networks = list(trained.model)
    sharp = Joint(nn.Sequential(each, Scaled()) for each in networks)
    (row,) = attacked(air("no_phase"), sharp, eps=1.0, samples=60).rows
    assert row["mse"] is None
    assert row["rate_ratio"] < row["jammer_rate_ratio"]
    (row,) = attacked(air("no_user"), trained.model, eps=1.0, samples=60, surrogate=sharp).rows
    assert row["rate_ratio"] < row["clean_rate_ratio"]


class Scaled(nn.Module):
    def forward(self, x):
        return (40 * x).log_softmax(-1)


def test_power_in_db_and_dbm():
    threat = air().threat_model
    # 1 W on 1,024 subcarriers, of which 16 are used.
    pilot_dbm = 10 * math.log10(1000 * 16 / 1024)
    assert threat.parse("-20dB") == pytest.approx(0.1) == threat.parse("0.1")
    assert threat.parse(f"{pilot_dbm - 20}dBm") == pytest.approx(0.1)
    physical = replace(threat, eps=air().default_eps).physical_eps()
    assert physical == {"eps_db": -10, "eps_dbm": pytest.approx(pilot_dbm - 10)}


def test_default_place_is_heard_like_the_median_user():
    users = air().users
    loudness = users.paths.amplitude.square().sum((0, 2))
    places = users.scenario.rays.user_positions_m[users.served, :2]
    (row,) = ((places - torch.tensor(air().transmitter.position_m)).norm(dim=1) < 1e-3).nonzero()
    assert (loudness < loudness[row]).double().mean() == pytest.approx(0.5, abs=0.051)


def test_command_names_the_place_and_saves_the_waveform(model_option, tmp_path, capsys):
    run = ["attack", *AIR, model_option, "--attacker-at", "-3,-0.5", "--samples=10", "--steps=2"]
    run += ["--attack=pgd", "--eps", "-10dB", "--eps", "10dBm", f"--save={tmp_path}/u.safetensors"]
    assert main([*run, "--json"]) == 0
    first, second = json.loads(capsys.readouterr().out)["rows"]
    assert (first["eps_db"], second["eps_dbm"]) == (-10, 10)
    assert (first["attacker_x_m"], first["attacker_y_m"]) == (-2.98, -0.54)
    assert load_file(tmp_path / "u.safetensors")["waveform_adv"].shape == (2, 10, 16, 2)


def test_screen_has_the_controls_for_each_budget_in_80_columns(trained):
    plan = [("random_sign", attacks.RandomSign(eps=eps)) for eps in (0.0316, 1.0)]
    done = evaluate(air(attacker_at="-3,-0.5"), trained.model, plan, samples=10)
    print_evaluation(done, Console(file=(page := io.StringIO()), width=80))
    text = page.getvalue()
    assert "(-2.98, -0.54) m, the grid point nearest to (-3, -0.5)" in text
    names = [
        line.split("  ")[0] for line in text.splitlines() if "-18.1" in line or "11.9 " in line
    ]
    assert names[:6] == ["random_sign", "jammer", "replayed pilot"] * 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("attack --knowledge=full --threat=digital", "--knowledge needs --threat over_the_air"),
        ("attack --attacker-at=1,2 --threat=digital", "--attacker-at needs --threat over_the_air"),
        ("attack --attacker-at=500,0", "(500, 0) is outside street, whose grid has x from -12"),
        *(
            (f"attack --attacker-at={each}", "like -4,10.5")
            for each in ("1", "1,2,3", "a,b", "nan,1")
        ),
        ("attack --perturbation=separate", "one waveform meets every base station"),
        ("attack --data=x.npy --data=y.npy", "arrays hold no rays"),
        ("attack --knowledge=no_user --split=all", "no training users"),
        ("attack --norm=linf", "l2"),
        ("attack --eps=5m", "choose from dB, dBm"),
        ("certify", "no bound"),
    ],
)
def test_refusals_come_before_any_training(options, cause, capsys, monkeypatch):
    monkeypatch.setattr("advmimo.experiments.training_run.train", None)
    command, *rest = options.split()
    assert main([command, *AIR, *rest]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_places_with_no_rays_are_refused():
    users = air().users
    rays, served = users.scenario.rays, users.served
    place = tuple(rays.user_positions_m[served[7], :2].tolist())
    with pytest.raises(InputError, match="no base station hears"):
        Transmitter.near(replace(users, served=served[served != served[7]]), place)
    apart = rays.user_positions_m.clone()
    apart[apart[:, 0] > 0, 0] += 50
    scenario = replace(users.scenario, rays=replace(rays, user_positions_m=apart))
    with pytest.raises(InputError, match="m from the nearest grid point"):
        Transmitter.near(replace(users, scenario=scenario), (20, 0))


def test_private_model_keeps_a_users_place_to_itself(trained):
    task, model = replace(air()), Joint(list(trained.model))
    vars(task)["users"] = replace(task.users, scenario=replace(task.users.scenario, is_fixed=False))
    keep_origin(model, origin_of(trained.model) | {"privacy": {"epsilon": 1}})
    runs = (AttackRun(attacks="fgsm", samples=5, disclose=each) for each in (False, True))
    place = [attack_model(run, task, model).rows[0]["attacker_x_m"] for run in runs]
    assert place == [None, task.transmitter.position_m[0]]


def test_default_network_does_not_depend_on_the_attacker(tmp_path, monkeypatch):
    monkeypatch.setenv("ADVMIMO_CACHE", str(tmp_path))
    for task in (beam.BeamTask(**SMALL), air("no_user", attacker_at="1,0")):
        cached_model(task, TrainingRun(recipe={"steps": 1, "batch_size": 8}))
    assert len(list(tmp_path.glob("*.safetensors"))) == 1


@pytest.mark.parametrize("knowledge", KNOWLEDGE)
def test_training_meets_the_transmitter(knowledge, tmp_path, monkeypatch):
    met, heard = [], Transmitter.heard
    monkeypatch.setattr(Transmitter, "heard", lambda *each: met.append(each[1:]) or heard(*each))
    run = ["train", *AIR, f"--knowledge={knowledge}", "--defense=adversarial", "--eps=-20dB"]
    assert main([*run, "--steps=2", "--batch-size=16", f"--out={tmp_path}/m.safetensors"]) == 0
    x, u, turns = met[-1]
    assert 0.02 < u.detach().flatten(1).norm(dim=1).max() <= 0.1 + 1e-7
    assert (u == u[0]).all() == (knowledge == "no_user")
    users = air().users
    phases = users.common_phases[torch.cdist(x.double(), users.inputs.double()).argmin(1)]
    assert torch.equal(turns, -phases) == (knowledge == "full")


def test_private_training_takes_no_users_channel_for_the_attackers(tmp_path, capsys):
    save_rays(tmp_path / "own.safetensors", beam.load_scenario("room", rows=(1, 2)).rays, 97)
    run = [
        "train",
        "--task=beam",
        "--threat=over_the_air",
        f"--scenario={tmp_path}/own.safetensors",
    ]
    run += ["--defense=adversarial", "--defense=dp", "--privacy-eps=8"]
    assert main([*run, f"--out={tmp_path}/m.safetensors"]) == 1
    assert "voids privacy" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["v2_new_york", "v3_new_york", "v4_canyon_cars_28"])
def test_deepmimo_folder(folder, reference_data):
    settings = {key: value for key, value in SMALL.items() if key != "rows"}
    task = beam.BeamTask(
        **settings, scenario=str(reference_data / "beam" / folder), threat="over_the_air"
    )
    model = train_model(task, TrainingRun(recipe={"steps": 20, "batch_size": 32})).model
    (row,) = attacked(task, model, eps=3.0, samples=None).rows
    assert row["rate_ratio"] < row["clean_rate_ratio"]
    place = row["attacker_x_m"], row["attacker_y_m"]
    assert torch.equal(
        replace(task, attacker_at=place).transmitter.channel, task.transmitter.channel
    )
