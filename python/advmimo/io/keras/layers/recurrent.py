"""LSTM and GRU, in their plain, CuDNN and bidirectional forms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from advmimo.graph.ops import arithmetic as ops
from advmimo.graph.ops.activations import Activation
from advmimo.graph.ops.base import Op, Unsupported
from advmimo.graph.ops.recurrent import GRU, LSTM
from advmimo.io.keras.activations import curve
from advmimo.io.keras.arithmetic import of_two
from advmimo.io.keras.calls import Call, converts
from advmimo.io.keras.values import Value, concatenated, joined
from advmimo.io.keras.weights import filled

_OPTIONS = (
    "units activation recurrent_activation use_bias return_sequences return_state go_backwards "
    "dropout recurrent_dropout zero_output_for_mask use_cudnn"
)
_MERGES: dict[str, Callable[[Value, Value], Value]] = {
    "concat": lambda x, y: concatenated([x, y], x.rank - 1),
    "sum": partial(of_two, ops.Add),
    "mul": partial(of_two, ops.Multiply),
    "ave": lambda x, y: of_two(ops.Divide, of_two(ops.Add, x, y), 2),
}


@converts("LSTM CuDNNLSTM", _OPTIONS, "initial_state")
@converts("GRU CuDNNGRU", f"{_OPTIONS} reset_after", "initial_state")
def _recurrent(call: Call) -> list[Value]:
    config, is_lstm = call.config, call.layer.kind.endswith("LSTM")
    if config.get("dropout") or config.get("recurrent_dropout"):
        call.check_not_training()
    x, states = _inputs(call)
    if x.rank != 2:
        raise Unsupported(f"it cannot take rows of shape {list(x.shape)}")
    is_cudnn = call.layer.kind.startswith("CuDNN")
    reset_after = not is_lstm and (is_cudnn or config.get("reset_after", False))
    weights = _weights(call, x.shape[1], 4 if is_lstm else 3, is_cudnn, reset_after)
    options: dict[str, Any] = {
        "has_biases": len(weights) > 2,
        "reverse": bool(config.get("go_backwards")),
        "activation": _curve(call, "activation", "tanh"),
        "gate_activation": _curve(call, "recurrent_activation", "sigmoid"),
    }
    make: Callable[..., Op] = LSTM if is_lstm else partial(GRU, reset_after=reset_after)

    def result(returns: str) -> Value:
        start = (state.expanded(0) for state in states)
        return joined(make(weights, returns=returns, **options), x, *start)

    output = result("sequence" if config.get("return_sequences") else "last")
    # Keras gives a sequence in the order in which it was computed.
    output = output.flipped(0) if options["reverse"] and output.rank == 2 else output
    ends = ("hidden", "cell")[: 1 + is_lstm] if config.get("return_state") else ()
    return [output, *(result(end).without([0]) for end in ends)]


@converts("Bidirectional", "layer backward_layer merge_mode", "initial_state")
def _bidirectional(call: Call) -> list[Value]:
    x, states = _inputs(call)
    half = len(states) // 2
    starts = zip(call.layer.parts.values(), (states[:half], states[half:]), strict=True)
    (forward, *ends), (backward, *other_ends) = (
        call.run(layer, x, initial_state=start) for layer, start in starts
    )
    backward = backward.flipped(0) if backward.rank == 2 else backward
    mode = call.config.get("merge_mode", "concat")
    outputs = [forward, backward] if mode is None else [_MERGES[mode](forward, backward)]
    return [*outputs, *ends, *other_ends]


def _inputs(call: Call) -> tuple[Value, list[Value]]:
    """The sequence and the first states, which Keras 2 lists after it."""
    x, *states = call.inputs
    given = call.kwargs.get("initial_state") or (call.args[1] if len(call.args) > 1 else [])
    states = states or (given if isinstance(given, list) else [given])
    if len(call.args) > 2 or not all(isinstance(state, Value) for state in states):
        raise Unsupported("it is given a mask, or a constant first state")
    return x, states


def _curve(call: Call, option: str, default: str) -> Activation:
    name = call.config.get(option, default) or "linear"
    op = curve(name, call.layer.origin) if isinstance(name, str) and name.islower() else None
    if op is None:
        raise call.layer.refused(option)
    return op


def _weights(
    call: Call, inputs: int, gates: int, is_cudnn: bool, reset_after: bool
) -> tuple[Tensor, ...]:
    """As the ops take them."""
    units = call.config["units"]
    width = gates * units
    # A GRU has its update gate first in Keras, and its reset gate in torch.
    order = [1, 0, 2] if gates == 3 else range(gates)

    def matrix(name: str, columns: int) -> Tensor:
        stored = call.array(name, columns, width)

        def arranged() -> Tensor:
            # Each of CuDNN's blocks is already `[units, columns]`, under the other shape.
            blocks = [
                b.reshape(units, columns) if is_cudnn else b.T for b in stored.split(units, 1)
            ]
            return torch.cat([blocks[gate] for gate in order])

        return call.parameter(name, call.weights.derived((width, columns), arranged))

    weights = matrix("cell/kernel", inputs), matrix("cell/recurrent_kernel", units)
    if not call.config.get("use_bias", True):
        return weights
    shape = (2 * width,) if is_cudnn else (2, width) if reset_after else (width,)
    stored = call.array("cell/bias", *shape).reshape(-1, gates, units)
    biases = call.weights.derived(stored.shape, lambda: stored[:, list(order)]).flatten(1)
    first = call.parameter("cell/bias", biases[0], "input")
    if len(biases) == 2:
        return *weights, first, call.parameter("cell/bias", biases[1], "state")
    return *weights, first, call.parameter("cell/bias", filled(0, (width,)), "state", frozen=True)
