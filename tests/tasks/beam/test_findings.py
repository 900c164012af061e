"""A report's sentences, and the sequel to the paper, follow from the numbers."""

import pytest

from advmimo.results.claims import FAILS, HOLDS, NOT_RUN, UNDECIDED, Claim, Finding
from advmimo.tasks.beam import claims
from advmimo.tasks.beam.reporting import REPORTING
from tests.tasks.beam.made_up import digital, over_the_air, results_of

finding = REPORTING.finding


def test_digital_attack_is_the_worst_one_beside_noise():
    rows = [digital(0.01, 0.88, attack="random_sign"), digital(0.01, 0.6), digital(0.001, 0.8)]
    assert finding(results_of(rows)) == (
        "With a change to the networks' inputs that is 25 dB weaker than they are (eps 0.01), PGD "
        "takes the data rate from 9.00 to 6.00 bit/s/Hz (from 90.0 to 60.0% of what the best beams "
        "give). Noise of the same size takes it to 88.0%."
    )


def test_certificate_gives_its_floor():
    text = finding(results_of([digital(0.003, 0.8, rate_floor_ratio=0.33)], time_limit_s=1))
    assert "the best attack found takes the data rate from 9.00 to 8.00" in text
    assert text.endswith("no attack of that size can take it below 33.0%.")


def test_arrays_have_gains_and_no_budget_has_no_decibels():
    row = {"attack": "pgd", "eps": 0.0, "eps_db": None, "gain_ratio": 0.7, "clean_gain_ratio": 0.7}
    text = finding(results_of([row]))
    assert "inputs (eps 0), PGD takes the chosen beams' gain from 70.0 to 70.0%" in text


def test_transmitter_stands_beside_the_jammer_of_its_own_power():
    rows = [over_the_air(3.0, 0.4, jammer=0.7, replay=0.6), over_the_air(-10.0, 0.5)]
    assert finding(results_of(rows, knowledge="no_user")) == (
        "A transmitter at (1, −2.5) m that knows nothing of the user, with a signal 3 dB stronger "
        "than a user's pilot (21 dBm), takes the data rate from 9.00 to 4.00 bit/s/Hz (from 90.0 "
        "to 40.0% of what the best beams give). At that power a jammer that sends noise leaves "
        "70.0%, and a replay of the pilot 60.0%."
    )


def test_withheld_place_is_not_named():
    text = finding(results_of([over_the_air(0.0, 0.4, place=(None, None))]))
    assert text.startswith("A transmitter that knows the user's pilots and their phases, with a")


def test_sweep_compares_knowledge_on_the_worst_model_and_averages_seeds():
    rows = [
        over_the_air(-10.0, share + more + seed / 10, knowledge=level, defense=defense, seed=seed)
        for level, share in (("no_phase", 0.5), ("full", 0.2))
        for defense, more in (("adversarial", 0.2), (None, 0))
        for seed in (0, 1)
    ]
    keys = ["threat", "knowledge", "defense", "seed"]
    text = finding(results_of(rows, keys))
    assert "to 25.0% of what the best beams give), in the worst case of the study (undef" in text
    assert "one that knows the user's pilots but not their phases leaves 55.0%" in text
    both = finding(results_of([*rows, digital(0.01, 0.1, seed=0)], keys))
    assert "(eps 0.01), PGD takes the data rate from 9.00 to 1.00" in both
    assert "(8 dBm), takes the data rate from 9.00 to 2.50" in both


def paper(share, with_air=True):
    """Each attacker loses 2 points a dB, and leaves 60% at a power of its own."""

    def left(db, at_sixty):
        return 0.6 - 0.02 * (db - at_sixty)

    rows = [digital(0.01, share, defense=None), digital(0.01, 0.77, defense="iterative")]
    rows += [
        over_the_air(db, left(db, at) + more, left(db, 4), left(db, -2), knowledge=k, defense=d)
        for k, at, gain in (("full", -22, 0.01), ("no_phase", -13, 0.04), ("no_user", -6, -0.02))
        for d, more, powers in ((None, 0, (0.0, -20.0, -10.0)), ("iterative", gain, (-10.0,)))
        for db in powers * with_air
    ]
    rows = [row | {"scenario": "street", "seed": 0} for row in rows]
    return results_of(rows, ["scenario", "defense", "knowledge", "seed"], paper="beam")


def test_sequel_finds_the_power_that_does_the_same():
    section = REPORTING.sequel(paper(0.6))
    assert section.table.lines == [
        ["no attack", "", "", "90.0", "90.0"],
        ["digital, eps 0.01", "", "", "60.0", "77.0"],
        ["knows pilots and phases", "under −20", "under −2", "36.0", "37.0"],
        ["knows pilots, no phases", "−13", "+5", "54.0", "58.0"],
        ["knows nothing of the user", "−6", "+12", "68.0", "66.0"],
        ["replayed pilot", "−2", "+16", "76.0", "76.0"],
        ["jammer", "over 0", "over +18", "88.0", "88.0"],
    ]
    for words in (
        "25 dB weaker",
        "costs 3.00 of 9.00 bit/s/Hz",
        "under −20 dB if it knows the user's pilots and their phases, −13 dB without the phases",
        "A replayed pilot needs −2 dB, and a jammer over 0 dB.",
        "by −2 to +4 with iterative training.",
    ):
        assert words in section.answer
    assert "−12 dB if it knows" in REPORTING.sequel(paper(0.4)).answer


def test_older_results_of_the_paper_have_no_sequel():
    assert REPORTING.sequel(paper(0.6, with_air=False)) is None


@pytest.mark.parametrize("with_air", [False, True])
def test_papers_finding_counts_its_verdicts(with_air, monkeypatch):

    verdicts = [HOLDS, FAILS, FAILS, NOT_RUN, UNDECIDED, FAILS]
    made = [Claim("", "", "", lambda each=each: Finding("", each)) for each in verdicts]
    monkeypatch.setattr(claims, "claims", lambda results: made)
    text = finding(paper(0.6, with_air))
    assert "from 9.00 to 6.00 bit/s/Hz" in text
    assert text.endswith("5 could be tested here: 1 found true, 3 false and 1 undecided.")
