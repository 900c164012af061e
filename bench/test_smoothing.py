"""The floor of a smoothed beam network on `street`, by the default recipe."""

from advmimo.defenses import Smoothing
from advmimo.experiments import CertifyRun, TrainingRun, run_certify, train_model
from advmimo.tasks.beam import BeamTask
from timing import timed


def test_floor_on_street(record):
    trained = train_model(BeamTask(), TrainingRun(defenses=[Smoothing(0.2)]))
    run = CertifyRun(task="beam", model=trained, eps=0.16, norm="l2")
    evaluation, seconds = timed(lambda: run_certify(run))
    (row,) = evaluation.rows
    floor, clean = row["expected_rate_ratio_floor"], row["clean_rate_ratio"]
    assert floor < row["rate_ratio"] < clean
    record(
        "street, σ 0.2: floor at L2 0.16, no attack, time",
        f"{floor:.1%}, {clean:.1%}, {seconds:.0f} s",
        "aim: 70%, 86%",
    )
