"""The registry of torch functions that are more than one op on one tensor, and what rules share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from advmimo.graph.ops.base import Unsupported
from advmimo.graph.tracing.recording import Traced

Rule = Callable[..., Any]
"""Takes the function's arguments, with a `Traced` for each tensor that depends on the input.

An argument that it does not know raises, and so ends the trace. A result that may share an
argument's memory must be a `view` of it.
"""
Operand = Traced | Tensor
Dims = int | Sequence[int]
_AnyRule = TypeVar("_AnyRule", bound=Rule)

RULES: dict[str, Rule] = {}
"""By the name that `torch`, `Tensor` and `torch.nn.functional` give the function."""
TAKE_JOINED: set[str] = set()
"""Those whose rules are right for a batch's axis that is joined with another."""


def rule(*names: str, takes_joined: bool = False) -> Callable[[_AnyRule], _AnyRule]:
    def register(function: _AnyRule) -> _AnyRule:
        RULES.update(dict.fromkeys(names, function))
        TAKE_JOINED.update(names if takes_joined else ())
        return function

    return register


def out_of_place(name: str) -> str:
    """The name of the function that gives what this one writes to its first argument, if any."""
    return name if name.endswith("__") else name.removesuffix("_")


def listed(given: Any) -> list[int]:
    """From one number, from several, or from the `*sizes` that hold a sequence of them."""
    while isinstance(given, (tuple, list)) and len(given) == 1:
        (given,) = given
    return list(map(int, given)) if isinstance(given, (tuple, list)) else [int(given)]


def row_of(constant: Tensor, like: Traced, batch: int | None = None) -> Tensor:
    """What a constant has for each row, in the dtype of `like`.

    Its axes are aligned with those of `like` from the end, or else have the batch's at `batch`.
    """
    if batch is None:
        constant, batch = constant[(None,) * (like.ndim - constant.ndim)], like.batch
    row, size = constant.narrow(batch, 0, 1), constant.shape[batch]
    if size not in (1, like.recording.rows) or not (
        size == 1 or constant.stride(batch) == 0 or bool((constant == row).all())
    ):
        raise Unsupported("it has a constant that differs from row to row")
    return row.squeeze(batch).to(like.recording.dtype)


def traced(operand: Operand, like: Traced, batch: int) -> Traced:
    """The operand as a value of the graph. Its axis `batch` must be the batch's."""
    if isinstance(operand, Tensor):
        return like.recording.constant(row_of(operand, like, batch), batch)
    if operand.batch != batch:
        raise Unsupported("it lays the batch's axis along another")
    return operand


def first_traced(operands: Sequence[object]) -> Traced:
    return next(each for each in operands if isinstance(each, Traced))
