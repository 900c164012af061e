"""A model's graphs as an autograd function, so that any objective keeps most of the speed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from advmimo.backends.lowering import scored_graphs
from advmimo.backends.program.choice import programs_of
from advmimo.backends.program.compiled import Program
from advmimo.errors import InputError
from advmimo.graph.ops.base import Unsupported
from advmimo.models.isolation import Model
from advmimo.models.joint import Joint
from advmimo.objectives import Objective
from advmimo.threats.region import Region

# What the backward pass needs is kept for as many rows as fit this. The others go forward again.
TAPE_BYTES = 2**26


def pass_models(
    models: Sequence[Model], objectives: Sequence[Objective], region: Region, only_if_faster: bool
) -> list[Model]:
    """A stand-in for each model; raises `Unsupported` if one has no program."""
    with torch.no_grad():
        x = region.inputs(region.centre)
    if not isinstance(x, Tensor) or x.ndim < 2 or not x.is_cpu:
        raise Unsupported("the model's input is no batch of rows on the CPU")
    return [
        PassModel(
            programs_of(scored_graphs(model, objective, x.shape, x), only_if_faster),
            type(model) is Joint,
        )
        for model, objective in zip(models, objectives, strict=True)
    ]


class PassModel(nn.Module):
    """Stands in for a model with these programs: its own, or those of a `Joint`'s networks."""

    def __init__(self, programs: Sequence[Program], is_joint: bool) -> None:
        super().__init__()
        self._programs, self._is_joint = programs, is_joint

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:] != (shape := self._programs[0].input_shape):
            raise InputError(f"the model's rows had shape {list(shape)}, now {list(x.shape[1:])}")
        budget = TAPE_BYTES // len(self._programs) if torch.is_grad_enabled() else 0
        rows = x.float().contiguous()
        through: Callable[..., Tensor] = _Pass.apply
        outputs = [through(rows, program, budget) for program in self._programs]
        return torch.stack(outputs, 1) if self._is_joint else outputs[0]


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, program: Program, tape_budget: int) -> Tensor:
        ctx.save_for_backward(x)
        ctx.program, ctx.tape = (
            program,
            x.new_empty(program.packed.tape_floats(len(x), tape_budget)),
        )
        return _launch(program, x, None, x.new_empty(len(x), *program.output_shape), ctx.tape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        gradient = gradient.resolve_neg().contiguous()
        return _launch(ctx.program, x, gradient, torch.empty_like(x), ctx.tape), None, None


def _launch(
    program: Program, x: Tensor, gradient: Tensor | None, result: Tensor, tape: Tensor
) -> Tensor:
    behind = 0 if gradient is None else gradient.data_ptr()
    job = x.data_ptr(), behind, result.data_ptr(), len(x), tape.data_ptr(), len(tape)
    program.kernels.call("run_pass", program.packed, job)
    return result
