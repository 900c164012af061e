"""Clocks for the benchmarks. Whatever else the machine does can only add to a time."""

import time
from contextlib import contextmanager

import torch


def timed(call):
    """Its result, and the seconds that it took."""
    began = time.perf_counter()
    return call(), time.perf_counter() - began


def fastest(call, rounds):
    """Its last result, and the seconds of the fastest round."""
    shortest = float("inf")
    for _ in range(rounds):
        result, seconds = timed(call)
        shortest = min(shortest, seconds)
    return result, shortest


@contextmanager
def threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
