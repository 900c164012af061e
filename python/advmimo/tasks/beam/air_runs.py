"""Which runs are a transmitter's, and what it knew. Their budgets are no digital attack's."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from advmimo.results.findings import NOISE
from advmimo.results.runs import Run, grouped
from advmimo.results.stored import Results
from advmimo.tasks.beam.measures import ATTACKER_X_M, ATTACKER_Y_M, JAMMER, RATE_RATIO
from advmimo.tasks.beam.settings import KNOWLEDGE

KNOWS = dict(
    zip(
        KNOWLEDGE,
        ("knows pilots and phases", "knows pilots, no phases", "knows nothing of the user"),
        strict=True,
    )
)


def is_over_the_air(run: Run) -> bool:
    return JAMMER.of(RATE_RATIO) in run


def digital(runs: Iterable[Run]) -> list[Run]:
    return [run for run in runs if not is_over_the_air(run)]


def over_the_air(results: Results) -> Results:
    """Only those runs, each with its `knowledge` in its point. All the maps stay."""
    default = {"knowledge": results.setup.settings.get("knowledge") or KNOWLEDGE[0]}

    def known(run: Run) -> Run:
        return replace(run, point={**default, **run.point})

    runs = [known(run) for run in results.runs if is_over_the_air(run)]
    maps = [(known(run), each) for run, each in results.maps]
    return replace(results, runs=runs, maps=maps)


def case_keys(results: Results) -> list[str]:
    """What tells the runs apart, other than how the attacker searches and what it knows."""
    of_attacker = ("attack", "eps", "seed", "knowledge", "steps", "step_size", "early_stop")
    return [key for key in results.axes if key not in of_attacker]


def strongest(runs: Sequence[Run], keys: Sequence[str]) -> list[Run]:
    """Of the runs that agree in `keys`, that which leaves the least; noise, only if it is alone."""
    return [
        min(same, key=lambda run: (run.attack == NOISE, run[RATE_RATIO]))
        for same in grouped(runs, keys)
    ]


def place_of(run: Run) -> tuple[float, float] | None:
    """None where the results withhold it."""
    return (run[ATTACKER_X_M], run[ATTACKER_Y_M]) if ATTACKER_X_M in run else None


def signed(value: float, digits: int = 1) -> str:
    """With a true minus sign, and no zeros after the point."""
    return f"{round(value, digits) + 0.0:g}".replace("-", "−")


def place_words(place_m: Sequence[float]) -> str:
    return f"({signed(place_m[0], 2)}, {signed(place_m[1], 2)}) m"


def decibel_words(db: float, reference: str, digits: int = 1) -> str:
    """Such as "10 dB weaker than a user's pilot"."""
    if not round(db, digits):
        return f"as strong as {reference}"
    return f"{signed(abs(db), digits)} dB {'weaker' if db < 0 else 'stronger'} than {reference}"
