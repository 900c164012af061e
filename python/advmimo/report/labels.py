"""Rows' keys and values, in words."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from advmimo.experiments.papers.power_claims import NAMES
from advmimo.results.rows import Row

_WORDS = NAMES | {"spsa": "SPSA", "min_eps": "smallest eps"}
_NAMED_BY_US = ("attack", "arch", "precoder", "surrogate", "feasible_for")
_HEADINGS = {"privacy_eps": "privacy ε", "defense": "defence", "arch": "network"}
_ABSENT = {"defense": "undefended", "privacy_eps": "non-private", "surrogate": "white box"}
ATTACK_OPTIONS = ("steps", "step_size", "early_stop", "time_limit")
_LONGEST_NAME = 40


class Metric(NamedTuple):
    key: str
    name: str
    unit: str
    scale: float = 1.0
    digits: int = 1

    @property
    def heading(self) -> str:
        return f"{self.name} ({self.unit})" if self.unit else self.name


BROKEN = Metric("success_rate", "Broken", "% of outputs", 100)
RATE = Metric("rate_ratio", "Rate", "% of the genie's", 100)
GAIN = Metric("gain_ratio", "Gain", "% of the best", 100)
MSE = Metric("mse", "MSE", "× 10⁻³", 1000, 2)
EFFECTIVE_RATE = Metric("effective_rate", "Effective rate", "bit/s/Hz", 1, 2)
STUCK = Metric("stuck_rate", "Stuck", "% never moved", 100)
METRICS = (
    Metric("eps_metres", "eps", "m", 1, 2),
    Metric("eps_db", "eps", "dB to signal"),
    BROKEN,
    STUCK,
    Metric("certified_rate", "Proven safe", "%", 100),
    Metric("excess_mw", "Excess", "mW"),
    Metric("sum_se", "Sum SE", "bit/s/Hz", 1, 2),
    Metric("clean_sum_se", "Clean sum SE", "bit/s/Hz", 1, 2),
    Metric("equal_power_sum_se", "Equal power", "bit/s/Hz", 1, 2),
    Metric("clean_failure_rate", "Broken unattacked", "%", 100),
    RATE,
    GAIN,
    Metric("rate_floor_ratio", "Proven floor", "%", 100),
    Metric("clean_rate_ratio", "Clean rate", "%", 100),
    Metric("clean_gain_ratio", "Clean gain", "%", 100),
    Metric("constant_rate_ratio", "Constant beam", "%", 100),
    Metric("top1", "Top-1", "%", 100),
    MSE,
)


def metrics_of(rows: Sequence[Row]) -> list[Metric]:
    """Those worth a column. A user's own task shows every number that it gives."""
    known = [m for m in METRICS if any(row.get(m.key) is not None for row in rows)]
    known = [m for m in known if m is not STUCK or any(row.get(m.key) for row in rows)]
    if not rows or {"sum_se", "top1"} & rows[0].keys():
        return known
    taken = {"eps", "seconds", STUCK.key, *(metric.key for metric in known)}
    own = (key for key, value in rows[0].items() if isinstance(value, float) and key not in taken)
    return known + [Metric(key, heading(key).capitalize(), "", 1, 4) for key in own]


def headline(rows: Sequence[Row]) -> list[Metric]:
    """Those worth a figure."""
    shared = [m for m in metrics_of(rows) if all(row.get(m.key) is not None for row in rows)]
    shared = [metric for metric in shared if metric is not STUCK]
    return [metric for metric in shared if metric in (BROKEN, RATE, GAIN, MSE)] or shared[:1]


def coordinates_of(results: Row) -> list[str]:
    """The keys that tell the rows apart, with the attack and its budget last."""
    rows, last = results["rows"], ["attack", "eps"]
    keys = [key for key in results["settings"].get("keys", ()) if key not in last]
    varying = [key for key in keys if len(_values(rows, key)) > 1]
    return varying + [key for key in last if rows and key in rows[0]]


def _values(rows: Sequence[Row], key: str) -> set[str]:
    """An option that only some attacks have tells nothing apart, unless it differs among those."""
    takers = {row["attack"] for row in rows if row.get(key)} if key in ATTACK_OPTIONS else None
    return {repr(row.get(key)) for row in rows if takers is None or row["attack"] in takers}


def heading(key: str) -> str:
    return _HEADINGS.get(key, key.replace("_", " "))


def value_text(key: str, value: Any) -> str:
    if value is None:
        return "all" if key == "training_size" else "none" if key in _ABSENT else ""
    if isinstance(value, float):
        return f"{value:.4g}"
    return _WORDS.get(value, str(value)) if key in _NAMED_BY_US else str(value)


def short_text(key: str, value: Any) -> str:
    """For a figure, where a long path would push all else out."""
    text = " ".join(value_text(key, value).split())
    return text if len(text) <= _LONGEST_NAME else f"…{text[1 - _LONGEST_NAME :]}"


def setting_text(row: Row, keys: Sequence[str]) -> str:
    """Such as "street, iterative, privacy ε 8"."""
    speaks_for_itself = ("scenario", "defense", "attack", "arch", "precoder", "model")
    parts = []
    for key in keys:
        if row.get(key) is None:
            parts += [_ABSENT[key]] if key in _ABSENT else []
        else:
            prefix = "" if key in speaks_for_itself else f"{heading(key)} "
            parts.append(prefix + short_text(key, row[key]))
    return ", ".join(parts)


def failure_text(failure: Row) -> str:
    where = setting_text(failure, [key for key in failure if key != "error"])
    return f"{where}: {' '.join(failure['error'].split())}"
