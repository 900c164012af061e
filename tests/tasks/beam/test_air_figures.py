"""The figures of a transmitter's attack, and the survey of its places."""

from dataclasses import replace

import pytest
import torch

from advmimo import attacks
from advmimo.experiments import TrainingRun, evaluate, train_model
from advmimo.results import curves
from advmimo.runtime.seeding import stream
from advmimo.tasks import beam
from advmimo.tasks.beam import survey
from advmimo.tasks.beam.reporting import REPORTING
from advmimo.tasks.protocol import Sampling
from tests.report.support import typed
from tests.tasks.beam.made_up import digital, over_the_air, results_of

SMALL = {"rows": "40-50", "antennas_y": 4, "antennas_z": 2, "used_subcarriers": 16}


def pictures(results):
    return {each.name: each for each in curves.pictures(results, REPORTING)}


def lines(picture):
    return {each.get_gid(): each.get_xydata().tolist() for each in picture.figure.axes[0].lines}


def test_each_level_of_knowledge_has_its_strongest_attack_and_no_digital_budget():
    rows = [
        over_the_air(db, share + more - db / 80, knowledge=level, attack=attack, threat="air")
        for level, share in (("full", 0.25), ("no_user", 0.5))
        for attack, more in (("fgsm", 0.125), ("pgd", 0))
        for db in (-20.0, 0.0)
    ]
    rows += [digital(eps, 0.5, threat="digital") for eps in (0.01, 0.02)]
    drawn = pictures(results_of(rows, ["threat", "knowledge", "attack"]))
    curves = lines(drawn["rate_against_power"])
    assert curves["knows pilots and phases"] == [[-20, 50], [0, 25]]
    assert curves["knows nothing of the user"] == [[-20, 75], [0, 50]]
    assert (curves["jammer"], curves["replayed pilot"][0]) == ([[-20, 85], [0, 85]], [-20, 80])
    assert len(drawn["rate_ratio"].figure.axes) == 1
    assert lines(drawn["rate_ratio"])["PGD"] == [[0.01, 50], [0.02, 50]]


def test_sweep_of_places_names_the_worst():
    shares = {(0, 0): 0.8, (4, -3): 0.3, (8, 1): 0.6, (2, 9): 0.7}
    rows = [over_the_air(-10.0, s, place=p, attacker_at=str(p)) for p, s in shares.items()]
    drawn = pictures(results_of(rows, ["attacker_at"]))
    assert "is (4, −3) m, from which it leaves 30%" in drawn["map_attacker_swept"].caption
    assert lines(drawn["map_attacker_swept"])["worst place"] == [[4, -3]]
    assert "(4, −3) m" in drawn["rate_against_power"].figure.axes[0].get_title()


def test_places_leave_no_point_further_than_they_are_apart():
    points = torch.rand(500, 2, generator=torch.Generator().manual_seed(0))
    rows = survey.spread_out(points, points[7], 30)
    assert (rows[0], len(set(rows))) == (7, 30)
    assert torch.cdist(points, points[rows]).amin(1).max() <= torch.pdist(points[rows]).min()
    assert len(survey.spread_out(points[:3].repeat(2, 1), points[0], 30)) == 3


@pytest.fixture(scope="module")
def model():
    run = TrainingRun(recipe={"steps": 40, "batch_size": 128})
    return train_model(beam.BeamTask(**SMALL), run).model


@pytest.fixture(autouse=True)
def _few_places(monkeypatch):
    monkeypatch.setattr(survey, "PLACES", 4)


def surveyed(model, knowledge):
    task = beam.BeamTask(**SMALL, threat="over_the_air", knowledge=knowledge)
    plan = [("fgsm", attacks.FGSM(eps=1.0, norm="l2"))]
    return task, evaluate(task, model, plan, samples=12, keep_inputs=True, survey_at=[1.0])


def test_survey_gives_what_an_attacker_put_at_that_place_does(model):
    task, evaluation = surveyed(model, "full")
    found, (row,) = evaluation.as_json()["maps"][0]["survey"], evaluation.rows
    assert found["places_m"][0] == [row["attacker_x_m"], row["attacker_y_m"]]
    assert found["clean_rate_ratio"] == pytest.approx(row["clean_rate_ratio"], abs=1e-3)
    assert len(set(found["rate_ratio"])) > 1
    there = replace(task, attacker_at=found["places_m"][2]).test_set(model, Sampling(12))
    aim = there.search_aims(model)[-1]
    options = {"steps": survey.STEPS, "generator": stream(0, "survey"), "threat": there.threat}
    sent = attacks.pgd(aim.model, there.x, aim.objective, eps=1.0, norm="l2", **options).variable
    share = float(there.rates(sent).mean()) / row["genie_rate"]
    assert found["rate_ratio"][2] == pytest.approx(share, abs=1e-3)


def test_stored_survey_is_drawn_unless_it_is_withheld(model):
    _, evaluation = surveyed(model, "no_user")
    stored = evaluation.as_json()
    found = stored["maps"][0]["survey"]
    marks = lines(pictures(typed(stored))["map_attacker"])
    assert marks["worst place"] == [
        min(zip(found["rate_ratio"], found["places_m"], strict=True))[1]
    ]
    assert marks["this run's place"] == found["places_m"][:1]
    assert "maps" not in replace(evaluation, withholds=True).as_json()
