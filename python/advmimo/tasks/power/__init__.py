"""Downlink power allocation in multi-cell massive MIMO.

Each of L cells has a base station with M antennas, which shares its transmit power among its K
users. A drop is one random placing of all the users. A network learns the best powers from their
positions, and is judged by the spectral efficiency (SE) that the users then get, in bit/s/Hz.

In shapes, `n` counts drops, `cell` and `bs` the L cells and their base stations, `ue` the K users
of a cell, and `xy` the two coordinates. Positions are in metres, and powers in mW.
"""

from typing import TYPE_CHECKING

from advmimo._lazy import lazy_attributes
from advmimo.tasks.power.settings import INPUT_UNIT_M, MAX_POWER_MW, System

if TYPE_CHECKING:
    from advmimo.tasks.power.dataset import Dataset, load_dataset
    from advmimo.tasks.power.fading import fading_db, fading_to_inputs
    from advmimo.tasks.power.gains import Gains
    from advmimo.tasks.power.generation import simulate
    from advmimo.tasks.power.geometry import draw_positions, to_inputs, to_positions
    from advmimo.tasks.power.se_limits import SeBounds, se_bounds
    from advmimo.tasks.power.shipped import load_networks, load_test_drops
    from advmimo.tasks.power.simulation import channel_gains, optimal_powers
    from advmimo.tasks.power.solver import max_product_powers, sinr, spectral_efficiency
    from advmimo.tasks.power.task import PowerTask
else:
    __getattr__ = lazy_attributes(__name__)

__all__ = [
    "INPUT_UNIT_M",
    "MAX_POWER_MW",
    "Dataset",
    "Gains",
    "PowerTask",
    "SeBounds",
    "System",
    "channel_gains",
    "draw_positions",
    "fading_db",
    "fading_to_inputs",
    "load_dataset",
    "load_networks",
    "load_test_drops",
    "max_product_powers",
    "optimal_powers",
    "se_bounds",
    "simulate",
    "sinr",
    "spectral_efficiency",
    "to_inputs",
    "to_positions",
]
