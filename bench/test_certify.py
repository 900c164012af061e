"""`auto` and the certificates, on the published networks in ADVMIMO_REFERENCE_DATA."""

import os
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from advmimo import attacks, certify
from advmimo.io import load_model
from advmimo.tasks.power import INPUT_UNIT_M
from peers import OBJECTIVE

FOLDER = Path(os.environ.get("ADVMIMO_REFERENCE_DATA", ""), "power")
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="ADVMIMO_REFERENCE_DATA is not set")


def published(precoder):
    networks = [
        load_model(FOLDER / f"keras/ORIG_NN_{precoder}_maxprod_cell_{n}.h5") for n in "1234"
    ]
    return networks, torch.from_numpy(np.load(FOLDER / "drops.npz")["x"])


def timed(call, *arguments, **options):
    began = time.perf_counter()
    return call(*arguments, **options), time.perf_counter() - began


@pytest.mark.parametrize(("precoder", "aim"), [("MR", 85), ("MMMSE", 93)])
def test_auto(record, precoder, aim):
    case = *published(precoder), OBJECTIVE
    (_, plain_s), (result, auto_s) = (
        min((timed(attack, *case, eps=0.2) for _ in range(3)), key=lambda run: run[1])
        for attack in (attacks.pgd, attacks.auto)
    )
    measured = f"{result.broken.sum() / 20:.1f}%, {auto_s / plain_s:.2f}x"
    record(f"auto, {precoder}: broken, time over PGD-40's", measured, f"aim: {aim}%, 3x")


@pytest.mark.parametrize(
    ("metres", "aim"), [(0.2, "none"), (1, "none"), (2, 0.5), (5, 10), (10, "none")]
)
def test_verdicts(record, metres, aim):
    (network, *_), x = published("MR")
    eps = metres / INPUT_UNIT_M
    found = attacks.auto(network, x, OBJECTIVE, eps=eps)
    bound, seconds = timed(certify.upper_bound, network, x, OBJECTIVE, eps=eps)
    assert (found.value <= bound).all()
    undecided = ((bound > 500) & ~found.success).sum() / 5
    measured = f"{found.broken / 5:.1f}%, {undecided:.1f}%, {seconds:.0f} s"
    record(f"MR, cell 1, {metres} m: broken, undecided, time", measured, f"aim: {aim} undecided")
