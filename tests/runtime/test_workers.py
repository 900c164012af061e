"""Other processes give the numbers that this one does, also when one of them is killed."""

import os
import signal
import socket
from collections import deque
from contextlib import suppress
from functools import partial

import pytest
import torch

from advmimo import BackendError
from advmimo.experiments import parse_study, run_sweep
from advmimo.runtime import workers
from advmimo.tasks import power
from tests.support import SMALL_BEAM_STUDY, without_timing

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address=None,
        silence_logs=50,
        env={"ADVMIMO_CACHE": str(tmp_path_factory.mktemp("workers"))},
    ) as started:
        yield started


@pytest.mark.slow
def test_simulation_on_a_cluster(cluster, run):
    options = "--drops 120 --cells 2 --users 2 --antennas 4 --realisations 10"
    run(f"simulate {options} --out there.safetensors --cluster {cluster.scheduler_address}")
    run(f"simulate {options} --out here.safetensors")
    there, here = (power.load_dataset(f"{name}.safetensors") for name in ("there", "here"))
    torch.testing.assert_close(there.tensors, here.tensors, rtol=0, atol=0)


@pytest.mark.slow
def test_sweep_on_a_cluster_whose_worker_is_killed(cluster, tmp_path):
    mark = tmp_path / "killed"

    class KilledInItsSecondJob(distributed.WorkerPlugin):
        started = 0

        def transition(self, key, start, finish, **_):
            self.started += finish == "executing"
            if self.started == 2 and finish == "executing":
                with suppress(FileExistsError):
                    mark.touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)

    with distributed.Client(cluster.scheduler_address) as client:
        client.register_plugin(KilledInItsSecondJob())
    study = parse_study(SMALL_BEAM_STUDY + "seed = [0, 1]")
    there = run_sweep(study, tmp_path / "there", cluster=cluster.scheduler_address)
    here = run_sweep(study, tmp_path / "here", workers=1)
    assert mark.exists()
    assert not there["failures"]
    assert len(here["rows"]) == 16
    assert without_timing(there) == without_timing(here)
    assert there["maps"] == here["maps"]


def test_local_worker_that_dies_fails_only_its_own_job():
    jobs = {"dies": partial(os._exit, 1), "raises": partial(int, "x")}
    jobs |= {number: partial(pow, number, 2) for number in range(4)}
    with workers.open_workers(len(jobs), "cpu", 2) as pool:
        finished = {each.tag: each for each in pool.drain(deque(jobs), jobs.get)}
    assert "process died" in str(finished["dies"].error)
    assert isinstance(finished["raises"].error, ValueError)
    assert [finished[number].value for number in range(4)] == [0, 1, 4, 9]


def test_absent_scheduler_is_named(monkeypatch):
    monkeypatch.setattr(workers, "_CONNECT_S", 0.2)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(BackendError, match="cannot reach a Dask scheduler"):
            power.simulate(1, cluster=address)
