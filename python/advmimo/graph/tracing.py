"""Following a custom `forward`, to see whether it is a chain of ops.

The module is called on a stand-in, and each torch function that it calls is either recorded or
ends the trace. `torch.fx` would do the same, but it patches `nn.Module` for every thread while it
runs, and leaves constants on the user's module. `purity` watches the Python between those calls.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import resolve_name

from advmimo.errors import InputError
from advmimo.graph.core import Graph
from advmimo.graph.ops.activations import Identity
from advmimo.graph.ops.arithmetic import AddConstant, MultiplyByConstant
from advmimo.graph.ops.base import OPS_BY_FUNCTION, Op, Shape, Unsupported
from advmimo.graph.ops.dense import Linear
from advmimo.graph.ops.layout import Reshape, View
from advmimo.graph.purity import call_watched
from advmimo.models.interception import Args, Function, Interceptor, Kwargs
from advmimo.models.isolation import differentiable, evaluating

# Questions whose answer is the same for the stand-in as for the real rows.
_QUERIES = {"shape", "size", "dim", "ndim", "dtype", "device", "__len__", "is_floating_point"}
# What a module may do to its own constants. None of these is random or writes in place.
_CONSTANT_OPERATIONS = {
    *("add", "sub", "mul", "div", "neg", "sqrt", "rsqrt", "exp", "abs", "reciprocal", "__rdiv__"),
    *("t", "T", "mT", "view", "reshape", "unsqueeze", "__getitem__", "to", "float", "detach"),
}
# Functions that are no op's own. Each takes the arguments after the input.
_SPELT_OUT: dict[str, Callable[..., list[Op]]] = {
    "matmul": lambda other: [Linear(other.mT)],
    "neg": lambda: [MultiplyByConstant(-1.0)],
    "rsub": lambda other: [MultiplyByConstant(-1.0), AddConstant(other)],
    "float": lambda: [],
    "contiguous": lambda: [],
}


class Recording:
    """The graph of a model so far, for a batch of some shape, and what it has written over."""

    def __init__(self, shape: Sequence[int], device: torch.device, dtype: torch.dtype) -> None:
        self.graph = Graph(tuple(shape[1:]), [])
        self.rows, self.device, self.dtype = shape[0], device, dtype
        self.overwritten: set[int] = set()
        """The values that an op changed in place; 0 is the caller's x."""

    def add(self, op: Op, inputs: tuple[int, ...], in_place: bool = False) -> int:
        if self.overwritten and not self.overwritten.isdisjoint(map(self._origin, inputs)):
            raise Unsupported("it reads a value that it has changed in place")
        if in_place and not isinstance(op, View):
            self.overwritten.add(self._origin(inputs[0]))
        try:
            return self.graph.add(op, *inputs)
        except Unsupported:
            self._check_width(op, self.graph.shape(inputs[0]))
            raise

    def _origin(self, value: int) -> int:
        """The value whose memory this one shares."""
        while value and isinstance(self.graph.nodes[value - 1].op, (View, Identity)):
            (value,) = self.graph.nodes[value - 1].inputs
        return value

    def _check_width(self, op: Op, row: Shape) -> None:
        """If the first dense layer does not fit, the fault is the caller's, on any path."""
        if isinstance(op, Linear) and not any(isinstance(each, Linear) for each in self.graph.ops):
            taken = op.input_shape()
            if len(taken) == len(row) == 1 and taken != row:
                raise InputError(f"the model takes {taken[0]} inputs a row, but x has {row[0]}")


def trace(module: nn.Module, recording: Recording, value: int) -> int:
    """Records what `module` does to a value in eval mode, and returns that of its result."""
    # The watch must see the user's own bytecode, which torch's compiler would rewrite.
    follow = torch.compiler.disable(_trace) if torch.compiler.is_compiling() else _trace
    result: int = follow(module, recording, value)
    return result


def _trace(module: nn.Module, recording: Recording, value: int) -> int:
    tracer = _Tracer(module, recording, value)
    try:
        with evaluating(module), differentiable(module), tracer:
            result = call_watched(module, tracer.current)
    except Exception as error:
        # If the fault is the model's own, the autograd path will meet it with real rows.
        if isinstance(error, InputError) and tracer.refusal is None:
            raise
        raise Unsupported(tracer.refusal or f"it raises {error!r}") from error
    if tracer.refusal is not None:
        raise Unsupported(tracer.refusal)
    # A module that keeps an activation must be really run, or it would be left with a stand-in.
    if any(map(tracer.is_stand_in, _attributes(module))):
        raise Unsupported("it keeps state between calls")
    if result is not tracer.current:
        raise Unsupported("it returns something other than its last result")
    return tracer.value


def _attributes(module: nn.Module) -> list[object]:
    plain = (value for part in module.modules() for value in vars(part).values())
    return [*module.parameters(), *module.buffers(), *plain]


class _Tracer(Interceptor):
    def __init__(self, module: nn.Module, recording: Recording, value: int) -> None:
        # A tensor from anywhere else, such as NumPy's generator, may differ at the next call.
        self._constants = {id(each): each for each in _attributes(module)}
        self._recording, self.value = recording, value
        self._stand_ins: list[Tensor] = []
        # Kept apart from the exception, which the module could catch.
        self.refusal: str | None = None
        self.current = self._new_stand_in()

    def intercept(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        try:
            return self._follow(func, list(args), dict(kwargs))
        except Exception as error:
            if type(error) is InputError:
                raise
            cause = str(error) if isinstance(error, Unsupported) else ""
            name = _short_name(func) or getattr(func, "__name__", "a function")
            self.refusal = self.refusal or cause or f"it calls {name}"
            raise

    def _follow(self, func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = _short_name(func)
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        used = [value for value in tensors if id(value) not in self._constants]
        if name in _QUERIES:
            return func(*args, **kwargs)
        if not used and name in _CONSTANT_OPERATIONS and "out" not in kwargs:
            constant = func(*args, **kwargs)
            return self._constants.setdefault(id(constant), constant)
        # Without gradients this is `no_grad` or a custom backward, and the kernel knows neither.
        if not torch.is_grad_enabled():
            raise Unsupported("it has no_grad or a backward of its own")
        if torch.is_autocast_enabled(self._recording.device.type):
            raise Unsupported("it turns autocast on")
        if len(used) != 1 or used[0] is not self.current:
            raise Unsupported(f"it calls {name} on more than its last result and its own constants")
        if name in ("add", "mul") and len(args) == 2 and args[1] is self.current:
            args.reverse()
        if not args or args[0] is not self.current:
            raise Unsupported
        is_wide = any(each.ndim and each.dtype == torch.float64 for each in tensors)
        if is_wide and (name == "float" or self._recording.dtype != torch.float64):
            raise Unsupported("it mixes float32 and float64")
        is_in_place = kwargs.pop("inplace", False) or name.endswith("_")
        for op in self._ops(func, name.removesuffix("_"), args, kwargs):
            self.value = self._recording.add(op, (self.value,), is_in_place)
        # An operation in place gives back the tensor that the module already holds.
        if not is_in_place:
            self.current = self._new_stand_in()
        return self.current

    def _ops(
        self, func: Callable[..., Any], name: str, args: list[Any], kwargs: dict[str, Any]
    ) -> list[Op]:
        """A function or an argument that no op knows raises, and so ends the trace."""
        if name in ("flatten", "view", "reshape"):
            shape = func(*args, **kwargs).shape
            has_dtype = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
            if has_dtype or len(shape) < 2 or shape[0] != self._recording.rows:
                raise Unsupported
            return [Reshape(tuple(shape[1:]))]
        if name in _SPELT_OUT:
            return _SPELT_OUT[name](*args[1:], **kwargs)
        return [OPS_BY_FUNCTION[name].from_call(*args[1:], **kwargs)]

    def _new_stand_in(self) -> Tensor:
        # NaN, so that a value that leaks round the trace spoils the weights, which is then seen.
        recording = self._recording
        one = torch.full((), math.nan, dtype=recording.dtype, device=recording.device)
        self._stand_ins.append(one.expand(recording.rows, *recording.graph.shape(self.value)))
        return self._stand_ins[-1]

    def is_stand_in(self, value: object) -> bool:
        return any(value is stand_in for stand_in in self._stand_ins)


def _short_name(func: Callable[..., Any]) -> str:
    """One name for `torch.relu`, `Tensor.relu` and `F.relu`; none for a user's own function."""
    name: str | None = resolve_name(func)
    return (name or "").removesuffix(".__get__").rpartition(".")[2].replace("__rsub__", "rsub")
