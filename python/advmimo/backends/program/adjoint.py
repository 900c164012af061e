"""The instructions that take a gradient back through others."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from advmimo.backends.program.instructions import Buffer, Ending, Instruction, Kind, Stretch

_KEEP_SLOPES = (Kind.ACTIVATE, Kind.CLAMP, Kind.HARD_CLAMP)
_ADJOINTS = {
    Kind.GATHER: Kind.SCATTER,
    Kind.MAX: Kind.MAX_BACKWARD,
    Kind.NORMALISE: Kind.NORMALISE_BACKWARD,
    Kind.SOFTMAX: Kind.SOFTMAX_BACKWARD,
    Kind.LOG_SOFTMAX: Kind.LOG_SOFTMAX_BACKWARD,
}


def adjoint(forward: Stretch) -> Stretch:
    """From the gradient of its result to that of its source."""
    instructions: list[Instruction] = []
    gradients = {forward.result: (first := Buffer(forward.result.size))}

    def mapped(source: Buffer, **fields: Any) -> Buffer:
        instructions.append(Instruction(Kind.MAP, source, Buffer(source.size), **fields))
        return instructions[-1].result

    def credit(buffer: Buffer, gradient: Buffer) -> None:
        earlier = gradients.get(buffer)
        gradients[buffer] = gradient if earlier is None else mapped(gradient, addend=earlier)

    for step in reversed(forward.instructions):
        gradient = gradients.pop(step.result)
        if step.ending is Ending.TIMES:
            assert step.saved is not None
            credit(step.saved, mapped(gradient, ending=Ending.TIMES, saved=step.source))
        if step.ending is Ending.RECTIFY:
            ending = Ending.RECTIFY_BACKWARD
            gradient = mapped(gradient, ending=ending, saved=step.saved, parameter=step.parameter)
        elif step.is_divisor:
            # Factor by factor: for a noise power in watts, 1 / x² is beyond float32.
            times = partial(mapped, ending=Ending.TIMES, saved=step.result)
            gradient = times(times(gradient), scale=np.full(gradient.size, -1.0))
        elif step.ending is Ending.TIMES or step.kind in _KEEP_SLOPES:
            gradient = mapped(gradient, ending=Ending.TIMES, saved=step.saved)
        if step.addend is not None:
            credit(step.addend, gradient)
        if back := _linear_part_backward(step, gradient):
            instructions.append(back)
        credit(step.source, back.result if back else gradient)
    return Stretch(first, instructions, gradients[forward.source])


def _linear_part_backward(step: Instruction, gradient: Buffer) -> Instruction | None:
    """None if the gradient passes as it is."""
    back = Instruction(step.kind, gradient, Buffer(step.source.size), scale=step.scale)
    if step.product is not None:
        return replace(back, product=step.product.adjoint())
    if step.kind in (Kind.GATHER, Kind.MAX):
        saved = step.saved if step.kind is Kind.MAX else None
        return replace(back, kind=_ADJOINTS[step.kind], table=step.table, saved=saved)
    if step.kind in _ADJOINTS:
        kind = _ADJOINTS[step.kind]
        return replace(back, kind=kind, table=step.table, saved=step.saved, other=step.result)
    scales = step.kind is Kind.MAP and step.scale is not None and (step.scale != 1).any()
    return back if scales else None
