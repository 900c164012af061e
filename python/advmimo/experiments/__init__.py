"""Whole jobs on a task: attacking its models, and training them."""

from advmimo.experiments.attack_run import AttackRun, run_attacks
from advmimo.experiments.evaluation import Evaluation, evaluate
from advmimo.experiments.training_run import TrainingRun, cached_model, default_model, train_model

__all__ = [
    "AttackRun",
    "Evaluation",
    "TrainingRun",
    "cached_model",
    "default_model",
    "evaluate",
    "run_attacks",
    "train_model",
]
