"""Whether the Python of a `forward` can do anything else at its next call.

A trace sees torch's functions, and takes each Python number and branch for a constant. So while it
runs, each instruction of the user's own code is looked at before it executes. It may store only
in its own lists and dicts, and may reach only `inert` values. Anything else ends the trace: a
generator, a clock, a file, a counter. Code that does not run, such as noise that is added in
training, counts for nothing.
"""

import dis
import functools
import gc
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from advmimo.graph import inert
from advmimo.graph.ops.base import Unsupported

Reached = dict[int, tuple[str, object]]
"""By id: the inert values that the code has named or may get to, each after its path."""

_STORES = {
    f"{action}_{place}"
    for action in ("STORE", "DELETE")
    for place in ("ATTR", "GLOBAL", "SUBSCR", "SLICE")
}
# With these, an attribute's name need not stand in the code.
_LOOK_UPS = {"getattr", "attrgetter", "methodcaller", "__dict__", "__getattr__", "__getattribute__"}


class _Action(Enum):
    STORE = auto()
    CHANGE_IN_PLACE = auto()
    LOAD_LOCAL = auto()
    LOAD_OUTER = auto()
    LOAD_ATTRIBUTE = auto()
    LOAD_TEXT = auto()


class _Instruction(NamedTuple):
    action: _Action
    names: tuple[str, ...] = ()
    operand: str | None = None
    """The local variable whose item is stored, or whose attribute is loaded."""


class _Holder(NamedTuple):
    path: str
    value: object
    scopes: list[Mapping[str, object]]


def call_watched(module: nn.Module, x: object, reached: Reached) -> object:
    """`module(x)`; raises `Unsupported` at code whose effect a trace would not capture.

    It enters each value in `reached` before the code can use it.
    """
    previous = sys.gettrace()
    try:
        sys.settrace(None)
        # A debugger's prompt runs inside a trace function, where Python would report nothing.
        return sys.call_tracing(_call_watched, (module, x, reached))
    finally:
        sys.settrace(previous)


def unwatched(function: Callable[..., Any], *args: Any) -> Any:
    """For the tracer's own work, which takes twice as long while Python reports its calls."""
    # From Python 3.12 on, each switch makes it instrument all code again.
    if sys.version_info >= (3, 12):
        return function(*args)
    watch = sys.gettrace()
    try:
        sys.settrace(None)
        return function(*args)
    finally:
        sys.settrace(watch)


def _call_watched(module: nn.Module, x: object, reached: Reached) -> object:
    watch, was_collecting = _Watch(module, reached), gc.isenabled()
    # Python 3.12 reports instructions only if some frame has asked before the tracing starts.
    sys._getframe().f_trace_opcodes = True
    try:
        # The finaliser of some other object would be taken for the module's code.
        gc.disable()
        sys.settrace(watch.on_call)
        result = module(x)
    finally:
        sys.settrace(None)
        if was_collecting:
            gc.enable()
    # The module caught it, and from then on Python reported nothing.
    if watch.refusal is not None:
        raise watch.refusal
    return result


class _Watch:
    """Checks all that the attributes named so far lead to, from any value named so far."""

    def __init__(self, module: nn.Module, reached: Reached) -> None:
        self.refusal: Unsupported | None = None
        self._reached = reached
        self._holders: list[_Holder] = []
        self._names, self._texts = {"forward"}, set[str]()
        self._is_silent = self._looks_up = False
        self._looked_up_in = 0
        self._reach([("self", module)])

    def on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        if self._is_silent:
            return None
        is_own, is_silent = _standing(frame.f_globals.get("__name__"))
        if is_silent or (is_own and _is_signal_handler(frame)):
            self._is_silent, frame.f_trace_lines = True, False
            return self._in_silent_call
        if not is_own:
            return None
        frame.f_trace = functools.partial(self._in_own_call, _instructions(frame.f_code))
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return frame.f_trace

    def _in_silent_call(self, frame: FrameType, event: str, argument: object) -> Any:
        self._is_silent = event != "return"
        return self._in_silent_call

    def _in_own_call(
        self, code: Mapping[int, _Instruction], frame: FrameType, event: str, argument: object
    ) -> Any:
        instruction = code.get(frame.f_lasti)
        if event == "opcode" and instruction is not None:
            try:
                self._check(instruction, frame)
            except Unsupported as error:
                place = frame.f_code.co_qualname.rpartition("<locals>.")[2]
                self.refusal = Unsupported(f"{error} (line {frame.f_lineno} of {place})")
                raise self.refusal from None
        return frame.f_trace

    def _check(self, instruction: _Instruction, frame: FrameType) -> None:
        action, names, operand = instruction
        if operand is not None and "__dict__" not in self._names:
            value = frame.f_locals.get(operand)
            # What outlives the call was reached by another name.
            if type(value) in (list, dict, set) and id(value) not in self._reached:
                return
            # The trace itself sees a store into a tensor.
            if action is _Action.STORE and type(value) is Tensor:
                return
        if action is _Action.STORE:
            raise Unsupported("it keeps state between calls")
        if action is _Action.LOAD_TEXT:
            self._texts.update(names)
        elif action is _Action.LOAD_ATTRIBUTE:
            self._name(names)
        elif action is _Action.LOAD_OUTER:
            is_free = names[0] in frame.f_code.co_freevars
            scopes = [frame.f_locals] if is_free else [frame.f_globals, frame.f_builtins]
            self._reach([(names[0], scope[names[0]]) for scope in scopes if names[0] in scope][:1])
        else:
            for name in names:
                self._check_local(name, frame.f_locals.get(name), action)
        self._looks_up = self._looks_up or not _LOOK_UPS.isdisjoint(names)
        known = len(self._reached) + len(self._texts)
        if self._looks_up and known > self._looked_up_in:
            self._looked_up_in = known
            values = (value for _, value in self._reached.values())
            holders = (value for value in values if not isinstance(value, ModuleType))
            self._name(self._texts.union(*map(inert.own_attributes, holders)))

    def _check_local(self, name: str, value: object, action: _Action) -> None:
        if type(value) is Tensor or (id(value) in self._reached and action is _Action.LOAD_LOCAL):
            return
        if action is _Action.CHANGE_IN_PLACE:
            if isinstance(value, inert.MUTABLE) and id(value) in self._reached:
                raise Unsupported(f"it changes {name}, which outlives the call")
        # A local list or iterator is the call's own, or else was reached by another name.
        elif not isinstance(value, (*inert.MUTABLE, Iterator)):
            self._reach([(name, value)])

    def _name(self, names: Iterable[str]) -> None:
        if new := set(names) - self._names:
            self._names |= new
            self._reach(self._members(self._holders, new))

    def _reach(self, values: list[tuple[str, object]]) -> None:
        while values:
            path, value = values.pop()
            if id(value) in self._reached:
                continue
            if not inert.is_inert(value):
                raise Unsupported(f"it uses {path}, which may give something else at each call")
            self._reached[id(value)] = path, value
            if isinstance(value, str):
                self._texts.add(value)
            values += [(path, part) for part in inert.parts(value)]
            if scopes := inert.scopes(value):
                self._holders.append(holder := _Holder(path, value, scopes))
                values += self._members([holder], self._names)

    def _members(self, holders: Sequence[_Holder], names: set[str]) -> list[tuple[str, object]]:
        """Those with one of these names that have not been reached."""
        return [
            (f"{path}.{name}", member)
            for path, value, scopes in holders
            for scope in scopes
            for name in names
            if name in scope
            and id(member := inert.resolved(value, name, scope[name])) not in self._reached
        ]


@functools.lru_cache(maxsize=1024)
def _standing(module: str | None) -> tuple[bool, bool]:
    """Whether a module's code is the user's own; and whether nothing that it calls matters."""
    package = inert.package_of(module)
    is_own = not inert.is_library(module) and package not in ("advmimo", "advmimo_cli")
    is_silent = package in (*inert.SILENT_PACKAGES, "importlib", "frozen_importlib")
    return is_own, is_silent or module == "advmimo.graph.tracing.tracer"


def _is_signal_handler(frame: FrameType) -> bool:
    """Python calls one with the frame that it interrupts."""
    return any(value is frame.f_back for value in frame.f_locals.values())


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> Mapping[int, _Instruction]:
    """Those that name or change something, by their offset."""
    steps = list(dis.get_instructions(code))
    return {
        step.offset: instruction
        for index, step in enumerate(steps)
        if (instruction := _meaning(steps, index, code)) is not None
    }


def _meaning(steps: Sequence[dis.Instruction], index: int, code: CodeType) -> _Instruction | None:
    # Python may report a long instruction at its prefix.
    index = _past_prefixes(steps, index)
    step, operation = steps[index], steps[index].opname
    if operation == "STORE_SUBSCR":
        return _Instruction(_Action.STORE, operand=_local_under(steps, index, 1))
    is_free = "DEREF" in operation and step.argval in code.co_freevars
    if operation in _STORES or (is_free and operation.startswith(("STORE", "DELETE"))):
        return _Instruction(_Action.STORE)
    if operation == "BINARY_OP" and step.argrepr.endswith("="):
        following = steps[_past_prefixes(steps, index + 1)]
        return _Instruction(_Action.CHANGE_IN_PLACE, _names(following)[:1])
    if is_free or operation in ("LOAD_GLOBAL", "LOAD_NAME"):
        return _Instruction(_Action.LOAD_OUTER, _names(step))
    if "LOAD_FAST" in operation or operation == "LOAD_DEREF":
        return _Instruction(_Action.LOAD_LOCAL, _names(step))
    if operation in ("LOAD_ATTR", "LOAD_METHOD"):
        return _Instruction(_Action.LOAD_ATTRIBUTE, _names(step), _local_under(steps, index, 0))
    if operation in ("LOAD_SUPER_ATTR", "IMPORT_FROM"):
        return _Instruction(_Action.LOAD_ATTRIBUTE, _names(step))
    return _Instruction(_Action.LOAD_TEXT, _names(step)) if operation == "LOAD_CONST" else None


def _past_prefixes(steps: Sequence[dis.Instruction], index: int) -> int:
    return next(at for at in range(index, len(steps)) if steps[at].opname != "EXTENDED_ARG")


def _local_under(steps: Sequence[dis.Instruction], index: int, above: int) -> str | None:
    """The local variable that lies under `above` values on the stack, where that is certain."""
    while index and not steps[index].is_jump_target:
        index -= 1
        step = steps[index]
        # Python 3.13 loads two variables with one instruction.
        if step.opname.startswith("LOAD_FAST") and above < len(_names(step)):
            return _names(step)[-1 - above]
        if not above or step.opname in ("COPY", "SWAP"):
            break
        above -= dis.stack_effect(step.opcode, step.arg)
        if above < 0:
            break
    return None


def _names(step: dis.Instruction) -> tuple[str, ...]:
    values = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return tuple(value for value in values if isinstance(value, str))
