"""Studies: reading them, and running them once, resumably."""

import pickle
import shutil
from pathlib import Path

import filelock
import pytest
import torch

from advmimo import InputError
from advmimo.experiments import (
    AttackRun,
    attack_run,
    load_results,
    load_study,
    parse_study,
    run_attacks,
)
from advmimo.experiments import run_sweep as run_anywhere
from advmimo.experiments.sweeps import jobs
from advmimo.experiments.sweeps.sources import Sources
from advmimo.io import load_checkpoint, save_checkpoint
from advmimo.tasks import beam, power
from tests.support import SMALL_BEAM_STUDY, without_timing

POWER = 'task = "power"\narch = "model1"\nsamples = 20\n'


def run_sweep(text, out, folder=".", **options):
    return run_anywhere(parse_study(text, folder), out, workers=1, **options)


@pytest.fixture
def calls(monkeypatch):
    """The jobs that ran."""
    seen = []
    for kind in (jobs.TrainingJob, jobs.AttackJob):
        monkeypatch.setattr(
            kind, "__call__", lambda job, call=kind.__call__: seen.append(job) or call(job)
        )
    return seen


def trainings(calls):
    return sum(isinstance(job, jobs.TrainingJob) for job in calls)


def test_grids_cross_their_lists_and_merge_what_is_the_same():
    study = parse_study(
        """
        task = "beam"
        attack = ["fgsm", "PGD"]
        steps = [5, 10]
        [[grid]]
        defense = ["none", "iterative"]
        rounds = 2
        privacy_eps = ["none", 8]
        [[grid]]
        training_size = ["all", "100%", 100]
        """
    )
    attacks = {(*point.run.attacks, point.run.steps) for point in study.points}
    assert attacks == {("fgsm", None), ("pgd", 5), ("pgd", 10)}
    models = {
        (tuple(p.model.defenses.names), p.model.defenses.rounds, p.model.count)
        for p in study.points
    }
    assert models == {
        ((), None, None),
        (("dp",), None, None),
        (("iterative",), 2, None),
        (("iterative", "dp"), 2, None),
        ((), None, 100),
    }
    assert len(study.points) == 15


def test_study_as_people_save_it(tmp_path):
    clean = parse_study(
        'task = "beam"\ndefense = "iterative"\nprivacy_eps = 8.0\nattack = "mi_fgsm"'
    )
    text = (
        'Task = "Beam"\r\n\r\nDEFENCE = "Iterative + DP"\r\nprivacy-eps = 8\r\nattack = ["MI-FGSM"]'
    )
    (tmp_path / "study.toml").write_bytes(text.encode("utf-8-sig"))
    assert load_study(tmp_path / "study.toml").points == clean.points


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("epss = 1", "did you mean eps"),
        ("eps = []", "empty list"),
        ("eps = -1", "not negative"),
        ("eps = nan", "must be a number"),
        ("eps = 1\nEPS = 2", "eps is given twice"),
        ("eps = 5m", "not valid TOML"),
        ('attack = "pdg"', "unknown attack"),
        ('seed = "1"', "seed must be a whole number"),
        ("seed = true", "seed must be a whole number"),
        ('precoder = "zf"', "unknown precoder"),
        ('defense = "dp"', "needs privacy_eps"),
        ('defense = "back_off"', "needs --back-off"),
        ('defense = ["none", "dp"]\nprivacy_eps = 8', "leave dp out"),
        ('model = "none"\nmodel_class = "a:b"', "model_class applies to none"),
        ("rounds = 3", "rounds applies to none"),
        ("clean_target = true", "clean_target applies to none"),
        ('attack = "fgsm"\nearly_stop = true', "early_stop applies to none"),
        ('training_size = "half"', "write training_size like"),
        ("grid = 3", "as a table"),
        (f"seed = {list(range(1000))}\nsteps = {list(range(1, 1000))}", "at most 100,000 runs"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_study_is_refused_before_any_work(line, message):
    with pytest.raises(InputError, match=message):
        parse_study(f'task = "power"\n{line}')


def test_rows_are_those_of_the_attack_command(tmp_path):
    text = POWER + 'attack = ["random_sign", "pgd"]\neps = [0.2, "10m"]\nseed = 3\nsteps = 7'
    rows = run_sweep(text, tmp_path)["rows"]
    run = AttackRun(
        task_settings={"arch": "model1"},
        attacks=["random_sign", "pgd"],
        eps=[0.2, "10m"],
        samples=20,
        seed=3,
        steps=7,
    )
    expected = run_attacks(run).rows
    assert len(rows) == len(expected) == 4
    for wanted in expected:
        (row,) = (r for r in rows if (r["attack"], r["eps"]) == (wanted["attack"], wanted["eps"]))
        assert row["success_rate_by_cell"] == wanted["success_rate_by_cell"]
        assert row["sum_se"] == pytest.approx(wanted["sum_se"])


def test_model_is_trained_once_and_an_interrupt_loses_nothing(tmp_path, calls):
    def interrupt(label, done, total):
        if done == 3:
            raise KeyboardInterrupt

    text = SMALL_BEAM_STUDY + "speed_mph = [10, 50]"
    whole = run_sweep(text, tmp_path / "whole")
    assert (trainings(calls), len(calls), len(whole["rows"])) == (2, 10, 16)
    calls.clear()
    with pytest.raises(KeyboardInterrupt):
        run_sweep(text, tmp_path / "resumed", progress=interrupt)
    resumed = run_sweep(text, tmp_path / "resumed")
    assert len(calls) == 10
    assert without_timing(resumed) == without_timing(whole)
    assert load_results(tmp_path / "resumed") == resumed

    calls.clear()
    run_sweep(text.replace("eps = [", "eps = [0.5, "), tmp_path / "resumed")
    assert {point.eps for job in calls for point in job.points} == {0.5}


def test_runs_never_outlive_their_model(tmp_path, calls):
    first = run_sweep(SMALL_BEAM_STUDY, tmp_path)["rows"][0]
    (tmp_path / first["checkpoint"]).write_text("damaged")
    calls.clear()
    run_sweep(SMALL_BEAM_STUDY.replace("eps = [", "eps = [0.5, "), tmp_path)
    assert trainings(calls) == 1
    assert sorted(len(job.points) for job in calls[1:]) == [1, 1, 3, 3]


def test_failed_runs_are_reported_and_cost_no_other(run, tmp_path):
    lines = 'eps = [0.1, "3dB"]\n[[grid]]\n[[grid]]\nmodel = "missing.safetensors"\neps = 0.1'
    (tmp_path / "study.toml").write_text(POWER + lines)
    error = run("sweep study.toml --workers 1", status=1)
    assert "2 of 3 runs failed" in error
    assert "unknown unit 'dB'" in error
    results = load_results(tmp_path / "study.out")
    assert [row["eps"] for row in results["rows"]] == [0.1]
    assert "missing.safetensors: no such file" in results["failures"][1]["error"]
    assert "unknown unit" in (tmp_path / "study.out" / "report.html").read_text()


def test_budget_that_fails_costs_no_other(tmp_path, monkeypatch):
    def evaluate(task, model, planned, real=attack_run.evaluate, **options):
        return (
            1 / 0
            if any(eps == 0.2 for _, eps, _ in planned)
            else real(task, model, planned, **options)
        )

    monkeypatch.setattr(attack_run, "evaluate", evaluate)
    results = run_sweep(POWER + "eps = [0.1, 0.2, 0.3]", tmp_path)
    assert [row["eps"] for row in results["rows"]] == [0.1, 0.3]
    assert [failure["eps"] for failure in results["failures"]] == [0.2]


def test_option_that_cannot_work_fails_before_training(tmp_path, calls):
    results = run_sweep(SMALL_BEAM_STUDY.replace('[0.01, "-20dB"]', '"20cm"'), tmp_path)
    assert (len(results["failures"]), calls) == (4, [])


def test_row_of_a_file_has_that_files_settings_and_its_study_can_be_run_again(tmp_path):
    info = {"settings": {"arch": "model1", "precoder": "mmmse"}, "defenses": ["BackOff(0.9)"]}
    save_checkpoint(tmp_path / "m.safetensors", power.load_networks("model1", "mmmse"), info)
    text = 'task = "power"\nsamples = 5\nmap = false\n[[grid]]\nmodel = "m.safetensors"\n'
    text += '[[grid]]\narch = "model1"\nprecoder = "mr"\ndefense = "none"'
    results = run_sweep(text, tmp_path / "out", tmp_path)
    described = [(row["arch"], row["precoder"], row["defense"]) for row in results["rows"]]
    assert described == [("model1", "mmmse", "BackOff"), ("model1", "mr", None)]
    assert not results["maps"]
    again = run_anywhere(load_study(tmp_path / "out" / "study.used.toml"), tmp_path / "out")
    assert again["rows"] == results["rows"]


@pytest.mark.parametrize("line", ['folder = "a"\n', 'folder = "a"', '"Folder" = "a"\n'])
def test_study_keeps_its_folder_when_it_is_written_elsewhere(tmp_path, line):
    out = tmp_path / "out"
    moved = parse_study(parse_study(POWER + line, tmp_path).text_in(out), out)
    assert moved.folder.resolve() == (tmp_path / "a").resolve()


def test_surrogate_with_no_suffix_is_found_beside_the_study(tmp_path):
    save_checkpoint(tmp_path / "other", power.load_networks("model1", "mr"))
    text = 'task = "power"\nsamples = 5\nattack = "fgsm"\nsurrogate = ["other", "model1"]'
    from_file, shipped = run_sweep(text, tmp_path / "out", tmp_path)["rows"]
    assert from_file["sum_se"] == shipped["sum_se"]


def test_key_follows_the_training_data_and_all_of_a_users_code(tmp_path, monkeypatch):
    def keys(text):
        study = parse_study(text, tmp_path)
        return {Sources(study).model_key(point) for point in study.points}

    save_checkpoint(tmp_path / "m.safetensors", power.load_networks("model1"))
    for name in "ab":
        (tmp_path / name).write_text(name)
    assert (
        len(keys(POWER + 'model = "m.safetensors"\nfine_tune = true\ntraining_data = ["a", "b"]'))
        == 2
    )

    monkeypatch.syspath_prepend(tmp_path)
    base = Path(
        shutil.copy(
            Path(__file__).parents[2] / "examples/localisation.py", tmp_path / "swept_base.py"
        )
    )
    (tmp_path / "swept.py").write_text(
        "import swept_base\nclass Task(swept_base.Localisation): ..."
    )
    before = keys('task = "swept:Task"')
    base.write_text(base.read_text().replace("0.5 *", "8 *"))
    assert keys('task = "swept:Task"') != before


def test_changed_file_is_never_served_from_old_runs(tmp_path):
    rates = []
    for precoder in ("mr", "mmmse"):
        save_checkpoint(tmp_path / "m.safetensors", power.load_networks("model1", precoder))
        text = POWER + 'model = "m.safetensors"'
        rates.append(run_sweep(text, tmp_path / "out", tmp_path)["rows"][0]["sum_se"])
    assert rates[0] != rates[1]


def test_power_never_trains_on_its_test_drops(tmp_path):
    drops = power.load_test_drops()
    drops.save(tmp_path / "test.safetensors")
    power.simulate(2, tmp_path / "train.safetensors", realisations=2)
    text = POWER + 'data = "test.safetensors"\ntraining_data = "train.safetensors"\n'
    text += "fine_tune = true\ntraining_steps = 1\nlearning_rate = 1e-9\n"
    text += 'defense = "back_off"\nback_off = 0.9'
    (row,) = run_sweep(text, tmp_path / "out", tmp_path)["rows"]
    assert row["training_records"] == 2
    assert row["drops_examined"] == len(drops)
    assert load_checkpoint(tmp_path / "out" / row["checkpoint"]).info["fine_tuned"]


def test_pickled_task_needs_no_file(tmp_path):
    shutil.copy(beam.scenario.FOLDER / "room.safetensors", tmp_path / "rays.safetensors")
    power.load_test_drops().save(tmp_path / "drops.safetensors")
    tasks = [
        beam.BeamTask(scenario=str(tmp_path / "rays.safetensors"), rows="1-2"),
        power.PowerTask(data=tmp_path / "drops.safetensors"),
    ]
    packed = pickle.dumps(tasks)
    for file in tmp_path.glob("*.safetensors"):
        file.unlink()
    for task, copy in zip(tasks, pickle.loads(packed), strict=True):
        records = [
            each.training_setup.records(5, torch.device("cpu"), None)[0] for each in (task, copy)
        ]
        torch.testing.assert_close(*records, rtol=0, atol=0)


def test_folder_is_never_shared_or_taken_over(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(InputError, match=r"results\.csv exists"):
        run_sweep(POWER, tmp_path)
    (tmp_path / "busy").mkdir()
    with filelock.FileLock(tmp_path / "busy" / ".lock"), pytest.raises(InputError, match="another"):
        run_sweep(POWER, tmp_path / "busy")
