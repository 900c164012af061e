"""The metrics and baselines of the power task."""

from dataclasses import replace

from advmimo.results import metrics
from advmimo.results.metrics import Baseline, Bound, Metric, fact, percentage

EPS_METRES = Metric("eps_metres", "eps", "m", digits=2, shown_as="budget")
EPS_DB = Metric("eps_db", "eps", "dB", digits=2, shown_as="budget")
"""By how much a reported gain may be off."""
BROKEN = replace(metrics.BROKEN, unit="% of outputs")
EXCESS = Metric("excess_mw", "Excess", "mW", digits=1, shown_as="column")
_SE = Metric("se", unit="bit/s/Hz", digits=2, higher_is_better=True, shown_as="column")
SUM_SE_FLOOR = replace(_SE, key="sum_se_floor", name="Proven sum SE")
WEAKEST_USER_SE_FLOOR = replace(_SE, key="weakest_user_se_floor", name="Proven weakest user's SE")
OWN_SE_CEILING = replace(_SE, key="own_se_ceiling", name="Liar's SE at most")
USER_SE_FLOOR = replace(_SE, key="user_se_floor", name="Proven user's SE", shown_as="hidden")
"""As `USER_SE`, with each user under the lie that is worst for it."""
SUM_SE = replace(_SE, key="sum_se", name="Sum SE", bound=Bound(SUM_SE_FLOOR.key))
WORST_SUM_SE = replace(SUM_SE, key="worst_sum_se", name="Worst sum SE", shown_as="curve")
"""What the attack leaves when it is aimed at sum SE."""
SOLVER_SUM_SE = replace(_SE, key="solver_sum_se", name="Solver's sum SE")
"""Of the exact solver, told the same lie."""
WEAKEST_USER_SE = replace(
    _SE, key="weakest_user_se", name="Weakest user's SE", bound=Bound(WEAKEST_USER_SE_FLOOR.key)
)
OWN_SE = replace(_SE, key="own_se", name="Liar's SE", bound=Bound(OWN_SE_CEILING.key))
"""Its bound is a ceiling, since the liar wants more."""
USER_SE = replace(_SE, key="user_se", name="User's SE", shown_as="hidden")
"""The mean over all users, with its `QUANTILES` as the group `QUANTILE`."""
WORST_USER_SE = replace(USER_SE, key="worst_user_se")
"""The same, under the lie that gives `WORST_SUM_SE`."""
QUANTILE, QUANTILES = "quantile", tuple(step / 40 for step in range(41))
SOLVER_SAMPLES = fact("solver_samples")
CLEAN_FAILURE_RATE = percentage("clean_failure_rate", "Broken unattacked")
CLEAN_INFEASIBLE_DROPS, DROPS_EXAMINED = fact("clean_infeasible_drops"), fact("drops_examined")
SE_SAMPLES, OBJECTIVE = fact("se_samples"), fact("objective")
CENTRAL = fact("is_central")
"""Only where it is so. A study's keys do not say what a model from a file is."""
OPTIMUM, EQUAL_POWER = Baseline("optimal", "optimum"), Baseline("equal_power", "equal power")
CELL = "cell"
"""What a measurement is grouped by."""
NAMES = {"model1": "Model 1", "model2": "Model 2", "mr": "MR", "mmmse": "M-MMSE"}
