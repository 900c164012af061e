"""A task from outside the package gets its own columns, curves and figure."""

import csv
import json
import sys
from pathlib import Path

import pytest

from advmimo import InputError
from advmimo.experiments import AttackRun, load_results, run_attacks
from advmimo.report import print_evaluation, write_report
from advmimo.results import Metric, Reporting, drawing
from advmimo.results.reporting import DEFAULT_REPORTING
from advmimo.results.stored import Kind
from tests.report import outside_task
from tests.report.support import typed

TASK = "tests.report.outside_task:Offset"
HEADINGS = ("Right sign (% of bursts)", "Offset error (Hz)")


@pytest.fixture(autouse=True)
def _quick_figures(monkeypatch):
    monkeypatch.setattr(drawing, "rendered", lambda figure, kind: kind.encode())


def attacked():
    return run_attacks(AttackRun(task=TASK, attacks="fgsm", eps=[0.1, 0.5], samples=40))


def check_report(folder, figures):
    rows = load_results(folder)["rows"]
    page, latex = ((folder / name).read_text("utf-8") for name in ("report.html", "results.tex"))
    assert all(heading in page for heading in HEADINGS)
    assert r"\shortstack{Right sign\\(\% of bursts)}" in latex
    for row in rows:
        value, low, high = (100 * row[f"top1{end}"] for end in ("", "_low", "_high"))
        cell = f"{value:.1f} ({low:.1f} to {high:.1f})"
        assert cell in page
        assert cell in latex
        assert f">{1000 * row['mse']:.0f}<" in page
    with (folder / "results.csv").open() as file:
        assert [float(line["top1"]) for line in csv.DictReader(file)] == [r["top1"] for r in rows]
    assert {file.stem for file in folder.glob("figures/*.png")} == figures
    assert ("if given --task" in page) == ("trade_off" not in figures)


def test_attack_and_the_report_of_its_file(run, tmp_path):
    screen = run(f"attack --task {TASK} --attack fgsm --eps 0.1 --eps 0.5 --samples 40 --report r")
    results = load_results(tmp_path / "r")
    assert (results["settings"]["samples"], results["settings"]["setting.samples"]) == (40, 4)
    row, lines = results["rows"][0], [line.split() for line in screen.splitlines()]
    assert "right sign  offset error" in screen
    assert ["fgsm", "0.1", f"{100 * row['top1']:.1f}"] in [line[:3] for line in lines]
    assert ["no", "attack", f"{100 * row['clean_top1']:.1f}"] in [line[:3] for line in lines]
    check_report(tmp_path / "r", {"top1", "value", "trade_off"})
    run(f"report r/results.json --out with --task {TASK}")
    check_report(tmp_path / "with", {"top1", "value", "trade_off"})
    assert "of the task offset, not power" in run("report r --task power", status=1)


def test_sweep_and_its_report_without_the_tasks_code(run, tmp_path, monkeypatch):
    study = f'task = "{TASK}"\n"setting.samples" = [2, 3]\nsamples = 40\nattack = "fgsm"\n'
    (tmp_path / "study.toml").write_text(f"{study}eps = [0.1, 0.5]")
    assert HEADINGS[0] in run("sweep study.toml --out s --workers 1")
    check_report(tmp_path / "s", {"top1", "value", "trade_off"})
    results = typed(load_results(tmp_path / "s"))
    assert results.axes == ["setting.samples", "attack", "eps"]
    monkeypatch.setitem(sys.modules, outside_task.__name__, None)
    run("report s --out again")
    check_report(tmp_path / "again", {"top1", "value"})


def test_only_a_file_has_its_kind_inferred(run, tmp_path, monkeypatch):
    monkeypatch.delattr(Kind, "stored_in")
    (tmp_path / "study.toml").write_text(f'task = "{TASK}"\nsamples = 8\neps = 0.1')
    for command, title in (
        (f"attack --task {TASK} --eps 0.1 --samples 8 --report", "White-box attacks on"),
        (f"certify --task {TASK} --eps 0.1 --samples 8 --report", "Certificates for"),
        ("sweep study.toml --workers 1 --out", "study"),
    ):
        name = command.split()[0]
        assert title in run(f"{command} {name}")
        assert f"<h1>{title}" in (tmp_path / name / "report.html").read_text("utf-8")


def test_a_file_never_has_its_task_imported(run, tmp_path):
    (tmp_path / "loud.py").write_text("open('imported', 'w').close()")
    results = attacked().as_json()
    results["settings"]["task"] = "loud:Task"
    for stored in (results, {key: results[key] for key in results.keys() - {"schema"}}):
        Path("r.json").write_text(json.dumps(stored))
        run("report r.json --overwrite")
    assert not Path("imported").exists()


def test_the_schema_is_stored_whole_and_only_where_it_is_needed(monkeypatch, capsys, tmp_path):
    results = json.loads(json.dumps(attacked().as_json()))
    assert results["format_version"] == 2
    declared = outside_task.Offset.reporting.metrics
    assert list(map(vars, typed(results).schema.metrics)) == list(map(vars, declared))

    monkeypatch.setattr(outside_task.Offset, "reporting", DEFAULT_REPORTING)
    evaluation = attacked()
    results = evaluation.as_json()
    assert (results["format_version"], "schema" in results) == (1, False)
    print_evaluation(evaluation)
    assert "value top1 mse" in " ".join(capsys.readouterr().out.split())
    page = write_report(results, tmp_path).read_text("utf-8")
    assert f">{evaluation.rows[0]['top1']:.4g}<" in page
    assert [file.stem for file in tmp_path.glob("figures/*.png")] == ["value"]


@pytest.mark.parametrize("change", [{"key": "../up"}, {"digits": 10**9}, {"scale": "large"}])
def test_a_bad_schema_is_refused(run, change):
    results = attacked().as_json()
    results["schema"]["metrics"][0] |= change
    Path("r.json").write_text(json.dumps(results))
    assert "not results as advmimo writes them" in run("report r.json", status=1)
    assert not Path("r.report").exists()


def test_a_metric_cannot_take_the_key_of_the_run():
    with pytest.raises(InputError, match="key cannot be 'eps'"):
        Reporting(metrics=[Metric("eps")])
