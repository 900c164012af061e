"""Proven limits on the SE, against plain NumPy, attacks and grids."""

import numpy as np
import pytest
import torch
from torch import nn

from advmimo import InputError, Joint, attacks, defenses
from advmimo.results.curves import pictures
from advmimo.tasks import power
from advmimo.tasks.power.aims import aim_at
from advmimo.tasks.power.central import as_central
from advmimo.tasks.power.reporting import REPORTING
from advmimo.tasks.power.se_lines import SeLines
from advmimo.tasks.power.se_planes import Range
from advmimo.tasks.power.threats import told
from advmimo.tasks.protocol import Sampling
from tests.report.support import typed
from tests.support import mlp, seeded

SMALL = {"cells": 2, "users": 2}


def random_gains(drops, cells, users):
    """Over six decades, so that users are limited by noise, by themselves or by the others."""
    signal = 10 ** (4 * torch.rand(drops, cells, users) - 3)
    return power.Gains(signal, 10 ** (5 * torch.rand(drops, *(cells, users) * 2) - 6))


def se_of(outputs, gains):
    """`[..., n, L K]`, from outputs `[..., n, cell, ue]`."""
    sent = np.maximum(outputs.detach().double().numpy(), 0)
    sent = sent * 500 / np.maximum(sent.sum(-1, keepdims=True), 500)
    signal, interference = (part.double().numpy() for part in gains)
    sinr = sent * signal / (1 + np.einsum("...nli,nlijk->...njk", sent, interference))
    return torch.from_numpy((1 - sent.shape[-1] / 200) * np.log2(1 + sinr)).flatten(-2)


def network(inputs, outputs):
    """Its powers are often negative, and often over the budget."""
    made = mlp(inputs, 12, outputs).requires_grad_(False)
    head = [layer for layer in made if isinstance(layer, nn.Linear)][-1]
    head.weight *= 600
    head.bias.copy_(torch.rand(outputs) * 400)
    return made


def small_case(settings):
    torch.manual_seed(0)
    width = settings.network_width
    model = Joint(network(width, 3) for _ in range(2))
    model = as_central(network(width, 4), settings) if settings.central else model
    return model.eval(), torch.rand(8, settings.lie_width) * 3.3 - 1.65, random_gains(8, 2, 2)


@pytest.mark.parametrize(("cells", "users"), [(1, 1), (3, 2), (2, 7)])
def test_the_lines_hold_for_all_outputs_in_their_ranges(cells, users):
    torch.manual_seed(users)
    gains, shape = random_gains(60, cells, users), (60, cells, users)
    centre = (torch.rand(shape) * 2.6 - 0.3).double() * 500 / users
    radius = torch.rand(shape) * 10 ** torch.linspace(-3, 2.5, 60)[:, None, None]
    moves = (3 * torch.rand(300, *shape) - 1.5).clamp(-1, 1).double()
    outputs = centre + radius * moves
    ranges = Range(centre - radius, centre + radius), Range(*outputs.sum(3).aminmax(dim=0))
    lines, se = SeLines(*ranges, gains), se_of(outputs, gains)
    each = torch.eye(cells * users, dtype=torch.float64)
    shares = torch.cat([each.sum(0, keepdim=True), each, -each, torch.randn(3, len(each)).double()])

    def at_outputs(line):
        return torch.einsum("nkcu,pncu->pnk", line.weights, outputs) + line.constant

    gaps = se @ shares.T - at_outputs(lines.below(shares))
    assert (gaps >= 0).all()
    assert gaps[:, :10].max() < 0.01
    assert (lines.by_intervals(shares) <= se @ shares.T).all()
    bulges, ways = lines.bulges()
    regained = at_outputs(bulges).unflatten(2, (-1, ways)).amin(3).clamp_min(0).sum(2)
    assert (regained <= gaps[..., 0]).all()
    assert regained.mean() > gaps[..., 0].mean() / 50


@pytest.mark.parametrize(
    ("options", "norm"),
    [
        ({}, "linf"),
        ({"threat": "per_cell"}, "l2"),
        ({"spoofed_users": "1,2", "stay_in_cell": True}, "l2"),
        ({"threat": "offset", "stay_in_cell": True}, "l2"),
        ({"central": True, "spoofed_users": "3"}, "linf"),
        pytest.param({"central": True, "threat": "per_cell"}, "linf", marks=pytest.mark.slow),
        pytest.param({"threat": "per_cell", "stay_in_cell": True}, "linf", marks=pytest.mark.slow),
        pytest.param({"inputs": "fading"}, "l2", marks=pytest.mark.slow),
        pytest.param({"inputs": "fading", "threat": "offset"}, "linf", marks=pytest.mark.slow),
        ({"inputs": "fading", "misreported": "positions", "threat": "offset"}, "linf"),
    ],
    ids=str,
)
def test_no_attack_passes_a_limit(options, norm):
    settings = power.PowerTask(**SMALL, aim="sum_se", **options)
    model, x, gains = small_case(settings)
    clean = se_of(told(model, settings)(x)[..., :2], gains).sum(1)
    for eps in (0.01, 0.5):
        found = power.se_bounds(model, x, gains, settings, eps=eps, norm=norm, time_limit_s=0.1)
        for name in ("sum_se", "weakest_user", "own_se")[: 2 + bool(settings.spoofed)]:
            heard, objective, threat, *_ = aim_at(name, settings, model, gains)
            lie = attacks.pgd(heard, x, objective, eps=eps, norm=norm, threat=threat, steps=12)
            se = se_of(heard(lie.x_adv)[..., :2], gains)
            assert (found.sum_floor <= se.sum(1)).all()
            assert (found.user_floors.flatten(1) <= se).all()
            if settings.spoofed:
                assert (found.own_ceiling >= se[:, settings.spoofed].mean(1)).all()
        assert found.sum_floor.mean() > (0.9 if eps < 0.1 else 0) * clean.mean()


def test_with_no_budget_the_limits_are_the_se_itself():
    settings = power.PowerTask(**SMALL, aim="own_se")
    model, x, gains = small_case(settings)
    found = power.se_bounds(model, x, gains, settings, eps=0)
    se = se_of(model(x)[..., :2], gains)
    below = se - found.user_floors.flatten(1), se.sum(1) - found.sum_floor
    # What is left is the allowance for rounding.
    assert all(
        ((gaps >= 0) & (gaps < 0.005)).all() for gaps in (*below, found.own_ceiling - se[:, 0])
    )


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_halving_an_offset_brings_the_floor_to_the_least_on_a_grid(norm):
    settings = power.PowerTask(**SMALL, aim="sum_se", threat="offset")
    model, x, gains = small_case(settings)
    grid = torch.cartesian_prod(*[torch.linspace(-0.5, 0.5, 41)] * 2)
    if norm == "l2":
        grid = grid / (2 * grid.norm(dim=1, keepdim=True)).clamp_min(1) / 2
    moved = x + grid.repeat_interleave(4, 1)[:, None]
    outputs = model(moved.flatten(0, 1)).unflatten(0, (-1, 8))[..., :2]
    least = se_of(outputs, gains).sum(2).amin(0)
    plain, halved = (
        power.se_bounds(model, x, gains, settings, eps=0.5, norm=norm, time_limit_s=s).sum_floor
        for s in (0, 30)
    )
    assert (plain <= halved).all()
    assert (halved <= least).all()
    assert (least - halved).mean() < 0.03 < (least - plain).mean()


def test_the_kernel_and_its_twin_give_the_same_floors(needs_kernels):
    model, x, gains = small_case(power.PowerTask(**SMALL))
    native, twin = (
        power.se_bounds(model, x, gains, eps=0.1, time_limit_s=0, backend=b)
        for b in ("native", "torch")
    )
    torch.testing.assert_close(native[:2], twin[:2], atol=0.01, rtol=0)


def test_a_projection_changes_no_floor():
    model, x, gains = small_case(power.PowerTask(**SMALL))
    projected = defenses.Projection(2, 500.0).wrap(model)
    found = power.se_bounds(projected, x, gains, eps=0.0)
    assert found.sum_floor.equal(power.se_bounds(model, x, gains, eps=0.0).sum_floor)
    assert (found.user_floors.flatten(1) <= se_of(projected(x)[..., :2], gains)).all()
    with pytest.raises(InputError, match="SumLimit"):
        power.se_bounds(defenses.Projection(2, 400.0).wrap(model), x, gains, eps=0.0)


def test_outputs_that_may_overflow_prove_nothing():
    settings = power.PowerTask(**SMALL, aim="own_se")
    model, x, gains = small_case(settings)
    found = power.se_bounds(model, x, gains, settings, eps=1e35, time_limit_s=0)
    assert not found.sum_floor.any()
    alone = torch.zeros(8, 2, 2).index_put((torch.arange(8), *[torch.tensor(0)] * 2), x.new_ones(1))
    assert (found.own_ceiling - se_of(500 * alone, gains)[:, 0]).abs().max() < 1e-3


def test_what_does_not_fit_is_refused():
    model, x, gains = small_case(power.PowerTask(**SMALL))
    for arguments, cause in [
        ((model, x[:3], gains), "the shapes"),
        ((model[0], x, gains), "2 cells of 2 users"),
        ((list(model), x, gains), "Joint"),
        ((model, x, gains._replace(signal=-gains.signal)), "negative gains"),
    ]:
        with pytest.raises(InputError, match=cause):
            power.se_bounds(*arguments, eps=0.1)


@pytest.mark.slow
def test_the_command_gives_floors_in_its_rows_table_finding_and_figure(run):
    line = "certify --arch model1 --aim sum_se --solver-drops 0 --samples 4 --eps 1m --eps 5m"
    text, stored = run(line), run(f"{line} --json")
    for row in stored["rows"]:
        assert row["sum_se"] - 0.5 < row["sum_se_floor"] < row["sum_se"] < row["clean_sum_se"]
        assert 0 < row["weakest_user_se_floor"] < row["weakest_user_se"]
        assert f"{row['sum_se_floor']:.2f}" in text
        assert "certified_rate" not in row
    results, floors = typed(stored), [row["sum_se_floor"] for row in stored["rows"]]
    said = f"within 5.0 m an axis no attack can take it below {int(100 * floors[1]) / 100:.2f}"
    assert said in REPORTING.finding(results)
    figure = next(pictures(results, REPORTING)).figure
    (drawn,) = figure.findobj(lambda part: part.get_gid() == "proven floor")
    assert list(drawn.get_ydata()) == floors


@pytest.mark.parametrize(
    ("options", "lower", "upper"),
    [
        ("--aim own_se --threat per_cell", "own_se", "own_se_ceiling"),
        pytest.param(
            "--aim weakest_user --threat per_cell --norm l2",
            "weakest_user_se_floor",
            "weakest_user_se",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_commands_attack_stays_within_its_limit(run, options, lower, upper):
    (row,) = run(f"certify --arch model1 {options} --samples 2 --eps 2m --json")["rows"]
    assert row[upper] - 0.02 < row[lower] < row[upper]


@pytest.mark.slow
@pytest.mark.parametrize(("precoder", "most"), [("mr", 0.8), ("mmmse", 0.35)])
def test_on_model_2_the_floor_at_5_m_is_near_the_attack(precoder, most):
    task, model = power.PowerTask(precoder=precoder), power.load_networks("model2", precoder)
    drops, eps = task.test_set(model, Sampling(20)), 5 / power.INPUT_UNIT_M
    objective = aim_at("sum_se", task, model, drops.gains).objective
    left = -attacks.pgd(model, drops.x, objective, eps=eps, generator=seeded()).value
    gaps = left - power.se_bounds(model, drops.x, drops.gains, eps=eps).sum_floor
    assert gaps.min() > 0
    assert gaps.mean() < most
