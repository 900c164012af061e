"""A grid of models and attacks from one TOML file, run resumably."""

from advmimo.experiments.sweeps.scheduling import run_sweep
from advmimo.experiments.sweeps.study import Study, load_study, parse_study

__all__ = ["Study", "load_study", "parse_study", "run_sweep"]
