"""What the results of both tasks hold, beside their own metrics."""

from advmimo.results.metrics import Baseline, Metric, fact

EPS_DB = Metric("eps_db", "eps", "dB", digits=1, shown_as="budget")
NOISE = Baseline("noise", "noise", follows_budget=True)
GROUP = "group"
GROUPED_BY = fact("grouping")
"""What `--by` named. For each group it has the value, which `samples` and the metrics follow."""
