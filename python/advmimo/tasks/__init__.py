"""The wireless problems. Each is a package here with a `Settings` class and a task class."""

from typing import TYPE_CHECKING

from advmimo._lazy import lazy_attributes
from advmimo.tasks.registry import settings_class, task_class, task_names

if TYPE_CHECKING:
    from advmimo.tasks import beam, classify, power, regress
    from advmimo.tasks.simple import SimpleTask
else:
    __getattr__ = lazy_attributes(__name__)

__all__ = [
    "SimpleTask",
    "beam",
    "classify",
    "power",
    "regress",
    "settings_class",
    "task_class",
    "task_names",
]
