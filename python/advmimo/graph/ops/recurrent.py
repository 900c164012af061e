"""LSTM and GRU: as torch has them, and with the further options of Keras and ONNX."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from advmimo.errors import check_choice
from advmimo.graph.ops.activations import Activation, Sigmoid, Tanh, activations
from advmimo.graph.ops.base import Op, Shape, Unsupported

Returns = Literal["sequence", "last", "hidden", "cell"]
State = tuple[Tensor, ...]
"""The hidden values, and then an LSTM's cell values."""

_TANH, _SIGMOID = Tanh(), Sigmoid()
_CURVES = ("activation", "gate_activation")


def _activation(stored: Any) -> Activation:
    """From its name and its parameter, if it has one."""
    match stored:
        case (str(name), *parameter) if all(isinstance(each, int | float) for each in parameter):
            kinds: dict[str, Any] = {kind.name: kind for kind in activations()}
            check_choice("activation", name, kinds)
            made: Activation = kinds[name](*map(float, parameter))
            return made
    raise Unsupported(f"the activation of a recurrent layer cannot be {stored!r}")


class Recurrent(Op):
    """On rows `[time, features]`.

    It starts from zeros, or from further inputs: the hidden state and then an LSTM's cell state,
    each `[layers · directions, width]`. torch's layers give several results, so the tracer and not
    the registry says which op stands for each.
    """

    weights: tuple[Tensor, ...]
    """In torch's order. For each layer, and in it each direction: `[gates · width, inputs]` for the
    input, `[gates · width, width]` for the state, both their biases if `has_biases`, and an LSTM's
    projection if it has one."""
    has_biases: bool = True
    num_layers: int = 1
    bidirectional: bool = False
    returns: Returns = "sequence"
    """The last layer's values at each time, `[time, directions · width]`; what it has at the end of
    each direction, `[directions · width]`; or torch's `h_n` or `c_n`, shaped as a first state."""
    reverse: bool = False
    """Whether it reads time backwards. A sequence still has its input's order, unlike Keras's."""
    dropout: float = 0.0
    """Between layers, in training."""
    activation: Activation = _TANH
    gate_activation: Activation = _SIGMOID

    gates: ClassVar[int]
    states: ClassVar[int]

    @classmethod
    def from_parts(cls, tensors: Mapping[str, Tensor], arguments: Mapping[str, Any]) -> Self:
        options = dict(arguments)
        options.update((k, _activation(v)) for k, v in arguments.items() if k in _CURVES)
        return cls(tuple(tensors[f"weight_{at}"] for at in range(len(tensors))), **options)

    def tensors(self) -> dict[str, Tensor]:
        return {f"weight_{at}": weight for at, weight in enumerate(self.weights)}

    def arguments(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in self.field_names if name != "weights"}
        curves = {name: options[name] for name in _CURVES}
        return options | {k: (v.name, *v.arguments().values()) for k, v in curves.items()}

    def module(self) -> nn.Module:
        for curve in self.activation, self.gate_activation:
            curve.check_finite()
        return super().module()

    def forward(
        self, x: Tensor, hidden: Tensor | None = None, cell: Tensor | None = None
    ) -> Tensor:
        return self._run(0.0, x, hidden, cell)

    def in_training(self, *inputs: Tensor) -> Tensor:
        return self._run(self.dropout, *inputs)

    def output_shape(self, row: Shape, *states: Shape) -> Shape:
        self._check_weights(row)
        self.check_share("dropout")
        shapes = [(self._cell_count, width) for width in self._widths]
        if list(states) != shapes[: len(states)]:
            given = [list(state) for state in states]
            raise Unsupported(f"a {self.name} layer cannot start from states of shapes {given}")
        joined = self._directions * self._widths[0]
        results: dict[str, Shape] = {"sequence": (row[0], joined), "last": (joined,)}
        results.update(zip(("hidden", "cell"), shapes, strict=False))
        if self.returns not in results:
            raise Unsupported(f"a {self.name} layer cannot return {self.returns!r}")
        return results[self.returns]

    def workspace(self, row: Shape, *states: Shape) -> int:
        return row[0] * self._cell_count * len(self.weights[0])

    @property
    def _directions(self) -> int:
        return 1 + self.bidirectional

    @property
    def _cell_count(self) -> int:
        return self.num_layers * self._directions

    @property
    def _widths(self) -> Shape:
        """Of each part of the state. They differ only under a projection."""
        rows, columns = self.weights[1].shape
        return (columns, rows // self.gates)[: self.states]

    @property
    def _is_torchs(self) -> bool:
        return (self.activation, self.gate_activation) == (_TANH, _SIGMOID)

    def _check_weights(self, row: Shape) -> None:
        shapes = [tuple(weight.shape) for weight in self.weights]
        wanted: list[Shape] = []
        if len(row) == 2 and 0 < 2 * self.num_layers <= len(shapes) and len(shapes[1]) == 2:
            outputs, width = self._widths[0], self._widths[-1]
            rest: list[Shape] = [(self.gates * width, outputs)]
            rest += [(self.gates * width,)] * 2 * self.has_biases
            rest += [(outputs, width)] * (outputs < width)
            layers = [row[1], *[self._directions * outputs] * (self.num_layers - 1)]
            for inputs in layers if 0 < outputs <= width else ():
                wanted += [(self.gates * width, inputs), *rest] * self._directions
        if not wanted or shapes != wanted:
            raise Unsupported(
                f"the weights of a {self.name} layer, {[list(shape) for shape in shapes[:5]]}, "
                f"do not fit its options and rows of shape {list(row)}"
            )

    def _run(
        self, dropout: float, x: Tensor, hidden: Tensor | None = None, cell: Tensor | None = None
    ) -> Tensor:
        start = tuple(
            x.new_zeros(self._cell_count, len(x), width)
            if given is None
            else given.transpose(0, 1).contiguous()
            for given, width in zip((hidden, cell), self._widths, strict=False)
        )
        run = self._fused if self._is_torchs else self._stepwise
        sequence, *end = run(x.flip(1) if self.reverse else x, start, dropout)
        if self.returns == "sequence":
            return sequence.flip(1) if self.reverse else sequence
        if self.returns == "last":
            return end[0][-self._directions :].transpose(0, 1).flatten(1)
        return end[self.returns == "cell"].transpose(0, 1)

    def _fused(self, x: Tensor, start: State, dropout: float) -> Sequence[Tensor]:
        # cuDNN gives no gradient unless it is told that it trains.
        trains = bool(dropout) or (x.is_cuda and torch.is_grad_enabled())
        options = self.has_biases, self.num_layers, dropout, trains, self.bidirectional, True
        if self.states == 1:
            return torch.gru(x, start[0], self.weights, *options)
        return torch.lstm(x, start, self.weights, *options)

    def _stepwise(self, x: Tensor, start: State, dropout: float) -> Sequence[Tensor]:
        ends: list[State] = []
        for layer in range(self.num_layers):
            x = F.dropout(x, dropout) if layer and dropout else x
            sequences = []
            for backwards in range(self._directions):
                state = tuple(part[len(ends)] for part in start)
                sequence, end = self._sweep(len(ends), x.flip(1) if backwards else x, state)
                sequences.append(sequence.flip(1) if backwards else sequence)
                ends.append(end)
            x = torch.cat(sequences, 2)
        return [x, *map(torch.stack, zip(*ends, strict=True))]

    def _sweep(self, index: int, x: Tensor, state: State) -> tuple[Tensor, State]:
        count = len(self.weights) // self._cell_count
        of_input, of_state, *rest = self.weights[index * count : (index + 1) * count]
        projection = rest.pop() if count % 2 else None
        input_bias, state_bias = rest or (None, None)
        values = []
        for driven in F.linear(x, of_input, input_bias).unbind(1):
            state = self._step(driven, state, of_state, state_bias)
            if projection is not None:
                state = F.linear(state[0], projection), *state[1:]
            values.append(state[0])
        return torch.stack(values, 1), state

    def _step(self, driven: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> State:
        """The next state, from the input's share of each gate, `[n, gates · width]`."""
        raise NotImplementedError


class LSTM(Recurrent, name="lstm"):
    """Its gates are in torch's and Keras's order: input, forget, candidate, output."""

    gates, states = 4, 2

    def _step(self, driven: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> State:
        hidden, cell = state
        enter, keep, candidate, show = (driven + F.linear(hidden, weight, bias)).chunk(4, 1)
        gate, squash = self.gate_activation.forward, self.activation.forward
        cell = gate(keep) * cell + gate(enter) * squash(candidate)
        return gate(show) * squash(cell), cell


class GRU(Recurrent, name="gru"):
    """Its gates are reset, update and candidate, as in torch. Keras and ONNX put update first."""

    reset_after: bool = True
    """Whether the reset gate acts on the state after its product, as in torch, or before it."""

    gates, states = 3, 1

    @property
    def _widths(self) -> Shape:
        return (len(self.weights[1]) // self.gates,)

    @property
    def _is_torchs(self) -> bool:
        return self.reset_after and super()._is_torchs

    def _step(self, driven: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> State:
        (hidden,) = state
        split = 2 * hidden.shape[1]
        biases = (None, None) if bias is None else bias.split(split)
        gates = driven[:, :split] + F.linear(hidden, weight[:split], biases[0])
        reset, keep = self.gate_activation.forward(gates).chunk(2, 1)
        if self.reset_after:
            recalled = reset * F.linear(hidden, weight[split:], biases[1])
        else:
            recalled = F.linear(reset * hidden, weight[split:], biases[1])
        candidate = self.activation.forward(driven[:, split:] + recalled)
        return (candidate + keep * (hidden - candidate),)
