"""Eval mode for modules that several threads may be attacking at once."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

_lock = threading.RLock()
_holders: Counter[nn.Module] = Counter()
_were_training: set[nn.Module] = set()

if hasattr(os, "register_at_fork"):
    # A child must not inherit the lock from a thread that it does not have.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@contextmanager
def held_in_eval(module: nn.Module) -> Iterator[None]:
    """Each submodule gets its own mode back when the last block that holds it ends."""
    parts = list(module.modules())
    with _lock:
        _holders.update(parts)
    try:
        with _lock:
            training = [part for part in parts if part.training]
            _were_training.update(training)
            if training:
                module.eval()
        yield
    finally:
        with _lock:
            _release(parts)


def _release(parts: list[nn.Module]) -> None:
    _holders.subtract(parts)
    modes = {part: part in _were_training for part in parts if not _holders[part]}
    for part in modes:
        del _holders[part]
    _were_training.difference_update(modes)
    if not any(modes.values()):
        return
    # `train` may be overridden, so it is called; but it reaches every part below, held or not.
    reached: set[nn.Module] = set()
    for part, training in modes.items():
        if part not in reached and not any(below in _holders for below in part.modules()):
            part.train(training)
            reached.update(part.modules())
    for part, training in modes.items():
        part.training = training
