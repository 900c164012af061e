"""Moved to `advmimo.models.isolation`."""

from advmimo.models.isolation import (
    Model,
    check_weights,
    differentiable,
    evaluating,
    named_weights,
    owning_module,
    weight_dtype,
)

__all__ = [
    "Model",
    "check_weights",
    "differentiable",
    "evaluating",
    "named_weights",
    "owning_module",
    "weight_dtype",
]
