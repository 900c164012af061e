"""Ctrl-C at any instant stops a job, and costs nothing that was finished."""

import itertools
import os
import random
import shutil
import signal
import sys
import time
from contextlib import suppress

import pytest
import torch
from torch import nn

from advmimo.experiments import (
    CertifyRun,
    TrainingRun,
    load_results,
    parse_study,
    run_certify,
    run_sweep,
    train_model,
)
from advmimo.io import load_checkpoint, save_checkpoint
from advmimo.tasks import beam
from advmimo_cli.main import main
from tests.support import without_timing

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs fork and signals"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]
SMALL = {"rows": "40-44", "antennas_y": 2, "antennas_z": 2, "used_subcarriers": 4}
PLAIN = "".join(f"{key} = {value!r}\n" for key, value in SMALL.items()) + (
    'task = "beam"\ntraining_steps = 3\nbatch_size = 32\nsamples = 20\nattack = "fgsm"\n'
)
PRIVATE_TOO = PLAIN + 'privacy_eps = ["none", 1]\n'
MORE = """eps = [0.01, 0.02]
[[grid]]
attack = ["fgsm", "random_sign"]
[[grid]]
privacy_eps = "none"
seed = 1
"""
STOPPED, FINISHED, WENT_ON, FAILED = range(4)
_HUNG_AFTER_S = 300


@pytest.fixture(autouse=True)
def _hears_ctrl_c():
    """A shell starts its background jobs with SIGINT ignored."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler


def test_interrupt_at_any_call_of_a_read_is_never_damage(tmp_path):
    """torch turns some into a ValueError."""
    save_checkpoint(tmp_path / "m.safetensors", nn.Sequential(nn.Linear(2, 2)))
    calls = []

    def count(frame, event, _):
        if event == "call" and "torch" in frame.f_code.co_filename:
            calls.append(frame.f_code.co_name)
            if len(calls) == chosen:
                signal.raise_signal(signal.SIGINT)

    def load():
        calls.clear()
        sys.setprofile(count)
        try:
            load_checkpoint(tmp_path / "m.safetensors")
        finally:
            sys.setprofile(None)

    chosen = 0
    load_checkpoint(tmp_path / "m.safetensors")
    load()
    # Later calls build the layers, and could leave torch's global modes switched.
    reads = [place + 1 for place, name in enumerate(calls) if name == "__getitem__"]
    for chosen in [1, *reads]:  # noqa: B007
        with pytest.raises(KeyboardInterrupt):
            load()


def test_swallowed_interrupt_stops_training_at_its_next_report(tmp_path):
    seen = []

    def swallow(label, done, total):
        seen.append(done)
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    run = TrainingRun(recipe={"steps": 30, "batch_size": 8})
    with pytest.raises(KeyboardInterrupt):
        train_model(beam.BeamTask(**SMALL), run, tmp_path / "m.safetensors", progress=swallow)
    assert (seen, list(tmp_path.iterdir())) == ([0], [])


def test_swallowed_interrupt_stops_a_certificate_at_its_next_report():
    seen = []

    def swallow(label, done, total):
        seen.append(label)
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    run = CertifyRun(task_settings={"arch": "model1"}, eps="1mm", samples=1, time_limit_s=0)
    with pytest.raises(KeyboardInterrupt):
        run_certify(run, progress=swallow)
    assert len(seen) == 1


def test_model_that_is_being_written_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGINT))
    run = TrainingRun(recipe={"steps": 2, "batch_size": 8})
    with pytest.raises(KeyboardInterrupt):
        train_model(beam.BeamTask(**SMALL), run, tmp_path / "m.safetensors")
    assert [file.name for file in tmp_path.iterdir()] == ["m.safetensors"]
    assert load_checkpoint(tmp_path / "m.safetensors").info["recipe"]["steps"] == 2


def interrupted(job, delay_s):
    """What became of `job` in a process whose group got SIGINT, as from a terminal."""
    ready, tell = os.pipe()
    if (child := os.fork()) == 0:
        outcome = FAILED
        try:
            os.setpgid(0, 0)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_HUNG_AFTER_S)
            heard, hear = os.pipe2(os.O_NONBLOCK)
            signal.set_wakeup_fd(hear)
            try:
                os.write(tell, b".")
                status = job()
                signal.signal(signal.SIGINT, signal.SIG_IGN)
            except KeyboardInterrupt:
                status = 130
            outcome = {130: STOPPED, 0: FINISHED}.get(status, FAILED)
            with suppress(BlockingIOError):
                outcome = WENT_ON if os.read(heard, 1) and outcome == FINISHED else outcome
        finally:
            os._exit(outcome)
    os.read(ready, 1)
    time.sleep(delay_s)
    os.killpg(child, signal.SIGINT)
    os.close(ready)
    os.close(tell)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def finished_work(out):
    files = [*out.glob("models/[!.]*.safetensors"), *out.glob("runs/*/*.json")]
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in files}


def check_random_interrupts(folder, study, count, job, skew):
    """Each meets a sweep of `study + MORE`, in a new folder or in one that has `study` done.

    A `skew` above 1 brings more of them early.
    """
    # torch's OpenMP pool hangs after a fork.
    torch.set_num_threads(1)
    begun, out = folder / "begun", folder / "out"
    (folder / "whole.toml").write_text(study + MORE)
    run_sweep(parse_study(study), begun, workers=1)
    began = time.monotonic()
    assert job() == 0
    whole_s, expected = time.monotonic() - began, load_results(out)
    assert expected["rows"]
    chance, outcomes = random.Random(0), []
    for attempt in itertools.takewhile(lambda _: outcomes.count(STOPPED) < count, range(9 * count)):
        shutil.rmtree(out)
        if attempt % 4:
            shutil.copytree(begun, out)
        before = finished_work(out)
        delay_s = whole_s * chance.random() ** skew
        outcomes.append(interrupted(job, delay_s))
        assert outcomes[-1] in (STOPPED, FINISHED), delay_s
        whole_s = min(whole_s, delay_s) if outcomes[-1] == FINISHED else whole_s
        after = finished_work(out)
        assert before.items() <= after.items(), delay_s
        resumed = run_sweep(parse_study(study + MORE), out, workers=1)
        assert after.items() <= finished_work(out).items(), delay_s
        assert not resumed["failures"]
        pairs = zip(without_timing(resumed), without_timing(expected), strict=True)
        assert all(row == wanted for row, wanted in pairs if row["privacy_eps"] is None)
    assert outcomes.count(STOPPED) == count


def test_random_interrupts_of_a_sweep(tmp_path):
    def job():
        return len(run_sweep(parse_study(PLAIN + MORE), tmp_path / "out", workers=1)["failures"])

    check_random_interrupts(tmp_path, PLAIN, 3, job, skew=2)


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "count", "skew"), [(1, 10, 2), (2, 1, 1)])
def test_random_interrupts_of_the_sweep_command(tmp_path, workers, count, skew):
    """ADVMIMO_INTERRUPTS=20 makes twenty times as many."""
    line = f"sweep {tmp_path}/whole.toml --out {tmp_path}/out --workers {workers}"
    count *= int(os.environ.get("ADVMIMO_INTERRUPTS", "1"))
    check_random_interrupts(tmp_path, PRIVATE_TOO, count, lambda: main(line.split()), skew)
