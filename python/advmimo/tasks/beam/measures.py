"""The metrics and baselines of the beam task. With no rays, ratios are of gains and not rates."""

from dataclasses import replace
from functools import partial

from advmimo.results.metrics import Baseline, Bound, Metric, fact, percentage

_share = partial(Metric, scale=100, digits=1, higher_is_better=True)
_rate = partial(Metric, unit="bit/s/Hz", digits=2, higher_is_better=True, shown_as="hidden")

EPS_DB = Metric("eps_db", "eps", "dB to signal", digits=1, shown_as="budget")
EPS_NOISE_DB = replace(EPS_DB, key="eps_noise_db", unit="dB to noise", shown_as="hidden")
EPS_DBM = replace(EPS_DB, key="eps_dbm", unit="dBm")
"""Only over the air, where `EPS_DB` is the attacker's power over the user's pilot."""
EPS_METRES = Metric("eps_metres", "eps", "m", shown_as="budget")
ATTACKER_X_M, ATTACKER_Y_M = fact("attacker_x_m"), fact("attacker_y_m")
MSE = Metric("mse", "MSE", "× 10⁻³", scale=1000, digits=2)
TOP1 = _share("top1", "Top-1", "%", shown_as="column")
TOP3 = _share("top3", "Top-3", "%", shown_as="hidden")
RATE, EFFECTIVE_RATE, RATE_FLOOR = _rate("rate"), _rate("effective_rate"), _rate("rate_floor")
RATE_FLOOR_RATIO = percentage("rate_floor_ratio", "Proven floor")
GAIN_FLOOR_RATIO = percentage("gain_floor_ratio", "Proven floor")
RATE_RATIO = _share("rate_ratio", "Rate", "% of the genie's", bound=Bound(RATE_FLOOR_RATIO.key))
GAIN_RATIO = _share("gain_ratio", "Gain", "% of the best", bound=Bound(GAIN_FLOOR_RATIO.key))
ACCURACY_FLOOR = percentage("accuracy_floor", "Proven floor")
ACCURACY = _share("accuracy", "Accuracy", "%", bound=Bound(ACCURACY_FLOOR.key))
"""With labels, in place of the top-1 and of the gain."""
POWER_LOST_BOUND = Metric(
    "power_lost_bound_db", "Proven ceiling", "dB", digits=2, shown_as="column"
)
POWER_LOST = Metric(
    "power_lost_db", "Power lost", "dB", digits=2, bound=Bound(POWER_LOST_BOUND.key)
)
POSSIBLE_BEAMS = Metric("possible_beams", digits=0, shown_as="hidden")
USERS, USERS_WITHOUT_PATH = fact("users"), fact("users_without_path")
INPUT_SCALE, INPUT_RMS = fact("input_scale"), fact("input_rms")
HIDDEN = (
    *(TOP3, RATE, EFFECTIVE_RATE, RATE_FLOOR, POSSIBLE_BEAMS),
    *(INPUT_SCALE, INPUT_RMS, ATTACKER_X_M, ATTACKER_Y_M),
)
GENIE, EXHAUSTIVE = Baseline("genie", "genie"), Baseline("exhaustive", "exhaustive")
CONSTANT = Baseline("constant", "constant beam")
LOOKUP, MISLED_LOOKUP = Baseline("lookup", "lookup"), Baseline("misled_lookup", "lookup, attacked")
"""For positions: the nearest training user's beams, with no error and with a budget's worst."""
JAMMER, REPLAY = Baseline("jammer", "jammer"), Baseline("replay", "replayed pilot")
CONTROLS = (JAMMER, REPLAY)
"""Transmitters with an attacker's power and place, and no knowledge. They differ by budget."""
BESIDE_THE_RATIO = (MSE, TOP1, TOP3, RATE, EFFECTIVE_RATE)
STATION = "station"
"""What a measurement is grouped by."""
