"""What a run measured, and what a task declares so that a report can show it."""

from advmimo.results.metrics import Baseline, Measurement, Metric
from advmimo.results.reporting import Picture, Reporting
from advmimo.results.runs import Run
from advmimo.results.stored import Results

__all__ = ["Baseline", "Measurement", "Metric", "Picture", "Reporting", "Results", "Run"]
