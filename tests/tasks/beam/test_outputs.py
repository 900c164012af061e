"""What is said of a beam network depends on its choices, and not on the form of its outputs."""

import numpy as np
import pytest
import torch
from torch import nn

from advmimo import Joint, attacks
from advmimo.attacks.testbed import Findings
from advmimo.experiments import TrainingRun, evaluate, train_model
from advmimo.objectives import ChoiceCost, SquaredError
from advmimo.report import print_evaluation, write_report
from advmimo.results.layouts import results_table
from advmimo.tasks import beam
from advmimo.tasks.beam.measures import GAIN_RATIO
from advmimo.tasks.protocol import Sampling
from tests.report.support import typed
from tests.support import Headed, linear, mlp

PGD = attacks.PGD(eps=0.05, steps=10)


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    """Four antennas see a plane wave, and each of eight beams covers some of its angles."""
    angle = np.linspace(-1, 1, 600)[:, None]
    gains = np.exp(-(((angle - np.linspace(-1, 1, 8)) / 0.2) ** 2))
    path = tmp_path_factory.mktemp("arrays") / "users.npz"
    pilots = 0.1 * np.exp(0.8j * np.pi * angle * np.arange(4))
    np.savez(path, inputs=pilots, targets=gains / gains.max(1, keepdims=True))
    return beam.BeamTask(data=[str(path)], antennas_y=2, antennas_z=2)


def fitted(task, loss):
    torch.manual_seed(0)
    network = mlp(8, 48, 8, activation=nn.ReLU)
    optimiser = torch.optim.Adam(network.parameters(), 2e-2)
    x, targets = task.users.inputs[task.users.train], task.users.train_targets[:, 0]
    for _ in range(200):
        optimiser.zero_grad()
        loss(network(x), targets).backward()
        optimiser.step()
    return network


@pytest.fixture(scope="module")
def classifier(task):
    return fitted(task, lambda logits, gains: nn.functional.cross_entropy(logits, gains.argmax(1)))


@pytest.fixture(scope="module")
def regression(task):
    return fitted(task, nn.functional.mse_loss)


def attacked(task, network, head=lambda outputs: outputs):
    return evaluate(task, Joint([Headed(network, head)]), [("pgd", PGD)])


@pytest.mark.parametrize(
    "head",
    [
        lambda logits: 0.01 * logits,
        lambda logits: 10 * logits - 3,
        lambda logits: logits.softmax(-1),
        lambda logits: 7 * (100 * logits).softmax(-1),
        lambda logits: logits.log_softmax(-1),
    ],
)
def test_logits_lose_the_same_gain_in_any_form_and_have_no_mse(task, classifier, head):
    plain, row = attacked(task, classifier).rows[0], attacked(task, classifier, head).rows[0]
    assert row["gain_ratio"] == pytest.approx(plain["gain_ratio"], abs=0.01)
    assert row["mse"] is row["clean_mse"] is plain["mse"] is None


def test_logits_lose_as_much_as_at_the_best_of_any_fixed_scale(task, classifier):
    test_set = task.test_set(Joint([classifier]), Sampling())
    found = attacked(task, classifier).rows[0]["gain_ratio"]
    for scale in (0.001, 0.01, 0.1, 1, 10):
        model = Joint([nn.Sequential(classifier, linear(scale * torch.eye(8)))])
        candidates = [PGD(model, test_set.x, aim.objective).x_adv for aim in test_set.aims(model)]
        assert (
            found
            < test_set.measure(Findings.of(candidates, test_set.threat))[0][GAIN_RATIO].value + 0.01
        )


@pytest.mark.parametrize("scale", [0.01, 10])
def test_estimates_of_gains_lose_the_same_at_any_scale(task, regression, scale):
    plain = attacked(task, regression).rows[0]
    row = attacked(task, regression, lambda gains: scale * gains).rows[0]
    assert row["gain_ratio"] == pytest.approx(plain["gain_ratio"], abs=0.01)
    assert row["mse"] is None
    assert plain["mse"] > plain["clean_mse"] > 0


def test_a_network_that_was_trained_here_meets_the_two_objectives_as_it_is(task):
    model = train_model(task, TrainingRun(recipe={"steps": 60, "batch_size": 64})).model
    test_set = task.test_set(model, Sampling(1))
    assert [(aim.model, type(aim.objective)) for aim in test_set.search_aims(model)] == [
        (model, SquaredError),
        (model, ChoiceCost),
    ]


def test_tables_of_logits_have_no_mse_column(task, classifier, capsys):
    evaluation = attacked(task, classifier)
    print_evaluation(evaluation)
    screen = capsys.readouterr().out
    assert "× 1000" not in screen
    assert "no MSE" in screen
    assert not any("MSE" in header for header in results_table(typed(evaluation.as_json())).headers)


@pytest.mark.slow
def test_a_report_of_logits_draws_no_mse(task, classifier, tmp_path):
    write_report(attacked(task, classifier).as_json(), tmp_path / "report")
    drawn = {path.stem for path in tmp_path.glob("report/figures/*.png")}
    assert drawn == {"gain_ratio", "power_lost_db"}
