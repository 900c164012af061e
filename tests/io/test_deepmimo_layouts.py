"""The forms that DeepMIMO's official downloads take, and its numbering of rows."""

import json
import shutil

import numpy as np
import pytest
import scipy.io
import torch

from advmimo import InputError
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

CHANNELS = np.array([[expected_channel(b, u) for u in range(USERS)] for b in range(STATIONS)])


def edit(path, change):
    variables = {k: v for k, v in scipy.io.loadmat(path).items() if not k.startswith("__")}
    change(variables)
    scipy.io.savemat(path, variables)


def written(folder, write):
    folder.mkdir(parents=True, exist_ok=True)
    write(folder)
    return folder


def later_scene(first, name):
    """Its files are all empty, so reading any of them fails."""
    first.with_name(name).mkdir()
    for file in first.iterdir():
        (first.with_name(name) / file.name).touch()


def v2_with_links_between_stations(top):
    write_v2(top)
    scipy.io.savemat(top / "s.BSBS.params.mat", {"num_TX_BS": 3, "BS_grids": [[1, 1, 3]]})
    scipy.io.savemat(top / "s.1.CIR.BSBS.mat", {"CIR_array_full": [0]})


def v2_with_other_variable_names(top):
    write_v2(top)
    edit(top / "s.Loc.mat", lambda v: v.update(places=v.pop("Loc_array_full")))


def v2_dynamic(top):
    later_scene(written(top / "scene_0", v2_with_links_between_stations), "scene_1")


def v3_dynamic(top):
    shutil.move(written(top / "scene_2", write_v3) / "params.mat", top)
    later_scene(top / "scene_2", "scene_10")


def v3_one_scene(top):
    v3_dynamic(top)
    return top / "scene_2"


def v3_moving_users(top):
    v3_dynamic(top)
    edit(top / "params.mat", lambda v: v.update(user_grids=[[1, 1, 1]]))


def v3_without_tx_loc(top):
    write_v3(top)
    for file in top.glob("BS*"):
        edit(file, lambda v: v.pop("tx_loc"))
    for number in range(1, STATIONS + 1):
        table = np.pad(STATION_POSITIONS, [(0, 0), (0, 2)])
        scipy.io.savemat(top / f"BS{number}_BS.mat", {"rx_locs": table})


def v3_dual_polarised(top):
    def polarise(variables):
        vertical = variables.pop("channels")
        variables.update(channels_HH=vertical[:, ::-1], channels_VV=vertical)

    write_v3(top)
    for file in top.glob("BS*"):
        edit(file, polarise)


def v4_npy(top):
    write_v4(top, lambda stem, arrays: np.save(f"{stem}.npy", *arrays.values()))


def v4_numbered_scenes(top):
    later_scene(written(top / "o2_dyn_3p5_0", write_v4), "o2_dyn_3p5_1")


def v4_parameters_above_the_scenes(top):
    shutil.move(written(top / "scene_0000", write_v4) / "params.json", top)
    later_scene(top / "scene_0000", "scene_0001")


def v4_scenes_of_any_name(top):
    file = written(top / "at_05_ms", write_v4) / "params.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"scene": {"num_scenes": 2}}))
    later_scene(top / "at_05_ms", "at_10_ms")


@pytest.mark.parametrize(
    "write",
    [
        *(v2_with_links_between_stations, v2_with_other_variable_names, v2_dynamic),
        *(v3_dynamic, v3_one_scene, v3_moving_users, v3_without_tx_loc, v3_dual_polarised),
        *(v4_npy, v4_numbered_scenes, v4_parameters_above_the_scenes, v4_scenes_of_any_name),
    ],
)
def test_every_official_layout_gives_the_same_channels(tmp_path, write):
    scenario = beam.load_scenario(write(tmp_path) or tmp_path)
    np.testing.assert_allclose(scenario.channels(), CHANNELS, atol=1e-11)
    np.testing.assert_array_equal(scenario.rays.bs_positions_m, STATION_POSITIONS)
    np.testing.assert_array_equal(scenario.rays.user_positions_m, POSITIONS)


def test_what_is_not_one_scenario_is_named(tmp_path):
    for name in ("i1_2p4", "i1_2p5"):
        written(tmp_path / name, v3_without_tx_loc)
    (tmp_path / "i1_2p4/BS2_BS.mat").unlink()
    edit(tmp_path / "i1_2p5/params.mat", lambda v: v.update(user_grids=[[1, 22]]))
    (tmp_path / "o1_60.zip").touch()
    for name, message in [
        (".", "give one of them: i1_2p4, i1_2p5"),
        ("i1_2p4", "no tx_loc, and there is no BS2_BS.mat"),
        ("i1_2p5", "user_grids must be"),
        ("i1_2p4/params.mat", "give the whole folder"),
        ("o1_60.zip", "unpacked"),
    ]:
        with pytest.raises(InputError, match=message):
            beam.load_scenario(tmp_path / name, base_stations=[2], rows=(1, 1))


def cross_street(folder, write):
    """The second grid, users 12 to 21, stored as 5 columns of 2."""
    write(folder)
    for file in folder.glob("*params.mat"):
        edit(file, lambda v: v.update(user_grids=[[1, 3, 4, 0], [4, 5, 5, 1]]))
    for file in folder.glob("rx_pos_*_r001.npz"):
        np.savez(file, rx_pos=[[9.0 + x, 7 + y, 2] for y in range(5) for x in range(2)])


# As DeepMIMOv3 0.2.9's find_users_from_rows and deepmimo 4.0.5's compat_v3 choose them.
@pytest.mark.parametrize("write", [write_v2, write_v3, write_v4])
@pytest.mark.parametrize(
    ("rows", "users"),
    [
        ((3, 4), [8, 9, 10, 11, 12, 14, 16, 18, 20]),
        ((5, 5), [13, 15, 17, 19, 21]),
        ((4, 5), list(range(12, 22))),
    ],
)
def test_a_cross_streets_rows_are_its_columns(tmp_path, write, rows, users):
    cross_street(tmp_path, write)
    scenario, whole = beam.load_scenario(tmp_path, rows=rows), beam.load_scenario(tmp_path)
    assert list(scenario.rays.users) == users
    assert torch.equal(scenario.rays.user_positions_m, whole.rays.user_positions_m[users])
    np.testing.assert_allclose(scenario.channels(), CHANNELS[:, users], atol=1e-11)
    np.testing.assert_allclose(scenario.channels(users[::-2]), CHANNELS[:, users[::-2]], atol=1e-11)


def test_a_user_between_the_chosen_rows_is_refused(tmp_path):
    cross_street(tmp_path, write_v4)
    with pytest.raises(InputError, match=r"no user 14; .* chosen rows, from 13 to 21"):
        beam.load_scenario(tmp_path, rows=(5, 5)).channels([14])


def test_scattered_users_are_one_row(tmp_path):
    write_v4(tmp_path)
    for file in tmp_path.glob("rx_pos_*_r000.npz"):
        np.savez(file, rx_pos=np.random.default_rng(0).uniform(0, 50, (12, 3)))
    assert beam.load_scenario(tmp_path, rows=(1, 1)).rays.users == range(12)
