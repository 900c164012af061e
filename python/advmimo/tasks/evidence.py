"""When one reading of a user's networks is better than another by more than chance."""

from torch import Tensor

_STANDARD_ERRORS = 4.0


def is_clearly_above(gains: Tensor, margin: float = 0.0) -> bool:
    """Whether the mean of `gains` `[n]`, from independent samples, is above 0 and `margin`."""
    error = float(gains.std()) / len(gains) ** 0.5 if len(gains) > 1 else float("inf")
    return float(gains.mean()) > max(margin, _STANDARD_ERRORS * error)
