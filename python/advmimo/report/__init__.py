"""Results for people: in the terminal, and as a page with figures and tables."""

from advmimo.report.terminal import failure_text, print_audit, print_evaluation, print_sweep
from advmimo.report.writing import check_report, report_file, write_report
from advmimo.results.words import privacy_text

__all__ = [
    "check_report",
    "failure_text",
    "print_audit",
    "print_evaluation",
    "print_sweep",
    "privacy_text",
    "report_file",
    "write_report",
]
