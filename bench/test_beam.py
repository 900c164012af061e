"""The beam task: making its data, attacking its network, and the command."""

import json
import time
from functools import partial

import pytest
import torch
from torch import nn

from advmimo import attacks
from advmimo.experiments import default_model
from advmimo.objectives import SquaredError
from advmimo.tasks import beam
from advmimo.tasks.protocol import Sampling
from memory import run_apart
from peers import beam_loop
from timing import command_seconds, fastest, threads

FEATURES = """
import json, sys, time, torch, memory
from advmimo.tasks import beam
radio, users = beam.Radio(), int(sys.argv[1])
paths = beam.load_scenario().paths(radio)
paths = paths.of_users(torch.arange(users) % paths.amplitude.shape[1])
before, began = memory.start_measuring(), time.perf_counter()
results = beam.pilots(paths, radio, 1e-6, torch.Generator()), beam.targets(paths, radio)
size = sum(result.nbytes for result in results)
print(json.dumps([time.perf_counter() - began, memory.peak(), (memory.peak() - before) / size]))
"""


@pytest.fixture(scope="module", autouse=True)
def _empty_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ADVMIMO_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.mark.parametrize(
    ("users", "aim"), [(35_000, "10 s, 1 GB"), (350_000, "ten times that time")]
)
def test_inputs_and_targets(record, users, aim):
    seconds, peak, growth = json.loads(run_apart(FEATURES, users).stdout)
    record(
        f"beam data, {users:,} users x 2", f"{seconds:.1f} s, {peak / 1e9:.2f} GB", f"aim: {aim}"
    )
    record(f"beam data, {users:,} users: memory over result", f"{growth:.2f}x", "")


def test_first_run(record):
    line = "attack --task beam --eps 0.01"
    record(f"advmimo {line}, first run", f"{command_seconds(line):.1f} s", "aim: 8 s")


@pytest.mark.slow
def test_quick_study(record, tmp_path):
    line = "reproduce beam --quick"
    seconds = command_seconds(line, "--out", tmp_path / "study")
    record(f"advmimo {line}", f"{seconds:.1f} s", "aim: 120 s")


@pytest.fixture(scope="module")
def contest(record):
    task, times = beam.BeamTask(), {}
    users = task.users.test[:1000]
    model = default_model(task).requires_grad_(False)
    yield model, task.users.inputs[users], task.users.targets(users), times
    if len(times) == 3:
        ratio = min(times["torch loop"], times["compiled torch loop"]) / times["advmimo"]
        record("beam network: against the fastest peer", f"{ratio:.2f}x", "aim: 1.25x")


@pytest.mark.parametrize("name", ["advmimo", "torch loop", "compiled torch loop"])
def test_pgd(benchmark, contest, name):
    model, x, targets, times = contest
    benchmark.group, benchmark.name = "PGD-40, beam, 2 networks x 1000 rows", name
    objective = SquaredError(targets)

    def ours():
        return attacks.pgd(model, x, objective, eps=0.01).x_adv

    attack = ours if name == "advmimo" else beam_loop(model, x, targets, "compiled" in name)
    x_adv = benchmark.pedantic(attack, warmup_rounds=1, rounds=3)
    times[name] = benchmark.stats["median"]
    reached, expected = (objective(model(rows)).mean().item() for rows in (x_adv, ours()))
    assert reached == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("knowledge", ["full", "no_phase"])
def test_over_the_air(record, knowledge):
    task = beam.BeamTask(threat="over_the_air", knowledge=knowledge)
    model = default_model(task).requires_grad_(False)
    test_set = task.test_set(model, Sampling(500))
    aim, seconds, reached = test_set.aims(model)[1], {}, {}
    for backend in ("auto", "torch") * 2:
        pgd = attacks.PGD(
            eps=task.default_eps,
            threat=test_set.threat,
            backend=backend,
            generator=torch.Generator().manual_seed(0),
        )
        began, result = time.perf_counter(), pgd(model, test_set.x, aim.objective)
        seconds[backend], reached[backend] = time.perf_counter() - began, result.value.mean().item()
        assert result.kernel == ("pass" if backend == "auto" else None)
    assert reached["auto"] == pytest.approx(reached["torch"], abs=0.02)
    record(
        f"beam over the air, {knowledge}, PGD-40 x 500: pass kernel against plain torch",
        f"{seconds['torch'] / seconds['auto']:.2f}x",
        f"{seconds['auto']:.1f} s against {seconds['torch']:.1f} s",
    )


@pytest.mark.parametrize("kernel", ["loop", "pass"])
def test_relus_that_are_off(record, kernel):
    task = beam.BeamTask()
    users, shipped, firing = task.users.test[:480], default_model(task), default_model(task)
    for network in firing:
        layers = (each for each in network.modules() if isinstance(each, nn.Linear))
        for depth, layer in enumerate(layers, 1):
            nn.init.constant_(layer.bias, 30.0**depth)
    x, error = task.users.inputs[users], SquaredError(task.users.targets(users))
    objective, steps = (error, 20) if kernel == "loop" else (error.__call__, 10)
    runs = [partial(attacks.pgd, m, x, objective, eps=0.01, steps=steps) for m in (shipped, firing)]
    with threads(1):
        (result, sparse_s), (_, full_s) = fastest(*runs, rounds=3)
    assert result.kernel == kernel
    record(
        f"beam, PGD on the {kernel} kernel: gain from ReLUs that are off",
        f"{full_s / sparse_s:.2f}x",
        "",
    )
