"""Defences. Each turns a training plan into another, which is how they compose."""

from advmimo.defenses.adversarial import AdversarialTraining, IterativeTraining
from advmimo.defenses.denoiser import Denoiser
from advmimo.defenses.outputs import BackOff, OutputDefense, Projection
from advmimo.defenses.privacy import DifferentialPrivacy

__all__ = [
    "AdversarialTraining",
    "BackOff",
    "Denoiser",
    "DifferentialPrivacy",
    "IterativeTraining",
    "OutputDefense",
    "Projection",
]
