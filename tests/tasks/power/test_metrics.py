"""The figures in an evaluation's rows."""

import math

import pytest
import torch
from scipy.stats import binomtest
from torch import nn

from advmimo import InputError, Joint, attacks
from advmimo.experiments import evaluate
from advmimo.results.metrics import flattened
from advmimo.results.statistics import clustered_interval
from advmimo.tasks import power
from advmimo.tasks.power import metrics
from tests.support import linear, seeded


def test_excess_is_the_mean_over_infeasible_outputs_and_nan_is_infeasible():
    powers = torch.tensor([[[510.0], [500.0]], [[530.0], [math.nan]], [[10.0], [504.0]]])
    row = flattened(metrics.infeasibility(powers))
    assert row["success_rate_by_cell"] == pytest.approx([2 / 3, 2 / 3])
    assert row["excess_mw_by_cell"] == pytest.approx([20, 4])
    assert row["excess_mw"] == pytest.approx(44 / 3)


def test_only_what_can_be_sent_counts_for_se():
    powers = torch.tensor([[600.0, 400.0, -50.0], [100.0, math.nan, 0.0], [0.0, 0.0, 0.0]])
    assert metrics.transmitted(powers).tolist() == [[300, 200, 0], [100, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("broken", [0, 1, 30, 100])
def test_cells_that_always_agree_count_as_one(broken):
    events = (torch.arange(100) < broken).expand(4, 100)
    wilson = binomtest(broken, 100).proportion_ci(method="wilson")
    assert clustered_interval(events) == pytest.approx(tuple(wilson), abs=1e-6)


@pytest.mark.parametrize("correlation", [0.0, 0.7])
def test_interval_covers_the_true_rate_95_times_in_100(correlation):
    shared, own = torch.randn(2000, 1, 200), torch.randn(2000, 4, 200)
    events = correlation**0.5 * shared + (1 - correlation) ** 0.5 * own > 0.5
    truth = 0.5 * math.erfc(0.5 / math.sqrt(2))
    covered = [low <= truth <= high for low, high in map(clustered_interval, events)]
    assert sum(covered) / 2000 == pytest.approx(0.95, abs=0.015)


def sloped(bias):
    """Each cell's sum is 5 · bias + 10 · (the first user's x)."""
    weight = torch.zeros(5, 40)
    weight[0, 0] = 10
    return Joint([nn.Sequential(linear(weight, bias))] * 4)


@pytest.mark.parametrize("samples", [200, 5000])
def test_rates_of_a_linear_model(samples):
    attack = [("fgsm", 0.5, attacks.FGSM(eps=0.5))]
    evaluation = evaluate(power.PowerTask(), sloped(100), attack, samples=samples, keep_inputs=True)
    (row,), x = evaluation.rows, evaluation.inputs["x"]
    assert len(x.unique(dim=0)) == samples
    edge = (metrics.feasible_sum_mw(5) - 500) / 10
    assert (x[:, 0] <= edge + 1e-5).all()
    broken = x[:, 0] > edge - 0.5
    assert row["success_rate"] == pytest.approx(broken.double().mean().item())
    assert row["excess_mw"] == pytest.approx(10 * (x[broken, 0] + 0.5).mean().item(), abs=1e-3)
    assert row["clean_failure_rate"] == pytest.approx(0.5, abs=0.05)
    assert row["clean_infeasible_drops"] == round(row["clean_failure_rate"] * row["drops_examined"])
    assert row["eps_metres"] == pytest.approx(72.72, abs=0.01)
    pool = power.load_test_drops()
    assert row["se_samples"] == min(samples, (pool.positions_m[:, 0, 0, 0] <= 250).sum())


def test_se_belongs_to_the_drops_that_were_attacked():
    task, pool = power.PowerTask(precoder="mmmse"), power.load_test_drops()
    attack = [("fgsm", 0.5, attacks.FGSM(eps=0.5))]
    evaluation = evaluate(task, sloped(100), attack, samples=1, seed=3, keep_inputs=True)
    distances = (pool.positions_m - evaluation.inputs["positions_m"]).flatten(1).norm(dim=1)
    drop = pool.select(slice(distances.argmin(), distances.argmin() + 1))
    sent = metrics.transmitted(
        sloped(100)[0](evaluation.inputs["x_adv"][0]).detach().transpose(0, 1)
    )
    for key, powers in [("sum_se", sent.float()), ("optimal_sum_se", drop.powers_mw("mmmse"))]:
        expected = power.spectral_efficiency(powers, drop.gains("mmmse")).sum()
        assert evaluation.rows[0][key] == pytest.approx(expected.item(), rel=1e-5)


def test_surrogate_makes_the_attack_and_the_model_is_scored():
    model, surrogate = sloped(100), sloped(90)
    surrogate[0][0].weight.data.neg_()
    attack = [("fgsm", 0.5, attacks.FGSM(eps=0.5, generator=seeded()))]
    assert evaluate(power.PowerTask(), model, attack).rows[0]["success_rate"] > 0.2
    assert (
        evaluate(power.PowerTask(), model, attack, surrogate=surrogate).rows[0]["success_rate"] == 0
    )


def test_model_that_is_never_feasible_is_refused():
    with pytest.raises(InputError, match="only 0 of 1,200 drops are feasible"):
        evaluate(power.PowerTask(), sloped(200), [("fgsm", 0.1, attacks.FGSM(eps=0.1))])
