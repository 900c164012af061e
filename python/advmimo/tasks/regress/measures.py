"""A regression's metrics."""

from advmimo.results.metrics import VALUE_BOUND, Bound, Metric

NMSE = Metric("nmse_db", "NMSE", "dB", digits=2)
"""The mean over the samples of each one's error over its target's power, as for CsiNet."""
POOLED_NMSE = Metric("pooled_nmse_db", "Pooled NMSE", "dB", digits=2, shown_as="hidden")
"""All samples' error over all targets' power."""
MSE_CEILING = Metric(VALUE_BOUND.key, "Proven MSE", shown_as="column")
MSE = Metric("mse", "MSE", bound=Bound(MSE_CEILING.key))
CAPPED_MSE = Metric("capped_mse", "Capped MSE")
"""Of a smoothed model: no sample counts for more than the targets' variance."""
