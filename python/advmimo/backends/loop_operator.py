"""The whole-loop kernel as a torch operator, which `torch.compile` keeps in its graph.

Eager calls skip it: its first use loads torch's compiler, which takes seconds. An operator takes
only flat lists, so the arguments go as their tensors, their numbers and a layout that names the
type of each part, outermost first.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from advmimo.backends import native
from advmimo.backends.lowering import Group
from advmimo.backends.search import Outcome, Schedule, Search
from advmimo.graph.ops.activations import Activation
from advmimo.graph.ops.base import OPS
from advmimo.graph.ops.dense import Dense
from advmimo.threats.region import Region

_RECORDS = {kind.__name__: kind for kind in (Group, Search, Region, Schedule, Dense)}
_SEQUENCES = dict.fromkeys(("list", "tuple", "Size"), lambda *parts: parts)


def attack_loop(groups: Sequence[Group], search: Search) -> Outcome:
    """`native.attack_loop`, for use while compiling."""
    layout: list[str] = []
    tensors: list[Tensor] = []
    floats: list[float] = []
    integers: list[int] = []

    def flatten(value: Any) -> None:
        parts: list[Any] = []
        if value is None or isinstance(value, (bool, str)):
            layout.append(f"={value}")
        elif isinstance(value, Tensor):
            layout.append("tensor")
            tensors.append(value)
        elif isinstance(value, (int, float)):
            layout.append("int" if isinstance(value, int) else "float")
            (integers if isinstance(value, int) else floats).append(value)  # type: ignore[arg-type]
        elif isinstance(value, Activation):
            parts = [value.parameter] if value.field_names else []
            layout.append(f"{value.name}:{len(parts)}")
        elif isinstance(value, Dense):
            # Only the bounds need what it was folded from.
            parts = [value.weight, value.bias, value.activation, value.input_shift]
            layout.append(f"Dense:{len(parts)}")
        else:
            parts = list(value)
            layout.append(f"{type(value).__name__}:{len(parts)}")
        for part in parts:
            flatten(part)

    flatten([search, list(groups)])
    with torch.no_grad():
        arguments = search.region.centre, len(groups), " ".join(layout), tensors, floats, integers
        return Outcome(*torch.ops.advmimo.attack_loop(*arguments))


def _run(x: Tensor, group_count: int, layout: str, *lists: Sequence[Any]) -> Outcome:
    words = iter(layout.split())
    leaves = dict(zip(("tensor", "float", "int"), map(iter, lists), strict=True))
    makers: dict[str, Callable[..., Any]] = {**_RECORDS, **OPS, **_SEQUENCES}

    def rebuild() -> Any:
        word = next(words)
        if word.startswith("="):
            return {"None": None, "True": True, "False": False}.get(word[1:], word[1:])
        kind, _, count = word.partition(":")
        return (
            makers[kind](*[rebuild() for _ in range(int(count))]) if count else next(leaves[kind])
        )

    search, groups = rebuild()
    # An operator may not write over its arguments.
    start = None if search.start is None else search.start.clone()
    return native.attack_loop(groups, search._replace(start=start))


_LIBRARY = torch.library.Library("advmimo", "DEF")
_LIBRARY.define(
    "attack_loop(Tensor x, int group_count, str layout, Tensor[] tensors, float[] floats, "
    "int[] integers) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
_LIBRARY.impl("attack_loop", _run, "CompositeExplicitAutograd")
_LIBRARY.impl("attack_loop", lambda x, count, *_: native.new_outcome(x, count), "Meta")
