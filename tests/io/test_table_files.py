"""Tables and arrays as other programs save them: the clean file's values, or the cause."""

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse

from advmimo import InputError
from advmimo.io import load_model
from advmimo.io.whole_arrays import read_arrays
from advmimo.tasks import beam
from tests.io.deepmimo_folders import write_v2, write_v3, write_v4
from tests.io.support import POINTER
from tests.tasks.test_user_data import write_v73

VALUES = [[1.5, -2.0, 300.0], [4.0, 5.25, 6.0]]
NAMES = ["x", "y", "z"]
BODY = "1.5,-2,3e2\n4,5.25,6\n"


def read_text(folder, text):
    (folder / "t.csv").write_text(text)
    return read_arrays(folder / "t.csv")


@pytest.mark.parametrize(
    ("text", "header"),
    [
        ("x,y,z\nm,m,m\n" + BODY, NAMES),
        ("user,user,user\nx,y,z\n" + BODY, NAMES),
        ("x,y,z,note\n1.5,-2,3e2,\n4,5.25,6,checked\n", NAMES),
        ("time,x,y,z\n2024-01-02 10:00,1.5,-2,3e2\n2024-01-02 10:01,4,5.25,6\n", NAMES),
        ('"x" "y" "z"\n"1" 1.5 -2 3e2\n"2" 4 5.25 6\n', NAMES),
        ("# positions of all the users\n1.5 -2 3e2\n4 5.25 6\n", None),
        ('p,z\n"[1.5, -2]",3e2\n"(4, 5.25)",6\n', ["p[0]", "p[1]", "z"]),
        ("p\n[ 1.5 -2.  3e2]\n[4.   5.25 6.  ]\n", ["p[0]", "p[1]", "p[2]"]),
    ],
    ids=["units", "groups", "few remarks", "times", "R", "comment", "lists", "arrays"],
)
def test_a_tables_values_and_names(tmp_path, text, header):
    contents = read_text(tmp_path, text)
    assert (contents.arrays["t"].tolist(), contents.header) == (VALUES, header)


def test_rows_know_their_lines(tmp_path):
    contents = read_text(tmp_path, "Title\n\nx,y,z\n1,2,3\n# left out\n\n4,5,6\n")
    assert list(contents.lines) == [4, 7]


def test_complex_cells_from_matlab_and_numpy(tmp_path):
    expected = np.array([[1.5 - 2e-3j, -2j], [3, -4 + 5j]])
    assert np.array_equal(read_text(tmp_path, "1.5-2e-3i,-2i\n3,-4 + 5i").arrays["t"], expected)
    np.savetxt(tmp_path / "t.txt", expected)
    assert np.array_equal(read_arrays(tmp_path / "t.txt").arrays["t"], expected)


def test_published_table_with_a_list_in_each_cell(reference_data):
    contents = read_arrays(reference_data / "networks/drone/scenario23_pos_beam_test.csv")
    (table,) = contents.arrays.values()
    assert contents.header[-3:] == ["unit2_pos[0]", "unit2_pos[1]", "unit1_beam"]
    assert table[0, -3:].tolist() == [0.35734657983549817, 0.41545693348920276, 17]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y,z\n1.5,NA,NA\n" + BODY, "row 2, column 2: 'NA'"),
        ("#N/A,#N/A,#N/A\n" + BODY, "row 1, column 1: '#N/A'"),
        ("x,y,z\n1.5,,\n" + BODY, "row 2, column 2: the cell is empty"),
        ("x,y,z\n1,2,NA\n4,5,NA\n", "row 2, column 3: 'NA'"),
        ("x,y,z\n1,2,3.5 m\n4,5,6 m\n", "row 2, column 3: '3.5 m'"),
        ('x,y,z\n1,2,"1,234.5"\n4,5,"2,345.6"\n', "row 2, column 3: '1,234.5'"),
        ("x,y,p\n1,2,[1 2 ... 9]\n4,5,[2 3 ... 8]\n", "row 2, column 3"),
        ("p,z\n[1 2],3\n[1 2],3\n[1 2 3],4\n", "row 4, column 1: it holds 3 numbers"),
    ],
)
def test_no_row_or_column_of_numbers_is_dropped_unsaid(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_text(tmp_path, text)


def test_arrays_of_other_types_give_their_numbers(tmp_path):
    fields = [*((name, "f8") for name in NAMES), ("note", "U2")]
    np.save(tmp_path / "fields.npy", np.array([(*row, "ok") for row in VALUES], fields))
    assert read_arrays(tmp_path / "fields.npy").header == NAMES
    np.savez(tmp_path / "notes.npz", VALUES, settings={"seed": 1})
    scipy.io.savemat(tmp_path / "sparse.mat", {"a": scipy.sparse.csc_array(VALUES)})
    np.save(tmp_path / "one_hot.npy", np.eye(2, dtype=bool))
    for name in ("fields.npy", "notes.npz", "sparse.mat", "one_hot.npy"):
        (array,) = read_arrays(tmp_path / name).arrays.values()
        assert array.tolist() == ([[1, 0], [0, 1]] if name == "one_hot.npy" else VALUES)


def test_sound_files_with_no_plain_array_are_not_called_damaged(tmp_path):
    np.save(tmp_path / "objects.npy", {"x": VALUES})
    scipy.io.savemat(tmp_path / "struct.mat", {"data": {"x": VALUES}})
    write_v73(tmp_path / "table.mat", {"drops": np.ones((6, 1), np.uint32)})
    with h5py.File(tmp_path / "table.mat", "a") as file:
        file["drops"].attrs["MATLAB_object_decode"] = 3
    (tmp_path / "octave.mat").write_text("# Created by Octave 8.4.0\n# name: x\n# type: scalar\n1")
    np.savetxt(tmp_path / "ascii.mat", VALUES)
    for name, message in [
        ("objects.npy", "pickled objects: objects"),
        ("struct.mat", "no plain array of numbers.*: data"),
        ("table.mat", "no plain array of numbers.*: drops"),
        ("octave.mat", "use save -v7"),
        ("ascii.mat", "use save -v7"),
    ]:
        with pytest.raises(InputError, match=message):
            read_arrays(tmp_path / name)


@pytest.mark.parametrize("suffix", ["csv", "npy", "npz", "mat", "h5", "keras", "onnx", "pt"])
def test_every_reader_names_a_git_lfs_pointer(tmp_path, suffix):
    (tmp_path / f"a.{suffix}").write_text(POINTER)
    read = read_arrays if suffix in ("csv", "npy", "npz", "mat") else load_model
    with pytest.raises(InputError, match=f"a.{suffix} is a Git LFS pointer"):
        read(tmp_path / f"a.{suffix}")


@pytest.mark.parametrize("write", [write_v2, write_v3, write_v4])
def test_a_git_lfs_pointer_in_a_scenario_is_named(tmp_path, write):
    write(tmp_path)
    for path in [path for path in tmp_path.iterdir() if "_pos_" not in path.name]:
        content = path.read_bytes()
        path.write_text(POINTER)
        with pytest.raises(InputError, match=f"{path.name} is a Git LFS pointer"):
            beam.load_scenario(tmp_path)
        path.write_bytes(content)


def test_numbered_columns_out_of_order_are_not_taken_as_they_stand(tmp_path):
    with pytest.raises(InputError, match=r"t\.csv:g0\.\.g2 for that order"):
        read_text(tmp_path, "g2,g1,g0\n" + BODY)
