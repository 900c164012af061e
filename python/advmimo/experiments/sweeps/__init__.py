"""A grid of models and attacks from one TOML file, run resumably."""

from advmimo.experiments.sweeps.study import Study, load_study, parse_study
from advmimo.experiments.sweeps.sweep import run_sweep

__all__ = ["Study", "load_study", "parse_study", "run_sweep"]
