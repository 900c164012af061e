"""Small models that cover each layer's options. They build under Keras 3 and under Keras 2."""

import numpy as np

LINE, IMAGE = (9, 4), (7, 8, 4)
FIRST = {"data_format": "channels_first"}
SAME = {"padding": "same"}
SEQUENCES = {"return_sequences": True}


def chains(keras):
    """Each has a row's shape, and the layers that it goes through."""
    k = keras.layers
    yield (
        "dense",
        (4,),
        [k.Dense(5, k.LeakyReLU(0.4)), k.Dense(4, k.ReLU(1.5)), k.Dense(3, "softmax")],
    )
    yield "dense on the last axis", IMAGE, [k.Conv2D(3, 2), k.Dense(5, use_bias=False)]
    yield "rectifiers", (9,), [k.ReLU(0.7, 0.2), k.ELU(0.6), k.Dense(9), k.ReLU(negative_slope=0.3)]
    names = "elu selu gelu softplus softsign swish mish hard_sigmoid exponential leaky_relu tanh"
    for name in [*names.split(), "sigmoid", "relu6", "log_softmax"]:
        yield name, (3, 5), [k.Rescaling(3.0), k.Activation(name)]
    yield "prelu", IMAGE, [k.PReLU(), k.Conv2D(3, 2), k.PReLU(shared_axes=[1, 2]), k.PReLU()]
    yield "prelu shared", LINE, [k.PReLU(shared_axes=[1]), k.Conv1D(3, 2), k.PReLU(shared_axes=[2])]
    yield "softmax", IMAGE, [k.Conv2D(3, 2), k.Softmax(1), k.Softmax([1, 3]), k.Softmax()]
    yield (
        "noise",
        IMAGE,
        [
            *(
                k.GaussianNoise(1.0),
                k.GaussianDropout(0.3),
                k.Conv2D(3, 2),
                k.SpatialDropout2D(0.5),
            ),
            *(k.Reshape((-1, 3)), k.SpatialDropout1D(0.5), k.AlphaDropout(0.1), k.Dropout(0.2)),
        ],
    )

    yield (
        "conv1d",
        (23, 2),
        [
            *(
                k.Conv1D(4, 4, **SAME),
                k.Conv1D(4, 3, 2, **SAME),
                k.Conv1D(6, 3, 2, **SAME, groups=2),
            ),
            *(k.Conv1D(3, 2, **SAME, dilation_rate=3), k.Conv1D(3, 1, 2, **SAME, use_bias=False)),
        ],
    )
    yield (
        "causal",
        LINE,
        [
            k.Conv1D(3, 3, padding="causal", dilation_rate=2),
            k.Conv1D(3, 2, 2, padding="causal", activation="relu"),
        ],
    )
    for name, order in (("last", {}), ("first", FIRST)):
        yield (
            f"conv2d {name}",
            (8, 9, 8),
            [
                k.Conv2D(4, (2, 3), **SAME, **order),
                k.Conv2D(4, (3, 4), 2, **SAME, **order),
                k.Conv2D(3, 2, dilation_rate=(2, 1), **order),
                *(k.Flatten(**order), k.Dropout(0.1), k.Dense(3)),
            ],
        )
        yield (
            f"depthwise {name}",
            IMAGE,
            [
                k.DepthwiseConv2D((2, 3), 2, **SAME, depth_multiplier=2, **order),
                k.SeparableConv2D(3, 2, **SAME, depth_multiplier=3, activation="tanh", **order),
            ],
        )
        yield (
            f"transposed {name}",
            (3, 4, 2),
            [
                k.Conv2DTranspose(3, (3, 4), 2, **SAME, **order),
                k.Conv2DTranspose(2, (2, 4), 3, **order),
                k.Conv2DTranspose(2, (2, 3), **SAME, **order),
            ],
        )
        yield (
            f"pooling {name}",
            (11, 12, 13),
            [
                k.MaxPooling2D((2, 4), (1, 2), **SAME, **order),
                k.AveragePooling2D((3, 2), (2, 1), **SAME, **order),
                k.AveragePooling2D(2, **order),
            ],
        )
        yield (
            f"global {name}",
            IMAGE,
            [
                k.GlobalMaxPooling2D(keepdims=True, **order),
                k.GlobalAveragePooling2D(**order),
            ],
        )
        yield (
            f"borders {name}",
            IMAGE,
            [
                k.ZeroPadding2D(((1, 0), (2, 3)), **order),
                k.Cropping2D(((0, 2), (1, 1)), **order),
                k.UpSampling2D((2, 3), **order),
            ],
        )
        yield (
            f"bilinear {name}",
            (3, 4, 2),
            [k.UpSampling2D((2, 3), interpolation="bilinear", **order)],
        )
    yield (
        "depthwise 1d",
        LINE,
        [
            k.DepthwiseConv1D(4, **SAME, depth_multiplier=2),
            k.SeparableConv1D(3, 3, dilation_rate=2, use_bias=False),
        ],
    )
    yield (
        "transposed 1d",
        (4, 2),
        [
            k.Conv1DTranspose(2, 5, 2, **SAME, output_padding=1),
            k.Conv1DTranspose(2, 2, 3, **SAME),
            k.Conv1DTranspose(2, 3, 2, output_padding=1),
        ],
    )
    yield "transposed dilated", (4, 2), [k.Conv1DTranspose(2, 2, **SAME, dilation_rate=3)]
    yield (
        "pooling 1d",
        (23, 2),
        [
            *(k.MaxPooling1D(3, 2, **SAME), k.AveragePooling1D(4, 1, **SAME), k.MaxPooling1D(2, 1)),
            *(k.AveragePooling1D(2, **SAME), k.GlobalAveragePooling1D()),
        ],
    )
    yield (
        "borders 1d",
        LINE,
        [
            *(k.ZeroPadding1D((2, 1)), k.Cropping1D((1, 0)), k.UpSampling1D(41), k.Conv1D(2, 3)),
            *(k.GlobalMaxPooling1D(), k.RepeatVector(3)),
        ],
    )
    yield (
        "reshapes",
        IMAGE,
        [
            *(k.Conv2D(3, 2), k.Permute((3, 1, 2)), k.Reshape((6, -1)), k.Conv1D(4, 2)),
            *(
                k.Reshape((5, 1, 4)),
                k.Conv2D(2, (2, 1)),
                k.Flatten(),
                k.Reshape((2, 4)),
                k.Flatten(),
            ),
        ],
    )

    yield (
        "batch norm",
        IMAGE,
        [
            *(
                k.BatchNormalization(),
                k.Conv2D(3, 2),
                k.BatchNormalization(epsilon=0.3, scale=False),
            ),
            *(k.BatchNormalization(1, center=False), k.BatchNormalization(2, trainable=False)),
            *(
                k.Flatten(),
                k.BatchNormalization(),
                k.Dense(3),
                k.BatchNormalization(trainable=False),
            ),
        ],
    )
    yield (
        "layer norm",
        IMAGE,
        [
            *(k.Conv2D(3, 2), k.LayerNormalization([1, 2], epsilon=0.2), k.LayerNormalization(1)),
            *(k.LayerNormalization(scale=False), k.LayerNormalization([1, 2, 3], center=False)),
        ],
    )
    yield (
        "group norm",
        IMAGE,
        [
            *(k.GroupNormalization(2), k.Conv2D(3, 2), k.GroupNormalization(-1, scale=False)),
            *(k.GroupNormalization(3, axis=1), k.UnitNormalization()),
        ],
    )
    yield (
        "normalization",
        LINE,
        [
            *(
                k.Normalization(axis=None),
                k.Normalization(),
                k.Conv1D(2, 2),
                k.Normalization((1, 2)),
            ),
            k.Normalization(axis=None, mean=0.5, variance=4.0),
            *(k.Normalization(mean=[1.0, 2], variance=[3.0, 4], invert=True), k.Rescaling(0.5, -1)),
        ],
    )

    yield (
        "lstm",
        LINE,
        [
            k.LSTM(3, **SEQUENCES, go_backwards=True, dropout=0.2),
            k.LSTM(4, "relu", "hard_sigmoid", **SEQUENCES, use_bias=False),
            k.LSTM(2),
        ],
    )
    yield (
        "gru",
        LINE,
        [
            k.GRU(3, **SEQUENCES),
            k.GRU(4, **SEQUENCES, reset_after=False, recurrent_activation="hard_sigmoid"),
            k.GRU(2, go_backwards=True, use_bias=False),
        ],
    )
    yield (
        "bidirectional",
        LINE,
        [
            *(k.Bidirectional(k.LSTM(2, **SEQUENCES), mode) for mode in ("concat", "sum")),
            k.Bidirectional(k.GRU(2, **SEQUENCES), "mul"),
            k.Bidirectional(k.GRU(3), "ave", backward_layer=k.LSTM(3, go_backwards=True)),
        ],
    )
    each = k.TimeDistributed
    yield (
        "time distributed",
        (3, 5, 4, 2),
        [
            *(each(k.Conv2D(3, 2)), each(k.MaxPooling2D()), each(k.BatchNormalization())),
            each(keras.Sequential([k.Flatten(), k.Dense(4, "tanh"), k.BatchNormalization()])),
            each(k.Dense(2)),
        ],
    )


def branching(keras, ops):
    """Each has a row's shape, and a function of the input. `ops` is keras.ops or TensorFlow."""
    k, is_keras_3 = keras.layers, hasattr(ops, "concatenate")

    def merges(x):
        y = k.Conv2D(4, 3, **SAME)(x)
        gate = k.Dense(4, "sigmoid")(k.GlobalAveragePooling2D()(y))
        parts = [k.Add()([x, y, y]), k.Multiply()([y, gate]), k.Subtract()([x, y])]
        parts += [kind()([y, x]) for kind in (k.Average, k.Maximum, k.Minimum)]
        return k.Concatenate(1)([k.Concatenate()(parts[:3]), k.Concatenate()(parts[3:])])

    def dots(x):
        y = k.Conv1D(3, 1)(x)
        line, other = k.GlobalMaxPooling1D()(x), k.GlobalAveragePooling1D()(x)
        parts = [k.Dot(1)([x, y]), k.Dot((2, 1))([x, line]), k.Dot(-1, True)([line, other])]
        return k.Concatenate()([k.Flatten()(part) for part in parts])

    def nested(x):
        shared, start = k.Dense(4, "tanh"), keras.Input(LINE)
        frozen = k.Dense(4, trainable=False)
        middle = k.BatchNormalization()(shared(frozen(start)))
        inner = keras.Model(start, [k.Dense(4)(middle), middle])
        stack = keras.Sequential([k.Conv1D(4, 2, **SAME), keras.Sequential([k.Dense(4)])])
        first, second = inner(x)
        return stack(k.Add()([inner(stack(shared(first)))[0], second]))

    def twice(x):
        start = keras.Input(LINE)
        inner = keras.Model(start, k.Dense(4, "tanh")(start))
        return inner(inner(inner(x)))

    def states(x):
        _, hidden, cell = k.LSTM(3, return_state=True)(x)
        decoded = k.LSTM(3, **SEQUENCES)(x, initial_state=[hidden, cell])
        both = k.Bidirectional(k.GRU(3, return_state=True), None)
        return k.Concatenate()(list(both(decoded, initial_state=[cell, hidden])))

    def attention(x):
        x = k.MultiHeadAttention(2, 3, dropout=0.1)(x, x, use_causal_mask=True)
        memory = k.Conv1D(5, 3)(x)
        cross = k.MultiHeadAttention(3, 2, 4, use_bias=False, output_shape=(5,))
        x = cross(query=x, value=memory, key=k.Dense(2)(memory))
        return k.Attention(use_scale=True)([x, memory])

    def attention_on_planes(x):
        x, _ = k.MultiHeadAttention(2, 2)(x, x, return_attention_scores=True)
        return k.MultiHeadAttention(2, 2, attention_axes=(2,))(x, x)

    def operators(x):
        y = k.Conv1D(4, 3, **SAME)(x)
        y = (1 - x * 2 + y) / np.arange(1, 5, dtype="f") - 2 / (1 + y**2) + -x * abs(y) ** 3
        # Keras 3 cannot step backwards on torch.
        steps = slice(1, 8, 2) if is_keras_3 else slice(7, 0, -2)
        return y[:, steps, 1:] * y[:, -1, None, :1] + y[:, :4, 2:3] * np.ones(3, "f")

    def functions(x):
        y = k.Conv2D(4, 2)(x)
        left, right = ops.split(y, 2, axis=-1)
        if is_keras_3:
            mean, top, join, nn = ops.mean, ops.max, ops.concatenate, ops
            y = ops.clip(y, -0.5, 0.7) + ops.normalize(y, axis=1) + ops.std(y, 2, keepdims=True)
            y = y + keras.activations.relu(y, 0.1, 0.5) + keras.activations.gelu(y)
            flat = ops.reshape(ops.flip(ops.take(y, [3, 0], axis=2), 1), (-1, 12, 4))
        else:
            mean, top, join, nn = ops.reduce_mean, ops.reduce_max, ops.concat, ops.nn
            y = ops.clip_by_value(y, -0.5, 0.7) + ops.math.l2_normalize(y, axis=1)
            y = ops.cast(y, "float32") + ops.math.reduce_std(y, 2, keepdims=True)
            flat = ops.reshape(
                ops.reverse(ops.gather(y, [3, 0], axis=2), [1]), [ops.shape(y)[0], -1, 4]
            )
        y = join(
            [nn.gelu(left), nn.leaky_relu(right, 0.3), nn.softmax(ops.maximum(y, 0.1))], axis=3
        )
        y = ops.transpose(ops.pad(y, [[0, 0], [1, 2], [0, 1], [0, 0]], "reflect"), [0, 3, 1, 2])
        y = ops.stack([mean(y, axis=[2, 3]), ops.squeeze(top(y, [1, 2], keepdims=True), (1, 2))], 1)
        product = ops.matmul(ops.matmul(flat, np.eye(4, 2, -1, "f")), ops.sqrt(ops.exp(y)))
        return ops.tile(ops.expand_dims(product, 1), [1, 2, 1, 1])

    for function in (dots, nested, twice, states, attention, operators):
        yield function.__name__, LINE, function
    for function in (merges, functions, attention_on_planes):
        yield function.__name__, IMAGE, function


def builders(keras, ops):
    """By name, a function that makes the model."""

    def sequential(shape, layers):
        return lambda: keras.Sequential([keras.Input(shape), *layers])

    def functional(shape, function):
        return lambda: keras.Model(start := keras.Input(shape), function(start))

    made = {name: sequential(*rest) for name, *rest in chains(keras)}
    return made | {name: functional(*rest) for name, *rest in branching(keras, ops)}


def randomised(model):
    """With no weight at its first value, which may be 0 or 1. Gives inputs for it."""
    rng = np.random.default_rng(0)
    for weight in model.weights:
        shape = tuple(weight.shape)
        if "variance" in weight.name or "gamma" in weight.name:
            weight.assign(rng.uniform(0.5, 1.5, shape).astype("f"))
        elif "count" not in weight.name:
            spread = 1 / np.sqrt(np.prod(shape[:-1]) + 2)
            weight.assign(np.asarray(rng.normal(0, spread, shape), "f"))
    for layer in model.layers:
        getattr(layer, "finalize_state", lambda: None)()
    return rng.normal(size=(3, *model.input_shape[1:])).astype("f")


def save(model, path):
    """In the format that the name says. Weights alone get their JSON beside them."""
    if "weights" in path.name:
        model.save_weights(str(path))
        path.with_name(path.name.split("weights")[0][:-1] + ".json").write_text(model.to_json())
    else:
        model.save(str(path))
    return path
