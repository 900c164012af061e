"""The operations that a function runs, as torch's dispatcher sees them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from advmimo.models.interception import Args, Function, Interceptor, Kwargs

# These read a tensor's numbers without the dispatcher.
_WAYS_OUT = {"numpy", "tolist", "data_ptr", "untyped_storage", "storage", "__array__", "__dlpack__"}
_IN_PLACE_VIEWS = {"squeeze_", "unsqueeze_", "transpose_", "t_", "detach_"}


class Seen(NamedTuple):
    """A tensor as an operation met it."""

    view: Tensor
    """Where it lay in memory, which this keeps from being used again."""
    value: Tensor

    @classmethod
    def of(cls, given: Any) -> Any:
        """`given`, with this for each tensor."""
        if isinstance(given, list | tuple):
            return [cls.of(each) for each in given]
        return cls(given.detach(), given.detach().clone()) if isinstance(given, Tensor) else given

    @classmethod
    def within(cls, given: Any) -> list["Seen"]:
        if isinstance(given, list):
            return [seen for each in given for seen in cls.within(each)]
        return [given] if isinstance(given, Seen) else []

    @property
    def memory(self) -> int:
        return self.view.untyped_storage().data_ptr()


class Call(NamedTuple):
    name: str
    """In `torch.ops.aten`."""
    args: list[Any]
    kwargs: dict[str, Any]
    result: Any = None
    is_random: bool = False
    is_view: bool = False


def recorded(function: Callable[[Tensor], Tensor], variable: Tensor) -> tuple[list[Call], Seen]:
    """The calls, and the function's result."""
    calls: list[Call] = []
    with _Operations(calls), _WaysOut(calls):
        result = function(variable)
    return calls, Seen.of(result)


class _Operations(TorchDispatchMode):
    def __init__(self, calls: list[Call]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._calls = calls

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """To keep the compiler out of this class, torch would import it, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        before = Seen.of(args), {key: Seen.of(each) for key, each in kwargs.items()}
        result = func(*args, **kwargs)
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        is_view = func.is_view or name == "_unsafe_view" or name in _IN_PLACE_VIEWS
        self._calls.append(Call(name, *before, Seen.of(result), is_random, is_view))
        return result


class _WaysOut(Interceptor):
    def __init__(self, calls: list[Call]) -> None:
        super().__init__()
        self._calls = calls

    def intercept(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        if (name := getattr(func, "__name__", "")) in _WAYS_OUT:
            self._calls.append(Call(name, Seen.of(args), {}))
        return func(*args, **kwargs)
