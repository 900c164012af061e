"""The search that cuts neurons and features, on published Model 2 (MR, cell 1, 500 drops)."""

import pytest

from advmimo import certify
from advmimo.certify.bounds import DEFAULT_TIME_LIMIT_S
from advmimo.tasks.power import INPUT_UNIT_M
from peers import OBJECTIVE
from timing import timed


@pytest.mark.parametrize(
    ("metres", "limit_s", "most_points", "most_s"),
    [(5, 1.5, 3, 5), (5, DEFAULT_TIME_LIMIT_S, 2, 40), (10, DEFAULT_TIME_LIMIT_S / 2, 65, 25)],
)
def test_undecided(record, published, metres, limit_s, most_points, most_s):
    (network, *_), x = published("MR")
    eps = metres / INPUT_UNIT_M
    verdict, seconds = timed(
        lambda: certify.verify(network, x, OBJECTIVE, eps=eps, time_limit_s=limit_s)
    )
    broken, undecided = (100 * each.double().mean() for each in (verdict.broken, verdict.undecided))
    record(
        f"MR, cell 1, {metres} m, limit {limit_s:g} s: broken, undecided, time",
        f"{broken:.1f}%, {undecided:.1f}%, {seconds:.1f} s",
        f"aim: {most_points} undecided in {most_s} s",
    )
    assert (verdict.value <= verdict.bound).all()
