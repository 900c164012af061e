"""python -m tests.processors INSTRUCTION_SET COMMAND...; see .ci/neon and .ci/avx512."""

import sys
from collections import Counter

from tests.processors.comparison import judge, record, replayed, uncalled
from tests.processors.jobs import JOBS


def main(instruction_set, *command):
    jobs = [record(name, job) for name, job in JOBS.items()]
    if missing := uncalled(jobs):
        raise SystemExit(f"tests/processors/jobs.py has no job that calls {', '.join(missing)}")
    counts = Counter()
    for job, answers in zip(jobs, replayed(jobs, instruction_set, command), strict=True):
        is_identical, fault = judge(job, answers)
        counts["failed" if fault else "have AVX2's bits" if is_identical else "pass a check"] += 1
        if fault or not is_identical:
            print(f"{job.name}: {fault or 'other bits, as designed'}")
    calls = sum(len(job.recording.calls) for job in jobs)
    shares = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    print(f"{len(jobs)} jobs of {calls} calls: {shares}")
    return counts["failed"] > 0


sys.exit(main(*sys.argv[1:]))
