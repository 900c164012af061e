"""A classifier on a user's own arrays."""

from typing import TYPE_CHECKING

from advmimo._lazy import lazy_attributes

if TYPE_CHECKING:
    from advmimo.tasks.classify.task import ClassifyTask
else:
    __getattr__ = lazy_attributes(__name__)

__all__ = ["ClassifyTask"]
