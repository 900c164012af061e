"""The README's picture: the band between attack and proof, for plain and certified networks.

    python examples/distance.py FOLDER

It keeps the two trained models in FOLDER, and writes distance.png there.
"""

import sys
from pathlib import Path

from advmimo.defenses.settings import DefenseSettings
from advmimo.experiments import (
    CertifyRun,
    TrainingRun,
    default_model,
    make_defenses,
    run_certify,
    train_model,
)
from advmimo.results import drawing
from advmimo.tasks.power import PowerTask

SETTINGS = {"arch": "model1", "precoder": "mmmse"}
TRAINED_FOR = ("10m", "29.1m")
METRES = (2, 5, 10, 15, 20, 29.1, 40, 50, 60)
TRAINING_DROPS, TEST_DROPS = 2000, 200


def certified_model(folder, eps):
    """As `advmimo train --fine-tune --defense certified --eps EPS` makes it."""
    task, path = PowerTask(**SETTINGS), folder / f"certified_{eps}.safetensors"
    if not path.exists():
        defenses = make_defenses(task, DefenseSettings(defense=["certified"], eps=eps))
        run = TrainingRun(samples=TRAINING_DROPS, start_from=default_model(task), defenses=defenses)
        train_model(task, run, path)
    return path


def band(files):
    """At each distance, the percent of outputs that are broken, and that are not proven safe."""
    budgets = [f"{metres}m" for metres in METRES]
    run = CertifyRun(task_settings=SETTINGS, model=files, eps=budgets, samples=TEST_DROPS)
    print(found := run_certify(run), flush=True)
    broken = [100 * row["success_rate"] for row in found.rows]
    return broken, [100 * (1 - row["certified_rate"]) for row in found.rows]


def draw(bands, path):
    with drawing.styled():
        figure, panels = drawing.panels(len(bands), len(bands), sharex=True, sharey=True)
        for axes, (title, (broken, ceiling)) in zip(panels, bands.items(), strict=True):
            axes.plot(METRES, broken, "o-", color="black", gid="best attack")
            axes.plot(METRES, ceiling, "v--", color=drawing.VERMILION, gid="proven ceiling")
            shade = {"color": drawing.ORANGE, "alpha": 0.25, "lw": 0}
            axes.fill_between(METRES, broken, ceiling, gid="undecided", **shade)
            axes.set(title=title, xlim=(0, 63), ylim=(-3, 103))
            axes.set(xlabel="Position error (m an axis)", ylabel="Infeasible outputs (%)")
            axes.label_outer()
        drawing.legend(figure)
        path.write_bytes(drawing.rendered(figure, "png"))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    models = {"Model 1, M-MMSE": []}
    for eps in TRAINED_FOR:
        models[f"Certified training for {eps[:-1]} m"] = [certified_model(folder, eps)]
    draw({title: band(files) for title, files in models.items()}, folder / "distance.png")
