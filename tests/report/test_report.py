"""Pages, figures and tables."""

import csv
import json
import shlex
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import torch

from advmimo import attacks
from advmimo.experiments import TrainingRun, evaluate, load_results, train_model
from advmimo.report import tables, write_report
from advmimo.results.curves import curves
from advmimo.tasks import beam
from tests.report.support import typed

HOSTILE = "=1+1 <script>alert(1)</script> $\\frac{ & % _x_ \\input{/etc/passwd} \"'"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)


def test_attack_report_is_whole_and_its_command_remakes_it(run, tmp_path):
    line = (
        "attack --arch model1 --eps 10m --eps 0.2 --attack pgd --samples 20 --stay-in-cell --json"
    )
    results = run(f"{line} --seed 2 --report out --save inputs.safetensors")
    assert (
        run(results["settings"]["command"].removeprefix("advmimo") + " --json")["rows"]
        == results["rows"]
    )
    page = Page(tmp_path / "out" / "report.html")
    assert len(page.links) == 5
    assert all(link.startswith("data:") for link in page.links)
    assert {results["settings"]["command"], str(torch.__version__), "Seeds", "2"} <= set(page.text)
    for name in ("success_rate", "sum_se", "user_se", "map_cells"):
        assert (tmp_path / f"out/figures/{name}.pdf").read_bytes().startswith(b"%PDF")
        assert (tmp_path / f"out/figures/{name}.png").read_bytes().startswith(b"\x89PNG")
    with (tmp_path / "out" / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [float(row["success_rate_by_cell_4"]) for row in rows] == [
        row["success_rate_by_cell"][3] for row in results["rows"]
    ]
    (drawn,) = results["maps"]
    moved = torch.tensor(drawn["positions_m_adv"]) - torch.tensor(drawn["positions_m"])
    assert moved.abs().max() == pytest.approx(29.09, abs=0.01)
    assert max(drawn["sum_power_mw"]) <= 500 < max(drawn["sum_power_mw_adv"])
    assert (
        load_results(tmp_path / "inputs.safetensors") == load_results(tmp_path / "out") == results
    )
    assert "--overwrite" in run(f"{line} --report out", status=1)


def test_certify_report_as_one_named_page(run, tmp_path):
    run("certify --arch model1 --eps 1m --eps 20m --samples 5 --time-limit 0 --report c.html")
    text = "".join(Page(tmp_path / "c.html").text)
    assert "Proven safe" in text
    assert "--time-limit 0" in text
    assert (tmp_path / "c_files" / "figures" / "map_cells.png").exists()


def test_beam_map_and_intervals(tmp_path):
    task = beam.BeamTask(rows="40-60", antennas_y=4, antennas_z=2, used_subcarriers=16)
    model = train_model(task, TrainingRun(recipe={"steps": 3, "batch_size": 32})).model
    planned = [("fgsm", 0.05, attacks.FGSM(eps=0.05))]
    results = evaluate(task, model, planned, samples=200, keep_inputs=True).as_json()
    (row,), (drawn,) = results["rows"], results["maps"]
    assert sum(drawn["rate_adv"]) / 200 == pytest.approx(row["rate"], abs=1e-3)
    for key in ("mse", "rate_ratio"):
        folds = torch.tensor(row[f"{key}_by_fold"])
        assert folds.mean() == pytest.approx(row[key])
        width = row[f"{key}_high"] - row[f"{key}_low"]
        assert width == pytest.approx(2 * 1.96 * folds.std() / 20**0.5, rel=0.5)
    write_report(results, tmp_path)
    assert (tmp_path / "figures" / "map_users.png").exists()


def test_typed_names_stay_text(run, tmp_path):
    rows = [
        {"model": name, "attack": "pgd", "eps": eps, "success_rate": 0.5}
        for name in (HOSTILE, "_hidden", "[x]")
        for eps in (0.1, 0.2)
    ]
    settings = {"title": HOSTILE, "study": HOSTILE, "command": HOSTILE, "keys": ["model"]}
    results = {"format_version": 1, "settings": settings, "environment": {"torch": HOSTILE}}
    results |= {"rows": rows, "failures": [{"scenario": HOSTILE, "error": HOSTILE}]}
    (tmp_path / "my results.json").write_text(json.dumps(results), "utf-16")
    run(f"report {shlex.quote('my results.json')}")
    out = tmp_path / "my results.report"
    page = Page(out / "report.html")
    assert "script" not in page.tags
    assert page.text.count(HOSTILE) == 7
    with (out / "results.csv").open() as file:
        assert next(csv.DictReader(file))["model"] == f"'{HOSTILE}"
    latex = (out / "results.tex").read_text()
    assert r"\$\textbackslash{}frac\{ \& \% \_x\_ \textbackslash{}input\{" in latex
    assert "\n{[x]} &" in latex


def test_report_replaces_only_its_own_files(run, tmp_path):
    results = {"format_version": 1, "settings": {}, "environment": {}}
    rows = [{"attack": "pgd", "eps": 0.1, "success_rate": 0.5}]
    (tmp_path / "results.json").write_text(json.dumps(results | {"rows": rows}))
    (tmp_path / "results.tex").write_text("mine")
    assert "results.tex exists" in run("report .", status=1)
    (tmp_path / "results.tex").unlink()
    run("report .")
    (tmp_path / "figures" / "mine.pdf").touch()
    assert len(list(tmp_path.glob("figures/*"))) == 3
    (tmp_path / "results.json").write_text(json.dumps(results | {"rows": []}))
    run("report .")
    assert [file.name for file in tmp_path.glob("figures/*")] == ["mine.pdf"]


def test_one_budget_shows_both_sides_and_l2_has_its_own_unit():
    row = {"eps": 0.1, "eps_metres": 14.5, "success_rate": 0.2}
    rows = [row | {"attack": "pgd"}, row | {"attack": "certify", "certified_rate": 0.3}]
    settings = {"task": "power", "norm": "l2"}
    (picture,) = curves(typed({"settings": settings, "environment": {}, "rows": rows}))
    (axes,) = picture.figure.axes
    assert [bar.get_height() for bar in axes.patches] == pytest.approx([20, 20, 70])
    assert axes.get_xlabel() == "eps = 14.5 (m, L2 norm)"


@pytest.mark.slow
def test_an_attack_with_no_report_loads_no_matplotlib():
    code = (
        "import sys; from advmimo_cli.main import main; from advmimo.tasks.beam import BeamTask; "
        "assert not main('attack --arch model1 --attack fgsm --samples 2'.split()); "
        "assert 'matplotlib' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_negative_numbers_stay_numbers_in_csv():
    table = tables.full_table([{"db": -3.5, "typed": "-3dB"}])
    assert tables.as_csv(table).splitlines()[1] == '-3.5,"\'-3dB"'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b", "not a valid file of results"),
        ('{"format_version": 9}', "upgrade advmimo"),
        ('{"format_version": 1, "settings": {}, "environment": {}}', "'rows' is missing"),
        ('{"format_version": 1, "settings": {}, "environment": {}, "rows": [1]}', "an object"),
    ],
)
def test_other_file_is_named(run, tmp_path, content, message):
    (tmp_path / "r.json").write_text(content)
    assert message in run("report r.json", status=1)
    assert not (tmp_path / "r.report").exists()
