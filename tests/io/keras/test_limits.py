"""A file past the limits is refused at once, and before anything large is allocated."""

import sys

import h5py
import pytest

from tests.io.keras.written import entry, write
from tests.io.support import load_under_cap

WIDE = 2**25


def doubling(depth):
    """A model that calls the one inside it twice."""
    inner = doubling(depth - 1) if depth else entry("Activation", "inner", activation="linear")
    calls = [[["start", 0, 0, {}]], [["inner", 0, 0, {}]]]
    layers = [entry("InputLayer", "start"), inner | {"inbound_nodes": calls}]
    return entry("Functional", "inner", layers=layers, output_layers=[["inner", 1, 0]])


def files(folder):
    """Each with what is wrong with it."""
    dense = entry("Dense", "d", units=1, use_bias=False)
    repeated = entry("RepeatVector", "r", n=2**29)
    norms = [
        entry("BatchNormalization", "b", epsilon=1, trainable=False),
        entry("Normalization", "n"),
    ]
    backwards = entry("GRU", "g", units=4096, go_backwards=True, return_sequences=True)
    pooling = entry("AveragePooling1D", "p", pool_size=[2], strides=[1], padding="same")
    stepwise = entry("TimeDistributed", "t", layer=pooling)
    cases = [
        ("activations", (2**40,), [entry("Activation", "a", activation="relu")], {}),
        ("activations", (WIDE,), [dense, repeated], {"d": {"kernel": (WIDE, 1)}}),
        ("activations", (WIDE,), [*norms, repeated], {}),
        ("activations", (2**24, 1), [backwards], {}),
        ("activations", (4, 1), [entry("UpSampling1D", "u", size=2**30), pooling], {}),
        ("activations", (4, 1), [entry("ZeroPadding1D", "z", padding=[0, 2**40])], {}),
        ("parameters", (2**20,), [entry("Dense", "d", units=2**20)], {}),
        ("its own size", (2**27,), [dense], {"d": {"kernel": (2**27, 1)}}),
        ("layers", (2**24, 4, 1), [stepwise], {}),
        ("layers", (4,), [entry("Dropout", "d")] * 50_000, {}),
        ("layers", (4,), [doubling(40)], {}),
        ("architecture takes", (4,), [entry("Dropout", "d" * 2**24)], {}),
        ("its own size", (1,), [dense], {"d": {"kernel": (1, 1)}}),
    ]
    for number, (cause, *model) in enumerate(cases):
        write(path := folder / f"{number}.h5", *model)
        yield path, cause
    with h5py.File(path, "a") as file:
        del file[name := "model_weights/d/d/kernel:0"]
        file.create_dataset(name, (1, 1), "f", maxshape=(None, 1), chunks=(2**29, 1))


def refusals(folder):
    """For each file: what its error should say, what it said, and the seconds, for `bench`."""
    causes = dict(files(folder))
    results = load_under_cap(causes, "advmimo.io.keras", 100 * 2**20)
    return [(cause, *found) for cause, found in zip(causes.values(), results, strict=True)]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_refusal_takes_little_memory(tmp_path):
    for cause, message, _ in refusals(tmp_path):
        assert cause in message
        assert "the limit is" in message
