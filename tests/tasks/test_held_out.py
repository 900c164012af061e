"""A model is never tested on the rows that it was trained on, whatever happens to the file."""

import hashlib
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from advmimo import InputError
from advmimo.attacks import FGSM
from advmimo.defenses import Denoiser, DifferentialPrivacy
from advmimo.experiments import TrainingRun, evaluate, open_subject, train_model
from advmimo.io import load_checkpoint, load_model, save_checkpoint
from advmimo.io.rays import Paths, save_rays
from advmimo.runtime.progress import silent
from advmimo.runtime.seeding import stream
from advmimo.tasks import beam, power
from advmimo.tasks.fingerprints import fingerprints, likenesses
from advmimo.tasks.protocol import Sampling
from advmimo.tasks.registry import with_settings
from advmimo.tasks.supervised.seen import _cells

ARRAY = {"antennas_y": 2, "antennas_z": 2}
RANDOM = np.random.default_rng(0)
# With random labels, all that a model can do is to remember.
INPUTS = RANDOM.normal(0, 0.1, (300, 30)).astype(np.float32)
TARGETS = np.eye(8)[RANDOM.integers(8, size=300)]
TRAINED = np.arange(200)
EDITS = {
    "unchanged": TRAINED,
    "appended": np.arange(201),
    "many appended": np.arange(300),
    "removed": np.delete(TRAINED, 7),
    "reordered": TRAINED[::-1],
    "repeated": np.repeat(TRAINED, 2),
}
CPU = torch.device("cpu")


def save(path, rows, change=lambda x: x):
    np.savez(path, inputs=change(INPUTS[rows]), targets=TARGETS[rows])
    return str(path)


def rows_of(inputs):
    """Their numbers in INPUTS, however they were rounded or scaled."""
    unit = torch.nn.functional.normalize
    return set((unit(inputs) @ unit(torch.from_numpy(INPUTS)).T).argmax(1).tolist())


def rows_in_test(model_file, data, **given):
    task, model, _ = open_subject("beam", {"data": [data], **given}, [model_file])
    return rows_of(task.test_set(model, Sampling()).x)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each kind of checkpoint, with the rows that it was trained on."""
    folder, made = tmp_path_factory.mktemp("models"), {}
    data = [save(folder / "d.npz", TRAINED)]
    for kind, split, steps, defenses in [
        ("plain", "random", 1, []),
        ("private", "random", 1, [DifferentialPrivacy(0.5)]),
        ("0.1.0", "numbered", 60, []),
    ]:
        task, path = beam.BeamTask(**ARRAY, data=data, split=split), folder / f"{kind}.safetensors"
        run = TrainingRun(recipe={"steps": steps, "batch_size": 64}, defenses=defenses)
        checkpoint = train_model(task, run, path)
        if kind == "0.1.0":
            old = {"settings": checkpoint.info["settings"] | {"split": "random"}}
            old["data"] = {"source": "arrays", "records": 160}
            save_checkpoint(path, checkpoint.model, checkpoint.info | old)
        made[kind] = path, rows_of(task.training_setup.records(None, CPU, silent)[0].inputs)
    return made


@pytest.mark.parametrize("edit", EDITS)
def test_edited_file_keeps_every_row_on_its_side(models, tmp_path, edit):
    (model, training), rows = models["plain"], EDITS[edit]
    tested = rows_in_test(model, save(tmp_path / "d.npz", rows))
    assert tested & set(TRAINED) == set(rows) & set(TRAINED) - training
    assert 25 < len(tested) < 80


@settings(max_examples=6)
@given(st.lists(st.integers(0, 299), min_size=40, max_size=150))
def test_a_rows_side_depends_on_no_other_row(tmp_path, rows):
    def sides(chosen):
        users = beam.BeamTask(**ARRAY, data=[save(tmp_path / "d.npz", chosen)]).users
        return rows_of(users.inputs[users.train]), rows_of(users.inputs[users.test])

    rows = [*rows, *range(20)]
    assert sides(rows) == tuple(side & set(rows) for side in sides(np.arange(300)))


def test_fingerprints_never_change():
    """Stored checkpoints depend on them."""
    row = np.array([0.5, 0.0, -2.0], "<f4")
    expected = int.from_bytes(hashlib.blake2b(row.tobytes(), digest_size=6).digest(), "little")
    assert fingerprints(torch.tensor([[0.5, -0.0, -2.0]])).tolist() == [expected]
    rows = torch.from_numpy(row)[None]
    assert likenesses(rows).tolist() == [145_458_791_832_846]
    assert _cells(rows, spread=torch.ones(1)).tolist() == [220_162_178_997_124]


@pytest.mark.parametrize("kind", ["plain", "private"])
@pytest.mark.parametrize(
    "change", [lambda x: x.round(3), lambda x: 1.01 * x], ids=["round", "scale"]
)
def test_changed_values_stop_the_run(models, tmp_path, kind, change):
    with pytest.raises(InputError, match="held out cannot be told"):
        rows_in_test(models[kind][0], save(tmp_path / "d.npz", TRAINED, change))


def test_columns_in_another_order_stop_the_run(models, tmp_path):
    with pytest.raises(InputError, match="columns are in another order"):
        rows_in_test(models["plain"][0], save(tmp_path / "d.npz", TRAINED, lambda x: x[:, ::-1]))


def test_rounded_copies_among_the_rows_are_not_tested(models, tmp_path):
    model, training = models["plain"]
    np.savez(
        tmp_path / "d.npz",
        inputs=np.r_[INPUTS[TRAINED], INPUTS[TRAINED].round(2)],
        targets=np.r_[TARGETS[TRAINED], TARGETS[TRAINED]],
    )
    assert rows_in_test(model, str(tmp_path / "d.npz")) == set(TRAINED) - training


def test_new_test_set_runs_and_all_leaves_out_the_training_rows(models, tmp_path):
    (model, training), new = models["plain"], np.arange(200, 300)
    assert set() < rows_in_test(model, save(tmp_path / "new.npz", new)) < set(new)
    for path, _ in models.values():
        assert rows_in_test(path, str(tmp_path / "new.npz"), split="all") == set(new)
    whole = save(tmp_path / "all.npz", np.arange(300))
    assert rows_in_test(model, whole, split="all") == set(range(300)) - training
    for kind in ("private", "0.1.0"):
        with pytest.raises(InputError, match="leave out --split all"):
            rows_in_test(models[kind][0], save(tmp_path / "d.npz", TRAINED), split="all")
    with pytest.raises(InputError, match="divide them by the same scale"):
        rows_in_test(model, save(tmp_path / "large.npz", new, lambda x: 50 * x))


@pytest.mark.parametrize("edit", EDITS)
def test_private_model_keeps_its_split_or_stops(models, tmp_path, edit):
    (model, training), data = models["private"], save(tmp_path / "d.npz", EDITS[edit])
    if edit == "removed":
        with pytest.raises(InputError, match="a private model keeps no record of its rows"):
            rows_in_test(model, data)
    else:
        assert rows_in_test(model, data) & set(TRAINED) == set(TRAINED) - training


def test_private_checkpoint_holds_counts_and_no_fingerprint(models):
    path, training = models["private"]
    data = load_checkpoint(path).info["data"]
    del data["source"]
    assert data == {"records": len(training), "split": {"users": 200, "training": len(training)}}
    with pytest.raises(InputError, match="does not record where its data is; give --data"):
        open_subject("beam", {}, path)


@pytest.mark.parametrize("edit", EDITS)
def test_checkpoint_of_0_1_0_keeps_its_split_or_stops(models, tmp_path, edit):
    (model, training), data = models["0.1.0"], save(tmp_path / "d.npz", EDITS[edit])
    if edit != "unchanged":
        with pytest.raises(InputError, match=r"0\.1\.0.*could be on training rows"):
            rows_in_test(model, data)
        return
    held_out = set(torch.randperm(200, generator=stream(0, "split"))[:40].tolist())
    assert rows_in_test(model, data) == held_out == set(TRAINED) - training
    task = beam.BeamTask(**ARRAY, data=[data])
    found = evaluate(task, load_model(model), [("fgsm", FGSM(eps=0.0))], keep_inputs=True)
    assert rows_of(found.inputs["x"]) == held_out


def test_0_1_0_notices_a_row_that_leaves_its_count_as_it_was(models, tmp_path):
    """200 and 201 rows both give 160 to train on. The file's time is no help here."""
    data = save(tmp_path / "d.npz", EDITS["appended"])
    os.utime(data, (0, 0))
    with pytest.raises(InputError, match="no longer seems to have the 160 training rows"):
        rows_in_test(models["0.1.0"][0], data)
    assert len(rows_in_test(models["0.1.0"][0], data, split="numbered")) == 41


@pytest.mark.parametrize("split", ["area", "numbered"])
def test_private_training_refuses_a_split_in_which_users_depend_on_each_other(tmp_path, split):
    save_rays(tmp_path / "own.safetensors", beam.load_scenario("room", rows=(1, 4)).rays, 1)
    own = beam.BeamTask(**ARRAY, scenario=str(tmp_path / "own.safetensors"), split=split)
    run = TrainingRun(recipe={"steps": 1}, defenses=[DifferentialPrivacy(1.0)])
    with pytest.raises(InputError, match=f"--split {split} .* voids privacy"):
        train_model(own, run)
    shipped = with_settings(own, scenario="room", rows="1-4", used_subcarriers=4)
    assert train_model(shipped, run).info["privacy"]


def derived(base, data, path, denoised=False):
    model = load_model(base)
    way = {"defenses": [Denoiser(model, FGSM(eps=0.01))]} if denoised else {"start_from": model}
    run = TrainingRun(recipe={"steps": 1, "batch_size": 16}, **way)
    task = beam.BeamTask(**ARRAY, data=[data])
    train_model(task, run, path)
    return path, rows_of(task.training_setup.records(None, CPU, silent)[0].inputs)


@pytest.mark.parametrize("denoised", [False, True])
def test_derived_model_is_not_tested_on_its_bases_training_rows(models, tmp_path, denoised):
    (base, first), new = models["plain"], save(tmp_path / "new.npz", np.arange(200, 250))
    child, second = derived(base, new, tmp_path / "child.safetensors", denoised)
    newer = save(tmp_path / "newer.npz", np.arange(250, 300))
    grandchild, third = derived(child, newer, tmp_path / "grandchild.safetensors")
    tested = rows_in_test(grandchild, save(tmp_path / "all.npz", np.arange(300)), split="all")
    assert tested == set(range(300)) - first - second - third


def test_model_derived_from_one_without_fingerprints_keeps_clear_of_its_rows(models, tmp_path):
    (base, first), data = models["0.1.0"], save(tmp_path / "d.npz", TRAINED)
    child, second = derived(base, data, tmp_path / "child.safetensors")
    assert rows_in_test(child, data) == set(TRAINED) - first - second != set()
    new = save(tmp_path / "new.npz", np.arange(200, 300))
    child, second = derived(models["private"][0], new, tmp_path / "other.safetensors")
    assert rows_in_test(child, new) == set(range(200, 300)) - second
    with pytest.raises(InputError, match="leave out --split all"):
        rows_in_test(child, data, split="all")


def test_own_scenario_can_grow_and_a_user_depends_on_no_other(tmp_path):
    rays, small = beam.load_scenario("room", rows=(1, 4)).rays, {**ARRAY, "used_subcarriers": 4}

    def task_of(users):
        part = replace(
            rays,
            paths=Paths(*(each[:, users] for each in rays.paths)),
            users=range(len(rays.users[users])),
            user_positions_m=rays.user_positions_m[users],
        )
        save_rays(tmp_path / "own.safetensors", part, 1)
        return beam.BeamTask(**small, scenario=str(tmp_path / "own.safetensors"))

    task = task_of(slice(1, None))
    model = train_model(task, TrainingRun(recipe={"steps": 1, "batch_size": 32})).model
    before, grown = task.users, task_of(slice(None))
    assert len(grown.test_set(model, Sampling()).x) == len(grown.users.test)
    assert torch.equal(grown.users.inputs[1:], before.inputs)
    assert set(grown.users.train.tolist()) - {0} == set((before.train + 1).tolist())

    shipped = beam.BeamTask(**small, scenario="room", rows="1-4")
    model = train_model(shipped, TrainingRun(recipe={"steps": 1, "batch_size": 32})).model
    test_set = grown.test_set(model, Sampling())
    trained_at = rays.user_positions_m[shipped.users.served[shipped.users.train]]
    assert (
        torch.cdist(test_set.export(test_set.x)["positions_m"].double(), trained_at.double()).min()
        > 0.01
    )


@pytest.mark.slow
def test_power_model_is_not_tested_on_its_training_drops(run):
    drops = power.load_test_drops()
    drops.select(slice(30)).save("train.safetensors")
    drops.select(slice(50)).save("more.safetensors")
    np.savetxt("t.csv", power.user_data.flat_positions(drops.positions_m[:30]), fmt="%.6g")
    run(
        "train --arch model1 --data train.safetensors --fine-tune --steps 1 --learning-rate 1e-9 "
        "--out m.safetensors"
    )
    attack = "attack --model m.safetensors --attack fgsm --json --data"
    assert run(f"{attack} more.safetensors")["rows"][0]["drops_examined"] == 20
    for same in ("train.safetensors", "t.csv"):
        assert "trained on every drop" in run(f"{attack} {same}", 1)


@pytest.mark.slow
def test_shipped_networks_are_not_tested_on_their_training_drops(run):
    training = power.simulate(2, realisations=2).positions_m
    mixed = torch.cat([training, power.load_test_drops().positions_m[:3]])
    for name, positions in (("training.csv", training), ("mixed.csv", mixed)):
        np.savetxt(name, power.user_data.flat_positions(positions))
    attack = "attack --attack fgsm --json --data"
    assert run(f"{attack} mixed.csv")["rows"][0]["drops_examined"] == 3
    assert "trained on every drop" in run(f"{attack} training.csv", 1)
    power.load_test_drops().select(slice(10, 40)).save("own.safetensors")
    train = "train --arch model1 --data own.safetensors --steps 1 --overwrite --out m.safetensors"
    for way in ("--fine-tune --learning-rate 1e-9", "--defense denoiser"):
        run(f"{train} {way}")
        assert "trained on every drop" in run(f"{attack} training.csv --model m.safetensors", 1)
