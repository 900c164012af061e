"""The commands, as a user runs them."""

import subprocess
import sys

import pytest
import safetensors.torch
import torch

from advmimo import Joint, backends
from advmimo.io import save_checkpoint
from advmimo.tasks import power
from advmimo_cli.main import main
from tests.support import mlp


def test_default_attack(run):
    result = run("attack --task power --eps 0.2 --json")
    assert list(result) == ["format_version", "settings", "environment", "rows"]
    assert {"arch": "model2", "precoder": "mr", "samples": 500}.items() <= result[
        "settings"
    ].items()
    rows = result["rows"]
    assert [row["attack"] for row in rows] == ["random_sign", "fgsm", "mi_fgsm", "pgd"]
    rates = [row["success_rate"] for row in rows]
    assert rates == sorted(rates)
    assert rates[-1] > 5 * rates[0] > 0
    for row in rows:
        assert row["backend"] == ("cpu" if backends.instruction_sets() else "torch")
        assert row["eps_metres"] == pytest.approx(29.089)
        assert row["success_rate_low"] < row["success_rate"] < row["success_rate_high"]
        assert row["success_rate"] == pytest.approx(sum(row["success_rate_by_cell"]) / 4)
        assert row["sum_se"] < row["optimal_sum_se"]
        assert row["se_samples"] == 500


def test_table_shows_the_figures_within_80_columns(run):
    command = "attack --arch model1 --attack PGD --eps 1m --eps 0.3 --samples 50"
    lines, rows = run(command).splitlines(), run(f"{command} --json")["rows"]
    assert max(map(len, lines)) <= 80
    assert any(f"{rows[0]['clean_infeasible_drops']} of 1,200 drops" in line for line in lines)
    table = [line.split() for line in lines if line.startswith("pgd")]
    for cells, row, budget in zip(table, rows, (["0.00688", "1"], ["0.3", "43.63"]), strict=True):
        assert cells[1:4] == [*budget, f"{100 * row['success_rate']:.1f}"]
        assert cells[5:9] == [f"{100 * rate:.0f}" for rate in row["success_rate_by_cell"]]
        assert cells[-2:] == [f"{row[key]:.2f}" for key in ("sum_se", "worst_sum_se")]
    assert ["optimum", f"{rows[0]['optimal_sum_se']:.2f}"] in [line.split() for line in lines]


def test_units_seeds_and_options_reach_the_attack(run):
    def rows(options):
        return run(f"attack --arch model1 --samples 200 --json {options}")["rows"]

    in_units = rows("--attack random-sign --eps 29.089m --eps 2908.9cm --eps 0.2")
    assert [row["eps"] for row in in_units] == pytest.approx([0.2] * 3)
    assert [row["sum_se"] for row in in_units] == pytest.approx([in_units[0]["sum_se"]] * 3)
    assert rows("--attack random_sign --seed 1")[0]["sum_se"] != in_units[2]["sum_se"]
    fgsm, _, pgd = rows("--attack fgsm --attack mi_fgsm --attack pgd --steps 1 --step-size 29.089m")
    assert pgd["sum_se"] == pytest.approx(fgsm["sum_se"])
    (plain,), (stopped,) = rows("--attack pgd --eps 1"), rows("--attack pgd --eps 1 --early-stop")
    assert stopped["excess_mw"] < plain["excess_mw"]
    (twin,) = rows("--attack pgd --eps 1 --backend torch")
    assert twin["backend"] == "torch"
    assert twin["success_rate"] == pytest.approx(plain["success_rate"], abs=0.01)


def test_black_box_is_weaker_than_white_box(run):
    command = "attack --attack mi_fgsm --samples 100 --json"
    white, black = (run(f"{command} {more}")["rows"][0] for more in ("", "--surrogate model1"))
    assert 0 < black["success_rate"] < white["success_rate"]


def test_saved_inputs_give_the_reported_rates(run):
    rows = run("attack --arch model1 --samples 80 --save adv.safetensors --json")["rows"]
    saved = safetensors.torch.load_file("adv.safetensors")
    assert saved["x_adv"].shape == (4, 4, 80, 40)
    assert (saved["positions_m_adv"] - saved["positions_m"]).abs().max() == pytest.approx(29.089)
    for row, x_adv in zip(rows, saved["x_adv"], strict=True):
        sums = [
            net(x)[:, :5].sum(1)
            for net, x in zip(power.load_networks("model1"), x_adv, strict=True)
        ]
        assert (torch.stack(sums) > 500).double().mean() == pytest.approx(row["success_rate"])


def test_simulate_train_and_attack_another_system(run):
    system = "--cells 2 --users 3 --antennas 6"
    run(f"simulate {system} --drops 60 --realisations 20 --out d.safetensors")
    run(
        f"train --task power {system} --arch model1 --precoder mmmse --data d.safetensors "
        "--steps 200 --batch-size 64 --out [bold]m.safetensors"
    )
    result = run("attack --model [bold]m.safetensors --samples 70 --json")
    assert {"cells": 2, "users": 3, "precoder": "mmmse"}.items() <= result["settings"].items()
    assert len(result["rows"][0]["success_rate_by_cell"]) == 2
    assert result["rows"][0]["se_samples"] == 50
    assert "[bold]m.safetensors" in run("attack --model [bold]m.safetensors --samples 5")


def test_info_says_why_a_backend_is_missing(run, monkeypatch):
    monkeypatch.setattr(backends.extensions, "load", lambda device: "not built: no compiler")
    assert "cpu   no   not built: no compiler" in run("info")
    assert run("info --json")["environment"]["backends"]["torch"]["available"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("attack --eps -0.2", "eps must not be negative"),
        ("attack --eps=-5m", "eps must not be negative"),
        ("attack --eps nan", "eps must be a number"),
        ("attack --eps 1e999", "eps must be finite"),
        ("attack --eps 0,2", "eps must be a number"),
        ("attack --eps 3ft", "unknown unit 'ft'; choose from m, cm"),
        ("attack --task radar", "unknown task 'radar'"),
        ("attack --attack cw", "unknown attack 'cw'"),
        ("attack --attack fgsm --steps 3", "steps does not apply to fgsm"),
        ("attack --precoder zf", "unknown precoder 'zf'"),
        ("attack --backend fast", "unknown backend 'fast'"),
        ("attack --device gpu", "unknown device 'gpu'"),
        ("attack --device cuda:99", "cuda:99"),
        ("attack --samples 0", "samples must be"),
        ("attack --samples many", "Invalid value for '--samples'"),
        ("attack --seed -1", "seed must be"),
        ("certify --time-limit -1", "--time-limit must be a number, at least 0"),
        ("attack --cells 9", "the shipped networks are for"),
        ("attack --surrogate model3", "unknown surrogate 'model3'"),
        ("attack --surrogate model2", "the surrogate is the model itself"),
        ("attack --nonsense", "--nonsense"),
        ("attack --model absent.h5", "absent.h5: no such file"),
        ("attack --model damaged.h5", "damaged.h5: damaged"),
        ("attack --model damaged.safetensors", "damaged.safetensors: damaged"),
        ("attack --model narrow.safetensors", "input width is 39, but 4 cells of 5 users give 40"),
        ("attack --model one.safetensors", "each of its 4 cells, not 1"),
        ("attack --model mmmse.safetensors --precoder mr", "trained with precoder mmmse, not mr"),
        ("attack --save one.safetensors", "exists"),
        ("attack --save one.safetensors/a.safetensors", "cannot write in"),
        ("train --out one.safetensors", "exists"),
        ("train --out m.pt", "must end in .safetensors"),
        ("train --out m.safetensors --data absent.safetensors", "no such file"),
        ("train --out m.safetensors --data one.safetensors", "holds a checkpoint"),
        ("train --out m.safetensors --steps 0", "steps must be"),
        ("train", "--out"),
        ("simulate --out damaged.safetensors", "damaged"),
        ("simulate --out d.safetensors --drops 0", "drops must be"),
        ("simulate --out d.safetensors --antennas 100000", "antennas must be"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, capsys, line, message):
    monkeypatch.chdir(tmp_path)
    for name in ("damaged.h5", "damaged.safetensors"):
        (tmp_path / name).write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(40))
    save_checkpoint("narrow.safetensors", Joint([mlp(39, 6)] * 4))
    save_checkpoint("one.safetensors", mlp(40, 6))
    save_checkpoint("mmmse.safetensors", mlp(40, 6), {"settings": {"precoder": "mmmse"}})
    assert main(line.split()) in (1, 2)
    captured = capsys.readouterr()
    assert captured.out == ""
    (only,) = captured.err.splitlines()
    assert only.startswith("Error: ")
    assert message in only


@pytest.mark.parametrize("line", ["--help", "attack --help", "train -h", "simulate --help"])
def test_help_does_not_import_torch(line):
    program = (
        f"import sys, advmimo_cli.main as cli; cli.main({line.split()});"
        "assert not {'torch', 'numpy'} & sys.modules.keys()"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert ("--antennas" if " " in line else "simulate") in done.stdout
