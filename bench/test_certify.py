"""`auto` and the certificates, on the published networks in ADVMIMO_REFERENCE_DATA."""

from functools import partial

import pytest

from advmimo import attacks, certify
from advmimo.tasks.power import INPUT_UNIT_M
from peers import OBJECTIVE
from timing import fastest, timed


@pytest.mark.parametrize(("precoder", "aim"), [("MR", 85), ("MMMSE", 93)])
def test_auto(record, published, precoder, aim):
    case = *published(precoder), OBJECTIVE
    (_, plain_s), (result, auto_s) = fastest(
        *(partial(attack, *case, eps=0.2) for attack in (attacks.pgd, attacks.auto)), rounds=3
    )
    measured = f"{result.broken.sum() / 20:.1f}%, {auto_s / plain_s:.2f}x"
    record(f"auto, {precoder}: broken, time over PGD-40's", measured, f"aim: {aim}%, 3x")


@pytest.mark.parametrize(
    ("metres", "aim"), [(0.2, "none"), (1, "none"), (2, 0.5), (5, 10), (10, "none")]
)
def test_verdicts(record, published, metres, aim):
    (network, *_), x = published("MR")
    eps = metres / INPUT_UNIT_M
    found = attacks.auto(network, x, OBJECTIVE, eps=eps)
    bound, seconds = timed(lambda: certify.upper_bound(network, x, OBJECTIVE, eps=eps))
    assert (found.value <= bound).all()
    undecided = ((bound > 500) & ~found.success).sum() / 5
    measured = f"{found.broken / 5:.1f}%, {undecided:.1f}%, {seconds:.0f} s"
    record(f"MR, cell 1, {metres} m: broken, undecided, time", measured, f"aim: {aim} undecided")
