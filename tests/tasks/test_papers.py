"""The papers' studies, and verdicts on made-up results whose truth is known."""

import math
import random

import pytest
import scipy.stats
import torch

from advmimo import InputError
from advmimo.experiments import AttackRun, paper_study, run_attacks
from advmimo.experiments.papers import claims_of
from advmimo.report import write_report
from advmimo.results import statistics
from advmimo.tasks import beam, power
from advmimo.tasks.power import claims as power_claims
from tests.report.support import typed
from tests.tasks.beam.made_up import over_the_air


def test_power_study_has_the_papers_settings():
    points = [p for p in paper_study("power").points if p.value("attack") != "certify"]
    points = [p for p in points if (p.value("aim"), p.value("threat")) == ("budget", "per_cell")]
    assert len(points) == 2 * 4 * (2 * 4 + 3)
    for point in points:
        spec = point.run
        assert (spec.samples, spec.steps) == (500, None)
        assert spec.step_size == ("0.01" if spec.attacks == ("pgd",) else None)
        assert {point.settings["arch"], *(spec.surrogate or spec.feasible_for)} == {
            "model1",
            "model2",
        }


def test_feasible_for_gives_both_models_the_same_drops():
    def drops(arch, other):
        run = AttackRun(
            task_settings={"arch": arch}, feasible_for=other, attacks=["fgsm"], samples=40
        )
        return run_attacks(run, keep_inputs=True).inputs["x"]

    x = drops("model1", ["model2"])
    assert torch.equal(x, drops("model2", ["model1"]))
    assert not torch.equal(x, drops("model1", []))
    assert all(
        (power.load_networks(arch)(x)[..., :5].sum(-1) <= 500).all()
        for arch in ("model1", "model2")
    )


def test_beam_study_has_the_whole_grid():
    study = paper_study("beam")
    # Six models on each scenario; then two more seeds, three privacy budgets and four sizes.
    models = {(p.settings["scenario"], p.settings.get("recipe"), p.model) for p in study.points}
    assert len(models) == 6 * 6 + 2 * 4 + 3 * 2 + 4 * 2
    air = [point for point in study.points if point.settings.get("threat") == "over_the_air"]
    assert len(study.points) - len(air) == len(models) * 3 * 6
    assert len(air) == 3 * (8 + 3)
    assert {scenario for scenario, *_ in models} == set(beam.SHIPPED)
    assert len({point.model for point in paper_study("beam", quick=True).points}) == 4


def test_deepmimo_folders_replace_their_stand_ins(tmp_path):
    with pytest.raises(InputError, match="no folder with one of these names: o1_60"):
        paper_study("beam", deepmimo=tmp_path)
    for name in ("O1_28", "I3_60", "other"):
        (tmp_path / name).mkdir()
    points = paper_study("beam", deepmimo=tmp_path).points
    scenarios = list(dict.fromkeys(point.settings["scenario"] for point in points))
    assert scenarios == [str(tmp_path / "O1_28"), *beam.SHIPPED[1:5], str(tmp_path / "I3_60")]


def test_jackknife_of_a_mean_is_students_interval():
    values = torch.randn(12).tolist()
    found = statistics.jackknife(lambda fold: statistics.mean_without(values, fold), 12)
    expected = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert found[1:] == pytest.approx(tuple(expected))


def measured(key, value, noise, generator):
    folds = [value + generator.gauss(0, noise) for _ in range(statistics.FOLDS)]
    folds = [fold - sum(folds) / len(folds) + value for fold in folds]
    half = 2 * noise / math.sqrt(len(folds))
    return {
        key: value,
        f"{key}_by_fold": folds,
        f"{key}_low": value - half,
        f"{key}_high": value + half,
    }


def made_up(paper, metrics):
    study, generator = paper_study(paper), random.Random(0)
    rows = [{key: point.value(key) for key in [*study.keys, "seed"]} for point in study.points]
    rows = [{k: v[0] if isinstance(v, list) else v for k, v in row.items()} for row in rows]
    settings = {"task": paper, "paper": paper, "title": "", "study": study.text, "keys": study.keys}
    rows = [row | metrics(row, generator) for row in rows]
    return {"format_version": 1, "settings": settings, "environment": {}, "rows": rows}


def as_the_first_paper_says(row, generator):
    eps, more = row["eps"], {}
    figures = power_claims.BLACK_BOX if row["surrogate"] else power_claims.WHITE_BOX
    if row["attack"] == "certify":
        eps = power.PowerTask().threat_model.parse(eps)
        rate, more = (
            0.9 - 0.05 * (row["precoder"] == "mr"),
            {"certified_rate": 0, "certified_rate_low": 0},
        )
    else:
        quoted = figures.get((row["arch"], row["precoder"], eps), {})
        strongest = max(quoted.get("pgd", 40), quoted.get("mi_fgsm", 0))
        share = {"pgd": 1, "mi_fgsm": 0.9, "fgsm": 0.5, "random_sign": 0.1}.get(row["attack"], 1)
        usual = strongest * share if quoted or row["arch"] == "model2" else 20 * share
        rate = quoted.get(row["attack"], usual) / 100
    more |= {"eps": eps, "eps_metres": eps * power.INPUT_UNIT_M, "success_rate_by_cell": [rate] * 4}
    more |= {"samples": 500, "sum_se": 50.0, "clean_sum_se": 50.5}
    return measured("success_rate", rate, 0.005, generator) | more


def verdicts(results):
    return {claim["claim"]: claim["verdict"] for claim in claims_of(results)}


@pytest.mark.slow
def test_first_papers_verdicts_follow_the_numbers(tmp_path):
    results = made_up("power", as_the_first_paper_says)
    failing = [claim for claim, verdict in verdicts(results).items() if verdict != "holds"]
    assert failing == ["eps = 0.2 moves a user 28 cm"]
    for row in results["rows"]:
        if row["attack"] == "certify":
            row |= measured("success_rate", 0.01, 0.005, random.Random(0))
            row["certified_rate"] = row["certified_rate_low"] = 0.9 * (row["precoder"] == "mr")
        elif row["attack"] == "pgd":
            row |= measured("success_rate", 0.3, 0.005, random.Random(0))
    changed = verdicts(results)
    assert changed["Moving users 28 cm breaks most outputs of Model 2, MR"] == "does not hold"
    assert changed["Moving users 28 cm breaks most outputs of Model 2, M-MMSE"] == "undecided"
    assert (
        changed["Model 2, MR: PGD at 0.2"]
        == changed["In some setting of Fig. 1, white-box attacks reach"]
        == "does not hold"
    )
    assert changed["Model 2, MR: random signs at 0.2"] == "holds"
    write_report(results, tmp_path)
    figures = {file.stem for file in tmp_path.glob("figures/*.pdf")}
    assert figures == {"fig1_white_box", "fig2_black_box", "distance"}
    assert set(verdicts(results | {"rows": []}).values()) == {"not run"}


def beam_where_privacy_helps(factor):
    def metrics(row, generator):
        if row["threat"]:
            return over_the_air(float(row["eps"][:-2]), 0.1) | {"recipe": "default"}
        reach = min(row["eps"], 0.05 if row["defense"] else 1) / 0.1
        harm = 0.8 * reach**0.5 * (0.7 if row["attack"] == "fgsm" else 1)
        harm /= (2 if row["defense"] else 1) * (factor if row["privacy_eps"] else 1)
        clean = 0.9 - (0.01 / row["privacy_eps"] if row["privacy_eps"] else 0)
        values = {"rate_ratio": clean - harm, "clean_rate_ratio": clean, "constant_rate_ratio": 0.4}
        values |= {"mse": 0.01 + harm, "clean_mse": 0.01}
        found = {"recipe": row["recipe"] or "default", "top1": 0.5, "effective_rate": 5.0}
        found["clean_effective_rate"] = 6.0
        found["training_records"] = 100 * float((row["training_size"] or "100%")[:-1])
        for key, value in values.items():
            found |= measured(key, value, 1e-4, generator)
        return found

    return made_up("beam", metrics)


def test_second_papers_verdicts_follow_the_numbers():
    claims = claims_of(beam_where_privacy_helps(8))
    assert {claim["verdict"] for claim in claims} == {"holds"}
    assert [claim["value"] for claim in claims[:3]] == pytest.approx([8, 8, 8])
    results = beam_where_privacy_helps(8)
    lost = [row | {"error": "no rays"} for row in results["rows"] if row["scenario"] == "room"]
    results |= {"rows": [r for r in results["rows"] if r["scenario"] != "room"], "failures": lost}
    assert list(verdicts(results).values()).count("holds") == 1
    results = beam_where_privacy_helps(0.95)
    failing = [claim["claim"] for claim in claims_of(results) if claim["verdict"] != "holds"]
    assert failing == [claim["claim"] for claim in claims[:5]]
    assert set(verdicts(results | {"rows": []}).values()) == {"not run"}


@pytest.mark.parametrize("paper", ["power", "beam"])
def test_report_of_a_paper_whose_runs_all_failed(paper, tmp_path):
    results = made_up(paper, lambda *_: {"error": "out of memory"})
    results |= {"rows": [], "failures": results["rows"][:3]}
    assert set(verdicts(results).values()) == {"not run"}
    assert "out of memory" in write_report(results, tmp_path).read_text("utf-8")
    assert not list(tmp_path.glob("figures/*"))


def test_second_papers_figures_have_labelled_axes():
    pictures = list(beam.BeamTask.reporting.figures(typed(beam_where_privacy_helps(2))))
    assert [picture.name[:4] for picture in pictures] == [
        "fig5",
        "fig6",
        "fig6",
        "fig7",
        "fig7",
        "fig8",
        "reci",
    ]
    for picture in pictures:
        assert all(axes.has_data() for axes in picture.figure.axes)
        assert "(" in picture.figure.axes[0].get_ylabel()
