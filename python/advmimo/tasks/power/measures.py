"""The metrics and baselines of the power task."""

from dataclasses import replace

from advmimo.results import metrics
from advmimo.results.metrics import Baseline, Metric, fact, percentage

EPS_METRES = Metric("eps_metres", "eps", "m", digits=2, shown_as="budget")
BROKEN = replace(metrics.BROKEN, unit="% of outputs")
EXCESS = Metric("excess_mw", "Excess", "mW", digits=1, shown_as="column")
SUM_SE = Metric("sum_se", "Sum SE", "bit/s/Hz", digits=2, higher_is_better=True, shown_as="column")
CLEAN_FAILURE_RATE = percentage("clean_failure_rate", "Broken unattacked")
CLEAN_INFEASIBLE_DROPS, DROPS_EXAMINED = fact("clean_infeasible_drops"), fact("drops_examined")
SE_SAMPLES, OBJECTIVE = fact("se_samples"), fact("objective")
OPTIMUM, EQUAL_POWER = Baseline("optimal", "optimum"), Baseline("equal_power", "equal power")
CELL = "cell"
"""What a measurement is grouped by."""
NAMES = {"model1": "Model 1", "model2": "Model 2", "mr": "MR", "mmmse": "M-MMSE"}
