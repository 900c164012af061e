"""Positions as the inputs of beam prediction, on a made-up road and on DeepSense 6G."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.io import savemat
from torch import nn

from advmimo.attacks import FGSM
from advmimo.errors import InputError
from advmimo.experiments.evaluation import evaluate
from advmimo.experiments.subjects import open_subject
from advmimo.io import save_checkpoint
from advmimo.io.checkpoints import read_info
from advmimo.settings import stored_settings
from advmimo.tasks import beam
from advmimo.tasks.beam.positions import Area

RANDOM = np.random.default_rng(0)
# A road towards the north, 44 m long; beam b is best on its b-th eighth.
ALONG, DRIVES = RANDOM.uniform(0, 1, 400), np.arange(400) // 40
DEGREES = np.c_[48.1 + 4e-4 * ALONG, 11.5 + 5e-5 * RANDOM.uniform(0, 1, 400)]
MIDDLES = (np.arange(8) + 0.5) / 8
POWERS_DB = -60 - 30 * np.abs(ALONG[:, None] - MIDDLES)
ROAD = "--task beam --inputs lat_lon --data d.csv:lat,lon --data d.csv:p0..p7"
QUICK = "--steps 40 --batch-size 64"


def write(rows=slice(None), degrees=DEGREES):
    header = "drive,lat,lon," + ",".join(f"p{each}" for each in range(8))
    table = np.c_[DRIVES, degrees, POWERS_DB][rows]
    np.savetxt("d.csv", table, "%.17g", ",", header=header, comments="")


@pytest.fixture(autouse=True)
def _road(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write()


def save_network(scaling):
    """It chooses the nearest of the `MIDDLES`, from latitudes that are scaled that way."""
    latitudes = DEGREES[:, 0]
    centre, spread = latitudes.mean(), latitudes.std()
    if scaling == "min_max":
        centre, spread = latitudes.min(), np.ptp(latitudes)
    middles = torch.tensor((48.1 + 4e-4 * MIDDLES - centre) / spread).float()
    layer = nn.Linear(2, 8)
    layer.weight.data, layer.bias.data = torch.stack([2 * middles, 0 * middles], 1), -(middles**2)
    save_checkpoint("m.safetensors", layer, {})


def on_the_ellipsoid(degrees):
    latitude, longitude = np.radians(degrees).T
    a, b = 6_378_137.0, 6_356_752.314245
    reduced = np.arctan(b / a * np.tan(latitude))
    ring = a * np.cos(reduced)
    return np.c_[ring * np.cos(longitude), ring * np.sin(longitude), b * np.sin(reduced)]


@pytest.mark.parametrize("site", [(0, 0), (33.4, -111.9), (-70, 170)])
def test_metres_are_those_of_the_ellipsoid(site):
    degrees = site + RANDOM.uniform(0, 1e-3, (20, 2))
    expected = torch.pdist(torch.from_numpy(on_the_ellipsoid(degrees)))
    for kind, columns in (("lat_lon", [0, 1]), ("lon_lat", [1, 0])):
        coordinates = torch.from_numpy(degrees[:, columns])
        metres = Area.around(kind, coordinates).metres.inputs(coordinates)
        torch.testing.assert_close(torch.pdist(metres).double(), expected, rtol=0, atol=0.005)


@pytest.mark.parametrize(("scaling", "other"), [("min_max", "z_score"), ("z_score", "min_max")])
def test_own_network_loses_what_geometry_says(run, scaling, other):
    save_network(scaling)
    command = f"attack {ROAD} --model m.safetensors --attack pgd --steps 5 --eps 1m"
    whole = f"{command} --scaling {scaling} --split all"
    assert "--statistics" in run(whole, 1)
    (row,) = run(f"{whole} --statistics d.csv:lat,lon --json")["rows"]
    metre = 1 / np.linalg.norm(np.diff(on_the_ellipsoid([[48.1, 11.5], [48.1004, 11.5]]), axis=0))
    beams = [((ALONG + sign * metre) * 8).astype(int).clip(0, 7) for sign in (-1, 1)]
    lost = POWERS_DB.max(1) - np.min([POWERS_DB[np.arange(400), each] for each in beams], 0)
    assert row["clean_top1"] == 1
    assert row["power_lost_db"] == pytest.approx(lost.mean(), rel=0.02)
    assert "lookup_top1" not in row
    assert f"with --scaling {scaling}" in run(f"{command} --scaling {other}", 1)
    assert "--scaling min_max or z_score" in run(command, 1)


def test_labels_from_1_do_not_hide_coordinates_in_the_other_order(run):
    save_network("min_max")
    np.save("y.npy", (POWERS_DB.argmax(1) + 1).clip(max=7))
    command = "attack --task beam --data d.csv:lat,lon --data y.npy --model m.safetensors"
    command += " --scaling min_max --attack fgsm --inputs"
    assert "--first-beam 1" in run(f"{command} lat_lon", 1)
    assert "the coordinates' order" in run(f"{command} lon_lat", 1)


def test_the_default_attacks_reach_what_a_scan_of_the_road_does(run):
    save_network("min_max")
    # The weakest beam lies beyond better ones.
    bumpy = -60 - 3.0 * (abs(POWERS_DB.argmax(1)[:, None] - np.arange(8)) * 3 % 8)
    np.save("y.npy", bumpy)
    command = "attack --task beam --inputs lat_lon --data d.csv:lat,lon --data y.npy --eps 50m"
    rows = run(f"{command} --model m.safetensors --scaling min_max --json")["rows"]
    assert rows[-1]["attack"] == "auto"
    tested = beam.BeamTask(data=["d.csv:lat,lon", "y.npy"], inputs="lat_lon").users.test
    assert rows[-1]["power_lost_db"] == pytest.approx(
        np.ptp(bumpy[tested], axis=1).mean(), rel=0.02
    )


def test_whole_drives_are_held_out_also_of_other_data(run):
    run(f"train {ROAD} --split-by drive {QUICK} --out m.safetensors")
    trained = beam.BeamTask(**read_info("m.safetensors")["settings"]).users
    held_out = set(DRIVES[trained.test])
    assert len(held_out) == 2
    assert not held_out & set(DRIVES[trained.train])
    command = "attack --task beam --model m.safetensors --attack fgsm --eps 3m --json"
    (row,) = run(command)["rows"]
    assert row["samples"] == 80
    # Two drives leave Student's t one degree of freedom.
    assert row["power_lost_db_high"] > 1.5 * row["power_lost_db"]
    assert row["clean_power_lost_db"] < row["power_lost_db"] < row["constant_power_lost_db"]
    assert row["lookup_power_lost_db"] < 0.2 < row["misled_lookup_power_lost_db"]
    # Another middle of the area must not move the beams.
    (same,) = run(f"{command} --area 48.0999,11.5,48.1008,11.5001")["rows"]
    assert same["clean_power_lost_db"] == pytest.approx(row["clean_power_lost_db"], abs=1e-3)
    # With few rows left of the held-out drives, others would make up the fifth.
    write(~np.isin(DRIVES, [*held_out]) | (np.arange(400) % 40 < 5))
    assert run(command)["rows"][0]["samples"] == 10
    write(degrees=DEGREES + 0.1)
    assert "check the site" in run(command, 1)


def test_model_is_held_to_its_columns_and_its_split(run):
    run(f"train {ROAD} --steps 1 --out m.safetensors")
    turned = ROAD.replace("p0..p7", "p4..p7,p0..p3")
    assert "FILE:p0,p1,p2,p3,…" in run(f"attack {turned} --model m.safetensors", 1)
    assert "every group" in run("attack --task beam --model m.safetensors --split-by drive", 1)


@pytest.mark.slow
def test_private_model_takes_no_area_from_its_records(run):
    command = f"train {ROAD} --defense dp --privacy-eps 8 --steps 1 --out m.safetensors"
    assert "--area" in run(command, 1)
    command += " --area 48,11.4,48.2,11.6"
    assert "voids privacy" in run(f"{command} --split-by drive", 1)
    run(command)
    assert read_info("m.safetensors")["data"]["area"] == "48.0,11.4,48.2,11.6"
    task, model, _ = open_subject(
        "beam", {"data": ["d.csv:lat,lon", "d.csv:p0..p7"]}, "m.safetensors"
    )
    (row,) = evaluate(task, model, [("fgsm", FGSM(eps=1.0))]).rows
    assert not any("lookup" in key for key in row)


@pytest.mark.parametrize(
    ("degrees", "columns", "kind", "message"),
    [
        (DEGREES, "lon,lat", "positions", "give --inputs lon_lat"),
        (DEGREES, "lat,lon", "positions", "give --inputs lat_lon"),
        (DEGREES, "lat,lon,drive", "lat_lon", "'drive' holds whole numbers"),
        (np.radians(DEGREES), "", "lat_lon", "look like radians"),
        (DEGREES * 1e7, "", "lat_lon", "no angle in degrees"),
        (DEGREES + 70, "lat,lon", "lat_lon", "no latitude"),
        (np.r_[DEGREES[:9], [[0, 0]], DEGREES[10:]], "lat,lon", "lat_lon", "row 11 is at 0, 0"),
        (DEGREES.astype(np.float32), "", "lat_lon", "saved as float32"),
        (DEGREES, "", "positions", "span 0.000.* give --inputs lat_lon"),
        (10 + np.c_[ALONG, ALONG], "", "lat_lon", "positions if they are metres"),
    ],
)
def test_wrong_positions_are_named(degrees, columns, kind, message):
    write(degrees=degrees)
    np.save("x.npy", degrees)
    data = [f"d.csv:{columns}" if columns else "x.npy", "d.csv:p0..p7"]
    with pytest.raises(InputError, match=message):
        _ = beam.BeamTask(data=data, inputs=kind).users


@pytest.mark.parametrize(
    ("header", "order"),
    [
        ("lon,lat", [1, 0]),
        ("gpsLon,gpsLat", [1, 0]),
        ("Long,Breite", [1, 0]),
        ("alt,Latitude (deg),Longitude (deg)", [2, 0, 1]),
        ("a,b", [0, 1]),
    ],
)
def test_a_header_tells_which_column_is_the_latitude(header, order):
    places = np.c_[DEGREES, 520 + ALONG]
    np.savetxt("x.csv", places[:, order], "%.17g", ",", header=header, comments="")
    for kind, wanted in (("lat_lon", [0, 1, 2]), ("lon_lat", [1, 0, 2]))[: 2 - (header == "a,b")]:
        users = beam.BeamTask(data=["x.csv", "d.csv:p0..p7"], inputs=kind).users
        np.testing.assert_equal(
            users.positions.coordinates.numpy(), places[:, wanted[: len(order)]]
        )


@pytest.mark.slow
def test_a_scenarios_positions_train_and_report(run):
    scene = "--task beam --inputs positions --rows 40-50 --antennas-y 4 --antennas-z 1"
    run(f"train {scene} {QUICK} --out m.safetensors")
    command = "attack --task beam --model m.safetensors --samples 50 --attack pgd"
    near, far = run(f"{command} --eps 10cm --eps 20m --json --report out")["rows"]
    assert near["rate_ratio"] > near["constant_rate_ratio"] > far["rate_ratio"]
    assert near["power_lost_db"] < far["power_lost_db"]
    assert Path("out/figures/position_error.png").exists()


@pytest.mark.slow
def test_deepsense_from_its_raw_files(run, reference_data):
    names = ("unit2_loc", "unit1_pwr_60ghz", "seq_index")
    x, y, drives = (reference_data / f"networks/deepsense/scenario1_{n}_1-2422.npy" for n in names)
    data = f"--task beam --inputs lat_lon --data {x} --data {y} --split-by {drives}"
    run(f"train {data} --steps 150 --batch-size 128 --out m.safetensors")
    (row,) = run("certify --task beam --model m.safetensors --samples 20 --eps 1m --json")["rows"]
    assert row["clean_power_lost_db"] < row["constant_power_lost_db"] / 2
    assert row["clean_power_lost_db"] < row["power_lost_db"] <= row["power_lost_bound_db"]


def test_a_classifier_on_drives_that_pass_the_same_places(run):
    places = np.where(np.arange(400) % 4, ALONG.round(1), ALONG)
    np.savez("c.npz", x=np.c_[places, -places], y=POWERS_DB.argmax(1), drive=DRIVES)
    data = "--task classify --data c.npz:x --data c.npz:y --split-by drive"
    run(f"train {data} --steps 5 --out m.safetensors")
    (row,) = run("attack --task classify --model m.safetensors --attack fgsm --json")["rows"]
    # Of two drives' rows at new places, which count as two trials.
    assert row["samples"] == 20
    assert row["clean_accuracy_high"] - row["clean_accuracy_low"] > 0.5


def test_coordinates_may_be_vectors_of_their_own():
    latitude, longitude = DEGREES.T
    savemat("d.mat", {"lat": latitude, "Lon": longitude[:, None], "p": POWERS_DB, "drive": DRIVES})
    users = beam.BeamTask(
        data=["d.mat:lon,lat", "d.mat:p"], inputs="lat_lon", split_by="drive"
    ).users
    np.testing.assert_equal(users.positions.coordinates.numpy(), DEGREES)
    with pytest.raises(InputError, match=r"p has shape \[400, 8\]"):
        _ = beam.BeamTask(data=["d.mat:lat,p", "d.mat:p"], inputs="lat_lon").users


def test_groups_in_memory_stay_out_of_the_settings():
    task = beam.BeamTask(data=[DEGREES, POWERS_DB], inputs="lat_lon", split_by=DRIVES)
    assert len(set(DRIVES[task.users.test])) == 2
    assert len(json.dumps(stored_settings(task.settings)["split_by"])) < 80
