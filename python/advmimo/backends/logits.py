"""The logits of any model that ends in a softmax, found by watching it run."""

import inspect
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from advmimo.arrays import version_of, with_batch_axis
from advmimo.graph.logits import Kind, Step, logits_behind
from advmimo.models.interception import Args, Function, Interceptor, Kwargs
from advmimo.models.isolation import Model, owning_module

_SOFTMAXES: dict[str, Kind] = {
    prefix + kind: kind for kind in ("softmax", "log_softmax") for prefix in ("", "_", "special_")
}
_RESHAPES = (
    *("view", "_unsafe_view", "view_as", "reshape", "reshape_as"),
    *("flatten", "unflatten", "squeeze", "unsqueeze"),
)
_MOVES = (
    *("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis"),
    *("__getitem__", "select", "slice", "narrow", "index", "index_select"),
)
_COPIES = (
    *("clone", "contiguous", "detach", "alias", "cpu", "cuda"),
    *("to", "_to_copy", "type", "type_as", "float", "double", "half", "bfloat16"),
)
_KINDS: dict[str, Kind] = {
    **_SOFTMAXES,
    "log": "log",
    "exp": "exp",
    **dict.fromkeys(_COPIES, "copy"),
    **dict.fromkeys((*_RESHAPES, *_MOVES), "move"),
    **dict.fromkeys(("stack", "cat", "concat", "concatenate"), "join"),
}
_WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}
# A dispatch mode saves and restores flags of the whole process, so two threads must not overlap.
_ONE_AT_A_TIME = threading.RLock()


class Logits:
    """`model`, less the softmax or log-softmax that it may end in."""

    def __init__(self, model: Model) -> None:
        self._model = getattr(model, "_orig_mod", model)
        self._is_compiled = _has_compiled_code(self._model)
        self._unwatched: Model | None = None
        self._as_given = model

    def __call__(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        if self._unwatched is not None:
            return self._unwatched(x, *args, **kwargs)
        history = _History()
        with self._watching(history):
            outputs = with_batch_axis(self._model(x, *args, **kwargs), x)
        if not history.steps:
            # Watching slows every operation, so it stops once the model has shown no softmax.
            self._unwatched = self._as_given
        logits = logits_behind(outputs, history)
        return outputs if logits is outputs else logits.to(outputs.device)

    @contextmanager
    def _watching(self, history: "_History") -> Iterator[None]:
        if self._is_compiled:
            with _ONE_AT_A_TIME, torch.jit.optimized_execution(False), _Operators(history):  # type: ignore[attr-defined]
                yield
        else:
            with _Functions(history):
                yield


class OnLogits(nn.Module):
    """`Logits` as a module, for a wrapper that would hide the softmax, as `vmap` does."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        return Logits(self.network)(x, *args, **kwargs)


class _History:
    """Each softmax of a call, and what was then done with its result."""

    def __init__(self) -> None:
        # By the result's `id`: it, kept alive; its step; and the sum of its sources' versions.
        self.steps: dict[int, tuple[Tensor, Step[Tensor], int]] = {}

    def run(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "").partition(".")[0]
        if not self.steps and name not in _SOFTMAXES:
            return result
        first = args[0] if args else kwargs.get("input", kwargs.get("tensors"))
        if name in _WRITES or kwargs.get("inplace") or (name[-1:] == "_" and name[-2:] != "__"):
            # Tensors made in inference mode have no version to show it.
            if id(first) in self.steps and name not in ("dropout", "requires_grad_"):
                self.steps.clear()
        elif name in _KINDS and isinstance(result, Tensor) and result is not first:
            sources = list(first) if _KINDS[name] == "join" else [first]
            follows = name in _SOFTMAXES or any(id(each) in self.steps for each in sources)
            if follows and result.is_floating_point() and result.ndim:
                step = _step(name, func, sources, args[1:], kwargs, result)
                self.steps[id(result)] = result, step, sum(map(version_of, sources))
        return result

    def step_to(self, value: Tensor) -> Step[Tensor] | None:
        if id(value) not in self.steps:
            return None
        _, step, versions = self.steps[id(value)]
        is_intact = version_of(value) == 0 and sum(map(version_of, step.sources)) == versions
        return step if is_intact else None

    def repeat(self, value: Tensor, sources: Sequence[Tensor]) -> Tensor:
        return self.steps[id(value)][1].function(*sources)


def _step(
    name: str, func: Function, sources: list[Tensor], rest: Args, kwargs: Kwargs, result: Tensor
) -> Step[Tensor]:
    kind, shape, dim = _KINDS[name], tuple(result.shape), 0
    options = {key: value for key, value in kwargs.items() if key not in ("input", "tensors")}
    if kind == "join" or name in _SOFTMAXES:
        given = rest[0] if rest else kwargs.get("dim", kwargs.get("axis"))
        # The default of a softmax is torch's own.
        default = 0 if kind == "join" or len(shape) in (1, 3) else 1
        dim = (default if given is None else given) % len(shape)

    def again(*others: Tensor) -> Tensor:
        if name in _RESHAPES:
            return others[0].reshape(shape)
        first = others if kind == "join" else others[0]
        return func(first, *_on_device(rest, others[0].device), **options)  # type: ignore[no-any-return]

    return Step(kind, sources, shape, dim, again)


def _on_device(value: Any, device: torch.device) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_on_device(each, device) for each in value)
    return value.to(device) if isinstance(value, Tensor) else value


class _Functions(Interceptor):
    def __init__(self, history: _History) -> None:
        super().__init__()
        self._history = history

    def intercept(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        return self._history.run(func, args, kwargs)


class _Operators(TorchDispatchMode):
    """Slower than an `Interceptor`, but it sees into TorchScript, and holds off `torch.compile`."""

    def __init__(self, history: _History) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._history = history

    def __torch_dispatch__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        return self._history.run(func, args, kwargs or {})


def _has_compiled_code(model: Model) -> bool:
    """In the model, or in what a plain function refers to."""
    parts: list[Any] = [model]
    if isinstance(model, partial):
        parts += [model.func, *model.args, *model.keywords.values()]
    elif inspect.isfunction(model):
        with suppress(ValueError):  # A variable that has no value yet.
            names = inspect.getclosurevars(model)
            parts += [*names.nonlocals.values(), *names.globals.values()]
    elif owning_module(model) is None:
        parts += getattr(getattr(model, "__self__", model), "__dict__", {}).values()
    owners = [owner for owner in map(owning_module, parts) if owner is not None]
    scripts = (torch.jit.ScriptModule, torch.jit.ScriptFunction, torch.ScriptMethod)
    return any(
        isinstance(part, scripts)
        or hasattr(part, "_torchdynamo_orig_callable")
        or getattr(part, "_compiled_call_impl", None) is not None
        for part in (*parts, *(module for owner in owners for module in owner.modules()))
    )
