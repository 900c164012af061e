"""The floor on the sum SE beside the attack, on the shipped Model 2."""

import pytest

from advmimo.experiments import CertifyRun, run_certify
from timing import timed


def floor_and_attack(eps, samples, time_limit_s=0.0, **settings):
    settings |= {"aim": "sum_se", "solver_drops": 0}
    run = CertifyRun(task_settings=settings, eps=eps, samples=samples, time_limit_s=time_limit_s)
    evaluation, seconds = timed(lambda: run_certify(run))
    (row,) = evaluation.rows
    attack, floor = row["sum_se"], row["sum_se_floor"]
    assert floor <= attack
    return f"{attack:.2f}, {floor:.2f}, {attack - floor:.2f}, {seconds:.0f} s"


@pytest.mark.parametrize(("precoder", "aim"), [("mr", 0.8), ("mmmse", 0.35)])
def test_at_5_m(record, precoder, aim):
    measured = floor_and_attack("5m", 100, precoder=precoder)
    record(f"sum SE, {precoder}, 5 m: attack, floor, gap, time", measured, f"aim: a gap of {aim}")


def test_one_offset(record):
    measured = floor_and_attack("29m", 10, time_limit_s=15, threat="offset")
    record("sum SE, mr, an offset of 29 m: attack, floor, gap, time", measured, "aim: none")
