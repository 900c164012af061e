"""Following a custom `forward`, to see whether it is a chain of dense operations.

The module is called on a stand-in, and each torch function that it calls is either folded or ends
the trace. `torch.fx` would do the same, but it patches `nn.Module` for every thread while it runs,
and leaves constants on the user's module. `purity` watches the Python between those calls.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name

from advmimo.backends.isolation import differentiable, evaluating
from advmimo.backends.layers import Activation, Folder, NotDense
from advmimo.backends.purity import call_watched
from advmimo.errors import InputError

# Questions whose answer is the same for the stand-in as for the real rows.
_QUERIES = {"shape", "size", "dim", "ndim", "dtype", "device", "__len__", "is_floating_point"}
# What a module may do to its own constants. None of these is random or writes in place.
_CONSTANT_OPERATIONS = {
    *("add", "sub", "mul", "div", "neg", "sqrt", "rsqrt", "exp", "abs", "reciprocal", "__rdiv__"),
    *("t", "T", "mT", "view", "reshape", "unsqueeze", "__getitem__", "to", "float", "detach"),
}


def trace(module: nn.Module, folder: Folder, rows: int) -> None:
    """Folds what `module` does in eval mode, or raises `NotDense`."""
    # The watch must see the user's own bytecode, which torch's compiler would rewrite.
    (torch.compiler.disable(_trace) if torch.compiler.is_compiling() else _trace)(
        module, folder, rows
    )


def _trace(module: nn.Module, folder: Folder, rows: int) -> None:
    tracer = _Tracer(module, folder, rows)
    try:
        with evaluating(module), differentiable(module), tracer:
            result = call_watched(module, tracer.current)
    except Exception as error:
        # If the fault is the model's own, the autograd path will meet it with real rows.
        if isinstance(error, (InputError, NotDense)) and tracer.refusal is None:
            raise
        raise NotDense(tracer.refusal or f"it raises {error!r}") from error
    if tracer.refusal is not None:
        raise NotDense(tracer.refusal)
    # A module that keeps an activation must be really run, or it would be left with a stand-in.
    if any(map(tracer.is_stand_in, _attributes(module))):
        raise NotDense("it keeps state between calls")
    if result is not tracer.current:
        raise NotDense("it returns something other than its last result")


def _attributes(module: nn.Module) -> list[object]:
    plain = (value for part in module.modules() for value in vars(part).values())
    return [*module.parameters(), *module.buffers(), *plain]


class _Tracer(TorchFunctionMode):
    def __init__(self, module: nn.Module, folder: Folder, rows: int) -> None:
        # A tensor from anywhere else, such as NumPy's generator, may differ at the next call.
        self._constants = {id(value): value for value in _attributes(module)}
        self._folder, self._rows = folder, rows
        self._stand_ins: list[Tensor] = []
        # Kept apart from the exception, which the module could catch.
        self.refusal: str | None = None
        self.current = self._new_stand_in()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        try:
            return self._follow(func, list(args), dict(kwargs or {}))
        except InputError:
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, NotDense) else ""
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
            raise NotDense("it has no_grad or a backward of its own")
        if torch.is_autocast_enabled(self._folder.device.type):
            raise NotDense("it turns autocast on")
        if len(used) != 1 or used[0] is not self.current:
            raise NotDense(f"it calls {name} on more than its last result and its own constants")
        if name in ("add", "mul") and len(args) == 2 and args[1] is self.current:
            args.reverse()
        if not args or args[0] is not self.current:
            raise NotDense
        is_in_place = name.endswith("_") or kwargs.get("inplace")
        if is_in_place and name != "dropout":
            self._folder.note_in_place()
        if name in ("flatten", "view", "reshape"):
            shape = func(*args, **kwargs).shape
            if (
                len(shape) < 2
                or shape[0] != self._rows
                or math.prod(shape[1:]) != self._folder.width
            ):
                raise NotDense
            if any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
                raise NotDense
            self._folder.row_shape = tuple(shape[1:])
        else:
            _OPERATIONS[name.removesuffix("_")](self._folder, *args[1:], **kwargs)
        # An operation in place gives back the tensor that the module already holds.
        if not is_in_place:
            self.current = self._new_stand_in()
        return self.current

    def _new_stand_in(self) -> Tensor:
        # NaN, so that a value that leaks round the trace spoils the weights, which is then seen.
        folder = self._folder
        one = torch.full((), math.nan, dtype=folder.dtype, device=folder.device)
        self._stand_ins.append(one.expand(self._rows, *folder.row_shape))
        return self._stand_ins[-1]

    def is_stand_in(self, value: object) -> bool:
        return any(value is stand_in for stand_in in self._stand_ins)


def _short_name(func: Callable[..., Any]) -> str:
    """One name for `torch.relu`, `Tensor.relu` and `F.relu`; none for a user's own function."""
    name: str | None = resolve_name(func)
    return (name or "").removesuffix(".__get__").rpartition(".")[2].replace("__rsub__", "rsub")


def _dropout(folder: Folder, p: float, training: bool, inplace: bool = False) -> None:
    if training and p:
        raise NotDense("its dropout stays on in eval mode, so it is random")


def _batch_norm(
    folder: Folder,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> None:
    if training:
        raise NotDense("it takes statistics from the batch")
    folder.batch_norm(running_mean, running_var, weight, bias, eps)


def _same_dtype(folder: Folder, constant: Tensor | float) -> Tensor | float:
    is_wide = isinstance(constant, Tensor) and constant.ndim and constant.dtype == torch.float64
    if is_wide and folder.dtype != torch.float64:
        raise NotDense("it mixes float32 and float64")
    return constant


def _to_float32(folder: Folder) -> None:
    if folder.dtype != torch.float32:
        raise NotDense("it mixes float32 and float64")


def _subtract_from(folder: Folder, other: Tensor | float) -> None:
    folder.scale(-1.0)
    folder.shift(_same_dtype(folder, other))


# Each takes the arguments after the input. One that it does not know raises, and ends the trace.
_OPERATIONS: dict[str, Callable[..., None]] = {
    "linear": lambda folder, weight, bias=None: folder.linear(weight, bias),
    "matmul": lambda folder, other: folder.linear(other.mT, None),
    "elu": lambda folder, alpha=1.0, *, inplace=False: folder.activation(Activation.ELU, alpha),
    "relu": lambda folder, inplace=False: folder.activation(Activation.RELU),
    "leaky_relu": lambda folder, negative_slope=0.01, inplace=False: folder.activation(
        Activation.LEAKY_RELU, negative_slope
    ),
    "tanh": lambda folder: folder.activation(Activation.TANH),
    "sigmoid": lambda folder: folder.activation(Activation.SIGMOID),
    "batch_norm": _batch_norm,
    "dropout": _dropout,
    "add": lambda folder, other: folder.shift(_same_dtype(folder, other)),
    "sub": lambda folder, other: folder.shift(_same_dtype(folder, other), -1),
    "rsub": _subtract_from,
    "mul": lambda folder, other: folder.scale(_same_dtype(folder, other)),
    "div": lambda folder, other: folder.divide(_same_dtype(folder, other)),
    "neg": lambda folder: folder.scale(-1.0),
    "float": _to_float32,
    "contiguous": lambda folder: None,
}
