"""Typed runs, and the rows that they are stored as."""

import json
from pathlib import Path

import pytest

from advmimo.results import Baseline, Measurement, Metric, Run
from advmimo.results.metrics import BROKEN, CERTIFIED, CLEAN, plain
from advmimo.results.runs import Execution
from advmimo.results.stored import Kind
from tests.report.support import typed

ERROR = Metric("error")
WHOLE = Measurement(0.5, (0.25, 0.75), {"antenna": [0.0, 1.0]}, [0.4, 0.6])


def test_a_run_flattens_to_a_row_and_is_read_back():
    found = {ERROR: WHOLE} | CLEAN.of_all(plain({ERROR: 0.125})) | plain({"too_low": 1.0})
    run = Run.of("pgd", 0.1, Execution("cpu", "loop", stuck_rate=0.0), found, is_certificate=False)
    assert run.as_row() == {
        "attack": "pgd",
        "eps": 0.1,
        "backend": "cpu",
        "kernel": "loop",
        "error": 0.5,
        "error_low": 0.25,
        "error_high": 0.75,
        "error_by_antenna": [0.0, 1.0],
        "error_by_fold": [0.4, 0.6],
        "clean_error": 0.125,
        "too_low": 1.0,
        "stuck_rate": 0.0,
    }
    assert Run.from_row(run.as_row()) == run
    assert run.baseline(CLEAN)[ERROR] == 0.125
    assert ERROR not in run.baseline(Baseline("ideal", "ideal"))


def test_a_metric_that_does_not_apply_has_null_in_every_part():
    row = Run("pgd", 0.1, {ERROR: WHOLE._replace(value=None)}).as_row()
    assert [value for key, value in row.items() if key.startswith("error")] == [None] * 5
    assert ERROR not in Run.from_row(row)
    assert Run.from_row(row).as_row() == row


def test_a_certificate_bounds_the_broken_share_by_what_is_not_safe():
    run = Run("auto", 0.1, plain({BROKEN: 0.125, CERTIFIED: 0.75, ERROR: 1.0}))
    assert (run.proven(BROKEN), run.proven(ERROR)) == (0.25, None)


@pytest.mark.parametrize(("name", "kind"), [("attack", Kind.ATTACKS), ("sweep", Kind.SWEEP)])
def test_results_of_the_first_release_lose_nothing_and_gain_their_tasks_schema(name, kind):
    stored = json.loads((Path(__file__).parents[1] / f"formats/0.1.0/{name}.json").read_text())
    results = typed(stored)
    assert results.setup.kind is kind
    assert [run.as_row() for run in results.runs] == stored["rows"]
    assert [metric.unit for metric in results.schema.curves(results.runs)] == ["% of outputs"]
