"""Tables with ids, headers of numbers, totals and marks for missing values."""

from pathlib import Path

import numpy as np
import pytest
import torch

from advmimo import InputError
from advmimo.runtime.progress import silent
from advmimo.tasks import beam, power
from advmimo.tasks.power.user_data import flat_positions, read_drops

POSITIONS = power.load_test_drops().positions_m[:30]
DROPS = flat_positions(POSITIONS).numpy()
RANDOM = np.random.default_rng(0)
INPUTS, TARGETS = RANDOM.normal(0, 0.1, (60, 12)), RANDOM.uniform(0, 1, (60, 8))
FEATURES = [f"p{index}" for index in range(12)]
pytestmark = pytest.mark.usefixtures("in_empty_folder")


def write(name, table, header=()):
    if name.endswith(".npy"):
        np.save(name, table)
    else:
        np.savetxt(name, table, "%.17g", ",", header=",".join(header), comments="")
    return name


def changed(table, place, value):
    table = table.copy()
    table[place] = value
    return table


def drops_of(name, table, header=()):
    return read_drops(Path(write(name, table, header)), power.PowerTask().settings).positions_m


def beam_task(inputs, header=(), targets=TARGETS, target_header=()):
    data = [write("x.csv", inputs, header), write("y.csv", targets, target_header)]
    return beam.BeamTask(antennas_y=2, antennas_z=2, data=data)


@pytest.mark.parametrize("name", ["d.csv", "d.npy"])
@pytest.mark.parametrize(
    "table",
    [
        np.r_[[np.arange(1, 41)], DROPS],
        np.r_[[np.arange(40)], DROPS],
        np.c_[np.arange(30), DROPS],
        np.r_[[np.arange(41)], np.c_[np.arange(1, 31), DROPS]],
        np.c_[np.arange(1, 41), DROPS.T],
        np.r_[[np.arange(1, 31)], DROPS.T],
    ],
)
def test_numbering_is_no_drop_and_no_position(name, table):
    assert torch.equal(drops_of(name, table), POSITIONS)


def test_users_on_their_cells_edges_are_at_home():
    edges = changed(DROPS, (3, [0, 20, 19, 39]), [0, 500.2, 499.8, 1000])
    np.testing.assert_array_equal(flat_positions(drops_of("d.csv", edges)), edges)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (np.r_[DROPS, [DROPS.sum(0)]], "row 32 is no sample, but the sum"),
        (np.r_[DROPS, [DROPS.mean(0).round(1)]], "row 32 is no sample, but the mean"),
        (np.r_[DROPS, [DROPS.min(0), DROPS.max(0)]], "row 32 is no sample, but the minimum"),
        (changed(DROPS, (4, 6), -9999), r"row 6, user 2 of cell 2 is at \(-9999, "),
        (changed(DROPS, 4, -9999), "row 6, user 1 of cell 1"),
        (changed(DROPS, 4, 0), "row 6, user 1 of cell 2"),
        (changed(DROPS, (9, 0), 510), "row 11, user 1 of cell 1 .* x from 0 to 500 m"),
        (changed(DROPS, (slice(None), 0), 600), "29 more of the 30 drops"),
        (DROPS[:, np.arange(40).reshape(2, 2, 2, 5).swapaxes(1, 2).ravel()], "along y first"),
    ],
)
def test_row_that_is_no_drop_is_named(table, message):
    with pytest.raises(InputError, match=message):
        drops_of("d.csv", table, [f"c{index}" for index in range(40)])


def test_drop_with_impossible_powers_is_named():
    powers = changed(np.full((30, 4, 5), 99.0), (6, 2, 0), 9999)
    np.savez("d.npz", positions_m=DROPS, powers_mw=powers)
    with pytest.raises(InputError, match=r"drop 7 .* cell 3"):
        read_drops(Path("d.npz"), power.PowerTask().settings)


@pytest.mark.parametrize("name", ["user", "Unnamed: 0", "UE_ID", "userId", "Nr.", "timestamp"])
def test_named_id_column_is_left_out(name):
    ids = 1000 + 3 * RANDOM.permutation(60)
    table, header = np.insert(INPUTS, 2, ids, 1), [*FEATURES[:2], name, *FEATURES[2:]]
    task = beam_task(table, header, np.c_[ids, TARGETS], [name, *"abcdefgh"])
    assert torch.equal(task.users.inputs, torch.from_numpy(INPUTS).float())
    shares = TARGETS / TARGETS.max(1, keepdims=True)
    assert torch.equal(task.users.all_targets[:, 0], torch.from_numpy(shares).float())
    assert task.threat_model.parse("-20dB") == pytest.approx(0.01, rel=0.05)


@pytest.mark.parametrize(
    ("table", "header", "width"),
    [
        (np.c_[np.arange(60), INPUTS], (), 12),
        (np.c_[INPUTS, RANDOM.permutation(60) + 1], [*FEATURES, "car"], 12),
        (np.r_[[np.arange(1, 13)], INPUTS], (), 12),
        (np.r_[[[0, 1]], INPUTS[:, :2]], (), 2),
        (INPUTS, ["user", *FEATURES[1:]], 12),
    ],
)
def test_numbering_is_left_out_of_the_inputs_and_nothing_else(table, header, width):
    expected = torch.from_numpy(INPUTS[:, :width]).float()
    assert torch.equal(beam_task(table, header).users.inputs, expected)


@pytest.mark.parametrize(
    ("table", "header", "message"),
    [
        (
            np.c_[np.arange(60) // 5, INPUTS],
            ["drive", *FEATURES],
            "column 'drive' runs from 0 to 11",
        ),
        (np.c_[INPUTS, np.arange(60) / 3], (), "column 13 runs from 0 to 19.6"),
        (np.c_[np.arange(60), INPUTS[:, :2]], (), "column 1 runs from 0 to 59"),
        (changed(INPUTS, (7, 3), -999), FEATURES, "row 9, column 'p3' is -999"),
        (changed(INPUTS, slice(20, 50), -99), (), "row 21, column 1 is -99"),
        (np.r_[INPUTS[:59], [INPUTS[:59].mean(0)]], (), "row 60 is no sample, but the mean"),
        (np.r_[INPUTS, [INPUTS.sum(0)]], (), "the same samples, with no totals"),
        ([33.42, -111.93] + 1e-3 * INPUTS[:, :2], ["lat", "lon"], "'lat' .* raw GPS"),
        ([413_000, 3_698_000] + 100 * INPUTS[:, :2], (), "column 1 .* UTM"),
    ],
)
def test_what_would_spoil_the_inputs_is_named(table, header, message):
    with pytest.raises(InputError, match=message):
        beam_task(table, header).users  # noqa: B018


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("time_of_arrival", RANDOM.uniform(0, 0.2, 60)),
        ("previous_beam_index", RANDOM.integers(0, 2, 60)),
        ("line_of_sight", RANDOM.integers(0, 2, 60)),
    ],
)
def test_measurement_that_resembles_an_id_stays_an_input(name, column):
    table = np.c_[INPUTS / 4, column]
    inputs = beam_task(table, [*FEATURES, name]).users.inputs
    np.testing.assert_array_equal(inputs, table.astype(np.float32))


@pytest.mark.parametrize("last", [0, 1e-4])
def test_weak_last_user_is_no_summary_but_a_mean_is(last):
    gains = np.logspace(0, -4, 60)[:, None]
    table = changed(INPUTS * gains, -1, last * INPUTS[-1])
    np.testing.assert_array_equal(beam_task(table).users.inputs, table.astype(np.float32))
    with pytest.raises(InputError, match="no sample, but the mean"):
        _ = beam_task(changed(table, -1, table[:-1].mean(0))).users


def test_targets_out_of_range_or_order_are_named():
    with pytest.raises(InputError, match=r"y\.csv: .* row 5, column 2 is -9999"):
        beam_task(INPUTS, (), changed(TARGETS, (4, 1), -9999)).users  # noqa: B018
    ids = np.arange(60)
    with pytest.raises(InputError, match="sort both"):
        beam_task(np.c_[ids, INPUTS], (), np.c_[ids[::-1], TARGETS]).users  # noqa: B018


def test_offset_that_float32_keeps_can_be_tested_on_but_not_learnt_from():
    task = beam_task(50 + INPUTS[:, :2])
    assert len(task.users.inputs.unique(dim=0)) == 60
    with pytest.raises(InputError, match="would learn nothing; subtract a fixed origin"):
        task.training_setup.records(None, torch.device("cpu"), silent)


@pytest.mark.slow
def test_deepsense_positions_are_refused_raw_and_learnt_centred(run, reference_data):
    folder = reference_data / "networks/deepsense"
    places = np.load(folder / "scenario1_unit2_loc_1-2422.npy")
    powers = np.load(folder / "scenario1_unit1_pwr_60ghz_1-2422.npy")
    targets, train = (
        powers / powers.max(1, keepdims=True),
        "--task beam --antennas-z 1 --data d.npz",
    )
    np.savez("d.npz", inputs=places, targets=targets)
    assert "raw GPS" in run(f"train {train} --out m.safetensors", 1)
    np.savez("d.npz", inputs=(places - places[0]) * 5e3, targets=targets)
    run(f"train {train} --steps 60 --batch-size 128 --out m.safetensors")
    (row,) = run(f"attack {train} --model m.safetensors --attack fgsm --json")["rows"]
    assert row["clean_gain_ratio"] > row["constant_gain_ratio"]
