"""Early stop, the success curve and 16-bit restarts, on the published networks."""

import pytest
import torch

import peers
from advmimo import attacks
from peers import EPS, OBJECTIVE, broken_rows
from timing import fastest, timed

BUDGETS = [EPS * eighths / 8 for eighths in range(1, 9)]


def test_early_stop(record, published):
    case = published("MMMSE")
    x_adv, ours = fastest(peers.advmimo_pgd(*case, early_stop=True), rounds=3)
    broken, rivals = broken_rows(case[0], x_adv), {}
    for name, peer, aim in (
        ("the 40-step torch loop", peers.torch_loop, "aim: 4x, and no fewer broken"),
        ("a torch loop that drops rows", peers.dropping_torch_loop, ""),
    ):
        x_adv, theirs = fastest(peer(*case), rounds=3)
        rivals[peer] = broken_rows(case[0], x_adv)
        measured = f"{theirs / ours:.2f}x, {broken} to {rivals[peer]}"
        record(f"early stop against {name}: speed, broken", measured, aim)
    assert broken >= rivals[peers.torch_loop]
    assert broken == pytest.approx(rivals[peers.dropping_torch_loop], rel=0.005)


@pytest.mark.parametrize("precoder", ["MMMSE", "MR"])
def test_success_curve(record, published, precoder):
    networks, x = published(precoder)
    curve, ours = fastest(
        lambda: attacks.success_curve(networks, x, OBJECTIVE, budgets=BUDGETS), rounds=3
    )
    # Each point is judged again by torch, and counted only within the budget that it claims.
    sizes = (curve.x_adv.double() - x).abs().amax(-1)
    theirs, leads = [], []
    for budget in BUDGETS:
        x_adv, seconds = timed(peers.torch_loop(networks, x, budget))
        within = torch.where(sizes[..., None] <= budget, curve.x_adv, x)
        leads.append(broken_rows(networks, within) - broken_rows(networks, x_adv))
        theirs.append(seconds)
    # The loop does the same work at each budget, so its fastest run stands for all.
    measured = f"{len(BUDGETS) * min(theirs) / ours:.1f}x, {min(leads):+} to {max(leads):+}"
    record(f"curve, {precoder}: speed, more rows broken", measured, "aim: 10x, and never fewer")
    assert min(leads) >= 0


@pytest.mark.parametrize("precoder", ["MMMSE", "MR"])
def test_coarse_restarts(record, published, precoder):
    case = *published(precoder), OBJECTIVE
    (coarse, coarse_s), (exact, exact_s) = (
        fastest(lambda attack=attack: attack(*case), rounds=3)
        for attack in (attacks.Auto(eps=EPS), attacks.Auto(eps=EPS, coarse_restarts=False))
    )
    measured = f"{exact_s / coarse_s:.2f}x, {coarse.broken.sum()} to {exact.broken.sum()}"
    record(
        f"auto, {precoder}, 16 bits against 32: speed, broken", measured, "aim: faster, as strong"
    )
