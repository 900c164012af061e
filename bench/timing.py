"""Clocks for the benchmarks. Whatever else the machine does can only add to a time."""

import subprocess
import sys
import time
from contextlib import contextmanager

import torch

from advmimo.training import train


def timed(call):
    """Its result, and the seconds that it took."""
    began = time.perf_counter()
    return call(), time.perf_counter() - began


def fastest(*calls, rounds):
    """For each call, its last result and its fewest seconds.

    They take turns, so that a slow spell of the machine falls on all of them.
    """
    best = [(None, float("inf"))] * len(calls)
    for _ in range(rounds):
        for place, call in enumerate(calls):
            result, seconds = timed(call)
            best[place] = result, min(best[place][1], seconds)
    return best


def command_seconds(line, *more):
    """Of an `advmimo` command, in a process of its own."""
    command = [sys.executable, "-m", "advmimo_cli", *line.split(), *more]
    done, seconds = timed(lambda: subprocess.run(command, capture_output=True, check=False))
    assert done.returncode == 0, done.stderr
    return seconds


def training_seconds(plan, first, **options):
    """Trains, and gives the time of the steps from `first` on. A report waits for the device."""
    times = {}
    train(plan, progress=lambda _, done, __: times.update({done: time.perf_counter()}), **options)
    return times[plan.recipe.steps] - times[first]


@contextmanager
def threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
