"""An objective's value and input gradient on any model, by autograd."""

import copy
import math
import os
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd.graph import Node

from advmimo.arrays import all_finite, check_outputs, with_batch_axis
from advmimo.backends.logits import Logits
from advmimo.backends.pass_kernel import PassModel
from advmimo.backends.rounding import ThroughRounding
from advmimo.errors import InputError
from advmimo.models.isolation import Model, input_dtype, weight_dtype
from advmimo.objectives import Objective, takes_logits
from advmimo.threats.region import Region


def may_look(values: Tensor) -> bool:
    """Whether to branch on them at each step: on a GPU that would make the host wait."""
    return values.is_cpu


def as_scored(model: Model, objective: Objective) -> Model:
    """What gives the objective its argument: the model, or else its logits."""
    return Logits(model) if takes_logits(objective) else model


class Scorer:
    """The objective of the model's outputs, at points `[n, d]` of a region.

    Gradients take `rounding_slope` for the derivative of rounding. With `can_query`, the caller
    has another way to go where a discrete step leaves no gradient at all, and gets zeros.
    """

    def __init__(
        self,
        model: Model,
        objective: Objective,
        region: Region,
        rounding_slope: float = 1.0,
        can_query: bool = False,
    ) -> None:
        self.objective, self.region = objective, region
        # A stand-in already gives what the objective takes, and leaves its input alone.
        self._is_stand_in = isinstance(model, PassModel)
        self._model, self._uncompiled = (
            each if self._is_stand_in else as_scored(each, objective)
            for each in (model, getattr(model, "_orig_mod", model))
        )
        self._dtype, self._can_query = weight_dtype(model), can_query
        self.rounding = ThroughRounding(rounding_slope)
        self._is_smooth = False

    def select(self, rows: Tensor) -> Self:
        part = copy.copy(self)
        part.objective, part.region = self.objective.select(rows), self.region.select(rows)
        return part

    def value(self, x: Tensor) -> Tensor:
        return self._value(self._model, x)

    def _value(self, model: Model, x: Tensor) -> Tensor:
        inputs = self.region.inputs(x)
        dtype = input_dtype(self._dtype, inputs)
        try:
            outputs = self._outputs(model, inputs.to(dtype, copy=not self._is_stand_in))
        except RuntimeError as error:
            is_mapped = self.region.to_inputs is not None
            if not (is_mapped or inputs.is_complex()) or isinstance(error, torch.OutOfMemoryError):
                raise
            whose = "what the threat's front gives" if is_mapped else "complex x"
            raise InputError(
                f"the model fails on {whose}, {dtype} of shape "
                f"{list(inputs.shape)}: {str(error).strip().partition(os.linesep)[0]}"
            ) from error
        outputs = with_batch_axis(outputs, x)
        try:
            value = self.objective(outputs)
        except (AttributeError, TypeError):
            # The user's own objective may take a tuple or a dict, so they are not refused before.
            check_outputs(outputs)
            raise
        if not isinstance(value, Tensor) or value.shape not in ((len(x),), (len(x), 1)):
            found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise InputError(f"the objective must give one score a row, [{len(x)}], not {found}")
        if value.is_complex():
            raise InputError("the objective must give real scores, not complex ones")
        return value.reshape(len(x))

    def _outputs(self, model: Model, inputs: Tensor) -> Any:
        if (fixed := self.region.fixed_inputs) is None:
            return model(inputs)
        return model(fixed.packed(inputs)) if self._is_stand_in else fixed.call(model, inputs)

    def value_and_gradient(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Where `may_look`, the gradient is finite in every row whose value is not NaN."""
        value, gradient = self._differentiate(x, mend=False)
        if may_look(gradient) and not all_finite(gradient):
            spoilt = ~gradient.isfinite().all(1) & ~value.isnan()
            mended = self._differentiate(x, mend=True)[1]
            gradient = torch.where(spoilt[:, None], mended, gradient)
        return value, gradient

    def _differentiate(self, x: Tensor, mend: bool) -> tuple[Tensor, Tensor]:
        x = x.detach().requires_grad_()
        # Watching slows every operation, so it stops once the model has shown no discrete step.
        if self._is_smooth:
            value = self.value(x)
        else:
            # TorchScript's optimiser and `torch.compile` would hide the operations.
            with self.rounding, torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
                value = self._value(self._uncompiled, x)
            self.rounding.follow_up(_nodes_behind(value))
            self._is_smooth = not self.rounding.discrete
        gradient = None
        if value.requires_grad:
            for node in _nodes_behind(value) if mend else ():
                node.register_hook(_made_finite)
            (gradient,) = torch.autograd.grad(value.sum(), x, allow_unused=True)
        if gradient is not None:
            return value.detach(), _finite(gradient) if mend else gradient
        if self.rounding.discrete and self._can_query:
            return value.detach(), torch.zeros_like(x)
        raise InputError(
            (
                "the objective has no gradient with respect to x: the model or the objective "
                if self.region.inputs(x).requires_grad
                else "the threat's front has no gradient with respect to u: it ignores u, "
            )
            + (
                "has a discrete step, such as a comparison or argmax; attack it with auto or spsa"
                if self.rounding.discrete
                else "detaches, uses no_grad, or leaves torch; spsa needs no gradient"
            )
        )


def _nodes_behind(value: Tensor) -> set[Node]:
    seen: set[Node] = set()
    waiting = [value.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
    return seen


def _made_finite(gradients: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...]:
    """At each node, so that 0 times a root's slope in a branch not taken spoils no other branch."""
    return tuple(None if each is None else _finite(each) for each in gradients)


def _finite(gradient: Tensor) -> Tensor:
    # Large enough to outweigh the rest, and small enough to be added up and squared.
    large = math.pow(torch.finfo(gradient.dtype).max, 1 / 3)
    return gradient.nan_to_num(0, large, -large)
