"""Following a variable through recorded operations, each of which must be linear in it.

Beside each piece of memory that depends on the variable lies a shadow, which says how. A view of
the memory is the same view of its shadow, so views and writes in place need no rule of their own.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advmimo.certify.fronts.operations import (
    FOURIER,
    LINEAR,
    OF_SHAPE_ALONE,
    Linearity,
    fourier_roundings,
)
from advmimo.certify.fronts.recording import Call, Seen
from advmimo.graph.ops.base import Unsupported
from advmimo.graph.rounding import LARGEST, SMALLEST, relative_error

_PRECISIONS = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_GAINS = ("alpha", "beta", "value")
_OF_MEMORY = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")


class Dependence(NamedTuple):
    """At a move δ of the variable, a tensor is its value at no move, plus δ · slopes, ± error."""

    slopes: Tensor
    """`[d, *shape]`, in float64 or complex128."""
    bounds: Tensor
    """`[1 + marks, *shape]`: the error; and then for each mark, 1 where it has come."""


@dataclass
class _Shadow:
    """Each field has a row for each of those in a `Dependence`, and a column for a real number."""

    slopes: Tensor
    bounds: Tensor
    precision: torch.dtype
    has_moduli: bool
    """Whether both parts of each complex number hold a bound on the whole of it."""


class Follower:
    def __init__(
        self, variable: Seen, start: Dependence, spread: Callable[[Tensor], Tensor]
    ) -> None:
        """`spread` gives the most of |δ · slopes| within the budget."""
        self._shadows, self._spread, self._start = dict[int, _Shadow](), spread, start
        self._write(variable, start)

    def dependence(self, seen: Seen) -> Dependence | None:
        """None for a constant."""
        shadow, view = self._shadows.get(seen.memory), seen.view
        if shadow is None:
            return None
        if view.dtype not in _PRECISIONS or view.real.dtype != shadow.precision:
            raise Unsupported(f"it reads the variable's bits as {view.dtype}")
        slopes, bounds = _like(shadow.slopes, view), _like(shadow.bounds, view)
        if view.is_complex():
            slopes = torch.complex(slopes[..., 0], slopes[..., 1] * (-1 if view.is_conj() else 1))
            bounds = bounds.amax(-1) if shadow.has_moduli else bounds.norm(dim=-1)
        slopes = -slopes if view.is_neg() else slopes.clone()
        return Dependence(slopes, bounds.clone()) if bounds.any() else None

    def follow(self, call: Call) -> None:
        if call.is_random:
            raise Unsupported(f"it is random, by {call.name}")
        if call.is_view or call.name in OF_SHAPE_ALONE:
            return
        everything = Seen.within([*call.args, *call.kwargs.values()])
        known = {id(seen): own for seen in everything if (own := self.dependence(seen))}
        if not known:
            return
        name = call.name.removesuffix("_")
        if name in FOURIER:
            self._write(call.result, self._transformed(call, known[id(call.args[0])]))
            return
        rule = LINEAR.get(name)
        if rule is None or not _is_linear(call, rule, known):
            raise Unsupported(f"its {_spelled(name)} is not linear in the attacker's variable")
        self._write(call.result, self._applied(call, name, rule, known))

    def _applied(
        self, call: Call, name: str, rule: Linearity, known: dict[int, Dependence]
    ) -> Dependence:
        """Constants that are added drop out, since the value at no move has them."""
        is_complex = any(seen.view.is_complex() for seen in Seen.within([*call.args, call.result]))
        # Four times: the value at no move is rounded too, and a constant term is at most the
        # result and the other terms together. A complex product or quotient takes three times more.
        share = relative_error(4 * rule.roundings(call) * (3 if is_complex else 1))
        function = rule.function or getattr(torch.ops.aten, name)
        options = {key: each for key, each in call.kwargs.items() if key not in _OF_MEMORY}
        sizes = options | {key: abs(options[key]) for key in _GAINS if key in options}
        wide = torch.complex128 if is_complex else torch.float64
        slopes = {key: own.slopes.to(wide) for key, own in known.items()}
        bounds = {
            id(seen): _with_error(own.bounds, share * (self._size(seen, own) + SMALLEST))
            for seen in Seen.within(call.args)
            if (own := known.get(id(seen)))
        }
        moved = _run(function, call, rule, options, slopes, lambda x: x.to(wide))
        off = _run(rule.on_sizes or function, call, rule, sizes, bounds, _absolute)
        underflow = SMALLEST * 8 * rule.roundings(call)
        return Dependence(moved, _with_error(off, share * _absolute(call.result.value) + underflow))

    def _transformed(self, call: Call, own: Dependence) -> Dependence:
        """Each output of a Fourier transform has all inputs, with one size of weight."""
        (given, dims, normalisation, *_), result = call.args, call.result.view
        length = math.prod(max(given.view.shape[dim], result.shape[dim]) for dim in dims)
        transform = getattr(torch.ops.aten, call.name)
        slopes = transform(own.slopes, [dim + 1 for dim in dims], *call.args[2:])
        # A real result takes most inputs twice.
        weight = length ** (-normalisation / 2) * (1 if result.is_complex() else 2)
        bounds = weight * own.bounds.sum([dim + 1 for dim in dims], keepdim=True)
        sizes = self._size(given, own) + _absolute(given.value) + SMALLEST * 2**24
        norm = weight * math.sqrt(length) * sizes.square().sum(dims, keepdim=True).sqrt()
        bounds = _with_error(bounds, relative_error(fourier_roundings(length)) * norm)
        return Dependence(slopes, bounds.expand(-1, *result.shape))

    def _size(self, seen: Seen, own: Dependence) -> Tensor:
        size = _absolute(seen.value) + self._spread(own.slopes) + own.bounds[0]
        return size.where(size < LARGEST, math.inf)

    def _write(self, seen: Seen, own: Dependence) -> None:
        view, (slopes, bounds) = seen.view, own
        if view.dtype not in _PRECISIONS:
            raise Unsupported(f"it rounds the variable to {view.dtype}")
        if seen.memory not in self._shadows:
            numbers = view.untyped_storage().nbytes() // view.real.element_size()
            blanks = (each.new_zeros(len(each), numbers) for each in self._start)
            self._shadows[seen.memory] = _Shadow(next(blanks), next(blanks), view.real.dtype, True)
        shadow = self._shadows[seen.memory]
        shadow.has_moduli &= view.is_complex()
        bounds = torch.cat([bounds[:1], (bounds[1:] != 0).double()])
        slopes = -slopes if view.is_neg() else slopes
        if view.is_complex():
            slopes = (slopes.conj() if view.is_conj() else slopes).resolve_conj()
            slopes, bounds = torch.view_as_real(slopes.to(torch.complex128)), bounds[..., None]
        _like(shadow.slopes, view).copy_(slopes.real)
        _like(shadow.bounds, view).copy_(bounds)


def _like(shadow: Tensor, view: Tensor) -> Tensor:
    """`[len(shadow), *view.shape]`, and for a complex view a last axis of its two parts."""
    parts = 2 if view.is_complex() else 1
    shape = len(shadow), *view.shape, parts
    strides = shadow.shape[1], *(parts * stride for stride in view.stride()), 1
    numbers = shadow.as_strided(shape, strides, parts * int(view.storage_offset()))
    return numbers if view.is_complex() else numbers[..., 0]


def _is_linear(call: Call, rule: Linearity, known: dict[int, Dependence]) -> bool:
    def varies(given: Any) -> bool:
        return any(id(seen) in known for seen in Seen.within(given))

    varying = {place for place, given in enumerate(call.args) if varies(given)}
    is_plain = not Seen.within([*call.kwargs.values()]) and not call.kwargs.get("rounding_mode")
    is_product = len(varying & {*rule.factors}) > 1
    return is_plain and varying <= {*rule.terms, *rule.factors} and not is_product


def _run(
    function: Callable[..., Tensor],
    call: Call,
    rule: Linearity,
    options: dict[str, Any],
    batches: dict[int, Tensor],
    convert: Callable[[Tensor], Tensor],
) -> Tensor:
    """The call's linear part, on each row of the `batches` that stand for what varies."""
    has_factor = any(id(each) in batches for at, each in enumerate(call.args) if at in rule.factors)
    dropped = rule.terms if has_factor else (*rule.terms, *rule.factors[:1])

    def argument(given: Any, place: int, rows: dict[int, Tensor]) -> Any:
        if isinstance(given, list):
            return [argument(each, place, rows) for each in given]
        if id(given) in rows:
            return rows[id(given)]
        is_tensor = isinstance(given, Seen)
        if given is None or place not in (*rule.terms, *rule.factors, rule.divisor):
            return given.value if is_tensor else given
        if not is_tensor:
            return 0 if place in dropped else abs(given) if convert is _absolute else given
        return torch.zeros_like(convert(given.value)) if place in dropped else convert(given.value)

    def on_rows(*rows: Tensor) -> Tensor:
        by_id = dict(zip(batches, rows, strict=True))
        arguments = (argument(each, place, by_id) for place, each in enumerate(call.args))
        return function(*arguments, **options)

    result: Tensor = torch.vmap(on_rows)(*batches.values())
    return result


def _with_error(bounds: Tensor, more: Tensor) -> Tensor:
    return torch.cat([bounds[:1] + more, bounds[1:]])


def _absolute(values: Tensor) -> Tensor:
    return values.to(torch.complex128 if values.is_complex() else torch.float64).abs()


def _spelled(name: str) -> str:
    names = {"_local_scalar_dense": "item() or branch", "mul": "product", "div": "division"}
    return names.get(name, name)
