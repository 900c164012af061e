"""What the first paper's text says, and how each saying is tested."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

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
from advmimo.tasks.power.finding import ceiling_text
from advmimo.tasks.power.measures import BROKEN, EPS_METRES, NAMES
from advmimo.tasks.power.settings import INPUT_UNIT_M, PRECODERS

# The budgets of each panel of Fig. 1.
PANELS = {
    ("model1", "mr"): (0.3, 0.4),
    ("model2", "mr"): (0.1, 0.2),
    ("model1", "mmmse"): (0.2, 0.3),
    ("model2", "mmmse"): (0.1, 0.2),
}
WHITE_BOX_CASES = [(*panel, eps) for panel, budgets in PANELS.items() for eps in budgets]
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


def papers_runs(results: Results) -> list[Run]:
    """Without those of other attackers, which the study makes for its sequel."""
    return [
        run
        for run in results.runs
        if run.point.get("aim") in (None, "budget")
        and run.point.get("threat") in (None, "per_cell")
    ]


def certificate_at_28_cm(runs: Sequence[Run], precoder: str) -> Run | None:
    bounded = matching(runs, attack=CERTIFY, arch="model2", precoder=precoder)
    return next((each for each in bounded if math.isclose(each.eps, _TRUE_20_CM)), None)


def claims(results: Results) -> Iterator[Claim]:
    runs = papers_runs(results)
    white = [run for run in matching(runs, surrogate=None) if not run.is_certificate]
    black = matching(runs, surrogate="model1")
    yield Claim("IV-A", "eps = 0.2 moves a user 28 cm", "28.2 cm", partial(_distance, white))
    for precoder in PRECODERS:
        share = WHITE_BOX["model2", precoder, 0.2]["pgd"]
        text = f"Moving users 28 cm breaks most outputs of Model 2, {NAMES[precoder]}"
        yield Claim("IV-A", text, f"{share}%", partial(_at_28_cm, runs, precoder, share))
    text = "In some setting of Fig. 1, white-box attacks reach"
    yield Claim("Abstract", text, "86%", partial(_highest, white))
    yield from _comparisons(white, black)
    for place, kind, figures, own in (
        ("Fig. 1", "", WHITE_BOX, white),
        ("Fig. 2", "Black box, ", BLACK_BOX, black),
    ):
        for (arch, precoder, eps), shares in figures.items():
            for attack, share in shares.items():
                text = f"{kind}{NAMES[arch]}, {NAMES[precoder]}: {ATTACK_NAMES[attack]} at {eps}"
                test = partial(_same_share, own, _where(arch, precoder, eps, attack), share)
                yield Claim(place, text, f"{share}%", test, is_one_of_many=True)


def _comparisons(white: Sequence[Run], black: Sequence[Run]) -> Iterator[Claim]:
    """A case is two runs, of which the first is said to break more."""
    white_lead = partial(in_each_case, white, _difference, text=points)
    black_lead = partial(in_each_case, black, _difference, text=points)
    for high, low in (("pgd", "mi_fgsm"), ("mi_fgsm", "fgsm")):
        stronger, weaker = ATTACK_NAMES[high], ATTACK_NAMES[low]
        text = f"{stronger} breaks more than {weaker}, in each setting of Fig. 1"
        cases = [(_where(*case, high), _where(*case, low)) for case in WHITE_BOX_CASES]
        yield Claim("IV-A, V", text, "always", partial(white_lead, cases))

    cases = [(_where(*at, more), _where(*at, less)) for at, (less, more) in PANELS.items()]
    yield Claim("IV-A", "A larger eps breaks more (PGD)", "always", partial(white_lead, cases))

    text = "Model 2 is more vulnerable than Model 1 to MI-FGSM and PGD (at 0.2)"
    iterative = product(PRECODERS, [0.2], ["mi_fgsm", "pgd"])
    cases = [(_where("model2", *case), _where("model1", *case)) for case in iterative]
    yield Claim("IV-A", text, "always", partial(white_lead, cases))

    target = partial(_where, "model2")
    text = "Attacks transfer better under MR than under M-MMSE (PGD)"
    cases = [(target("mr", eps), target("mmmse", eps)) for eps in TRANSFER_BUDGETS]
    yield Claim("IV-B, V", text, "16 and 33 points", partial(black_lead, cases))

    # A lead of under a point would vanish in the paper's rounding.
    no_lead = partial(black_lead, limit=0.01, below=True)
    text = "Under M-MMSE a transferred PGD leads random signs by under a point"
    cases = [(target("mmmse", e), target("mmmse", e, "random_sign")) for e in TRANSFER_BUDGETS]
    yield Claim("IV-B", text, "−1 to 0 points", partial(no_lead, cases))

    text = "Under MR at 0.2 a transferred PGD leads FGSM by under a point"
    cases = [(target("mr", 0.2), target("mr", 0.2, "fgsm"))]
    yield Claim("IV-B", text, "0 points", partial(no_lead, cases))


def _where(arch: str, precoder: str, eps: float, attack: str = "pgd") -> Row:
    return {"arch": arch, "precoder": precoder, "eps": eps, "attack": attack}


def _difference(read: Reading, case: tuple[Row, Row]) -> float:
    return read(BROKEN, **case[0]) - read(BROKEN, **case[1])


def _agrees(found: Estimate, percent: float) -> bool:
    reach = found.high - found.value if percent > 100 * found.value else found.value - found.low
    return abs(percent / 100 - found.value) <= math.sqrt(2) * reach + 0.005


def _reaches(found: Estimate, percent: float) -> bool:
    return found.value >= percent / 100 or _agrees(found, percent)


def _same_share(runs: Sequence[Run], where: Row, percent: float) -> Finding:
    found = Reading(runs).runs(**where)[0].estimate(BROKEN)
    verdict = HOLDS if _agrees(found, percent) else FAILS
    return Finding(interval_text(found, "%", 100), verdict, found)


def _highest(white: Sequence[Run]) -> Finding:
    read = Reading(white)
    found = max(read.runs(**_where(*case))[0].estimate(BROKEN) for case in WHITE_BOX_CASES)
    return Finding(interval_text(found, "%", 100), HOLDS if _reaches(found, 86) else FAILS, found)


def _distance(white: Sequence[Run]) -> Finding:
    axis_m = Reading(white).runs(eps=0.2)[0][EPS_METRES]
    metres = math.sqrt(2) * axis_m
    verdict = HOLDS if math.isclose(metres, 0.282, rel_tol=0.01) else FAILS
    text = f"{metres:.1f} m ({axis_m:.1f} m an axis), since the inputs are z-scored"
    return Finding(text, verdict, Estimate(metres, metres, metres))


def _at_28_cm(runs: Sequence[Run], precoder: str, percent: float) -> Finding:
    """An attack can only confirm the claim, and a certificate can only refute it."""
    if (run := certificate_at_28_cm(runs, precoder)) is None:
        raise NotRunError
    found = run.estimate(BROKEN)
    refuted = 1 - run.estimate(CERTIFIED).low < percent / 100
    confirmed = _reaches(found, percent)
    proof = f"proven to be at most {ceiling_text(run)} on these {run[SAMPLES]} drops"
    text = f"{interval_text(found, '%', 100)}; {proof}"
    return Finding(text, FAILS if refuted else HOLDS if confirmed else UNDECIDED, found)
