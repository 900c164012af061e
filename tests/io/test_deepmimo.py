"""DeepMIMO's three layouts: the small folders of `deepmimo_folders`, and the reference ones."""

import json
import shutil

import numpy as np
import pytest
import scipy.io
import torch

from advmimo import InputError
from advmimo.io.deepmimo import v4
from advmimo.tasks import beam
from tests.io.deepmimo_folders import (
    POSITIONS,
    STATION_POSITIONS,
    STATIONS,
    USERS,
    expected_channel,
    write_v2,
    write_v3,
    write_v4,
)


def write_v4_mat(folder):
    write_v4(folder, lambda stem, arrays: scipy.io.savemat(f"{stem}.mat", arrays))


@pytest.fixture(params=[write_v2, write_v3, write_v4, write_v4_mat])
def folder(request, tmp_path):
    (tmp_path / "mine").mkdir()
    request.param(tmp_path / "mine")
    return tmp_path / "mine"


def test_unsorted_and_late_paths_and_transmit_power(folder):
    scenario = beam.load_scenario(folder)
    expected = np.array(
        [[expected_channel(b, user) for user in range(USERS)] for b in range(STATIONS)]
    )
    assert np.abs(scenario.channels().numpy() - expected).max() < 2e-6 * np.abs(expected).max()
    assert scenario.served(beam.Radio()).tolist() == expected.any((0, 2, 3)).tolist()
    np.testing.assert_array_equal(scenario.rays.bs_positions_m, STATION_POSITIONS)
    assert scenario.rays.carrier_hz == 28e9


@pytest.mark.parametrize(
    ("rows", "users"), [((1, 1), range(4)), ((3, 4), range(8, 17)), ((5, 5), range(17, 22))]
)
def test_numbers_mean_the_same_in_every_version(folder, rows, users):
    scenario = beam.load_scenario(folder, base_stations=[3, 1], rows=rows)
    assert scenario.rays.users == users
    np.testing.assert_array_equal(scenario.rays.user_positions_m, POSITIONS[users])
    channels = scenario.channels(users=[users[-1]], subcarrier_numbers=[63, 2])
    expected = [expected_channel(station, users[-1])[:, [63, 2]] for station in (2, 0)]
    np.testing.assert_allclose(channels[:, 0], expected, atol=1e-11)


def test_numbers_out_of_range_give_the_valid_range(folder):
    for options, message in [
        ({"base_stations": [0]}, "no base station 0; the valid ones are 1 to 3"),
        ({"base_stations": [1, 1]}, "each once"),
        ({"rows": (0, 2)}, "the valid ones are 1 to 5"),
        ({"rows": (2, 1)}, "the valid ones are 1 to 5"),
        ({"rows": (5, 6)}, "no rows 5 to 6; the valid ones are 1 to 5"),
    ]:
        with pytest.raises(InputError, match=message):
            beam.load_scenario(folder, **options)
    scenario = beam.load_scenario(folder, rows=(2, 3))
    for options, message in [
        ({"users": [3]}, "no user 3; the valid ones are 4 to 11"),
        ({"users": [-1]}, "no user -1"),
        ({"users": [4.5]}, "whole numbers"),
        ({"subcarrier_numbers": [1024]}, "no subcarrier 1024; the valid ones are 0 to 1023"),
        ({"used_subcarriers": 2000}, "from 1 to 1,024"),
    ]:
        with pytest.raises(InputError, match=message):
            scenario.channels(**options)


def test_truncated_or_missing_file_is_named(folder):
    # Version 4 repeats the positions in files that are not read.
    for path in [path for path in sorted(folder.iterdir()) if "_pos_" not in path.name]:
        content = path.read_bytes()
        path.write_bytes(content[: len(content) * 2 // 3])
        with pytest.raises(InputError, match=path.name):
            beam.load_scenario(folder)
        path.unlink()
        with pytest.raises(InputError, match=f"{path.stem}|not their \\*.params|holds user"):
            beam.load_scenario(folder)
        path.write_bytes(content)


def test_preset_follows_the_folders_name(folder, monkeypatch):
    monkeypatch.setitem(beam.PRESETS, "o2_dyn_3p5", ((1, 2), (2, 3)))
    download = folder.with_name("O2_dyn_3p5")
    shutil.copytree(folder, download / "O2_dyn_3p5" / "scene_0")
    for scenario in (beam.load_scenario(download), beam.load_scenario(folder, preset="O2_dyn_3p5")):
        assert (scenario.rays.base_stations, scenario.rays.users) == ([1, 2], range(4, 12))
    assert beam.load_scenario(download, base_stations=[3]).rays.base_stations == [3]


def test_arrays_that_hold_pickles_are_refused(tmp_path):
    write_v4(tmp_path)
    np.savez(tmp_path / "power_t004_tx000_r000.npz", power=np.array([[print]]))
    with pytest.raises(InputError, match="power_t004_tx000_r000"):
        beam.load_scenario(tmp_path)


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("v2_new_york", "new_york"),
        ("v3_new_york", "new_york"),
        ("v4_canyon_cars_28", "canyon_cars_28"),
    ],
)
def test_channels_match_the_official_generators(reference_data, name, reference):
    official = np.load(reference_data / f"beam/channels_{reference}.npz")
    scenario = beam.load_scenario(reference_data / "beam" / name, base_stations=[1, 2])
    ours, theirs = scenario.channels(users=official["user_idx"]), torch.from_numpy(official["H"])
    assert ((ours - theirs).norm(dim=(2, 3)) <= 1e-5 * theirs.norm(dim=(2, 3))).all()
    assert (ours - theirs).abs().max() <= 1e-5 * theirs.abs().max()


def test_o1_base_stations_are_chosen_by_name(reference_data):
    known = v4.transmitters(json.loads((reference_data / "beam/v4_o1_60_params.json").read_text()))
    assert [known[number][0] for number in range(1, 7)] == [5, 8, 4, 7, 3, 6]
