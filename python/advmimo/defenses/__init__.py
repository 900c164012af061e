"""Defences. Each turns a training plan into another, which is how they compose."""

from typing import TYPE_CHECKING

from advmimo._lazy import lazy_attributes

if TYPE_CHECKING:
    from advmimo.defenses.adversarial import AdversarialTraining, IterativeTraining
    from advmimo.defenses.certified import CertifiedTraining
    from advmimo.defenses.denoiser import Denoiser
    from advmimo.defenses.outputs import BackOff, OutputDefense, Projection
    from advmimo.defenses.privacy import DifferentialPrivacy
    from advmimo.defenses.settings import DefenseSettings
    from advmimo.defenses.smoothing import Smoothing
else:
    __getattr__ = lazy_attributes(__name__)

__all__ = [
    "AdversarialTraining",
    "BackOff",
    "CertifiedTraining",
    "DefenseSettings",
    "Denoiser",
    "DifferentialPrivacy",
    "IterativeTraining",
    "OutputDefense",
    "Projection",
    "Smoothing",
]
