"""Clocks for the benchmarks. Whatever else the machine does can only add to a time."""

import time
from contextlib import contextmanager

import torch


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


@contextmanager
def threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
