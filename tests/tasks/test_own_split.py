"""That a classify or regress checkpoint never meets its training rows."""

import numpy as np
import pytest
import torch
from torch import nn

from advmimo import InputError, defenses
from advmimo.experiments import TrainingRun, plan_for, train_model
from advmimo.tasks.protocol import Sampling
from advmimo.tasks.regress import RegressTask
from advmimo.tasks.splits import group_keys, in_test_groups

X, NEW = np.random.default_rng(0).normal(size=(2, 600, 3)).astype(np.float32)
DRIVES = np.arange(600) // 30


def as_set(rows):
    return {*map(tuple, np.asarray(rows).tolist())}


def trained(x, *, private=False, base=None, **settings):
    """The model, and the rows that it was trained on."""
    task, made = RegressTask(data=[x], **settings), [defenses.DifferentialPrivacy(8)] * private
    run = TrainingRun(recipe={"steps": 1, "batch_size": 8}, defenses=made, start_from=base)
    return train_model(task, run).model, as_set(plan_for(task, run)[0].records.inputs)


def met(model, x, **settings):
    return as_set(RegressTask(data=[x], **settings).test_set(model, Sampling()).x)


@pytest.fixture(scope="module")
def plain():
    return trained(X)


def test_the_two_sides_make_up_the_data(plain):
    model, rows = plain
    assert met(model, X) == as_set(X) - rows
    assert 90 < len(met(model, X)) < 150


@pytest.mark.parametrize("split", ["auto", "random", "all"])
def test_rows_can_be_moved_repeated_and_added(plain, split):
    model, rows = plain
    tested = met(model, np.concatenate([NEW, X[::-1], X[:50]]).astype(np.float64), split=split)
    assert not tested & rows
    assert tested > as_set(X) - rows


def test_other_data_and_other_models_are_tested_in_full(plain):
    assert met(plain[0], NEW) == as_set(NEW)
    assert met(nn.Identity(), X) == as_set(X)
    assert met(nn.Identity(), X, split="random") == met(plain[0], X)


def test_no_default_model_is_trained_on_a_separate_test_set(plain):
    assert RegressTask(data=[X]).model_source.has_default_beside(plain[0])
    assert not RegressTask(data=[NEW]).model_source.has_default_beside(plain[0])


@pytest.mark.parametrize("rounded", [X.round(2), X.round(5), X.astype(np.float16)])
def test_training_data_that_was_saved_anew_is_known(plain, rounded):
    with pytest.raises(InputError, match="as by rounding"):
        met(plain[0], rounded)


def test_a_base_models_rows_are_left_out():
    base, _ = trained(X, split="all")
    tuned, rows = trained(NEW, base=base)
    assert met(tuned, np.concatenate([X, NEW])) == as_set(NEW) - rows
    with pytest.raises(InputError, match="trained on every one"):
        met(base, X)


def test_whole_groups_are_held_out(plain):
    model, rows = trained(X, split_by=DRIVES)
    tested = met(model, X, split_by=DRIVES)
    drives = np.unique(DRIVES[[tuple(row) in tested for row in X.tolist()]])
    assert len(drives) == 4
    assert tested == as_set(X[np.isin(DRIVES, drives)]) == as_set(X) - rows
    for other, settings in (model, {}), (plain[0], {"split_by": DRIVES}):
        with pytest.raises(InputError, match="--split-by"):
            met(other, X, **settings)


def test_a_group_is_the_same_as_a_number_or_as_text():
    keys = group_keys(DRIVES)
    assert keys.equal(group_keys(DRIVES.astype(float)))
    assert keys.equal(group_keys(DRIVES.astype(str)))
    assert in_test_groups(keys[:60], "drive").sum() == 30
    with pytest.raises(InputError, match="one value only"):
        in_test_groups(torch.zeros(5, dtype=torch.int64), "drive")


def test_columns_in_another_order_are_refused(tmp_path):
    for name, header, rows in ("a.csv", "east,north,up", X), ("b.csv", "North,East,up", NEW):
        np.savetxt(tmp_path / name, rows, delimiter=",", header=header, comments="")
    with pytest.raises(InputError, match="FILE:east,north,up"):
        met(trained(tmp_path / "a.csv")[0], tmp_path / "b.csv")


@pytest.mark.slow
def test_a_private_model_knows_its_data_by_counts():
    model, rows = trained(X, private=True)
    assert met(model, np.concatenate([X, NEW])) & as_set(X) == as_set(X) - rows
    assert met(model, NEW, split="all") == as_set(NEW)
    with pytest.raises(InputError, match="keeps no record"):
        met(model, X.round(3))
    with pytest.raises(InputError, match="leave out --split all"):
        met(model, X, split="all")
