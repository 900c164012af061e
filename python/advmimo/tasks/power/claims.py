"""What the first paper's text says, and how each saying is tested."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

from advmimo.results.claims import (
    FAILS,
    HOLDS,
    UNDECIDED,
    Claim,
    Finding,
    NotRunError,
    Reading,
    in_each_case,
    interval_text,
    points,
)
from advmimo.results.metrics import CERTIFIED, SAMPLES
from advmimo.results.rows import Row
from advmimo.results.runs import CERTIFY, Run, matching
from advmimo.results.schema import ATTACK_NAMES
from advmimo.results.statistics import Estimate
from advmimo.results.stored import Results
from advmimo.tasks.power.measures import BROKEN, EPS_METRES, NAMES
from advmimo.tasks.power.settings import INPUT_UNIT_M

# The budgets of each panel of Fig. 1.
PANELS = {
    ("model1", "mr"): (0.3, 0.4),
    ("model2", "mr"): (0.1, 0.2),
    ("model1", "mmmse"): (0.2, 0.3),
    ("model2", "mmmse"): (0.1, 0.2),
}
# Percent of outputs made infeasible, as the text gives them.
WHITE_BOX = {
    ("model1", "mr", 0.3): {"pgd": 46, "random_sign": 2},
    ("model1", "mr", 0.4): {"pgd": 67, "random_sign": 5},
    ("model2", "mr", 0.1): {"pgd": 47, "random_sign": 4},
    ("model2", "mr", 0.2): {"pgd": 85, "random_sign": 9},
    ("model1", "mmmse", 0.2): {"pgd": 63, "random_sign": 7},
    ("model1", "mmmse", 0.3): {"pgd": 85},
    ("model2", "mmmse", 0.2): {"pgd": 90, "random_sign": 8},
}
BLACK_BOX = {
    ("model2", "mr", 0.2): {"fgsm": 25, "mi_fgsm": 25, "pgd": 25, "random_sign": 9},
    ("model2", "mr", 0.3): {"pgd": 44},
    ("model2", "mr", 0.4): {"mi_fgsm": 59, "random_sign": 22},
    ("model2", "mmmse", 0.2): {"pgd": 9, "random_sign": 9},
    ("model2", "mmmse", 0.3): {"pgd": 11, "random_sign": 11},
    ("model2", "mmmse", 0.4): {"pgd": 13, "random_sign": 14},
}
TRANSFER_BUDGETS = (0.2, 0.3, 0.4)
RULES = (
    "Intervals are 95%, over test drops. A percentage holds if it is within ours, once that is "
    "widened for the paper's own 500 drops and its rounding; the abstract's holds if ours "
    "reaches it. A comparison holds if its interval "
    "is on the claimed side in every case, and does not if it is wholly on the other in any. "
    "The networks are advmimo's own, trained on simulated drops, so a percentage that differs "
    "says that it depends on the training, and not that the paper measured wrongly."
)
_TRUE_20_CM = 0.2 / INPUT_UNIT_M
_PRECODERS = ("mr", "mmmse")


def claims(results: Results) -> Iterator[Claim]:
    runs = results.runs
    white = [run for run in matching(runs, surrogate=None) if not run.is_certificate]
    black = matching(runs, surrogate="model1")
    yield Claim("IV-A", "eps = 0.2 moves a user 28 cm", "28.2 cm", partial(_distance, white))
    for precoder in _PRECODERS:
        share = WHITE_BOX["model2", precoder, 0.2]["pgd"]
        text = f"Moving users 28 cm breaks most outputs of Model 2, {NAMES[precoder]}"
        yield Claim("IV-A", text, f"{share}%", partial(_at_28_cm, runs, precoder, share))
    yield Claim(
        "Abstract",
        "In some setting of Fig. 1, white-box attacks reach",
        "86%",
        partial(_highest, white),
    )
    yield from _comparisons(white, black)
    for place, kind, figures, own in (
        ("Fig. 1", "", WHITE_BOX, white),
        ("Fig. 2", "Black box, ", BLACK_BOX, black),
    ):
        for (arch, precoder, eps), shares in figures.items():
            for attack, share in shares.items():
                where = {"arch": arch, "precoder": precoder, "eps": eps, "attack": attack}
                text = f"{kind}{NAMES[arch]}, {NAMES[precoder]}: {ATTACK_NAMES[attack]} at {eps}"
                test = partial(_same_share, own, where, share)
                yield Claim(place, text, f"{share}%", test, is_one_of_many=True)


def _comparisons(white: Sequence[Run], black: Sequence[Run]) -> Iterator[Claim]:
    settings = [
        {"arch": arch, "precoder": precoder, "eps": eps}
        for (arch, precoder), budgets in PANELS.items()
        for eps in budgets
    ]

    def lead(runs: Sequence[Run], cases: Sequence[tuple[Row, Row]]) -> "partial[Finding]":
        return partial(in_each_case, runs, _difference, cases, points)

    def between(
        key: str, higher: object, lower: object, cases: Sequence[Row]
    ) -> list[tuple[Row, Row]]:
        return [(case | {key: higher}, case | {key: lower}) for case in cases]

    def no_lead(precoder: str, other: str, budgets: Sequence[float]) -> "partial[Finding]":
        """A lead of under a point would vanish in the paper's rounding."""
        cases = between("attack", "pgd", other, [{"precoder": precoder, "eps": e} for e in budgets])
        return partial(in_each_case, black, _difference, cases, points, 0.01, below=True)

    for higher, lower in (("pgd", "mi_fgsm"), ("mi_fgsm", "fgsm")):
        stronger, weaker = ATTACK_NAMES[higher], ATTACK_NAMES[lower]
        text = f"{stronger} breaks more than {weaker}, in each setting of Fig. 1"
        yield Claim(
            "IV-A, V", text, "always", lead(white, between("attack", higher, lower, settings))
        )
    rising = [
        pair
        for (arch, precoder), budgets in PANELS.items()
        for low, high in pairwise(budgets)
        for pair in between(
            "eps", high, low, [{"arch": arch, "precoder": precoder, "attack": "pgd"}]
        )
    ]
    yield Claim("IV-A", "A larger eps breaks more (PGD)", "always", lead(white, rising))
    iterative = [
        {"precoder": precoder, "attack": attack, "eps": 0.2}
        for precoder in _PRECODERS
        for attack in ("mi_fgsm", "pgd")
    ]
    yield Claim(
        "IV-A",
        "Model 2 is more vulnerable than Model 1 to MI-FGSM and PGD (at 0.2)",
        "always",
        lead(white, between("arch", "model2", "model1", iterative)),
    )
    transfers = [{"attack": "pgd", "eps": eps} for eps in TRANSFER_BUDGETS]
    yield Claim(
        "IV-B, V",
        "Attacks transfer better under MR than under M-MMSE (PGD)",
        "16 and 33 points",
        lead(black, between("precoder", "mr", "mmmse", transfers)),
    )
    yield Claim(
        "IV-B",
        "Under M-MMSE a transferred PGD leads random signs by under a point",
        "−1 to 0 points",
        no_lead("mmmse", "random_sign", TRANSFER_BUDGETS),
    )
    yield Claim(
        "IV-B",
        "Under MR at 0.2 a transferred PGD leads FGSM by under a point",
        "0 points",
        no_lead("mr", "fgsm", [0.2]),
    )


def _difference(read: Reading, case: tuple[Row, Row]) -> float:
    return read(BROKEN, **case[0]) - read(BROKEN, **case[1])


def _agrees(found: Estimate, percent: float) -> bool:
    reach = found.high - found.value if percent > 100 * found.value else found.value - found.low
    return abs(percent / 100 - found.value) <= math.sqrt(2) * reach + 0.005


def _same_share(runs: Sequence[Run], where: Row, percent: float) -> Finding:
    found = Reading(runs).runs(**where)[0].estimate(BROKEN)
    return Finding(
        interval_text(found, "%", 100), HOLDS if _agrees(found, percent) else FAILS, found
    )


def _highest(white: Sequence[Run]) -> Finding:
    read = Reading(white)
    found = max(
        read.runs(arch=arch, precoder=precoder, eps=eps, attack="pgd")[0].estimate(BROKEN)
        for (arch, precoder), budgets in PANELS.items()
        for eps in budgets
    )
    reached = found.value >= 0.86 or _agrees(found, 86)
    return Finding(interval_text(found, "%", 100), HOLDS if reached else FAILS, found)


def _distance(white: Sequence[Run]) -> Finding:
    axis_m = Reading(white).runs(eps=0.2)[0][EPS_METRES]
    metres = math.sqrt(2) * axis_m
    verdict = HOLDS if math.isclose(metres, 0.282, rel_tol=0.01) else FAILS
    text = f"{metres:.1f} m ({axis_m:.1f} m an axis), since the inputs are z-scored"
    return Finding(text, verdict, Estimate(metres, metres, metres))


def _at_28_cm(runs: Sequence[Run], precoder: str, percent: float) -> Finding:
    """An attack can only confirm the claim, and a certificate can only refute it."""
    bounded = matching(runs, attack=CERTIFY, arch="model2", precoder=precoder)
    run = next((each for each in bounded if math.isclose(each.eps, _TRUE_20_CM)), None)
    if run is None:
        raise NotRunError
    found, at_most = run.estimate(BROKEN), 1 - run[CERTIFIED]
    refuted = 1 - run.estimate(CERTIFIED).low < percent / 100
    confirmed = found.value >= percent / 100 or _agrees(found, percent)
    # A ceiling is rounded up.
    ceiling = math.ceil(round(10_000 * at_most, 6)) / 100
    proof = f"proven to be at most {ceiling:g}% on these {run[SAMPLES]} drops"
    text = f"{interval_text(found, '%', 100)}; {proof}"
    return Finding(text, FAILS if refuted else HOLDS if confirmed else UNDECIDED, found)
