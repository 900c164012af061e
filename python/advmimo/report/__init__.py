"""Results for people."""

from advmimo.report.terminal import print_audit, print_evaluation

__all__ = ["print_audit", "print_evaluation"]
