"""Gradients through the steps of a model that rounds, which autograd would give as 0."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from advmimo.models.interception import Args, Function, Interceptor, Kwargs

_ROUNDINGS = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn"}
_FLOOR_DIVISIONS = {"floor_divide", "__floordiv__", "__ifloordiv__"}
# They round in x - x % step, but a wrapped phase needs their true slope.
_REMAINDERS = {"remainder", "fmod", "frac", "mod", "imod"}
_CASTS = {
    *("to", "type", "type_as", "int", "long", "short", "char", "byte"),
    *("float", "double", "half", "bfloat16"),
}
_READINGS = {"item", "tolist", "__bool__", "__float__", "__int__"}
# What a quantiser does with its integers before they are floats again.
_ON_INTEGERS = {
    *("add", "sub", "__rsub__", "neg", "mul", "div", "true_divide", "clamp", "clip"),
    *("clamp_min", "clamp_max", "view", "reshape", "flatten", "unsqueeze", "squeeze"),
}


class ThroughRounding(Interceptor):
    """Inside, rounding gives what it always does, but has the derivative `slope`.

    That covers `round` and its kin, `sign`, floor division, and casts to integers and back.
    """

    def __init__(self, slope: float) -> None:
        super().__init__()
        self._slope = slope
        self._unrounded: dict[int, tuple[Tensor, Tensor]] = {}
        self.rounded = False
        """Whether any rounding was met."""
        self.discrete = False
        """Whether any step was met: rounding, or one with no slope to give, like a comparison."""
        self.detached = False
        """Whether a value left autograd's graph, so that the gradient may be only a part."""

    def __exit__(self, *exception: Any) -> None:
        self._unrounded.clear()
        super().__exit__(*exception)  # type: ignore[no-untyped-call]

    def follow_up(self, nodes: Iterable[Node]) -> None:
        """Gives the slope to rounding that ran unseen, as in TorchScript, among a graph's nodes."""
        for node in nodes:
            if node.name().partition("Backward")[0].lower() in _ROUNDINGS - {"sgn"}:
                self.rounded = self.discrete = True
                node.register_hook(lambda _, behind: (self._slope * behind[0],))

    def intercept(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name, source = getattr(func, "__name__", ""), args[0] if args else None
        if not isinstance(source, Tensor) or not source.is_floating_point() or "out" in kwargs:
            return self._on_integers(name, func(*args, **kwargs), func, args, kwargs)
        in_place = name == "__ifloordiv__" or (name.endswith("_") and not name.endswith("__"))
        plain = name if name.endswith("__") else name.removesuffix("_")
        if plain in _ROUNDINGS:
            smooth, result = source, getattr(source.detach(), plain)(*args[1:], **kwargs)
        elif plain in _FLOOR_DIVISIONS or kwargs.get("rounding_mode"):
            divisor = args[1] if len(args) > 1 else kwargs["other"]
            mode = kwargs.get("rounding_mode", "floor")
            smooth, result = source / divisor, source.div(divisor, rounding_mode=mode).detach()
        else:
            return self._on_floats(name, func(*args, **kwargs), func, args, kwargs)
        result = self._with_slope(result, smooth)
        return source.copy_(result) if in_place else result

    def _on_floats(self, name: str, result: Any, func: Function, args: Args, kwargs: Kwargs) -> Any:
        if isinstance(result, Tensor) and not (result.is_floating_point() or result.is_complex()):
            self.discrete |= args[0].requires_grad
            if name in _CASTS and result.dtype != torch.bool:
                self._unrounded[id(result)] = result, args[0]
            return result
        if args[0].requires_grad:
            # `min`, `topk` and `sort` give indices beside their values.
            chooses = isinstance(result, tuple) and hasattr(result, "indices")
            self.discrete |= chooses or name in _READINGS or name.strip("_") in _REMAINDERS
            self.detached |= name == "detach"
        return self._on_integers(name, result, func, args, kwargs)

    def _on_integers(
        self, name: str, result: Any, func: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        """Does to the floats that some integers came from what `func` did to those."""
        known = self._unrounded
        if not known or not isinstance(result, Tensor) or result.dtype == torch.bool:
            return result
        if name in _CASTS and id(args[0]) in known:
            smooth = known[id(args[0])][1].to(result.device)
        elif name in _ON_INTEGERS and any(id(each) in known for each in args):
            smooth = func(
                *(known[id(each)][1] if id(each) in known else _detached(each) for each in args),
                **{key: _detached(each) for key, each in kwargs.items() if key != "rounding_mode"},
            )
        else:
            return result
        if smooth.shape != result.shape:
            return result  # A view of the bits as another type.
        if result.is_floating_point():
            return self._with_slope(result, smooth)
        known[id(result)] = result, smooth
        return result

    def _with_slope(self, result: Tensor, smooth: Tensor) -> Tensor:
        self.rounded = self.discrete = True
        zero = (smooth - smooth.detach()).nan_to_num(0)
        return result + (self._slope * zero).to(result.dtype)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value
