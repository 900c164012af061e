"""LSTM and GRU."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from advmimo.graph.ops.activations import Activation, HardSigmoid, activation_named
from advmimo.graph.ops.recurrent import GRU, LSTM, Recurrent
from advmimo.io.onnx.calls import Call, converts
from advmimo.io.onnx.moves import permuted
from advmimo.io.onnx.values import BatchAxis, MixesRows, Refusal, Rows, Value

# Where ONNX has each of torch's gates.
_GATES = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2]}
_OPTIONS = (
    "activation_alpha activation_beta activations direction hidden_size input_forget layout "
    "linear_before_reset output_sequence"
)


@converts("LSTM", "GRU", options=_OPTIONS)
def _recurrent(call: Call) -> list[Value]:
    builder, is_batch_first = call.builder, call.choice("layout", 0, 1)

    def batch_first(x: Value) -> Value:
        return x if is_batch_first else permuted(builder, x, (1, 0, 2))

    x = builder.computed(batch_first(call.value()))
    if x.batch and x.batch.axis:
        raise MixesRows
    if x.shape[0] != 1:
        raise (Refusal if x.batch else MixesRows)("on several sequences of one row")
    if call.has(4) and (call.constant(4) != x.shape[1]).any():
        raise Refusal("with sequences of different lengths")
    given = [batch_first(call.value(place)) if call.has(place) else None for place in (5, 6)]
    op = _op(call)
    state = (1 + op.bidirectional, op.weights[1].shape[1])
    while given and (given[-1] is None or (isinstance(given[-1], Tensor) and not given[-1].any())):
        given.pop()
    inputs = [builder.as_row(x, x.shape[1:])]
    for first in given:
        first = torch.zeros(1, *state, dtype=torch.float32) if first is None else first
        inputs.append(builder.as_row(builder.computed(builder.aligned(x, first)[1]), state))

    def result(returns: Any, shape: tuple[int, ...], batch_axis: int) -> Rows:
        axis = 0 if is_batch_first else batch_axis
        value = builder.add(replace(op, returns=returns), *inputs)
        return Rows(value, (*shape[:axis], 1, *shape[axis:]), x.batch and BatchAxis(axis))

    ends = (result(returns, state, 1) for returns in ("hidden", "cell")[: op.states])
    return [result("sequence", (x.shape[1], *state), 2), *ends]


def _op(call: Call) -> Recurrent:
    call.choice("input_forget", 0)
    if call.has(7) and call.constant(7).any():
        raise Refusal("with peepholes")
    direction = call.choice("direction", "forward", "reverse", "bidirectional")
    order = _GATES[call.kind]
    parts = [
        call.constant(1),
        call.constant(2),
        *(call.constant(3).chunk(2, 1) if call.has(3) else ()),
    ]
    weights = tuple(
        nn.Parameter(part.unflatten(0, (len(order), -1))[order].flatten(0, 1))
        for one_direction in zip(*parts, strict=True)
        for part in one_direction
    )
    gate, activation = _activations(call, len(parts[0]))
    options: dict[str, Any] = {
        "has_biases": call.has(3),
        "bidirectional": direction == "bidirectional",
        "reverse": direction == "reverse",
        "activation": activation,
        "gate_activation": gate,
    }
    if call.kind == "LSTM":
        return LSTM(weights, **options)
    return GRU(weights, **options, reset_after=bool(call.options.get("linear_before_reset")))


def _activations(call: Call, directions: int) -> list[Activation]:
    """That of the gates, and that of the candidate and the cell."""
    usual = ["Sigmoid", "Tanh", "Tanh"][: 2 + (call.kind == "LSTM")]
    names = call.options.get("activations", usual * directions)
    alphas, betas = (iter(call.options.get(f"activation_{each}", ())) for each in ("alpha", "beta"))
    made: list[Activation | None] = []
    for name in names:
        if name.lower() == "hardsigmoid":
            slope = next(alphas, 0.2)
            made.append(HardSigmoid(slope) if next(betas, 0.5) == 0.5 else None)
        elif name.lower() in ("sigmoid", "tanh", "relu", "softsign", "softplus"):
            made.append((activation_named(name) or Activation)())
        else:
            made.append(None)
    pair = [each for each in made[:2] if each]
    if len(pair) < 2 or made != [*pair, pair[1]][: len(usual)] * directions:
        raise Refusal(f"with activations={names!r}")
    return pair
