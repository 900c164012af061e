"""Records the jobs on AVX2, has another processor repeat them, and judges what comes back."""

import marshal
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from advmimo.backends import extensions
from advmimo.backends.curves import curve_of
from tests.processors.recording import Recording, recording
from tests.processors.replay import PREFIX

REFERENCE = "avx2"
# The second is scalar code, the same for every instruction set, that calls back into NumPy.
NOT_KERNELS = {"instruction_sets", "fill_gaussian"}


class RecordedJob(NamedTuple):
    name: str
    recording: Recording
    check: Callable[[], None] | None
    """Asserts what must hold of the job's tensors. Without one, the bits must be AVX2's."""


class Verdict(NamedTuple):
    is_identical: bool
    fault: str | None


def record(name, job):
    # A cached table would be older than the recording, which then could not find it.
    curve_of.cache_clear()
    torch.manual_seed(0)
    with recording(REFERENCE) as made, extensions.use_threads(1):
        check = job()
    assert any(call.written for call in made.calls), f"{name} reached no kernel"
    return RecordedJob(name, made, check)


def uncalled(jobs):
    """The module's functions and methods that no job calls."""
    module = extensions.kernels(torch.device("cpu")).module
    owners = [module, *(each for each in vars(module).values() if isinstance(each, type))]
    names = {name for owner in owners for name in vars(owner) if callable(getattr(owner, name))}
    names -= NOT_KERNELS | {owner.__name__ for owner in owners}
    called = {call.name for job in jobs for call in job.recording.calls}
    return sorted(name for name in names - called if not name.startswith("_"))


def replayed(jobs, instruction_set, command):
    """The answers to each job, from a command that ends as replay.py's does."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "recording")
        path.write_bytes(marshal.dumps([job.recording.portable() for job in jobs], 4))
        done = subprocess.run([*command, path, instruction_set], stdout=subprocess.PIPE, text=True)
    lines = done.stdout.splitlines()
    answers = [line.removeprefix(PREFIX) for line in lines if line.startswith(PREFIX)]
    if len(answers) < len(jobs):
        last = "\n".join([line for line in lines if not line.startswith(PREFIX)][-40:])
        raise SystemExit(f"{last}\nThe replay stopped in the job {jobs[len(answers)].name!r}")
    return [marshal.loads(bytes.fromhex(answer)) for answer in answers]


def judge(job, answers):
    differences = list(_differences(job.recording, answers))
    if job.check is None:
        return Verdict(not differences, differences[0] if differences else None)
    memories = job.recording.memories
    own = [memory.read() for memory in memories]
    for call, (_, others) in zip(job.recording.calls, answers, strict=True):
        for number, content in (call.written | others).items():
            memories[number].write(content)
    try:
        job.check()
    except AssertionError as error:
        return Verdict(not differences, str(error) or "its check fails")
    finally:
        for memory, content in zip(memories, own, strict=True):
            memory.write(content)
    return Verdict(not differences, None)


def _differences(made, answers):
    contents = {}
    for call, (returned, others) in zip(made.calls, answers, strict=True):
        contents |= call.given | call.written
        if returned != call.returned:
            yield f"{call.name} returned {returned}, not {call.returned}"
        for number, content in others.items():
            dtype = made.memories[number].dtype
            found, expected = (np.frombuffer(each, dtype) for each in (content, contents[number]))
            bits = f"V{dtype.itemsize}"
            # The sign and the payload of a NaN are the processor's choice.
            are_nan = np.isnan(found) & np.isnan(expected)
            differ = (found.view(bits) != expected.view(bits)) & ~are_nan
            if differ.any():
                at = differ.argmax()
                yield (
                    f"{call.name} wrote other bits in {differ.sum()} of {len(differ)} numbers, "
                    f"first {found[at]!r} for {expected[at]!r} at {at}"
                )
