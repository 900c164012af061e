"""Repeats recorded calls on a build of the CPU module, and prints where the results are others.

    python -IS replay.py MODULE RECORDING INSTRUCTION_SET

It runs on the emulated processor, in a bare Python: without torch, NumPy or advmimo.
recording.py describes the calls.
"""

import array
import atexit
import marshal
import sys
import termios

# Begins each line of the answer, which may share a console with an operating system.
PREFIX = "replayed "
TAPE_QUERY = "tape_floats"
ALIGNMENT = 64
GUARD = b"\xa5" * ALIGNMENT


class Memory:
    """As far past a cache line as the recorded one was, and between two guards. NaN at first."""

    def __init__(self, size, misalignment):
        self._array = array.array("B", b"\xff" * (size + 3 * ALIGNMENT))
        first = self._array.buffer_info()[0]
        start = ALIGNMENT + (misalignment - first) % ALIGNMENT
        whole, end = memoryview(self._array), start + size
        self.address, self.view = first + start, whole[start:end]
        self._guards = whole[start - ALIGNMENT : start], whole[end : end + ALIGNMENT]
        for guard in self._guards:
            guard[:] = GUARD

    def is_overrun(self):
        return any(guard.tobytes() != GUARD for guard in self._guards)


def replay(module, instruction_set, layouts, calls):
    """For each call, its return value and the bytes of each memory that is not as recorded."""
    memories, objects, expected, tape_bytes = {}, [module], {}, 0

    def memory(number):
        if number not in memories:
            size, misalignment, is_working = layouts[number]
            # A tape is as long as this instruction set has just asked for.
            memories[number] = Memory(max(size, tape_bytes * is_working), misalignment)
        return memories[number]

    def restored(value):
        if isinstance(value, list | tuple):
            return type(value)(map(restored, value))
        match value:
            case {"memory": number, "offset": offset}:
                return memory(number).address + offset
            case {"object": number}:
                return objects[number]
            case {"instruction_set": _}:
                return instruction_set
        return value

    for owner, name, arguments, given, written, recorded in calls:
        for number, content in given.items():
            memory(number).view[:] = content
        returned = getattr(objects[owner], name)
        if arguments is not None:
            returned = returned(*restored(arguments))
        if isinstance(recorded, dict):
            objects.append(returned)
            returned = recorded
        if name == TAPE_QUERY:
            tape_bytes, returned = 4 * returned, recorded
        if any(each.is_overrun() for each in memories.values()):
            raise SystemExit(f"{name} wrote outside its arrays")
        expected |= given | written
        found = {number: memories[number].view.tobytes() for number in expected}
        others = {n: found[n] for n in found if found[n] != expected[n]}
        # Each difference is told once.
        expected |= others
        yield returned, others


def main(module_path, recording_path, instruction_set):
    if sys.stdout.isatty():
        # A machine stops with its first process, whatever the serial port has yet to send.
        atexit.register(termios.tcdrain, sys.stdout)
    sys.path.insert(0, module_path.rpartition("/")[0])
    import _cpu

    with open(recording_path, "rb") as file:  # noqa: PTH123
        jobs = marshal.load(file)
    for job in jobs:
        answers = list(replay(_cpu, instruction_set, *job))
        print(PREFIX + marshal.dumps(answers).hex(), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
