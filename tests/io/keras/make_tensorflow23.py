"""Writes tensorflow23.zip: a file with the op layers of TensorFlow 2.3, and its outputs.

Under Python 3.7, with tensorflow-cpu==2.3.4: python tests/io/keras/make_tensorflow23.py
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

start = tf.keras.Input((6, 4))
x = (1 - start * 2) / np.arange(1, 5, dtype="f") - tf.nn.leaky_relu(start, 0.3) ** 2
x = tf.concat(tf.split(x, 2, -1)[::-1], 2) * tf.split(start, [1, 3], 2)[0]
x = tf.pad(tf.math.l2_normalize(x, axis=1), [[0, 0], [1, 0], [0, 2]])
x = x[:, 5:0:-2, None, -1] + tf.matmul(x, x, transpose_b=True)[..., :3, 1:]
x = tf.squeeze(tf.reduce_mean(tf.stack([x, tf.square(x)], -1), [1], True), 1)
model = tf.keras.Model(start, tf.reshape(tf.transpose(x, [0, 2, 1]), [tf.shape(x)[0], -1]))
rows = np.random.RandomState(0).normal(size=(3, 6, 4)).astype("f")
with tempfile.TemporaryDirectory() as folder:
    model.save(f"{folder}/nodes.h5")
    np.savez(f"{folder}/nodes.npz", x=rows, y=model(rows))
    shutil.make_archive(Path(__file__).with_name("tensorflow23"), "zip", folder)
