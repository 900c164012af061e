"""Small stand-ins for the user's files that the docs name, saved as a user's tools would."""

import os
import runpy
import shutil
from functools import cache, partial
from pathlib import Path

import h5py
import numpy as np
import torch
from scipy.io import savemat
from torch import nn

from advmimo.tasks import power
from advmimo.tasks.power.user_data import flat_positions
from tests.docs.pages import FILES, ROOT

DRONE = """from torch import nn


class Net(nn.Linear):
    def __init__(self):
        super().__init__(2, 8)
"""
BEAM_MIDDLES = (np.arange(64) + 0.5) / 64


def provide(words):
    """Writes, in the working folder, each missing file that a command line names."""
    for word in words:
        name = word.partition(":")[0]
        for path in map(Path, (name, f"{name}.py")):
            if not path.exists():
                _write(path)


def _write(path):
    name = path.as_posix()
    if name in FILES:
        path.write_text(FILES[name], "utf-8")
        provide(FILES[name].split())  # the modules that it imports
    elif name in WRITERS:
        WRITERS[name](path)
    elif name.startswith(("examples/", "python/")) and (ROOT / path).is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, path)


def signals_example():
    return runpy.run_path(str(ROOT / "examples/make_signals.py"))


def _modulations(path):
    signals_example()["write_modulations"](path, each=1)


def _channels(path):
    signals_example()["write_channels"](path, count=64)


def _keras(path, shape, layers):
    """`layers` has each dense layer's weight `[outputs, inputs]`, bias and activation."""
    os.environ.setdefault("KERAS_BACKEND", "torch")
    import keras

    dense = [keras.layers.Dense(len(bias), activation) for _, bias, activation in layers]
    model = keras.Sequential([keras.Input(shape), keras.layers.Flatten(), *dense])
    for layer, (weight, bias, _) in zip(dense, layers, strict=True):
        layer.set_weights([np.float32(weight).T, np.float32(bias)])
    model.save(path)


def _modulation_classifier(path):
    """It has learnt the signals by heart, and is brittle in every direction that they lack."""
    _modulations("learnt.h5")
    with h5py.File("learnt.h5") as file:
        x, y = file["X"][:], file["Y"][:]
    flat, brittle = x.reshape(len(x), -1), np.random.default_rng(0).normal(0, 0.3, (x[0].size, 24))
    weight = (brittle + np.linalg.lstsq(flat, 10 * y - flat @ brittle, rcond=None)[0]).T
    _keras(path, x.shape[1:], [(weight, np.zeros(len(weight)), "softmax")])


def _channel_autoencoder(path):
    """The 32 principal components of the channels."""
    _channels("learnt.npy")
    basis = np.linalg.svd(np.load("learnt.npy") - 0.5, full_matrices=False)[2][:32]
    middle = np.full(basis.shape[1], 0.5)
    _keras(path, (2, 32, 32), [(basis, -basis @ middle, None), (basis.T, middle, None)])


def _cell_network(cell, path):
    """The shipped Model 1, whose layers are all ELU but the last."""
    network = power.load_networks("model1", "mr")[cell]
    dense = [layer for layer in network if isinstance(layer, nn.Linear)]
    layers = [
        (
            layer.weight.detach().numpy(),
            np.zeros(layer.out_features) if layer.bias is None else layer.bias.detach().numpy(),
            None if layer is dense[-1] else "elu",
        )
        for layer in dense
    ]
    _keras(path, (40,), layers)


def _drops(path):
    savemat(path, {"Input_tr": flat_positions(power.load_test_drops().positions_m[:200]).numpy().T})


def _central_network(path):
    """Least squares from the gains in dB to a little less than the optimum for M-MMSE."""
    drops = power.load_test_drops()
    gains = power.fading_db(drops.positions_m, power.System()).flatten(1).numpy()
    powers = 0.97 * drops.powers_mw("mmmse").flatten(1).numpy()
    fitted = np.linalg.lstsq(np.c_[gains, np.ones(len(gains))], powers, rcond=None)[0]
    layer = nn.Linear(gains.shape[1], powers.shape[1])
    layer.load_state_dict({"weight": torch.tensor(fitted[:-1].T), "bias": torch.tensor(fitted[-1])})
    torch.onnx.export(layer, (torch.zeros(2, gains.shape[1]),), path, dynamo=False)


@cache
def _tones():
    """I and Q `[400, 2, 16]` of four tones in noise, their labels and SNRs, and the tones."""
    random = np.random.default_rng(0)
    labels, snrs_db = random.integers(4, size=400), random.choice([-10, 0], 400)
    phases = 2 * np.pi * np.outer(np.arange(1, 5), np.arange(16)) / 16
    tones = np.stack([np.cos(phases), np.sin(phases)], 1)
    noise = random.normal(size=(400, 2, 16)) * (10 ** (-snrs_db / 20) / 2**0.5)[:, None, None]
    return np.float32(tones[labels] + noise), labels, snrs_db, np.float32(tones)


def _tones_as_hdf5(path):
    with h5py.File(path, "x") as file:
        file["X"], file["Y"], file["Z"], _ = _tones()


def _matched_filter(path):
    filters = nn.Conv1d(2, 4, 16, bias=False)
    filters.weight.data = torch.tensor(_tones()[3])
    network = nn.Sequential(filters, nn.Flatten())
    torch.onnx.export(network, (torch.zeros(2, 2, 16),), path, dynamo=False)


@cache
def _road():
    """Ten drives along 44 m: how far along each sample is, its degrees, and its drive."""
    along, across = np.random.default_rng(0).uniform(size=(2, 400))
    return along, np.c_[48.1 + 4e-4 * along, 11.5 + 5e-5 * across], np.arange(400) // 40


def _powers(middles=BEAM_MIDDLES):
    """Each beam is best at its own place on the road."""
    return 10 ** (-3 * np.abs(_road()[0][:, None] - middles))


def _drive_log(path):
    _, degrees, drives = _road()
    header = ",".join(["drive", "lat", "lon", *(f"p{beam}" for beam in range(64))])
    np.savetxt(path, np.c_[drives, degrees, _powers()], "%.17g", ",", header=header, comments="")


def _pilots(path):
    savemat(path, {"DL_input": np.cos(np.outer(_road()[0], np.arange(1, 17)))})


def _beam_gains(path):
    middles = np.linspace(0, 1, 512)
    savemat(path, {"DL_output": np.c_[_powers(middles), _powers(1 - middles)]})


def _drone_positions(path):
    places = np.random.default_rng(0).uniform(size=(100, 2))
    rows = [f'{at},"[{x}, {y}]",{int(8 * x)}' for at, (x, y) in enumerate(places)]
    path.write_text("\n".join(["index,unit2_pos,unit1_beam", *rows]))


def _drone_weights(path):
    """It chooses the beam whose eighth of the first axis the drone is in."""
    middles = (torch.arange(8) + 0.5) / 8
    weight = torch.stack([2 * middles, 0 * middles], 1)
    torch.save({"weight": 100 * weight, "bias": -100 * middles**2}, path)


WRITERS = {
    **dict.fromkeys(["signals.h5", "radioml.h5", "radioml.hdf5"], _modulations),
    "resnet.h5": _modulation_classifier,
    "csi.npy": _channels,
    "csinet.h5": _channel_autoencoder,
    **{f"cell{cell + 1}.h5": partial(_cell_network, cell) for cell in range(4)},
    "testset_maxprod.mat": _drops,
    "central.onnx": _central_network,
    "set.h5": _tones_as_hdf5,
    "set.mat": lambda path: savemat(path, {"X": _tones()[0], "labels": _tones()[1] + 1}),
    "cnn.onnx": _matched_filter,
    "DLCB_input.mat": _pilots,
    "DLCB_output.mat": _beam_gains,
    "log.csv": _drive_log,
    "scenario1_unit2_loc_1-2422.npy": lambda path: np.save(path, _road()[1]),
    "scenario1_unit1_pwr_60ghz_1-2422.npy": lambda path: np.save(path, _powers()),
    "scenario1_seq_index_1-2422.npy": lambda path: np.save(path, _road()[2]),
    "test.csv": _drone_positions,
    "weights": _drone_weights,
    "drone.py": lambda path: path.write_text(DRONE),
    "localisation.py": partial(shutil.copy, ROOT / "examples/localisation.py"),
}
