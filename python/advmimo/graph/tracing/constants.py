"""The tensors that are the same at each call: a model's own, and what it computes from them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from advmimo.graph.ops.base import OPS_BY_FUNCTION, Unsupported
from advmimo.graph.purity import Reached
from advmimo.graph.tracing.rules import RULES, listed, out_of_place
from advmimo.models.interception import Args, Function, Kwargs

FILLS = {
    *("zeros", "ones", "full", "zeros_like", "ones_like", "full_like"),
    *("new_zeros", "new_ones", "new_full"),
}
"""These read only the shape, dtype and device of a tensor."""
# These make memory of their own, which nothing outside the call can reach.
_NEW = {*FILLS, "arange", "linspace", "eye", "tensor", "clone", "triu", "tril"}
_FURTHER = {
    *("as_tensor", "new_tensor", "requires_grad", "long", "int", "bool"),
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "fill"),
    *("sin", "cos", "sign", "floor", "ceil", "round", "log1p", "cumsum", "prod", "outer", "diag"),
    *("atleast_1d", "atleast_2d", "atleast_3d", "hstack", "vstack", "meshgrid", "diagonal"),
    *("eq", "ne", "lt", "le", "gt", "ge", "invert", "all", "any", "where", "einsum", "embedding"),
}
# These draw numbers or keep statistics, depending on their arguments.
_UNSAFE = ("dropout", "batch_norm", "instance_norm", "attention", "lstm", "gru")
# A larger constant that repeats its numbers holds them once, as a stand-in does.
_MOST_NUMBERS = 2**20


class Constants:
    """A tensor from anywhere else, such as NumPy's generator, may differ at the next call."""

    def __init__(self, attributes: Iterable[object]) -> None:
        self.reached: Reached = {}
        """What `purity` has found: globals, closures, and what lies in lists."""
        # Each is kept alive, so that its id and its address stay its own.
        self._known = {id(each): each for each in attributes if isinstance(each, Tensor)}
        self._writable: set[int] = set()
        """The addresses of new memory that no op has read yet."""
        self._lost: set[int] = set()
        """Those of memory that now holds something made from the input."""
        self._unfilled: set[int] = set()
        """Those of constants that were too large to be made in full."""

    def check(self, tensors: Sequence[Tensor], name: str) -> None:
        for tensor in tensors:
            if id(tensor) not in self._known and not self._is_accounted_for(tensor):
                raise Unsupported(f"it calls {name} on a tensor that is not the module's own")
            self._known[id(tensor)] = tensor
            if self._lost and _address(tensor) in self._lost:
                raise Unsupported("it reads a value that it has changed in place")

    def freeze(self, tensors: Sequence[Tensor]) -> None:
        """An op holds these now."""
        if self._writable:
            self._writable.difference_update(map(_address, tensors))

    def give_up(self, tensor: Tensor) -> None:
        """The input is about to be written into it, as in `total = zeros(...); total += x`."""
        self._check_writable(tensor)
        self._lost.add(_address(tensor))

    def compute(self, name: str, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """A call with no traced argument, if it is sure to give the same each time."""
        plain = out_of_place(name)
        is_known = any(plain in names for names in (_NEW, _FURTHER, RULES, OPS_BY_FUNCTION))
        is_unsafe = any(word in plain for word in _UNSAFE) or kwargs.get("max_norm") is not None
        if not is_known or is_unsafe or kwargs.get("out") is not None:
            raise Unsupported(f"it calls {name}")
        if plain != name or kwargs.get("inplace"):
            self._check_writable(args[0])
            # Such a constant has one number for all its places, and a write would reach them all.
            if plain != "requires_grad" and _address(args[0]) in self._unfilled:
                raise Unsupported(
                    f"it changes a constant of over {_MOST_NUMBERS:,} numbers in place"
                )
        if name in FILLS:
            result = _filled(name, func, args, kwargs)
        else:
            result = _repeated(*args) if name == "repeat" and not kwargs else func(*args, **kwargs)
        for tensor in result if isinstance(result, (tuple, list)) else (result,):
            if isinstance(tensor, Tensor):
                self._known[id(tensor)] = tensor
        if name in _NEW:
            self._writable.add(_address(result))
        if name in FILLS and result.numel() > _MOST_NUMBERS:
            self._unfilled.add(_address(result))
        return result

    def _is_accounted_for(self, tensor: Tensor) -> bool:
        # `Variable(other)` is made behind the trace's back, and `other` may be a stand-in.
        if _address(tensor) in self._writable:
            return True
        return id(tensor) in self.reached and not tensor[(slice(1),) * tensor.ndim].isnan().any()

    def _check_writable(self, tensor: Tensor) -> None:
        if _address(tensor) not in self._writable:
            raise Unsupported("it changes a constant in place")


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() or id(tensor)


def _filled(name: str, func: Function, args: Args, kwargs: Kwargs) -> Tensor:
    options, is_method = dict(kwargs), int(name.startswith("new_"))
    owner, rest = args[:is_method], args[is_method:]
    if name.endswith("_like"):
        shape, one = list(args[0].shape), func(args[0].new_empty(()), *args[1:], **options)
    else:
        rest = (options.pop("size"), *rest) if "size" in options else rest
        size, rest = (rest[0], rest[1:]) if isinstance(rest[0], Sequence) else (rest, ())
        shape, one = listed(size), func(*owner, (), *rest, **options)
    return _at_most(one.detach().expand(shape))


def _repeated(tensor: Tensor, *given: Any) -> Tensor:
    counts = listed(given)
    tensor = tensor[(None,) * (len(counts) - tensor.ndim)]
    pairs = list(zip(tensor.shape, counts, strict=True))
    tiled = tensor.repeat([1 if size == 1 else count for size, count in pairs])
    return _at_most(tiled.expand([size * count for size, count in pairs]))


def _at_most(expanded: Tensor) -> Tensor:
    is_small = math.prod(expanded.shape) <= _MOST_NUMBERS
    return expanded.clone(memory_format=torch.contiguous_format) if is_small else expanded
