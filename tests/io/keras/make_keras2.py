"""Writes keras2.zip: files that Keras 2 itself saved, with its outputs.

From the repository's root, where tensorflow-cpu and tf-keras are installed:
python tests/io/keras/make_keras2.py
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras as keras
from models import LINE, SEQUENCES, builders, randomised, save

FILES = {
    "nested": [".h5", ".keras", "_weights.h5"],
    "attention": [".h5", ".keras"],
    **{name: [".h5"] for name in ("dense", "twice", "states", "operators", "functions", "gru")},
    **{name: [".h5"] for name in ("hard_sigmoid", "time distributed", "depthwise last")},
    **{name: [".h5"] for name in ("pooling last", "bidirectional", "axes", "cudnn")},
}
k = keras.layers


def axes():
    return keras.Sequential([keras.Input((3, 4, 2)), k.BatchNormalization([1, 3])])


def recurrent(lstm, gru):
    return keras.Sequential([keras.Input(LINE), k.Bidirectional(lstm(3, **SEQUENCES)), gru(2)])


def main(folder):
    old = keras.src.layers
    made = builders(keras, tf) | {"axes": axes}
    made["cudnn"] = lambda: recurrent(old.CuDNNLSTM, old.CuDNNGRU)
    for name, suffixes in FILES.items():
        model = made[name]()
        x = randomised(model)
        paths = [save(model, folder / (name + suffix)) for suffix in suffixes]
        if name == "cudnn":
            # Those layers run only on a GPU. Keras converts their weights for its plain ones.
            model = recurrent(k.LSTM, k.GRU)
            model.load_weights(paths[0])
        np.savez(folder / f"{name}.npz", x=x, y=model(x))
    shutil.make_archive(Path(__file__).with_name("keras2"), "zip", folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
