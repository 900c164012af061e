"""Whole jobs on a task: attacking its models, training them, and auditing that."""

from advmimo.experiments.attack_run import AttackRun, run_attacks
from advmimo.experiments.certify_run import CertifyRun, run_certify
from advmimo.experiments.defense_run import audit_training, make_defenses, train_defended
from advmimo.experiments.evaluation import Evaluation, evaluate
from advmimo.experiments.naming import open_subject
from advmimo.experiments.training_run import (
    TrainingRun,
    cached_model,
    default_model,
    plan_for,
    train_model,
)

__all__ = [
    "AttackRun",
    "CertifyRun",
    "Evaluation",
    "TrainingRun",
    "audit_training",
    "cached_model",
    "default_model",
    "evaluate",
    "make_defenses",
    "open_subject",
    "plan_for",
    "run_attacks",
    "run_certify",
    "train_defended",
    "train_model",
]
