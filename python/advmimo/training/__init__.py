"""The training plan, and the one trainer that runs it."""

from advmimo.training.attacker import Attacker, Encounter
from advmimo.training.plan import Plan, Recipe, Records, Step
from advmimo.training.trainer import train

__all__ = ["Attacker", "Encounter", "Plan", "Recipe", "Records", "Step", "train"]
