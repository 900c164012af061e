"""A model's graphs as an autograd function, so that any objective keeps most of the speed."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from advmimo.arrays import in_memory
from advmimo.backends.cores import Turns
from advmimo.backends.lowering import scored_graphs
from advmimo.backends.packing import packed_model
from advmimo.backends.pointers import addresses
from advmimo.backends.program.choice import programs_of
from advmimo.backends.program.compiled import Program
from advmimo.errors import InputError
from advmimo.graph.ops.base import Unsupported
from advmimo.models.fixed_inputs import FixedInputs
from advmimo.models.isolation import Model
from advmimo.models.joint import Joint
from advmimo.objectives import Objective
from advmimo.threats.chance import Sampler
from advmimo.threats.region import Region

# What the backward pass needs is kept for as many rows as fit this. The others go forward again.
TAPE_BYTES = 2**26
Launch = Callable[..., None]
"""Calls its first argument with the others."""


@contextmanager
def pass_models(
    models: Sequence[Model], objectives: Sequence[Objective], region: Region, only_if_faster: bool
) -> Iterator[list[Model]]:
    """A stand-in for each model, to use inside the block; `Unsupported` if one has no program."""
    with torch.no_grad():
        x, fixed = _some_inputs(region)
    if x.ndim < 2 or not x.is_cpu or x.is_complex():
        raise Unsupported("the model's input is no batch of real rows on the CPU")
    if fixed is not None:
        models, x = [packed_model(each, fixed, x.shape[1:]) for each in models], fixed.packed(x)
    stand_ins: list[Model] = []
    with Turns() as turns:
        for model, objective in zip(models, objectives, strict=True):
            try:
                graphs = scored_graphs(model, objective, x.shape, x)
            except InputError as error:
                if region.to_inputs is None:
                    raise
                # Autograd meets the same fault, and can tell that it is the front's.
                raise Unsupported(str(error)) from error
            programs = programs_of(graphs, only_if_faster)
            stand_ins.append(PassModel(programs, type(model) is Joint, turns.launch))
        yield stand_ins


def _some_inputs(region: Region) -> tuple[Tensor, FixedInputs | None]:
    """On the common draws, which leaves the attack's generator as the torch backend has it."""
    if region.chance is None:
        return region.inputs(region.centre), region.fixed_inputs
    batch = next(Sampler(region).batches(region.centre, are_new=False))
    return batch.region.inputs(batch.points), batch.region.fixed_inputs


class PassModel(nn.Module):
    """Stands in for a model with these programs: its own, or those of a `Joint`'s networks."""

    def __init__(
        self, programs: Sequence[Program], is_joint: bool = False, launch: Launch = operator.call
    ) -> None:
        super().__init__()
        self._programs, self._is_joint, self._launch = programs, is_joint, launch

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:] != (shape := self._programs[0].input_shape):
            raise InputError(f"the model's rows had shape {list(shape)}, now {list(x.shape[1:])}")
        budget = TAPE_BYTES // len(self._programs) if torch.is_grad_enabled() else 0
        rows = x.float().contiguous()
        through: Callable[..., Tensor] = _Pass.apply
        outputs = [through(rows, program, budget, self._launch) for program in self._programs]
        return torch.stack(outputs, 1) if self._is_joint else outputs[0]


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, program: Program, tape_budget: int, launch: Launch) -> Tensor:
        ctx.save_for_backward(x)
        tape = x.new_empty(program.packed.tape_floats(len(x), tape_budget))
        ctx.run = partial(launch, _run, program, tape)
        outputs = x.new_empty(len(x), *program.output_shape)
        ctx.run(x, None, outputs)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, behind: Tensor) -> tuple[Tensor, None, None, None]:
        (x,) = ctx.saved_tensors
        ctx.run(x, in_memory(behind), gradient := torch.empty_like(x))
        return gradient, None, None, None


def _run(program: Program, tape: Tensor, x: Tensor, behind: Tensor | None, result: Tensor) -> None:
    """Writes the outputs, or with their gradient `behind`, that of x."""
    job = *addresses(x, behind, result), len(x), tape.data_ptr(), len(tape)
    program.kernels.call("run_pass", program.packed, job)
