"""What a shortened certified fine-tuning proves and costs. The docs have the whole one."""

import pytest

from advmimo.defenses.settings import DefenseSettings
from advmimo.experiments import (
    AttackRun,
    CertifyRun,
    TrainingRun,
    default_model,
    make_defenses,
    run_attacks,
    run_certify,
    train_model,
)
from advmimo.tasks.power import PowerTask

SETTINGS = {"arch": "model1", "precoder": "mmmse"}
RECIPE, TRAINING_DROPS = {"steps": 2500, "batch_size": 256}, 300


@pytest.mark.parametrize(
    ("eps", "proven", "beside", "margin"),
    [("10m", 98, "undefended", -0.15), ("29.1m", 90, "equal_power", 0.4)],
)
def test_certified_fine_tuning(record, eps, proven, beside, margin):
    task = PowerTask(**SETTINGS)
    run = TrainingRun(
        samples=TRAINING_DROPS,
        recipe=RECIPE,
        start_from=default_model(task),
        defenses=make_defenses(task, DefenseSettings(defense=["certified"], eps=eps)),
    )
    tested = {"task_settings": SETTINGS, "model": train_model(task, run), "eps": eps}
    (bounded,) = run_certify(CertifyRun(**tested, samples=200, time_limit_s=5)).rows
    (scored,) = run_attacks(AttackRun(**tested, attacks="fgsm")).rows
    name = f"Model 1, a short certified training for {eps}"
    record(f"{name}: proven", f"{bounded['certified_rate']:.1%}", f"aim: {proven}%")
    lead = scored["clean_sum_se"] - scored[f"{beside}_sum_se"]
    record(f"{name}: SE over {beside.replace('_', ' ')}", f"{lead:+.2f}", f"aim: {margin:+}")
