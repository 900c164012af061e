"""The linear bound's kernel, and the search that splits the input."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import nn

from advmimo import attacks, certify
from advmimo.tasks.power import INPUT_UNIT_M
from advmimo.tasks.power.threats import Offset
from advmimo.threats import Threat
from peers import OBJECTIVE
from tests import acas_xu
from tests.outside import reference_data
from timing import fastest, timed

USERS = 20


def relu_network():
    torch.manual_seed(0)
    widths = (2 * USERS, 512, 256, 128, 128, 5)
    layers = [each for pair in pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1], nn.Linear(5, 6)).requires_grad_(False)


@pytest.mark.parametrize(
    ("kind", "eps"), [("ELU", 5 / INPUT_UNIT_M), ("ReLU", 0.01), ("ReLU", 0.2)]
)
def test_linear_bound(record, published, kind, eps):
    (network, *_), x = published("MR")
    network = network if kind == "ELU" else relu_network()
    bound = partial(certify.upper_bound, eps=eps, time_limit_s=0)
    (own, bound_s), (found, pgd_s) = fastest(
        partial(bound, network, x, OBJECTIVE),
        partial(attacks.pgd, network, x, OBJECTIVE, eps=eps),
        rounds=3,
    )
    assert (found.value <= own).all()
    twins = bound(network, x[:16], OBJECTIVE, backend="torch")
    clean = OBJECTIVE(network(x[:16]))
    rise = (own[:16] - clean).mean() / (twins - clean).mean()
    record(
        f"linear bound, {kind}, eps {eps:.3f}: time over PGD-40's, rise over torch's",
        f"{bound_s / pgd_s:.1f}x, {rise:.3f}x",
        "aim: 12x, 1x",
    )


@pytest.mark.parametrize(
    ("name", "threat"),
    [
        ("one offset of 29 m", Offset(spoofed=(True,) * USERS, eps=29 / INPUT_UNIT_M)),
        (
            "one user who lies by 60 m",
            Threat(eps=60 / INPUT_UNIT_M, free=torch.arange(2 * USERS) % USERS == 0),
        ),
    ],
)
def test_few_numbers(record, published, name, threat):
    (network, *_), x = published("MR")
    found, seconds = timed(lambda: certify.verify(network, x[:100], OBJECTIVE, threat=threat))
    assert (found.value <= found.bound).all()
    measured = f"{found.broken.sum()}%, {found.undecided.sum()}%, {seconds:.0f} s"
    record(f"MR, cell 1, {name}: broken, undecided, time", measured, "aim: 2% undecided")


def test_acas_xu(record):
    folder = reference_data("networks/acasxu")
    instances, times = acas_xu.verdicts(folder), []
    for network, number, verdict in instances:
        found, seconds = timed(partial(acas_xu.decide, folder, network, number, time_limit_s=10))
        assert found in (verdict, "undecided")
        if found == verdict and seconds <= 10:
            times.append(seconds)
    measured = f"{len(times)} of {len(instances)}, {max(times):.1f} s"
    record("ACAS Xu: decided within 10 s, the slowest", measured, "aim: 102")
