"""Kills, full disks, read-only caches and threads lose nothing."""

import errno
import os
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from advmimo.io.files import write_atomically
from advmimo.runtime import cache
from advmimo.training import Plan, Recipe, Records, train
from tests.support import linear

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and resource limits")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_kill_at_any_line_of_a_write_leaves_the_old_file_or_the_new(tmp_path):
    path, old, new, seen = tmp_path / "file", b"old", b"new" * 100_000, set()

    def write_until(lines):
        def trace(frame, event, _):
            nonlocal lines
            lines -= frame.f_code is write_atomically.__code__
            if lines < 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return trace

        sys.settrace(trace)
        write_atomically(path, new)

    for lines in range(100):
        path.write_bytes(old)
        if (child := os.fork()) == 0:
            try:
                write_until(lines)
            finally:
                os._exit(0)
        if os.waitpid(child, 0)[1] == 0:
            break
        seen.add(path.read_bytes())
    assert seen == {old, new}


def test_write_that_runs_out_of_room_names_its_file_and_keeps_the_old(run, tmp_path):
    import resource

    line = "simulate --cells 2 --users 2 --antennas 2 --realisations 2 --out d.safetensors --drops"
    run(f"{line} 50")
    old = (tmp_path / "d.safetensors").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(old) + 1000, limits[1]))
    try:
        error = run(f"{line} 100", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.endswith(f"d.safetensors: {os.strerror(errno.EFBIG)}\n")
    assert (tmp_path / "d.safetensors").read_bytes() == old
    assert [file.name for file in tmp_path.glob("*.partial/*")] == ["50-100.safetensors"]
    assert not list(tmp_path.glob(".*"))
    assert "holds 100 drops" in run(f"{line} 100")


def test_read_only_cache_lends_what_it_has(tmp_path, monkeypatch, caplog):
    with cache.cached_file("kept") as path:
        path.write_text("content")

    def refuse(**_):
        raise OSError(errno.EROFS, "Read-only file system")

    # Permissions would not stop root.
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    with cache.cached_file("kept") as kept, cache.cached_file("new") as new:
        assert kept.read_text() == "content"
        new.write_text("more")
    assert not (cache.cache_folder() / "new").exists()
    assert "Cannot write to the cache" in caplog.text


def test_training_in_several_threads_follows_each_seed():
    x, first = torch.randn(64, 4), torch.randn(32, 4)

    def weights(seed):
        network = nn.Sequential(layers[seed].pop(), nn.Dropout(0.5))
        plan = Plan(network=network, records=Records(x, x.repeat(1, 8)), recipe=Recipe(steps=40))
        return train(plan, seed=seed)[0].weight

    layers = [[linear(first), linear(first)] for _ in range(4)]
    state = torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(weights, range(4)))
    assert torch.equal(torch.get_rng_state(), state)
    assert all(map(torch.equal, together, map(weights, range(4))))
