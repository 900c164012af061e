"""Writes the files beside it, with tf2onnx 1.16 on TensorFlow 2.15, and skl2onnx 1.20.

Those need an environment of their own, so the tests read the files and do not run this.
"""

from pathlib import Path

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from tensorflow import keras

L = keras.layers


def save(name, model):
    """With short names, as they would be most of the file."""
    short = {"": ""}
    graph = model.graph
    del graph.value_info[:]
    for each in (*graph.input, *graph.initializer, *graph.output):
        each.name = short.setdefault(each.name, str(len(short)))
    for node in graph.node:
        node.ClearField("name")
        for names in (node.input, node.output):
            names[:] = [short.setdefault(each, str(len(short))) for each in names]
    onnx.save(model, Path(__file__).with_name(f"{name}.onnx"))


def chain(*layers):
    return keras.Sequential(layers)


def residual(x):
    a = L.Conv1D(4, 3, padding="same", activation="selu")(x)
    b = L.BatchNormalization()(L.Conv1D(4, 2, padding="causal", dilation_rate=2)(a))
    gate = L.Dense(4, activation="sigmoid")(L.GlobalAveragePooling1D()(b))
    c = L.Add()([a, L.Multiply()([b, gate])])
    pooled = [pool(3, 2, padding="same")(c) for pool in (L.MaxPooling1D, L.AveragePooling1D)]
    return L.Dense(3, activation="softmax")(
        L.Flatten()(L.PReLU(shared_axes=[1])(L.Concatenate()(pooled)))
    )


def attention(x):
    mixed = L.LayerNormalization()(x + L.MultiHeadAttention(2, 3)(x, x))
    return L.Dense(3)(L.GlobalMaxPooling1D()(L.Dense(4, activation="gelu")(mixed)))


def images(x):
    return chain(
        L.ZeroPadding2D((0, 2)),
        L.Conv2D(4, 3, 2, padding="same"),
        L.SeparableConv2D(4, 2, padding="same", activation="swish"),
        L.Conv2DTranspose(4, 3, 2, padding="same", activation="elu"),
        L.UpSampling2D(),
        L.Cropping2D(((1, 2), (0, 3))),
        L.GroupNormalization(2),
        L.ReLU(6.0),
    )(x)


def recurrent(x):
    return chain(
        L.TimeDistributed(chain(L.Conv1D(2, 3), L.Flatten())),
        L.Bidirectional(L.LSTM(3, return_sequences=True)),
        L.GRU(3, return_sequences=True),
        L.LSTM(4, go_backwards=True),
        L.LayerNormalization(epsilon=1e-6),
    )(x)


keras.utils.set_random_seed(0)
for make, shape, opset in [
    (residual, (None, 12, 2), 9),
    (attention, (None, 5, 4), 15),
    (images, (3, 6, 6, 2), 18),
    (recurrent, (None, 5, 4, 2), 13),
]:
    inputs = keras.Input(shape[1:])
    network = keras.Model(inputs, make(inputs))
    for weight in network.weights:
        weight.assign_add(np.random.uniform(0, 0.3, weight.shape).astype("f"))
    exported, _ = tf2onnx.convert.from_keras(network, [tf.TensorSpec(shape)], opset=opset)
    save(f"tf2onnx_{make.__name__}", exported)

x = np.random.normal(2, 3, (60, 4)).astype("f")
small = {"hidden_layer_sizes": (5,), "max_iter": 20}
for name, steps, y, options in [
    ("classifier", [StandardScaler(), MLPClassifier(**small)], x.argmax(1).astype(str), None),
    ("binary", [MinMaxScaler(), MLPClassifier(**small)], x[:, 0] > 2, {"zipmap": False}),
    ("regressor", [StandardScaler(), MLPRegressor(activation="tanh", **small)], x[:, :2], None),
    ("logistic", [LogisticRegression()], x.argmax(1), None),
]:
    save(f"skl2onnx_{name}", to_onnx(make_pipeline(*steps).fit(x, y), x[:1], options=options))
