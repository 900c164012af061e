"""A light attack from each of many places, for a map of where an attacker does the most harm."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Protocol, Self

import torch
from torch import Tensor, nn

from advmimo.attacks.gradient_sign import PGD
from advmimo.attacks.testbed import Aim, Rehearsal, Testbed
from advmimo.results.rows import Row, rounded
from advmimo.runtime.seeding import stream
from advmimo.tasks.beam.maps import Survey
from advmimo.tasks.beam.transmitter import Transmitter
from advmimo.tasks.beam.users import Users
from advmimo.tasks.protocol import Sampling
from advmimo.threats.threat import Threat

PLACES, USERS, STEPS = 80, 48, 10
_SCORING_DRAWS = 4


class Attacked(Protocol):
    """Test users, and a transmitter that can be moved."""

    x: Tensor
    threat: Threat
    transmitter: Transmitter

    def at(self, transmitter: Transmitter) -> Self: ...
    def search_aims(self, model: nn.Module) -> Sequence[Aim]: ...
    def rehearsal(self, model: nn.Module) -> Rehearsal | None: ...
    def rates(self, sent: Tensor, draws: int, /) -> Tensor: ...


def of_places(
    few: Attacked,
    users: Users,
    known: nn.Module,
    eps: float,
    how: Sampling,
    clean_rate: float,
    genie_rate: float,
) -> Row:
    """Each place meets the same test users and random draws, so only the place differs.

    Args:
        few: A test set of a few users, with the attacker at the run's own place.
        users: Their served places are those that the attacker may take.
        known: The model that the attacker knows.
        eps: The root of its power over a user's pilot.
        how: For the seed and the progress.
        clean_rate: Those users' mean with no attack, in bit/s/Hz.
        genie_rate: The same with the best beams.
    """
    served_m = users.scenario.rays.user_positions_m[users.served, :2]
    rows = spread_out(served_m, served_m.new_tensor(few.transmitter.position_m), PLACES)
    # The last aim is the lost rate. The first, the MSE, would double the time for little.
    aims, rehearsal = few.search_aims(known)[-1:], few.rehearsal(known)
    places, shares = [], []
    for done, row in enumerate(rows):
        how.progress("The attacker's places", done, len(rows))
        there = few.at(Transmitter.at_row(users, row))
        fitted_on = rehearsal and rehearsal._replace(threat=there.threat, aims=rehearsal.aims[-1:])
        testbed = Testbed(there.x, there.threat, aims, rehearsal=fitted_on)
        attack = PGD(eps=eps, norm="l2", steps=STEPS, generator=stream(how.seed, "survey"))
        (sent,) = attack.evaluate(testbed, eps, "").variables
        places.append(list(there.transmitter.position_m))
        shares.append(there.rates(sent, _SCORING_DRAWS).mean() / genie_rate)
    how.progress("The attacker's places", len(rows), len(rows))
    found = Survey(
        places_m=places,
        rate_ratio=rounded(torch.stack(shares)),
        clean_rate_ratio=round(clean_rate / genie_rate, 3),
        users=len(few.x),
        steps=STEPS,
    )
    return {"survey": asdict(found)}


def spread_out(places: Tensor, first: Tensor, count: int) -> list[int]:
    """Up to `count` rows of `places` `[n, 2]`: that nearest to `first`, then each the furthest
    from those before it."""
    rows = [int((places - first).norm(dim=1).argmin())]
    distances = (places - places[rows[0]]).norm(dim=1)
    while len(rows) < count and distances.max() > 0:
        rows.append(int(distances.argmax()))
        distances = distances.minimum((places - places[rows[-1]]).norm(dim=1))
    return rows
