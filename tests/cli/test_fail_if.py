"""`--fail-if`: a status of its own, and no check that passes by a slip."""

import json
import math
from pathlib import Path

import pytest
import torch

from advmimo.errors import InputError
from advmimo.results.conditions import Condition

ATTACK = "attack --arch model1 --attack pgd --samples 20 --budget-only --eps 0.001 --eps 0.4"


def test_only_the_rows_that_meet_it_fail_and_the_results_are_kept(run):
    small, large = (row["success_rate"] for row in run(f"{ATTACK} --json")["rows"])
    assert small < large
    run(f"{ATTACK} --fail-if 'success_rate > {large}'")
    said = run(f"{ATTACK} --fail-if 'eps<0' --fail-if 'Success_Rate>={100 * large}%' --report r", 3)
    assert [line for line in said.splitlines() if line.startswith("Failed")] == [
        f"Failed: pgd at eps 0.4: success_rate is {large:g} (>= {large:g})"
    ]
    assert Path("r/report.html").stat().st_size


def test_certify_fails_with_its_json_whole(run, capsys):
    from advmimo_cli.main import main

    line = ["certify", "--arch", "model1", "--samples", "4", "--time-limit", "0", "--json"]
    assert main([*line, "--eps", "0.4", "--fail-if", "certified_rate < 0.9"]) == 3
    assert json.loads(capsys.readouterr().out)["rows"][0]["certified_rate"] < 0.9
    assert main([*line, "--eps", "1e-6", "--fail-if", "certified_rate < 0.9"]) == 0


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("success_rate", "no condition"),
        ("success_rate == 1", "no condition"),
        ("success_rate > 0.1 or 1", "no condition"),
        ("success_rate > nan", "no condition"),
        ("success_rate > 5", "give 0.05 or 5%"),
        ("success_rate_high > 5", "give 0.05 or 5%"),
        ("clean_sum_se < 90%", "no percentage"),
        ("sucess_rate > 0.5", "the nearest keys are success_rate,"),
        ("kernel > 0", "a number 'kernel'"),
    ],
)
def test_a_slip_is_an_error_and_no_verdict(run, condition, cause):
    assert cause in run(f"{ATTACK} --fail-if '{condition}'", 1)


def test_ties_lists_gaps_and_nan():
    def count(text, *values):
        rows = [{"attack": "pgd", "eps": 1.0, "a": value} for value in values]
        return len(Condition.parse(text).breaches(rows))

    nine_of_ten = torch.tensor([0.0] + [1.0] * 9).mean().item()
    assert nine_of_ten < 0.9
    assert (count("a < 0.9", nine_of_ten), count("a <= 90%", nine_of_ten)) == (0, 1)
    assert count("a < 0.5", 0.0, [1.0, 0.2], [1.0, 0.7], None) == 2
    assert count("a < −1e-1", math.nan, -0.2, 0) == 2
    with pytest.raises(InputError, match="no row has"):
        count("a < 1", None)
