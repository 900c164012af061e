"""Whole jobs on a task: attacking its models, training and auditing them, and sweeps of these."""

from typing import TYPE_CHECKING

from advmimo._lazy import lazy_attributes

if TYPE_CHECKING:
    from advmimo.experiments.attack_run import run_attacks
    from advmimo.experiments.certify_run import run_certify
    from advmimo.experiments.defense_run import audit_training, train_defended
    from advmimo.experiments.evaluation import Evaluation, evaluate
    from advmimo.experiments.named_defenses import make_defenses
    from advmimo.experiments.papers import paper_study, reproduce
    from advmimo.experiments.planning import TrainingRun, plan_for
    from advmimo.experiments.results import load_results
    from advmimo.experiments.specification import AttackRun, CertifyRun
    from advmimo.experiments.subjects import open_subject
    from advmimo.experiments.sweeps import Study, load_study, parse_study, run_sweep
    from advmimo.experiments.training_run import cached_model, default_model, train_model
else:
    __getattr__ = lazy_attributes(__name__)

__all__ = [
    "AttackRun",
    "CertifyRun",
    "Evaluation",
    "Study",
    "TrainingRun",
    "audit_training",
    "cached_model",
    "default_model",
    "evaluate",
    "load_results",
    "load_study",
    "make_defenses",
    "open_subject",
    "paper_study",
    "parse_study",
    "plan_for",
    "reproduce",
    "run_attacks",
    "run_certify",
    "run_sweep",
    "train_defended",
    "train_model",
]
