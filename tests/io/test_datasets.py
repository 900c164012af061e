import pickle
import struct
import tracemalloc

import h5py
import numpy as np
import pytest
import scipy.io
import torch

from advmimo.errors import InputError
from advmimo.io import hdf5_arrays, numpy_files
from advmimo.io.datasets import array_names, beside, files_of, open_array, open_arrays
from advmimo.io.whole_arrays import read_arrays

X = np.random.default_rng(0).normal(size=(40, 3, 2)).astype(np.float32)
Z = X + 1j * X[::-1]
NAMES = np.array(["BPSK", "16QAM", "FM", "é"] * 10)
ALL = slice(None)
MAT_73 = b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM"
pytestmark = pytest.mark.usefixtures("in_empty_folder")


def hdf5(values, **options):
    with h5py.File("d.h5", "w") as file:
        file.create_dataset("train/X", data=values, **options)
        file["train/snr"] = np.arange(len(values))
    return "d.h5:train/x"


def npy(values):
    np.save("d.npy", values)
    return "d.npy"


def npz(values, save=np.savez):
    save("d.npz", other=np.arange(3), X=values)
    return "d.npz:x"


def mat(values):
    scipy.io.savemat("d.mat", {"data": {"X": values, "fs": 1.0}}, do_compression=True)
    return "d.mat:data/X"


def mat73(values, kind="single", fill=None):
    with h5py.File("d.mat", "w", userblock_size=512) as file:
        file["X"] = fill(file) if fill else values.T
        file["X"].attrs["MATLAB_class"] = np.bytes_(kind)
    with open("d.mat", "r+b") as file:  # noqa: PTH123
        file.write(MAT_73)
    return "d.mat"


def fields(values, *names):
    return np.rec.fromarrays([values.real, values.imag], names=names)


def codes(names):
    return np.array([[ord(letter) for letter in name] for name in names], np.uint16).T


def cells(file):
    for at, name in enumerate(NAMES):
        file[f"#refs#/{at}"] = codes([name])
        file[f"#refs#/{at}"].attrs["MATLAB_class"] = np.bytes_("char")
    return np.array([[file[f"#refs#/{at}"].ref for at in range(len(NAMES))]], h5py.ref_dtype)


SAVED = {
    "npy": (X, npy),
    "fortran, big-endian": (X, lambda x: npy(np.asfortranarray(x.astype(">f4")))),
    "npz": (Z, npz),
    "fortran npz": (X, lambda x: npz(np.asfortranarray(x))),
    "compressed npz": (X, lambda x: npz(x, np.savez_compressed)),
    "hdf5": (Z, hdf5),
    "chunks": (X, lambda x: hdf5(x.astype(">f4"), chunks=(7, 2, 1), compression="gzip")),
    "real, imag": (Z, lambda z: hdf5(fields(z, "real", "imag"))),
    "Q, I": (Z, lambda z: hdf5(fields(z.imag + 1j * z.real, "Q", "I"))),
    "mat": (Z, mat),
    "mat 7.3": (Z, lambda z: mat73(fields(z, "real", "imag"))),
    "tensor": (Z, lambda z: torch.tensor(z.conj(), requires_grad=True).conj()),
    "names": (NAMES, npy),
    "list of names": (NAMES, list),
    "bytes": (NAMES, lambda names: hdf5(np.char.encode(names))),
    "hdf5 text": (NAMES, lambda names: hdf5(names.tolist())),
    "char": (NAMES, mat),
    "cell": (NAMES, lambda names: mat(names.astype(object))),
    "char 7.3": (NAMES, lambda names: mat73(codes(np.char.ljust(names, 5)).T, "char")),
    "cell 7.3": (NAMES, lambda names: mat73(names, "cell", cells)),
}


@pytest.mark.parametrize("block", [100, 2**25])
@pytest.mark.parametrize("kind", SAVED)
def test_any_rows_are_those_that_were_saved(kind, block, monkeypatch):
    for module in (numpy_files, hdf5_arrays):
        monkeypatch.setattr(module, "BLOCK_BYTES", block)
    monkeypatch.setattr(hdf5_arrays, "_ROWS_AT_ONCE", 3)
    values, save = SAVED[kind]
    stored = pickle.loads(pickle.dumps(open_array(save(values))))
    assert (stored.shape, stored.is_text) == (values.shape, values is NAMES)
    for rows in (np.array([39, 0, 7, 7, 8, 21]), slice(3, 30, 2), ALL, slice(0)):
        np.testing.assert_array_equal(stored.take(rows), values[rows])
    assert stored.is_text or stored.take(ALL).dtype == values.dtype
    np.testing.assert_array_equal(np.concatenate(list(stored.blocks())), values)
    last = stored.samples_last().take(np.array([1, 0]))
    np.testing.assert_array_equal(last, np.moveaxis(values, -1, 0)[[1, 0]])


def test_what_is_taken_is_a_copy():
    open_array(X).take(ALL)[:] = 0
    assert X.all()


@pytest.mark.parametrize("suffix", [".npy", ".h5"])
def test_only_the_rows_asked_for_are_read(suffix):
    shape, rows = (2**19 + 1, 1024, 2), np.array([2**19, 5])
    if suffix == ".npy":
        np.lib.format.open_memmap("big.npy", "w+", np.float32, shape)[rows] = 1
    else:
        with h5py.File("big.h5", "w") as file:
            file.create_dataset("X", shape, np.float32)[np.sort(rows)] = np.ones((2, 1024, 2))
    tracemalloc.start()
    stored = open_array(f"big{suffix}")
    assert stored.take(np.array([*rows, 9])).mean((1, 2)).tolist() == [1, 1, 0]
    with pytest.raises(InputError, match="4,294,975,488 bytes, and the limit is"):
        stored.take(ALL)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7


def test_columns_of_arrays_and_records():
    table = X.reshape(40, 6)
    np.testing.assert_array_equal(
        open_array(hdf5(table) + ":2..3,6").take(ALL), table[:, [1, 2, 5]]
    )
    inputs, labels = open_arrays([npy(table), "d.npy:1"])
    np.testing.assert_array_equal(inputs.take(ALL), table[:, 1:])
    np.testing.assert_array_equal(labels.take(ALL), table[:, 0])
    records = npy(np.rec.fromarrays([X, NAMES], [("iq", "f4", (3, 2)), ("mod", "U5")]))
    np.testing.assert_array_equal(open_array(f"{records}:IQ").take(ALL), X)
    np.testing.assert_array_equal(open_array(f"{records}:mod").take(ALL), NAMES)


def test_data_frames():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"id": range(40), "pos": list(X[:, 0]), "mod": NAMES})
    np.testing.assert_array_equal(open_array(frame).take(ALL), X[:, 0])
    np.testing.assert_array_equal(open_array(beside("MOD", [frame])).take(ALL), NAMES)
    np.testing.assert_array_equal(open_array(frame["mod"].astype("category")).take(ALL), NAMES)
    with pytest.raises(InputError, match=r"labels: entry 2 .* is missing"):
        open_array(pandas.Series(["FM", None]), "labels")


def test_names_of_files_and_of_what_lies_beside_them():
    assert beside("SNR", [hdf5(X)]) == "d.h5:train/SNR"
    assert beside("other.npy", ["d.h5:train/X"]) == "other.npy"
    assert array_names("d.h5:train/X") == ["train/X", "train/snr"]
    np.savez("10:30.npz", x=X, X=Z)
    assert [files_of(each) and files_of(each).name for each in ("10:30.npz:x", "no.csv:a", X)] == [
        "10:30.npz",
        "no.csv",
        None,
    ]
    assert [open_array(f"10:30.npz:{name}").dtype for name in "xX"] == [X.dtype, Z.dtype]


def test_tasks_that_read_whole_arrays_take_sources_too():
    assert list(read_arrays(hdf5(X)).arrays) == ["train/x"]
    np.testing.assert_array_equal(read_arrays("d.h5", ["train/X"]).arrays["train/X"], X)


def opaque_mat():
    """As MATLAB saves a categorical array beside plain ones, in version 7."""

    def element(kind, content):
        return struct.pack("<II", kind, len(content)) + content + bytes(-len(content) % 8)

    scipy.io.savemat("d.mat", {"X": X})
    texts = b"".join(element(1, text) for text in (b"Y", b"MCOS", b"categorical"))
    ids = element(6, struct.pack("<II", 13, 0)) + element(5, struct.pack("<ii", 1, 1))
    ids += element(1, b"") + element(6, struct.pack("<I", 0xDD000000))
    with open("d.mat", "ab") as file:  # noqa: PTH123
        file.write(element(14, element(6, struct.pack("<II", 17, 0)) + texts + element(14, ids)))
    return "d.mat:Y"


def test_a_matlab_object_does_not_hide_the_arrays_beside_it():
    opaque_mat()
    np.testing.assert_array_equal(open_array("d.mat:X").take(ALL), X)


def in_hdf5(make):
    def save():
        with h5py.File("other.h5", "w") as file:
            file["X"] = X
        with h5py.File("d.h5", "w") as file:
            make(file)
        return "d.h5:X"

    return save


def virtual(file):
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[:] = h5py.VirtualSource("other.h5", "X", X.shape)
    file.create_virtual_dataset("X", layout)


def blank(file):
    file.create_dataset("X", (10**12, 2), "f4", chunks=(1, 2))[0] = 1


def unfinished(file):
    file.create_dataset("X", X.shape, "f4", chunks=(7, 1, 2))[:20] = X[:20]


def cut_short():
    with open(npy(X), "r+b") as file:  # noqa: PTH123
        file.truncate(900)
    return "d.npy"


REFUSED = {
    "several arrays: other, X; name one, as in d.npz:other": lambda: npz(X)[:5],
    "no array 'y', only: other, X": lambda: npz(X)[:6] + "y",
    "nothing.h5: no such file": lambda: "nothing.h5:X",
    r"two axes, not of shape \[40, 3, 2\]": lambda: npy(X) + ":1",
    "Python objects.*astype": lambda: npy(NAMES.astype(object)),
    "single value": lambda: npy(np.float32(1)),
    "is empty": lambda: npy(X[:0]),
    "holds less": cut_short,
    "categorical.*cellstr": opaque_mat,
    "one name in each cell": lambda: mat(np.array([np.ones(2), np.ones(3)], object)),
    "is a link": in_hdf5(lambda file: file.update(X=h5py.ExternalLink("other.h5", "X"))),
    "stored in other files": in_hdf5(virtual),
    "in other files": in_hdf5(
        lambda file: file.create_dataset("X", (4,), "f4", external=[("other.h5", 0, 16)])
    ),
    "no values were ever written": in_hdf5(lambda file: file.create_dataset("X", (4, 2), "f4")),
    "the end of /X was never written": in_hdf5(unfinished),
    "1,100 times its own size": in_hdf5(blank),
    "differ in shape": lambda: [[1, 2], [3]],
    "masked": lambda: np.ma.masked_less(X, 0),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_cause(message):
    source = REFUSED[message]()
    with pytest.raises(InputError, match=message):
        open_array(source)
