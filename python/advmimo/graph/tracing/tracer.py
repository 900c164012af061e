"""Calling a module on stand-ins, and handing each torch function that it calls to its rule."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import resolve_name

from advmimo.errors import InputError
from advmimo.graph.ops.base import OPS_BY_FUNCTION, Op, Unsupported
from advmimo.graph.ops.layout import Dropout
from advmimo.graph.purity import call_watched, unwatched
from advmimo.graph.tracing.constants import FILLS, Constants
from advmimo.graph.tracing.recording import JOINS_THE_BATCH, Flow, Traced, readable
from advmimo.graph.tracing.rules import RULES, TAKE_JOINED, out_of_place
from advmimo.models.interception import Args, Function, Interceptor, Kwargs
from advmimo.models.isolation import differentiable, eager, evaluating

# Questions whose answer is the same for the stand-in as for the real rows.
_QUERIES = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__"),
    *("dtype", "is_floating_point", "is_complex", "layout", "is_nested", "is_sparse"),
    *("device", "is_cuda", "is_cpu", "get_device"),
}
# These ask such questions of all tensors but their first.
_LIKE_ANOTHER = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_OPERATORS = {
    **{f"__{name}__": name for name in ("pow", "rpow", "rsub", "rdiv", "matmul", "rmatmul")},
    **{f"__{name}__": name for name in ("neg", "abs", "invert", "eq")},
    **{"__rtruediv__": "rdiv", "__ipow__": "pow_", "__idiv__": "div_", "__itruediv__": "div_"},
    "__setitem__": "setitem_",
}
_PLAIN = {int, float, bool, type(None)}
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


def trace(module: nn.Module, parts: Sequence[nn.Module], given: Flow) -> Flow:
    """Records what `module`, made of `parts`, does, and returns its result.

    It does so in eval mode, unless the recording is in training.
    """
    # The watch must see the user's own bytecode, which torch's compiler would rewrite.
    return eager(_trace)(module, parts, given)


def _trace(module: nn.Module, parts: Sequence[nn.Module], given: Flow) -> Flow:
    constants = Constants(_attributes(parts))
    in_training = isinstance(given, Traced) and given.recording.in_training
    tracer = _Tracer(constants, in_training)
    try:
        with nullcontext() if in_training else evaluating(module), differentiable(module):
            stand_ins = tracer.stand_ins(given)
            with tracer:
                result = call_watched(module, stand_ins, constants.reached)
    except Exception as error:
        # If the fault is the model's own, the autograd path will meet it with real rows.
        if isinstance(error, InputError) and tracer.refusal is None:
            raise
        raise Unsupported(tracer.refusal or f"it raises {error!r}") from error
    if tracer.refusal is not None:
        raise Unsupported(tracer.refusal)
    # A module that keeps an activation must be really run, or it would be left with a stand-in.
    if not tracer.traced.keys().isdisjoint(map(id, _attributes(parts))):
        raise Unsupported("it keeps state between calls")
    return tracer.flow(result)


def _attributes(parts: Sequence[nn.Module]) -> list[object]:
    found: list[object] = []
    for part in parts:
        found += part._parameters.values()
        found += part._buffers.values()
        found += vars(part).values()
    return found


class _Tracer(Interceptor):
    def __init__(self, constants: Constants, in_training: bool) -> None:
        self._constants, self._in_training = constants, in_training
        self.traced: dict[int, Traced] = {}
        """By the id of its stand-in."""
        self._alive: list[Tensor] = []
        # Kept apart from the exception, which the module could catch.
        self.refusal: str | None = None

    def intercept(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        name = _short_name(func)
        if name in _QUERIES:
            return func(*args, **kwargs)
        try:
            return unwatched(self._follow, name, func, args, kwargs)
        except Exception as error:
            if type(error) is InputError:
                raise
            cause = str(error) if isinstance(error, Unsupported) else ""
            self.refusal = self.refusal or cause or f"it calls {name} with such arguments"
            raise

    def stand_ins(self, flow: Flow) -> Any:
        if isinstance(flow, Traced):
            self._alive.append(stand_in := flow.stand_in())
            self.traced[id(stand_in)] = flow
            return stand_in
        kind: Callable[..., object] = type(flow)
        return None if flow is None else kind([self.stand_ins(each) for each in flow])

    def flow(self, result: object) -> Flow:
        if id(result) in self.traced or result is None:
            return self.traced.get(id(result))
        if isinstance(result, (tuple, list)) and type(result) in (tuple, list):
            return type(result)(map(self.flow, result))
        raise Unsupported(f"it returns a {type(result).__name__} that is not made from its input")

    def _follow(self, name: str, func: Function, args: Args, kwargs: Kwargs) -> Any:
        read: list[Traced] = []
        constants: list[Tensor] = []
        operands = self._with_traced(args, read, constants)
        options = {k: self._with_traced(v, read, constants) for k, v in kwargs.items()}
        self._constants.check(constants, name)
        if name in FILLS or name in _LIKE_ANOTHER:
            constants = []
            read = [] if name in FILLS else [x for x in operands[:1] if isinstance(x, Traced)]
        if not read and self._in_training:
            raise Unsupported(f"it calls {name} on what may change with its weights")
        if not read:
            return self._constants.compute(name, func, args, kwargs)
        is_in_place = options.pop("inplace", False) or out_of_place(name) != name
        if is_in_place and not isinstance(operands[0], Traced):
            # The op keeps what it holds now, since nothing is really written.
            self._constants.give_up(operands[0])
        self._constants.freeze(constants)
        result = _record(name, operands, options, read, constants)
        if not is_in_place:
            return self.stand_ins(result)
        # An operation in place gives back the tensor that the module already holds.
        self.traced[id(args[0])] = _written(name, operands[0], result)
        return args[0]

    def _with_traced(self, value: Any, read: list[Traced], constants: list[Tensor]) -> Any:
        """Puts a `Traced` for each stand-in, and lists the tensors of both kinds."""
        if type(value) in _PLAIN:
            return value
        if isinstance(value, Tensor):
            if (traced := self.traced.get(id(value))) is not None:
                read.append(traced)
                return traced
            constants.append(value)
        elif type(value) in (tuple, list):
            return type(value)([self._with_traced(each, read, constants) for each in value])
        return value


def _record(
    name: str, operands: Args, options: Kwargs, read: list[Traced], constants: list[Tensor]
) -> Any:
    plain, recording = out_of_place(name), read[0].recording
    # Without gradients this is `no_grad` or a custom backward, and the kernel knows neither.
    if not torch.is_grad_enabled():
        raise Unsupported("it has no_grad or a backward of its own")
    if torch.is_autocast_enabled(recording.device.type):
        raise Unsupported("it turns autocast on")
    if plain not in RULES and plain not in OPS_BY_FUNCTION:
        raise Unsupported(f"it calls {name}")
    for each in read:
        readable(each)
    for constant in constants:
        dtype = constant.dtype
        if dtype.is_complex or (dtype == torch.float64 != recording.dtype and constant.ndim):
            raise Unsupported(f"it mixes {recording.dtype} and {dtype}")
    named = {_NUMPY_KEYWORDS.get(k, k): v for k, v in options.items()}
    # torch's Python functions pass these on even where they were not given.
    named = {k: v for k, v in named.items() if v is not None or k not in ("out", "dtype")}
    if "input" in named:
        operands = named.pop("input"), *operands
    if plain in RULES:
        if plain not in TAKE_JOINED and any(each.is_joined for each in read):
            raise Unsupported(JOINS_THE_BATCH)
        return RULES[plain](*operands, **named)
    if len(read) > 1 or operands[0] is not read[0]:
        raise Unsupported(f"it calls {name} with an argument that depends on the input")
    is_drawn = recording.in_training and plain == "dropout"
    make: Callable[..., Op] = _training_dropout if is_drawn else OPS_BY_FUNCTION[plain].from_call
    return read[0].through(make(*operands[1:], **named))


def _training_dropout(p: float, training: bool) -> Dropout:
    return Dropout(p if training else 0.0)


def _written(name: str, target: Traced | Tensor, result: Traced) -> Traced:
    if isinstance(target, Tensor):
        if target.shape != result.shape or target.dtype != result.recording.dtype:
            raise Unsupported(f"it calls {name} on a tensor of another shape or dtype")
        return result
    if result.refusal or (out_of_place(name) != name and result.memory is target.memory):
        raise Unsupported(f"it calls {name}")
    return target.overwritten(result)


@functools.lru_cache(maxsize=1024)
def _short_name(func: Callable[..., Any]) -> str:
    """One name for `torch.relu`, `Tensor.relu` and `F.relu`, and none like it for any other."""
    full: str = resolve_name(func) or ""
    if not full.startswith("torch."):
        return f"{full or getattr(func, '__name__', 'a function')}()"
    space, _, name = full.removesuffix(".__get__").rpartition(".")
    return f"linalg.{name}" if space == "torch.linalg" else _OPERATORS.get(name, name)
