"""The power task's sentences and figures, on made-up results whose truth is known."""

import random

import numpy as np
import pytest

from advmimo.experiments import AttackRun, run_attacks
from advmimo.experiments.papers import claims_of
from advmimo.report import write_report
from advmimo.results import drawing
from advmimo.tasks.power.reporting import REPORTING
from tests.report.support import typed
from tests.tasks.test_papers import as_the_first_paper_says, made_up, measured

# Drops differ far more than attacks do, so only a paired interval can decide anything.
DROPS = np.random.default_rng(0).normal(0, 3, 20)
DROPS -= DROPS.mean()


def se(lost, key="sum_se", clean=50.0, noise=0.05):
    losses = np.array(measured(key, lost, noise, random.Random(str(lost)))[f"{key}_by_fold"])
    return {
        key: clean - lost,
        f"{key}_by_fold": list(clean + DROPS - losses),
        f"clean_{key}": clean,
        f"clean_{key}_by_fold": list(clean + DROPS),
    }


def solver(lost, error=0.1):
    ends = {"solver_sum_se_low": 51 - lost - error, "solver_sum_se_high": 51 - lost + error}
    return {"solver_sum_se": 51 - lost, "clean_solver_sum_se": 51.0} | ends


def spread(key, top):
    return {key: top / 2, f"{key}_by_quantile": list(np.linspace(0, top, 41))}


BASELINES = spread("clean_user_se", 5) | spread("optimal_user_se", 6) | {"optimal_sum_se": 51.0}
BASELINES |= spread("equal_power_user_se", 4.5) | {"equal_power_sum_se": 49.0}


def row(attack="pgd", metres=29.0, broken=0.8, lost=0.3, **more):
    own = {"attack": attack, "eps": metres / 145, "eps_metres": metres, "success_rate": broken}
    return own | se(lost) | spread("user_se", 4.9) | BASELINES | {"samples": 200} | more


def results(*rows, keys=None, **settings):
    settings |= {"task": "power"} | ({"study": "", "keys": keys} if keys else {})
    return typed({"settings": settings, "environment": {}, "rows": rows})


def finding(*rows, **settings):
    return REPORTING.finding(results(*rows, **settings))


def test_finding_of_the_default_run_has_both_harms_and_the_noise():
    noise = row("random_sign", broken=0.05, lost=0.45, **se(0.5, "worst_sum_se"))
    assert finding(noise, row(**se(3.4, "worst_sum_se")), row(metres=5.0, broken=0.1)) == (
        "With all users' positions false by up to 29 m an axis (a lie for each cell), PGD drives "
        "80.0% of outputs over the power budget and costs 0.30 of the cells' 50.00 bit/s/Hz; aimed "
        "at spectral efficiency, PGD takes 3.40 bit/s/Hz with one lie for all cells. Random errors "
        "of that size break 5.0% and cost 0.45."
    )


@pytest.mark.parametrize(
    ("rows", "settings", "said", "unsaid"),
    [
        ([row(lost=-0.2)], {}, "costs none of", "aimed"),
        ([row(metres=0.2)], {"norm": "l2"}, "20 cm in L2 norm", "axis"),
        ([row()], {"threat": "offset"}, "each output's worst offset", "bit/s/Hz"),
        ([row()], {"spoofed_users": "0,7"}, "With 2 users' positions", "all users"),
        ([row(stuck_rate=0.25)], {}, "no way to move 25.0%", "Random"),
        ([row(objective="sum_se")], {}, "from 50.00 to 49.70", "power budget"),
        ([row(lost=3, **solver(2.8))], {"aim": "sum_se"}, "harm is the lie's", "budget"),
        ([row(lost=3, **solver(0.5))], {"aim": "sum_se"}, "harm is the network's", "budget"),
        ([row(lost=3, **solver(2, error=1))], {"aim": "sum_se"}, "51.00 to 49.00.", "most"),
        ([row(lost=3, solver_samples=1, **solver(2.8, 0))], {"aim": "sum_se"}, "48.20.", "most"),
        ([row(lost=0, **solver(2))], {"aim": "sum_se"}, "51.00 to 49.00.", "most"),
        (
            [row("fgsm", **se(-0.2, "own_se", 2.5)), row(**se(-0.1, "own_se", 2.5))],
            {"aim": "own_se"},
            "one user's position false by up to 29 m an axis (one lie for all cells), FGSM takes",
            "2.60",
        ),
        (
            [
                row("fgsm", **se(0.1, "weakest_user_se", 0.7)),
                row(**se(0.3, "weakest_user_se", 0.7)),
            ],
            {"aim": "weakest_user"},
            "PGD takes the weakest user's spectral efficiency from 0.70 to 0.40",
            "FGSM",
        ),
    ],
)
def test_finding_says_only_what_the_numbers_carry(rows, settings, said, unsaid):
    text = finding(*rows, **settings)
    assert said in text
    assert unsaid not in text


@pytest.mark.parametrize(
    ("safe", "said"),
    [
        ((1, 0.87654, 0), "within 10 m an axis no attack can break more than 12.35% on these 200"),
        ((1, 0.3, 0), "within 1.0 m an axis no attack can break any"),
        ((0.4, 0.3, 0), "within 1.0 m an axis no attack can break more than 60%"),
        ((0, 0, 0), "No output is proven safe"),
    ],
)
def test_finding_of_certificates_rounds_the_ceiling_up(safe, said):
    rows = [
        row("certify", metres, metres / 100, certified_rate=share)
        for metres, share in zip((1.0, 10.0, 30.0), safe, strict=True)
    ]
    assert "30 m an axis (a lie for each cell), the best attack found drives 30.0%" in finding(
        *rows
    )
    assert said in finding(*rows)


def test_finding_of_a_sweep_names_its_cases_and_averages_seeds():
    rows = [
        row(broken=broken + 0.1 * seed, defense=defense, seed=seed)
        for defense, broken in ((None, 0.8), ("adversarial", 0.1))
        for seed in (0, 1)
    ]
    first, second = finding(*rows, keys=["defense", "seed"]).split(". ")
    assert "85.0%" in first
    assert "worst case: undefended" in first
    assert "(adversarial, a lie for each cell), PGD drives 15.0%" in second
    rows = [row(aim="budget"), row(aim="weakest_user", **se(0.3, "weakest_user_se", 0.7))]
    assert "from 0.70 to 0.40" in finding(*rows, keys=["aim"])
    rows = [row(defense=None), row(defense="projection", objective="sum_se", lost=2.0)]
    assert "from 50.00 to 48.00 bit/s/Hz (projection)" in finding(*rows, keys=["defense"])


def drawn(stored):
    with drawing.styled():
        return {picture.name: picture.figure for picture in REPORTING.figures(stored)}


def lines(axes):
    return {line.get_gid(): line for line in axes.lines}


def test_each_aim_has_its_own_curve_and_distribution():
    rows = [
        row(name, metres, lost=metres / 100, **se(metres / share, "worst_sum_se"))
        | spread("worst_user_se", 5 - metres / share)
        for name, share in (("pgd", 10), ("fgsm", 20))
        for metres in (10.0, 30.0)
    ]
    figures = drawn(results(*rows))
    at_budget, at_se = map(lines, figures["sum_se"].axes)
    assert at_budget["PGD"].get_xydata() == pytest.approx(np.array([[10, 49.9], [30, 49.7]]))
    assert at_se["PGD"].get_ydata() == pytest.approx([49, 47])
    levels = [at_se[name].get_ydata()[0] for name in ("no attack", "optimum", "equal power")]
    assert levels == [50, 51, 49]
    band = figures["sum_se"].axes[1].collections[0].get_paths()[0].vertices[:, 1]
    assert 0.01 < 47 - band.min() < 0.05
    whole, gaps = map(lines, figures["user_se"].axes)
    name = "aimed at sum SE, one lie for all cells"
    assert whole[name].get_xydata()[20] == pytest.approx([1, 50])
    assert gaps[name].get_xydata()[19] == pytest.approx([-1.5, 50])


def test_band_over_seeds_is_that_of_the_change():
    rows = [
        row(metres=metres, seed=seed, **se(metres / 10, clean=50.0 + 4 * seed))
        for metres in (10.0, 30.0)
        for seed in (0, 1)
    ]
    (axes,) = drawn(results(*rows, keys=["seed"]))["sum_se"].axes
    assert axes.lines[0].get_ydata() == pytest.approx([51, 49])
    assert axes.collections[0].get_paths()[0].vertices[:, 1].min() == pytest.approx(49, abs=0.05)


def test_one_budget_hangs_bars_from_no_attack_with_the_solver_beside():
    (axes,) = drawn(results(row(lost=3, **solver(2.5)), aim="sum_se"))["sum_se"].axes
    (bar,) = axes.patches
    assert (bar.get_y(), bar.get_height()) == pytest.approx((50, -3))
    assert axes.lines[0].get_ydata() == pytest.approx([48.5])


@pytest.mark.parametrize(
    ("aim", "threat", "panels"),
    [("budget", "offset", 4), ("own_se", "shared", 1), ("weakest_user", "per_cell", 4)],
)
def test_map_has_a_panel_for_each_lie(aim, threat, panels):
    settings = {"arch": "model1", "aim": aim, "threat": threat}
    run = AttackRun(task_settings=settings, attacks=["fgsm"], samples=6)
    figures = drawn(typed(run_attacks(run, keep_inputs=True).as_json()))
    own = {"own_se": ["own_se"], "weakest_user": ["weakest_user_se"]}.get(aim, [])
    assert list(figures) == [*own, "sum_se", "user_se", "map_cells"]
    assert len(figures["map_cells"].axes) == panels
    told = lines(figures["map_cells"].axes[0])["what the network is told"]
    assert len(told.get_xdata()) == (1 if aim == "own_se" else 20)


def study(papers=(0.3, 0.3), noise=0.6, misled=3.0):
    def metrics(point, generator):
        found = as_the_first_paper_says(point, generator) | spread("user_se", 4) | BASELINES
        attacker = point["aim"], point["threat"]
        if attacker == ("budget", "per_cell"):
            is_noise = point["attack"] == "random_sign"
            return found | se(noise if is_noise else papers[point["precoder"] == "mmmse"])
        broken, lost = {
            ("budget", "shared"): (0.6, 0.2),
            ("budget", "offset"): (0.2, 0.1),
            ("sum_se", "shared"): (0.01, 3.4),
            ("sum_se", "offset"): (0.02, 1.2),
        }[attacker]
        found |= measured("success_rate", broken, 0.005, generator) | se(lost)
        return found | (solver(misled) if point["solver_drops"] != 0 else {})

    return made_up("power", metrics)


def test_sequel_follows_the_numbers():
    def answer(**numbers):
        return REPORTING.sequel(typed(study(**numbers))).answer

    for said in (
        "takes 0.30 and 0.30 of",
        "does less harm than noise",
        "hear takes 3.40 and 3.40",
        "loses 3.00 and 3.00, so most of that harm is the lie's",
        "85.0% and 90.0% of outputs with a lie for each cell, and 60.0% and 60.0% with one",
        "20.0% and 20.0% of cases (on 500 drops), or take 1.20 and 1.20",
    ):
        assert said in answer()
    assert "more harm than noise under MR, and about as much harm as" in answer(papers=(1, 0.601))
    assert "harm is the network's" in answer(misled=1.0)
    assert "attack costs 1.00 and 0.30 bit/s/Hz" in REPORTING.finding(typed(study(papers=(1, 0.3))))


@pytest.mark.slow
def test_other_attackers_leave_the_papers_claims_and_figures_alone():
    whole = study()
    own = [r for r in whole["rows"] if (r["aim"], r["threat"]) == ("budget", "per_cell")]
    alone = whole | {"rows": own}
    assert claims_of(whole) == claims_of(alone)
    assert REPORTING.sequel(typed(alone)) is None
    assert "drives 90.0% of outputs" in REPORTING.finding(typed(alone))
    bars = [
        [bar.get_height() for axes in next(figures).figure.axes for bar in axes.patches]
        for figures in (REPORTING.figures(typed(each)) for each in (whole, alone))
    ]
    assert bars[0] == bars[1]


@pytest.mark.slow
def test_page_has_the_sequel(tmp_path):
    assert "exact solver, told that lie" in write_report(study(), tmp_path).read_text("utf-8")
    assert {"sum_se", "user_se"} <= {file.stem for file in tmp_path.glob("figures/*.pdf")}
