"""The training plan, and the one trainer that runs it."""

from advmimo.training.plan import Plan, Recipe, Records, Step
from advmimo.training.trainer import train

__all__ = ["Plan", "Recipe", "Records", "Step", "train"]
