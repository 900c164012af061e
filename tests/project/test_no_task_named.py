"""The general layers know no task: not its name, its settings or the keys of its results."""

import dataclasses
import importlib
import re
from pathlib import Path

import pytest

import advmimo
from advmimo.results import Baseline, Metric
from advmimo.results.metrics import CLEAN, COMMON, UNDEFENDED
from advmimo.tasks import settings_class, task_class, task_names

PACKAGE = Path(advmimo.__file__).parent
GENERAL = [
    file
    for layer in ("report", "results", "experiments")
    for file in sorted((PACKAGE / layer).rglob("*"))
    if file.is_file() and "__pycache__" not in file.parts
]
# The library has these itself: in results, in a checkpoint's info, and as options of a run.
ITS_OWN = {"rows", "data", "recipe", "surrogate", "feasible_for"}
# And these are its words for any attacker, or plain ones that a setting has as values.
ITS_OWN |= {"threat", "aim", "objective", "budget", "auto", "shared", "full", "True", "False"}
ITS_OWN |= {"by", "take", "noise"}
ITS_OWN |= {each.key for each in (*COMMON, CLEAN, UNDEFENDED)}


def pattern_of(task):
    """A plain English word, such as "users", counts only as a key or as a setting that is read."""
    reporting = task_class(task).reporting
    declared = vars(importlib.import_module(f"advmimo.tasks.{task}.measures")).values()
    keyed = [each for each in declared if isinstance(each, Metric | Baseline)]
    labelled = {word for label in reporting.labels for word in (label.key, *label.words)}
    names = {each.name for each in dataclasses.fields(settings_class(task))}
    names |= {each.key for each in (*keyed, *reporting.metrics)}
    words = {name for name in names if name.isalpha() and len(name) > 3} - labelled
    anywhere, quoted = (
        "|".join(each - ITS_OWN) for each in ({task} | labelled | names - words, words)
    )
    return re.compile(
        rf"(?<![a-z])(?:{anywhere})(?![a-z])|['\"](?:{quoted})['\"]|(?:task|settings)\.(?:{quoted})\b",
        re.IGNORECASE,
    )


@pytest.mark.parametrize("task", task_names())
def test_no_general_file_names_a_task(task):
    pattern = pattern_of(task)
    found = {
        (str(file.relative_to(PACKAGE)), name)
        for file in GENERAL
        for name in pattern.findall(f"{file.name}\n{file.read_text('utf-8')}")
    }
    assert not found
    assert PACKAGE / "report" / "page.html" in GENERAL


@pytest.mark.parametrize(
    ("task", "line"),
    [
        ("power", "# as in the Power task"),
        ("power", 'row["clean_sum_se"]'),
        ("power", '_ARCHITECTURE = "arch"'),
        ("power", "task.cells"),
        ("beam", "beam_figures(rows)"),
        ("beam", "{{ row.top1 }}"),
        ("beam", "row['split']"),
    ],
)
def test_a_name_would_be_found(task, line):
    assert pattern_of(task).search(line)
