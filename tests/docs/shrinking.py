"""The rule by which the docs' commands are run at small sizes. Only amounts of work change.

- A test takes 40 inputs. A certificate draws 100 noises for each, or has no time for a search, so
  that its figures do not depend on the machine's speed.
- A training takes at most 60 steps of 64 records, from 24 simulated drops or 400 users.
- A simulation makes 24 drops from 10 realisations, and a trace has a user every 8 m.
- A study tests 20 inputs, and keeps the first two values of each of `CUT_AXES`.
  Its attacks over the air take 5 steps.

A block whose page shows its output is also run at full size.
"""

from dataclasses import replace

from advmimo.experiments import planning, smoothed_run
from advmimo.experiments.sweeps import study
from advmimo.tasks.beam import training as beam_training
from advmimo.tasks.beam.users import Users
from advmimo.tasks.power import training as power_training

SAMPLES, SECONDS, DRAWS = 40, 0, 100
STEPS, BATCH_SIZE, DROPS, USERS = 60, 64, 24, 400
STUDY_SAMPLES, AIR_STEPS = 20, 5
CUT_AXES = ("eps", "scenario", "seed", "privacy_eps", "training_size")
_OPTIONS = {
    "attack": f"--samples {SAMPLES}",
    "certify": f"--samples {SAMPLES} --time-limit {SECONDS}",
    "simulate": f"--drops {DROPS} --realisations 10",
    "trace": "--spacing 8",
}


def shrunk(words):
    """The last of a repeated option counts, so those of the docs are still parsed."""
    more = _OPTIONS.get(words[1], "").split()
    if words[1] == "train" and "--samples" in words:
        more = ["--samples", str(DROPS)]
    return [*words, *more]


def shrink_defaults(patch):
    """The sizes that no option reaches, such as those of a training that an attack starts."""
    recipe, records, table = planning._recipe, beam_training._records, study._table

    def short_recipe(*arguments):
        full = recipe(*arguments)
        return replace(
            full,
            steps=min(full.steps, STEPS),
            batch_size=min(full.batch_size, BATCH_SIZE),
            warm_up_steps=min(full.warm_up_steps, STEPS // 10),
        )

    def few_records(users, count):
        return records(users, min(count or USERS, len(users.train)))

    patch(planning, "_recipe", short_recipe)
    patch(beam_training, "_records", few_records)
    patch(Users, "train_targets", property(lambda users: users.targets(users.train[:USERS])))
    patch(study, "_table", lambda keys: _small_grid(table(keys)))
    patch(power_training, "TRAINING_DROPS", DROPS)
    patch(smoothed_run, "_default_draws", lambda rows: DRAWS)


def _small_grid(keys):
    small = {"samples": STUDY_SAMPLES}
    small |= {key: keys[key][:2] for key in CUT_AXES if isinstance(keys.get(key), list)}
    if keys.get("attack") == "certify":
        small["time_limit"] = SECONDS
    if keys.get("threat") == "over_the_air":
        small["steps"] = AIR_STEPS
    return keys | small


def dask_setup(worker):
    """Dask calls this in a worker that is given this file as its `--preload`."""
    shrink_defaults(setattr)
