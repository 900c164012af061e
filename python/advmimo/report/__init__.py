"""Results for people."""

from advmimo.report.terminal import print_evaluation

__all__ = ["print_evaluation"]
