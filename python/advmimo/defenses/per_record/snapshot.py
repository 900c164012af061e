"""Putting a network back as it was, so that nothing of a record stays in it."""

import operator
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_LIBRARIES = {*sys.stdlib_module_names, "numpy", "torch"}
_TABLES = {dict, OrderedDict, set}
_CONSTANTS = {bool, int, float, str, type(None)}


class Snapshot:
    """The parameters, buffers and attributes of modules and users' objects, with all in them."""

    def __init__(self, *holders: object) -> None:
        self._restorers: list[Callable[[], None]] = []
        # A module has a dozen tables for hooks, and a step cannot afford a restorer for each.
        self._empty: list[Any] = []
        waiting: list[object] = list(holders)
        seen: set[int] = set()
        while waiting:
            value = waiting.pop()
            if type(value) in _TABLES and not value:
                self._empty.append(value)
            elif type(value) not in _CONSTANTS and id(value) not in seen:
                seen.add(id(value))
                waiting += self._keep(value)

    def restore(self) -> None:
        for table in filter(None, self._empty):
            table.clear()
        for restorer in self._restorers:
            restorer()

    def _keep(self, value: object) -> list[Any]:
        """Gives the parts of `value`, which are still to be kept."""
        if isinstance(value, dict):
            self._restorers.append(partial(_restore_dict, value, dict(value)))
            return list(value.values())
        if isinstance(value, (list, set, deque)):
            self._restorers.append(partial(_restore_collection, value, list(value)))
            return list(value)
        if isinstance(value, tuple):
            return list(value)
        if isinstance(value, Tensor):
            self._restorers.append(_tensor_restorer(value))
        elif isinstance(value, np.ndarray):
            self._restorers.append(partial(_restore_array, value, value.copy()))
        elif _is_part_of_a_model(value):
            return [vars(value)]
        return []


@contextmanager
def unchanged(*holders: object) -> Iterator[Snapshot]:
    """Whatever the block writes into `holders` is undone at its end."""
    snapshot = Snapshot(*holders)
    try:
        yield snapshot
    finally:
        snapshot.restore()


def _is_part_of_a_model(value: object) -> bool:
    """A module or a user's own object, unlike a logger or a lock, which others are using too."""
    if isinstance(value, (nn.Module, SimpleNamespace)):
        return True
    is_own = type(value).__module__.partition(".")[0] not in _LIBRARIES
    return is_own and hasattr(value, "__dict__") and not isinstance(value, (type, ModuleType))


def _restore_dict(live: dict[Any, Any], kept: dict[Any, Any]) -> None:
    if live.keys() == kept.keys() and all(map(operator.is_, map(live.get, kept), kept.values())):
        return
    for key in live.keys() - kept.keys():
        del live[key]
    live.update(kept)


def _restore_collection(live: list[Any] | set[Any] | deque[Any], kept: list[Any]) -> None:
    if len(live) == len(kept) and all(map(operator.is_, live, kept)):
        return
    live.clear()
    (live.update if isinstance(live, set) else live.extend)(kept)


def _restore_array(live: np.ndarray[Any, Any], kept: np.ndarray[Any, Any]) -> None:
    if live.tobytes() != kept.tobytes():
        live[...] = kept


def _tensor_restorer(live: Tensor) -> Callable[[], None]:
    # By value, since neither a write through `.data` nor a running mean's raises the version.
    memory = live.data
    values = memory if memory.layout == torch.strided else _stored_values(memory)
    kept = values.clone()

    def restore() -> None:
        if live.layout == torch.strided and not live.is_set_to(memory):
            live.data = memory
        if not torch.equal(values, kept) and not torch.allclose(values, kept, 0, 0, True):
            values.copy_(kept)

    return restore


def _stored_values(sparse: Tensor) -> Tensor:
    return sparse._values() if sparse.is_sparse else sparse.values()
