"""One declaration gives an option everywhere, and no task's setting is taken for an option."""

import shlex
from dataclasses import dataclass

import pytest
import torch
import typer
from torch import nn

from advmimo import InputError
from advmimo.experiments import AttackRun, CertifyRun, parse_study, run_attacks, run_sweep
from advmimo.experiments.specification import command_line, setting_key
from advmimo.objectives import SquaredError
from advmimo.runtime.options import option
from advmimo.settings import setting
from advmimo.tasks import SimpleTask
from advmimo.training import Recipe, Records
from advmimo_cli.main import build_app
from advmimo_cli.options import with_options


@dataclass(frozen=True, kw_only=True)
class Clashing(SimpleTask):
    name = "clashing"
    samples: int = setting(3, "Of the signal; a run has the same name.")
    norm: str = setting("peak", "Likewise.")
    title: str = setting("", "A study has the same name.")
    kernel: int = setting(1, "A row has the same name.")

    def draw(self, count, generator):
        x = torch.randn(count, self.samples, generator=generator)
        return Records(x, x[:, :1])

    def new_network(self, generator, private):
        return nn.Sequential(nn.Linear(self.samples, 1))

    def training_recipe(self, records, private):
        return Recipe(steps=1)

    def training_objective(self, targets):
        return SquaredError(targets, threshold=1.0)


CLASHING = f"{__name__}:Clashing"


def test_setting_with_an_options_name_in_python_and_on_the_command_line(run):
    own = {"samples": 4, "norm": "mean", "title": "t"}
    evaluation = run_attacks(
        AttackRun(task=CLASHING, task_settings=own, samples=7, attacks="fgsm"), keep_inputs=True
    )
    assert evaluation.inputs["x"].shape == (7, 4)
    expected = {"samples": 7, "setting.samples": 4, "norm": "linf", "setting.norm": "mean"}
    assert expected.items() <= evaluation.settings.items()
    line = evaluation.settings["command"].removeprefix("advmimo ")
    assert "--setting.samples 4 --setting.norm mean --title t --samples 7" in line
    again = run(f"{line} --json")
    assert (again["settings"], again["rows"]) == (evaluation.settings, evaluation.rows)
    proven = run(f"certify --task {CLASHING} --setting.samples 4 --samples 7 --json")
    assert {"samples": 7, "setting.samples": 4}.items() <= proven["settings"].items()


def test_setting_with_a_keys_name_in_a_study(tmp_path):
    text = f'task = "{CLASHING}"\ntitle = "study"\nsamples = 7\nkernel = 5\nattack = "fgsm"\n'
    text += 'setting.samples = [2, 4]\nsetting.title = "task"'
    results = run_sweep(parse_study(text), tmp_path, workers=1)
    columns = ["samples", "setting.samples", "setting.title", "setting.kernel"]
    assert set(columns) <= set(results["settings"]["keys"])
    found = [[row[key] for key in columns] for row in results["rows"]]
    assert found == [[7, 2, "task", 5], [7, 4, "task", 5]]
    assert [each["samples"] for each in results["task_settings"]] == [2, 4]
    assert results["settings"]["title"] == "study"


def test_no_option_of_a_command_can_be_taken_for_a_setting():
    commands = typer.main.get_command(build_app(CLASHING)).commands
    for name in ("attack", "certify", "train", "audit"):
        flags = {each.opts[0] for each in commands[name].params} - {"--title", "--kernel"}
        names = [flag[2:].replace("-", "_") for flag in flags if "." not in flag]
        assert [each for each in names if setting_key(each) == each] == []


@dataclass(frozen=True, kw_only=True)
class WithRestarts(AttackRun):
    restarts: int = option(1, "Tries.", least=1, most=9)


def test_new_option_is_one_line():
    seen = []

    def command(*, run: WithRestarts):
        seen.append(run)

    app = typer.Typer()
    app.command()(with_options(command, "power"))
    made = WithRestarts(restarts=3, eps=["5m", "0.2"], early_stop=True)
    app(shlex.split(command_line("attack", made.changes()))[2:], standalone_mode=False)
    assert seen == [made]
    assert made.recorded()["restarts"] == 3
    with pytest.raises(InputError, match="restarts must be a whole number from 1 to 9, not 10"):
        app(["--restarts", "10"], standalone_mode=False)


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf")])
def test_limit_on_a_number(seconds):
    with pytest.raises(InputError, match="must be a number, at least 0 and finite"):
        CertifyRun(time_limit_s=seconds)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("training_steps = 0", "training_steps must be a whole number, at least 1, not 0"),
        ("training_size = 0", "training_size must be a whole number from 1"),
        ("learning_rate = 0", "learning_rate must be a number, above 0"),
        ("early_stop = 1", "early_stop must be true or false"),
        ("model = 3", "model must be text in quotes"),
        ('attack = "certify"\nnorm = "l1"', "unknown norm 'l1'; choose from linf"),
        ("time_limit = 5", "time_limit applies to none"),
        ('training_data = "a.npy"', "has no use for training_data; give data"),
        ('device = "cuda"', "unknown key 'device'"),
    ],
)
def test_studys_error_names_its_own_key(lines, message):
    with pytest.raises(InputError, match=message):
        parse_study(f'task = "beam"\n{lines}')
