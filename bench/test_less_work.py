"""Early stop, the success curve and 16-bit restarts, on the published networks."""

from functools import partial

import pytest
import torch

import peers
from advmimo import attacks
from peers import EPS, OBJECTIVE, broken_rows
from timing import fastest, timed

BUDGETS = [EPS * eighths / 8 for eighths in range(1, 9)]


def test_early_stop(record, published):
    case = published("MMMSE")
    runs = fastest(
        peers.advmimo_pgd(*case, early_stop=True),
        peers.torch_loop(*case),
        peers.dropping_torch_loop(*case),
        rounds=5,
    )
    (ours, our_s), plain, dropping = ((broken_rows(case[0], x_adv), s) for x_adv, s in runs)
    for name, (theirs, their_s), aim in (
        ("the 40-step torch loop", plain, "aim: 4x, and no fewer broken"),
        ("a torch loop that drops rows", dropping, ""),
    ):
        measured = f"{their_s / our_s:.2f}x, {ours} to {theirs}"
        record(f"early stop against {name}: speed, broken", measured, aim)
    assert ours >= plain[0]
    assert ours == pytest.approx(dropping[0], rel=0.005)


@pytest.mark.parametrize("precoder", ["MMMSE", "MR"])
def test_success_curve(record, published, precoder):
    networks, x = published(precoder)
    ours, theirs, leads = [], [], []
    for budget in BUDGETS:
        curve, seconds = timed(
            lambda: attacks.success_curve(networks, x, OBJECTIVE, budgets=BUDGETS)
        )
        ours.append(seconds)
        x_adv, seconds = timed(peers.torch_loop(networks, x, budget))
        theirs.append(seconds)
        # Each point is judged again by torch, and counted only within the budget that it claims.
        sizes = (curve.x_adv.double() - x).abs().amax(-1, keepdim=True)
        within = torch.where(sizes <= budget, curve.x_adv, x)
        leads.append(broken_rows(networks, within) - broken_rows(networks, x_adv))
    # The loop does the same work at each budget, so its fastest run stands for all.
    measured = f"{len(BUDGETS) * min(theirs) / min(ours):.1f}x, {min(leads):+} to {max(leads):+}"
    record(f"curve, {precoder}: speed, more rows broken", measured, "aim: 10x, and never fewer")
    assert min(leads) >= 0


@pytest.mark.parametrize("precoder", ["MMMSE", "MR"])
def test_coarse_restarts(record, published, precoder):
    case = *published(precoder), OBJECTIVE
    (coarse, coarse_s), (exact, exact_s) = fastest(
        *(partial(attacks.auto, *case, eps=EPS, coarse_restarts=on) for on in (True, False)),
        rounds=5,
    )
    measured = f"{exact_s / coarse_s:.2f}x, {coarse.broken.sum()} to {exact.broken.sum()}"
    record(
        f"auto, {precoder}, 16 bits against 32: speed, broken", measured, "aim: faster, as strong"
    )
