"""mmWave beam prediction from omni-directional pilots.

A base station with many antennas must point one beam of a fixed set, its codebook, at a user.
Trying each beam takes long, so a network predicts the best from a pilot: a known signal that the
user sends, and that one antenna of each base station receives. A scenario holds the ray-traced
paths from which the pilots, the best beams and the rates follow.

In shapes, `bs` counts base stations, and `subcarrier` the OFDM subcarriers that are used.
"""

from typing import TYPE_CHECKING

from advmimo._lazy import lazy_attributes
from advmimo.tasks.beam.radio import Radio
from advmimo.tasks.beam.settings import PRESETS, SHIPPED

if TYPE_CHECKING:
    from advmimo.tasks.beam.features import coordinated_rate, pilots, targets
    from advmimo.tasks.beam.responses import codebook
    from advmimo.tasks.beam.scenario import Scenario, load_scenario
    from advmimo.tasks.beam.task import BeamTask
    from advmimo.tasks.beam.trace_recipe import TraceRecipe, load_recipe
    from advmimo.tasks.beam.tracing import trace
else:
    __getattr__ = lazy_attributes(__name__)

__all__ = [
    "PRESETS",
    "SHIPPED",
    "BeamTask",
    "Radio",
    "Scenario",
    "TraceRecipe",
    "codebook",
    "coordinated_rate",
    "load_recipe",
    "load_scenario",
    "pilots",
    "targets",
    "trace",
]
