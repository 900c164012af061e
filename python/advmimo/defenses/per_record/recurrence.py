"""torch's recurrent layers written in dense ones, since `vmap` cannot follow their kernels."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from advmimo.graph.ops.base import OpModule
from advmimo.graph.ops.recurrent import Recurrent
from advmimo.models.interception import Args, Function, Interceptor, Kwargs

State = list[Tensor]
"""The hidden state, and an LSTM's cell state."""
Cell = Callable[[Tensor, Tensor, State], State]
"""From the gates' terms in the input and in the hidden state, and the state, to the next state."""


def unrolled(network: nn.Module) -> AbstractContextManager[object]:
    return _Unrolled() if any(map(_is_recurrent, network.modules())) else nullcontext()


def _is_recurrent(layer: nn.Module) -> bool:
    is_op = isinstance(layer, OpModule) and isinstance(layer.op(), Recurrent)
    return is_op or isinstance(layer, (nn.RNNBase, nn.RNNCellBase))


def _lstm(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    admit, forget, new, emit = (of_input + of_hidden).chunk(4, -1)
    cell = forget.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
    return [emit.sigmoid() * cell.tanh(), cell]


def _gru(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    (reset, keep, new), (reset_h, keep_h, new_h) = of_input.chunk(3, -1), of_hidden.chunk(3, -1)
    new = (new + (reset + reset_h).sigmoid() * new_h).tanh()
    return [new + (keep + keep_h).sigmoid() * (state[0] - new)]


def _step(
    cell: Cell,
    x: Tensor,
    state: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """As `torch.lstm_cell` and its kin."""
    parts = [state] if isinstance(state, Tensor) else list(state)
    parts = cell(F.linear(x, w_ih, b_ih), F.linear(parts[0], w_hh, b_hh), parts)
    return parts[0] if isinstance(state, Tensor) else tuple(parts)


def _layers(
    cell: Cell,
    x: Tensor,
    first: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """As `torch.lstm` and its kin, on sequences that are not packed."""
    starts = [first] if isinstance(first, Tensor) else first
    time, directions, ends = int(batch_first), 1 + bidirectional, []
    each = len(weights) // (layers * directions)
    for layer in range(layers):
        x, passes = F.dropout(x, dropout, training and layer > 0), []
        for index in range(layer * directions, (layer + 1) * directions):
            w_ih, w_hh, *rest = weights[index * each : (index + 1) * each]
            b_ih, b_hh = rest[:2] if has_biases else (None, None)
            state, order = [start[index] for start in starts], -1 if index % directions else 1
            outputs = []
            for of_input in F.linear(x, w_ih, b_ih).unbind(time)[::order]:
                state = cell(of_input, F.linear(state[0], w_hh, b_hh), state)
                if len(rest) % 2:  # An LSTM's projection.
                    state[0] = F.linear(state[0], rest[-1])
                outputs.append(state[0])
            passes.append(torch.stack(outputs[::order], time))
            ends.append(state)
        x = torch.cat(passes, -1)
    return x, *(torch.stack(parts) for parts in zip(*ends, strict=True))


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda of_input, of_hidden, _: [(of_input + of_hidden).tanh()],
    "rnn_relu": lambda of_input, of_hidden, _: [(of_input + of_hidden).relu()],
}
_TWINS: dict[object, Callable[..., Any]] = {
    getattr(torch, name + suffix): partial(twin, cell)
    for name, cell in _CELLS.items()
    for suffix, twin in (("", _layers), ("_cell", _step))
}


class _Unrolled(Interceptor):
    def intercept(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        is_packed = len(args) > 3 and isinstance(args[3], (list, tuple))
        return (func if is_packed else _TWINS.get(func, func))(*args, **kwargs)
