"""Giving each buffer its place, so that a row's memory is used again and stays in the cache."""

from typing import NamedTuple

from advmimo.backends.program.instructions import Buffer, Instruction, Kind, Stretch

# Each number of the result is written after its own number of the source was last read.
_IN_PLACE = set(Kind) - {Kind.PRODUCT, Kind.GATHER, Kind.SCATTER, Kind.MAX, Kind.MAX_BACKWARD}


class Sizes(NamedTuple):
    """In numbers a row."""

    arena: int
    tape: int
    """What the backward instructions read of the forward ones."""


def allocate(forward: Stretch, backward: Stretch) -> Sizes:
    """Sets the place of every buffer."""
    read_later = {buffer for step in backward.instructions for buffer in step.buffers}
    tape = 0
    for step in forward.instructions:
        for buffer in step.buffers:
            # Only results get a place in the arena.
            if (buffer in read_later or buffer is step.saved) and not buffer.on_tape:
                buffer.offset, buffer.on_tape = tape, True
                tape += buffer.size
    # Vectors of rows lie one after another, and at an odd distance they share no cache set.
    return Sizes(max(map(_fill_arena, (forward, backward))) | 1, tape | 1)


def _fill_arena(stretch: Stretch) -> int:
    last_users = {buffer: step for step in stretch.instructions for buffer in step.buffers}
    last_users.pop(stretch.result, None)
    live: list[Buffer] = []
    size = _place(stretch.source, live)
    for step in stretch.instructions:
        finished = [each for each in live if last_users.get(each) is step]
        spent = next((each for each in _may_overwrite(step) if each in finished), None)
        if spent is not None and not step.result.on_tape:
            step.result.offset = spent.offset
            live.append(step.result)
        size = max(size, _place(step.result, live))
        live = [each for each in live if each not in finished]
    return size


def _may_overwrite(step: Instruction) -> list[Buffer | None]:
    if step.kind in _IN_PLACE:
        return [step.source, step.addend]
    return [] if step.addend is step.source else [step.addend]


def _place(buffer: Buffer, live: list[Buffer]) -> int:
    """Puts a buffer that has no place in the first gap that holds it, and returns its end."""
    if buffer.offset >= 0:
        return 0
    buffer.offset = 0
    for other in sorted(live, key=lambda each: each.offset):
        if buffer.offset + buffer.size <= other.offset:
            break
        buffer.offset = max(buffer.offset, other.offset + other.size)
    live.append(buffer)
    return buffer.offset + buffer.size
