"""Records what the library asks of the CPU module, with the memory behind each address.

Nothing here knows a job's fields: an address is any integer that lies in a tensor or an array.
"""

import ctypes
import gc
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from advmimo.backends import extensions

# The address, among a function's arguments, of memory that each instruction set lays out its way.
WORKING_MEMORY = {
    "run_pass": lambda program, job, target: job[4],
    "train_forward": lambda step, job, target: job[4],
}
# No count in a job is as large, and no address is smaller.
LEAST_ADDRESS = 2**22


@dataclass
class Memory:
    address: int
    size: int
    dtype: np.dtype
    owner: object
    """Held, so that no other memory takes these addresses."""
    is_working: bool = False
    seen: bytes | None = None

    def read(self):
        return ctypes.string_at(self.address, self.size)

    def write(self, content):
        assert len(content) == self.size
        ctypes.memmove(self.address, content, self.size)


class Call(NamedTuple):
    """Memories and the module's objects go by number. The module itself is object 0."""

    owner: int
    name: str
    arguments: tuple | None
    """None reads an attribute."""
    given: dict[int, bytes]
    """What Python has written since the call before."""
    written: dict[int, bytes]
    """What the call wrote. Working memory is left out of both."""
    returned: object


class Recording:
    def __init__(self, module, instruction_set):
        self.memories, self.calls = [], []
        self._objects, self._instruction_set = [module], instruction_set

    def portable(self):
        """As replay.py takes it."""
        layouts = [(each.size, each.address % 64, each.is_working) for each in self.memories]
        return layouts, [tuple(call) for call in self.calls]

    def attribute(self, owner, name):
        value = getattr(self._objects[owner], name)
        if callable(value):
            return lambda *arguments: self._call(owner, name, arguments)
        self.calls.append(Call(owner, name, None, {}, {}, value))
        return value

    def _call(self, owner, name, arguments):
        living = _living_memories()
        # A crew may borrow torch's threads, which the replay lacks. It then starts its own.
        described = () if name == "Crew" else self._described(arguments, living)
        if name in WORKING_MEMORY and (number := self._find(WORKING_MEMORY[name](*arguments), [])):
            self.memories[number["memory"]].is_working = True
        given = self._changes()
        result = returned = getattr(self._objects[owner], name)(*self._unwrapped(arguments))
        if type(result).__module__ != "builtins":
            self._objects.append(result)
            number = len(self._objects) - 1
            result, returned = StandIn(self, number), {"object": number}
        self.calls.append(Call(owner, name, described, given, self._changes(), returned))
        return result

    def _changes(self):
        changes = {}
        for number, memory in enumerate(self.memories):
            if not memory.is_working and (content := memory.read()) != memory.seen:
                changes[number] = memory.seen = content
        return changes

    def _described(self, value, living):
        """In built-in types alone, with a dict for what is different in another process."""
        if isinstance(value, list | tuple):
            kind = list if isinstance(value, list) else tuple
            return kind(self._described(each, living) for each in value)
        if isinstance(value, StandIn):
            return {"object": value._number}
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, int) and not isinstance(value, bool):
            return self._find(value, living) or int(value)
        if value == self._instruction_set:
            return {"instruction_set": value}
        return float(value) if isinstance(value, float) else value

    def _unwrapped(self, value):
        if type(value) in (list, tuple):
            return type(value)(map(self._unwrapped, value))
        return self._objects[value._number] if isinstance(value, StandIn) else value

    def _find(self, address, living):
        if address < LEAST_ADDRESS:
            return None
        for number, memory in enumerate([*self.memories, *living]):
            if 0 <= address - memory.address < memory.size:
                if number >= len(self.memories):
                    number = len(self.memories)
                    self.memories.append(memory)
                return {"memory": number, "offset": address - memory.address}
        return None


class StandIn:
    """For the module, or for an object that it returned."""

    def __init__(self, recording, number):
        self._recording, self._number = recording, number

    def __getattr__(self, name):
        return self._recording.attribute(self._number, name)

    def __enter__(self):
        return self.__getattr__("__enter__")()

    def __exit__(self, *exception):
        return self.__getattr__("__exit__")(None, None, None)


def _living_memories():
    """Those of the tensors and arrays made since the recording began, the largest first."""
    tracked = gc.get_objects()
    memories = {}
    # The collector does not track arrays, only what holds them.
    for each in (*tracked, *gc.get_referents(*tracked)):
        if issubclass(type(each), torch.Tensor) and each.layout is torch.strided and each.is_cpu:
            storage, dtype = each.untyped_storage(), str(each.dtype).removeprefix("torch.")
            found = storage.data_ptr(), storage.nbytes(), np.dtype(dtype), storage
        elif type(each) is np.ndarray and each.flags.c_contiguous:
            found = each.ctypes.data, each.nbytes, each.dtype, each
        else:
            continue
        memories[found[:2]] = Memory(*found)
    return sorted(memories.values(), key=lambda memory: -memory.size)


@contextmanager
def recording(instruction_set):
    """Of the calls inside the block, which must also make every tensor that they read."""
    kernels = extensions.kernels(torch.device("cpu"))
    made = Recording(kernels.module, instruction_set)
    # This hides the million objects of the imports from `_living_memories`.
    gc.freeze()
    try:
        with (
            mock.patch.object(kernels, "module", StandIn(made, 0)),
            extensions.use_instruction_set(instruction_set),
        ):
            yield made
    finally:
        gc.unfreeze()
