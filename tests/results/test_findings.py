"""The sentences that open a report follow from the numbers."""

from advmimo.results import Metric, Reporting, Results
from advmimo.results.metrics import Bound

ACCURACY = Metric(
    "accuracy", unit="%", scale=100, digits=1, higher_is_better=True, bound=Bound("floor")
)


def finding(rows, metrics=(ACCURACY,), **settings):
    reporting = Reporting(metrics=metrics)
    stored = {"settings": settings, "rows": rows, "environment": {}}
    return reporting.finding(Results.read(stored, reporting))


def row(attack, accuracy, eps=0.1, **more):
    return {"attack": attack, "eps": eps, "accuracy": accuracy, "clean_accuracy": 0.9} | more


def test_the_most_harmful_attack_stands_beside_noise_of_its_size():
    rows = [
        row(attack, value, eps, eps_db=level)
        for eps, level, values in ((0.1, -20.0, (0.89, 0.5, 0.4)), (1.0, 0.0, (0.8, 0.125, 0.3)))
        for attack, value in zip(("random_sign", "fgsm", "pgd"), values, strict=True)
    ]
    assert finding(rows) == (
        "At eps 1 (0 dB), FGSM takes the accuracy from 90.0 to 12.5%. "
        "Noise of the same size takes it to 80.0%."
    )
    assert finding(rows[2:3]) == "At eps 0.1 (−20 dB), PGD takes the accuracy from 90.0 to 40.0%."


def test_a_metric_with_no_declared_direction_is_harmed_by_moving():
    text = finding([row("fgsm", 0.5), row("pgd", 0.2)], [Metric("accuracy")])
    assert text == "At eps 0.1, PGD takes the accuracy from 0.9 to 0.2."


def test_a_certificate_gives_both_sides():
    assert finding([row("auto", 0.5, floor=0.25)], time_limit_s=1) == (
        "At eps 0.1, the best attack found takes the accuracy from 90.0 to 50.0%. "
        "It is proven that no attack of that size can take it below 25.0%."
    )
    broken = {"attack": "auto", "eps": 2.0, "success_rate": 0.1, "certified_rate": 0.7}
    assert finding([broken], (), time_limit_s=1) == (
        "At eps 2, the best attack found breaks 10.0% of inputs. "
        "It is proven that no attack of that size can break more than 30.0% of inputs."
    )


def test_a_study_compares_its_cases_by_their_means_over_seeds():
    values = {None: (0.3, 0.1), "adversarial": (0.05, 0.85)}
    rows = [
        row("pgd", value, defense=defense, seed=seed)
        for defense, own in values.items()
        for seed, value in enumerate(own)
    ]
    assert finding(rows, study="", keys=["defense", "seed"]) == (
        "At eps 0.1, PGD takes the accuracy from 90.0 to 20.0%, in the worst case of the study "
        "(undefended). In the best case at that budget (adversarial), PGD takes the accuracy from "
        "90.0 to 45.0%."
    )


def test_an_attack_that_could_not_move_is_no_evidence():
    assert "no way to move 75.0% of inputs" in finding([row("pgd", 0.9, stuck_rate=0.75)])


def test_a_study_in_which_every_run_failed_says_so():
    assert finding([], study="", keys=[]) == "No run finished."
