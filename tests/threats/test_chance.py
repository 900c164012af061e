"""Random threats and rehearsals: what the attacker averages over, and what it never sees."""

import math
from dataclasses import dataclass, replace

import pytest
import torch

from advmimo import InputError, attacks
from advmimo.attacks import testbed
from advmimo.attacks.testbed import Aim, Rehearsal
from advmimo.experiments import AttackRun, CertifyRun, run_attacks, run_certify
from advmimo.objectives import SquaredError, SumAbove
from advmimo.results.stored import Kind, Setup
from advmimo.results.words import budget_note
from advmimo.tasks.simple import SimpleTask
from advmimo.threats import Threat, Through, chance
from advmimo.training import Records
from tests.support import linear, seeded

WEIGHT = torch.tensor([1.0, -2.0, 2.0])
MODEL, BROKEN = linear([WEIGHT.tolist()]), SumAbove(0.0)
AIMED = [
    attacks.FGSM(eps=1),
    attacks.PGD(eps=1, steps=10),
    attacks.MIFGSM(eps=1),
    attacks.Auto(eps=1, restarts=1, steps=5, samples=2),
    attacks.MinEps(eps=1, restarts=0, samples=0, bisections=1),
    attacks.Universal(eps=1, steps=12),
    attacks.SPSA(eps=1, steps=8, pairs=3),
]


def each_of(some):
    return pytest.mark.parametrize("attack", some, ids=lambda each: type(each).__name__)


def faded(x, u, data, gains):
    return x + gains * u


def uniform(x, generator):
    return torch.rand(len(x), 1, generator=generator)


FADING = Through(faded, (3,), draw=uniform, norm="l2")


def below(margins):
    return -margins[:, None] * WEIGHT / 9


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_pgd_finds_the_best_mean_though_single_draws_point_elsewhere(backend):
    means = torch.randn(40, 3, generator=seeded()).sign() * torch.tensor([1.0, 0.5, 0.75])
    threat = Through(
        lambda x, u, mean, scatter: x + (mean + scatter) * u,
        size=(3,),
        data=means,
        draw=lambda x, generator: torch.randn(x.shape, generator=generator),
    )
    options = {"eps": 1, "norm": "l2", "generator": seeded(), "backend": backend}
    result = attacks.pgd(MODEL, torch.zeros(40, 3), BROKEN, threat=threat, **options)
    # E[output] = (w ∘ mean) · u, which is at most ‖w ∘ mean‖.
    reached = (WEIGHT * means * result.variable).sum(1) / (WEIGHT * means).norm(dim=1)
    assert reached.mean() > 0.98
    assert result.variable.double().norm(dim=1).max() <= 1
    assert result.kernel == (None if backend == "torch" else "pass")


@each_of([*AIMED, attacks.RandomSign(eps=1), attacks.PGD(eps=1, steps=10, early_stop=True)])
def test_the_search_never_meets_the_draw_that_is_scored(attack):
    x, met = below(torch.linspace(0.1, 2, 8)), []

    def front(x, u, data, gains):
        met.append((gains, u.detach().clone()))
        return faded(x, u, data, gains)

    def draw(x, generator):
        return torch.rand(len(x), 1, generator=generator, dtype=torch.float64)

    threat, state = Through(front, (3,), draw=draw, draws=2), torch.get_rng_state()
    result = replace(attack, threat=threat, generator=seeded())(MODEL, x, BROKEN)
    assert torch.equal(state, torch.get_rng_state())
    scored = met[-1][0]
    assert torch.equal(result.x_adv, x + scored * result.variable)
    assert torch.equal(result.success, MODEL(result.x_adv.float())[:, 0] > 0)
    on_it = [bool(torch.isin(gains, scored).any()) for gains, _ in met]
    assert on_it == sorted(on_it)
    assert not on_it[0]
    for _, u in met[on_it.index(True) :]:
        # Only the final variable, no attack at all, or for `min_eps` the final one turned down.
        assert torch.allclose(
            u,
            u.abs().amax(1, keepdim=True)
            * result.variable
            / result.variable.abs().amax(1, keepdim=True),
            atol=1e-6,
        )
    again = replace(attack, threat=threat, generator=seeded())(MODEL, x, BROKEN)
    assert torch.equal(again.x_adv, result.x_adv)


@each_of([*AIMED, attacks.RandomSign(eps=1)])
def test_no_rows_and_lists_of_models(attack):
    attack = replace(attack, threat=replace(FADING, draws=2), generator=seeded())
    assert attack(MODEL, torch.zeros(0, 3), BROKEN).variable.shape == (0, 3)
    found = attack([MODEL, linear([(-WEIGHT).tolist()])], torch.zeros(1, 3).numpy(), BROKEN)
    assert found.x_adv.shape == (2, 1, 3)
    assert found.success.all() or not attack.is_aimed


def test_rates_under_fading_match_the_closed_form():
    # The best u is eps · w / 3, so a row breaks if its gain is above 1 / (3 eps).
    x, budgets = below(torch.ones(1000)), torch.tensor([1.0, 0.3, 0.5])
    expected = (1 - 1 / (3 * budgets)).clamp_min(0).tolist()
    options = {"threat": replace(FADING, draws=1), "generator": seeded()}
    curve = attacks.success_curve(MODEL, x, BROKEN, budgets=budgets, **options)
    assert curve.rates.tolist() == pytest.approx(expected, abs=0.045)
    assert curve.broken == curve.eps.isfinite().sum() == round(1000 * float(curve.rates[0]))
    smallest = attacks.MinEps(eps=1, restarts=1, steps=5, samples=0, **options)(MODEL, x, BROKEN)
    assert smallest.success_rate(budgets).tolist() == pytest.approx(expected, abs=0.045)
    gains = (smallest.x_adv - x).norm(dim=1).double()
    exact = torch.where(smallest.success, 1 / (3 * gains), math.inf)
    assert torch.allclose(smallest.eps, exact, rtol=1e-3)


def test_a_curve_gains_nothing_from_more_budgets_where_only_luck_decides():
    x, coin = below(torch.full((600,), 0.01)), lambda x, g: uniform(x, g).round() * 2 - 1
    options = {"threat": replace(FADING, draw=coin, draws=1), "generator": seeded()}
    curve = attacks.success_curve(MODEL, x, BROKEN, budgets=[1, 2, 3], **options)
    assert curve.rates.tolist() == pytest.approx([0.5] * 3, abs=0.07)


def test_early_stop_waits_until_every_draw_breaks_the_row():
    threat = replace(FADING, draw=lambda x, g: uniform(x, g).round() / 2 + 0.5, draws=32)
    margins = torch.linspace(0.1, 1.2, 10)
    options = {"eps": 1, "step_size": 0.05, "early_stop": True, "generator": seeded()}
    result = attacks.pgd(MODEL, below(margins), BROKEN, threat=threat, **options)
    excess = result.variable.norm(dim=1) - margins / 1.5
    assert -1e-6 < excess.min() <= excess.max() <= 0.05 + 1e-6


def test_draws_are_batched_within_a_limit_and_objectives_keep_their_rows(monkeypatch):
    monkeypatch.setitem(chance._ROWS_AT_ONCE, True, 15)
    targets, sizes = torch.tensor([[1.0], [-1.0], [-1.0], [1.0]]) * 100, set()

    def model(x):
        sizes.add(len(x))
        return {"y": MODEL(x)}

    def closure(outputs):
        return (outputs["y"] - targets).square()[:, 0]

    for pair in ((model, closure), (MODEL, SquaredError(targets))):
        result = attacks.fgsm(pair[0], torch.zeros(4, 3), pair[1], eps=1, threat=FADING)
        assert torch.allclose(result.variable, -targets.sign() * WEIGHT / 3)
    assert sizes == {12, 8, 4}


def rehearsed(attack, tests, rehearsal, threat):
    bed = testbed.Testbed(tests, threat, [Aim(MODEL, BROKEN)], rehearsal=rehearsal)
    return replace(attack, generator=seeded()).evaluate(bed, 1.0, "")


@each_of(AIMED)
def test_a_rehearsal_fits_one_variable_and_never_sees_a_test_row(attack):
    def front(x, u, signs, gains):
        return faded(x, u * signs, None, gains)

    # Most of the other rows have the sign 1, and all of the test's have -1.
    others = Through(front, (3,), torch.tensor([[1.0]] * 9 + [[-1.0]]), draw=uniform)
    rehearsal = Rehearsal(torch.zeros(10, 3), others, [Aim(MODEL, BROKEN)])
    found = [
        rehearsed(attack, x, rehearsal, replace(others, data=sign * torch.ones(len(x), 1)))
        for x, sign in ((torch.ones(4, 3), -1), (torch.randn(7, 3, generator=seeded()), 1))
    ]
    (first,), (second,) = (each.variables for each in found)
    assert torch.equal(second, first[:1].expand(7, 3))
    assert torch.allclose(first, WEIGHT.sign(), atol=0.3 if type(attack) is attacks.SPSA else 1e-6)
    assert (MODEL(found[0].candidates[0]) < MODEL(torch.ones(3))).all()


def test_a_rehearsal_keeps_to_bounds_and_its_judge_chooses_among_aims():
    threat, x = Threat(bounds=(-1, 1)), torch.tensor([[0.5, 0.5, 0.5], [-0.5, -0.5, -0.5]])
    aims = [Aim(MODEL, BROKEN), Aim(linear([(-WEIGHT).tolist()]), BROKEN)]
    for judge, sign in ((None, 1), (aims[1], -1)):
        found = rehearsed(
            attacks.PGD(eps=1), x, Rehearsal(x.repeat(3, 1), threat, aims, judge), threat
        )
        assert found.execution.kernel == "pass"
        assert torch.allclose(found.candidates[0], (x + sign * WEIGHT.sign()).clamp(-1, 1))


def test_an_aim_may_have_a_threat_of_its_own():
    aims = [Aim(MODEL, BROKEN), Aim(MODEL, BROKEN, Through(lambda x, u, _: x + u, (1,)))]
    bed = testbed.Testbed(torch.zeros(2, 3), Threat(), aims)
    found = attacks.FGSM(eps=0.5).evaluate(bed, 0.5, "")
    assert [each[0].tolist() for each in found.variables] == [[0.5, -0.5, 0.5], [0.5]]
    assert [(each.eps, each.is_plain) for each in found.threats] == [(0.5, True), (0.5, False)]


@dataclass(frozen=True, kw_only=True)
class Faded(SimpleTask):
    name = "faded"
    default_eps = 1.0
    threat_model = replace(FADING, fixed_norm=True, variable_name="the waveform")

    def draw(self, count, generator):
        return Records(below(torch.ones(count)), torch.zeros(count, 1))

    def shipped_model(self, name):
        return MODEL

    def training_objective(self, targets):
        return BROKEN


def test_a_run_follows_its_tasks_threat_and_says_so():
    task = f"{__name__}:Faded"
    found = run_attacks(AttackRun(task=task, attacks=["fgsm"], samples=1000))
    assert found.rows[0]["success_rate"] == pytest.approx(2 / 3, abs=0.045)
    assert found.settings["norm"] == "l2"
    note = budget_note(Setup.read(found.settings, Kind.of(found.runs)))
    assert note == "eps limits the L2 norm of the waveform."
    with pytest.raises(InputError, match="in the norm l2, not linf"):
        run_attacks(AttackRun(task=task, norm="linf"))
    with pytest.raises(InputError, match="no bound for the threat Through"):
        run_certify(CertifyRun(task=task))
