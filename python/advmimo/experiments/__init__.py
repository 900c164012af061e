"""Whole jobs on a task: attacking its models, and training them."""

from advmimo.experiments.attack_run import AttackRun, run_attacks
from advmimo.experiments.evaluation import Evaluation, evaluate
from advmimo.experiments.training_run import train_model

__all__ = ["AttackRun", "Evaluation", "evaluate", "run_attacks", "train_model"]
