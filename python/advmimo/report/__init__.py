"""Results for people."""

from advmimo.report.terminal import print_audit, print_evaluation, privacy_text

__all__ = ["print_audit", "print_evaluation", "privacy_text"]
