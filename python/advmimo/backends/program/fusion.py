"""Doing a map's work in the instruction before it, which saves a trip through memory."""

from collections import Counter
from dataclasses import replace

import numpy as np

from advmimo.backends.program.instructions import Ending, Instruction, Kind, Stretch

_TAKE_ENDINGS = (Kind.PRODUCT, Kind.MAP, Kind.GATHER)
_TAKE_ADDENDS = (*_TAKE_ENDINGS, Kind.SCATTER, Kind.MAX_BACKWARD)


def fused(stretch: Stretch, endings: tuple[Ending, ...]) -> Stretch:
    """The same function in fewer instructions. Only these endings move."""
    uses = Counter(buffer for step in stretch.instructions for buffer in step.buffers)
    uses[stretch.result] += 1
    makers: dict[object, Instruction] = {}
    for step in stretch.instructions:
        if step.kind is Kind.MAP and step.ending in (Ending.PLAIN, *endings):
            for form in _either_way_round(step):
                # One use is the maker's own.
                maker = makers.get(form.source) if uses[form.source] == 2 else None
                if maker and maker.ending is Ending.PLAIN and (both := _joined(maker, form)):
                    del makers[form.source]
                    step = both
                    break
        makers[step.result] = step
    return stretch._replace(instructions=[*makers.values()])


def _either_way_round(step: Instruction) -> list[Instruction]:
    if step.addend is None or step.scale is not None:
        return [step]
    return [step, replace(step, source=step.addend, addend=step.source)]


def _joined(maker: Instruction, step: Instruction) -> Instruction | None:
    if maker.kind not in (_TAKE_ADDENDS if step.ending is Ending.PLAIN else _TAKE_ENDINGS):
        return None
    if maker.addend and (step.addend or step.scale is not None):
        return None
    first = maker if step.scale is None else _with_constants(maker, step)
    if first is None:
        return None
    first = replace(first, result=step.result, addend=maker.addend or step.addend)
    if step.ending is Ending.PLAIN:
        return first
    return replace(first, ending=step.ending, saved=step.saved, parameter=step.parameter)


def _with_constants(maker: Instruction, step: Instruction) -> Instruction | None:
    """A product with the map's constants in its weights, if each channel has but one of each."""
    if maker.product is None:
        return None
    constants = []
    for each in step.centre, step.scale, step.shift:
        pixels = (
            np.zeros((1, 1)) if each is None else each.reshape(-1, maker.product.result_channels)
        )
        if (pixels != pixels[0]).any():
            return None
        constants.append(pixels[0])
    centre, scale, shift = constants
    bias = 0.0 if maker.shift is None else maker.shift
    gain = scale if maker.product.result_gain is None else scale * maker.product.result_gain
    product = maker.product._replace(result_gain=gain)
    return replace(maker, product=product, shift=(bias - centre) * scale + shift)
