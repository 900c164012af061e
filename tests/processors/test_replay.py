"""The comparison of processors passes equal arithmetic, and fails any other."""

import sys

import numpy as np
import pytest
import torch

from advmimo import backends
from advmimo.backends import extensions
from advmimo.backends.program.instructions import Ending, Kind
from tests.processors import replay
from tests.processors.comparison import judge, record, replayed, uncalled
from tests.processors.jobs import JOBS

pytestmark = pytest.mark.skipif("avx2" not in backends.instruction_sets(), reason="needs AVX2")
EXACT = (
    "attack, loop, dense, l2, margin, random start",
    "attack, pass, convolutional, linf, margin, early stop",
)


def recorded(*names):
    return [record(name, JOBS[name]) for name in names]


def answers_on(instruction_set, jobs):
    module = extensions.kernels(torch.device("cpu")).module
    return replayed(
        jobs, instruction_set, [sys.executable, "-IS", replay.__file__, module.__file__]
    )


def faults_on(instruction_set, jobs):
    return [
        judge(*each).fault for each in zip(jobs, answers_on(instruction_set, jobs), strict=True)
    ]


def test_only_the_same_arithmetic_gives_the_same_bits():
    jobs = recorded(*EXACT)
    assert faults_on("avx2", jobs) == [None, None]
    # The baseline of x86 rounds each product before it adds.
    assert all("wrote other bits" in fault for fault in faults_on("baseline", jobs))


def test_16_bit_products_elsewhere_would_show():
    (fault,) = faults_on("avx2", recorded("coarse_training_attack"))
    assert "not those of float32" in fault


@pytest.mark.parametrize(
    ("name", "change", "fault"),
    [
        ("planes, ReLU, 3, linf", lambda found: np.nextafter(found, -np.inf), "than underflow"),
        ("case_search, relu, 1, margin, l2", lambda found: found - 0.1, "below a point"),
        ("case_search, relu, 1, margin, l2", lambda found: found + 0.1, "not proven"),
        ("step_with_momentum, torch.float32", lambda found: found * 1.001, "step is another"),
    ],
)
def test_other_results_show(name, change, fault):
    (job,) = recorded(name)
    (answers,) = answers_on("avx2", [job])
    assert judge(job, answers) == (True, None)
    for number, content in job.recording.calls[-1].written.items():
        if (dtype := job.recording.memories[number].dtype).kind == "f":
            answers[-1][1][number] = change(np.frombuffer(content, dtype)).tobytes()
    assert fault in judge(job, answers).fault


def test_a_write_past_an_array_stops_the_replay(capfd):
    (job,) = recorded(EXACT[0])
    call = job.recording.calls[-1]
    number = next(iter(call.written))
    job.recording.memories[number].size -= 4
    call.given[number] = call.given[number][:-4]
    with pytest.raises(SystemExit, match="stopped in the job"):
        answers_on("avx2", [job])
    assert "attack_loop wrote outside its arrays" in capfd.readouterr().err


@pytest.mark.slow
def test_the_jobs_call_all_of_the_module_and_agree_with_a_real_avx512():
    jobs = recorded(*JOBS)
    assert "search_cases" in uncalled(jobs[:1])
    assert uncalled(jobs) == []
    calls = [call for job in jobs for call in job.recording.calls if call.name == "pack_program"]
    kinds, endings, *_ = zip(*(each for call in calls for each in call.arguments[0]), strict=True)
    assert (set(kinds), set(endings)) == (set(Kind), set(Ending))
    if "avx512" in backends.instruction_sets():
        assert faults_on("avx512", jobs) == [None] * len(jobs)
