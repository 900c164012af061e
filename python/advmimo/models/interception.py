"""Standing between a model and the torch functions that it calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

Function = Callable[..., Any]
Args = Sequence[Any]
Kwargs = Mapping[str, Any]


class Interceptor(TorchFunctionMode):
    """Inside its `with` block, `intercept` is called in place of each torch function."""

    def intercept(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        raise NotImplementedError

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        return self.intercept(func, args, kwargs or {})
