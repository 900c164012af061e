"""Where independent jobs run: in this process, in one process a core, or on a Dask cluster.

A job and its result travel as bytes, so no two machines need to share a disk.
"""

import functools
import logging
import os
import pickle
import queue
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from advmimo.errors import BackendError, InputError, check_count
from advmimo.runtime.interrupts import interruptible, uninterrupted
from advmimo.version import __version__

Tag = TypeVar("Tag")
Job = Callable[[], Any]
Cluster = Any
"""A Dask scheduler's address, or a cluster object such as dask-jobqueue's."""

# A worker takes up to a gigabyte.
_MOST_WORKERS_BY_DEFAULT = 16
_CLUSTER_JOBS_AT_ONCE = 512
_CONNECT_S = 10
_WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # glibc would give each large tensor back to the system, and fault its pages in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    # loky would take a task's data for a leak, and restart its worker.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",
}
_ONE_JOB_AT_A_TIME = threading.RLock()


class UnfitWorkerError(BackendError):
    """A job's answer in a process that would give it other numbers; the caller runs it itself."""


class Finished(NamedTuple, Generic[Tag]):
    tag: Tag
    value: Any = None
    error: Exception | None = None


@dataclass(frozen=True)
class Workers:
    submit: Callable[[bytes], Future[bytes]] | None = None
    """Without it, jobs run in this process."""
    at_once: int = 1

    def drain(self, waiting: deque[Tag], make_job: Callable[[Tag], Job]) -> Iterator[Finished[Tag]]:
        """Each tag's outcome, as it comes. More tags may be added to `waiting` meanwhile."""
        running: dict[Future[bytes], Tag] = {}
        # Ctrl-C within `concurrent.futures.wait` can leave a future locked, and its thread stuck.
        done: queue.SimpleQueue[Future[bytes]] = queue.SimpleQueue()
        while waiting or running:
            with interruptible():
                if not waiting or len(running) >= self.at_once:
                    future = done.get()
                    outcome = _collected(running.pop(future), future, make_job)
                elif self.submit is None:
                    outcome = _here(waiting.popleft(), make_job)
                else:
                    tag = waiting.popleft()
                    try:
                        job = pack(make_job(tag))
                        with uninterrupted():
                            future = self.submit(job)
                            future.add_done_callback(done.put)
                        running[future] = tag
                        continue
                    except Exception as error:
                        outcome = Finished(tag, error=error)
            yield outcome


def _here(tag: Tag, make_job: Callable[[Tag], Job]) -> Finished[Tag]:
    try:
        return Finished(tag, make_job(tag)())
    except Exception as error:
        return Finished(tag, error=error)


def _collected(tag: Tag, future: Future[bytes], make_job: Callable[[Tag], Job]) -> Finished[Tag]:
    try:
        with uninterrupted():
            packed = future.result()
        return Finished(tag, pickle.loads(packed))
    except CancelledError:
        raise BackendError("lost the cluster's scheduler; finished work is kept") from None
    except UnfitWorkerError as error:
        _warn_once(f"Jobs run in this process, one at a time, because {error}.")
        return _here(tag, make_job)
    except Exception as error:
        return Finished(tag, error=error)


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def pack(value: object) -> bytes:
    import cloudpickle  # only here, so that a bare compute node can do without it

    return bytes(cloudpickle.dumps(value))


def open_workers(
    jobs: int, device: torch.device | str, count: int | None = None, cluster: Cluster = None
) -> AbstractContextManager[Workers]:
    """By default a process for each of torch's threads; a GPU is fed by this process alone."""
    if count is not None:
        check_count("workers", count, most=1024)
    if cluster is not None:
        if count is not None:
            raise InputError("--workers is for this machine; a cluster brings its own")
        return _dask(cluster)
    if count is None:
        on_cpu = str(device).lower().startswith("cpu")
        count = min(torch.get_num_threads(), _MOST_WORKERS_BY_DEFAULT) if on_cpu else 1
    count = min(count, jobs)
    return _processes(count) if count > 1 else nullcontext(Workers())


@contextmanager
def one_thread() -> Iterator[None]:
    """Sums round by how they are split, so this gives the same numbers wherever a job runs."""
    with _ONE_JOB_AT_A_TIME:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def _run_packed(version: str, job: bytes) -> bytes:
    if version != __version__:
        raise BackendError(f"a worker has advmimo {__version__}, not {version}")
    with one_thread():
        return pack(pickle.loads(job)())


@contextmanager
def _processes(count: int) -> Iterator[Workers]:
    """A pool of one for each, because a process that dies takes its whole pool's jobs with it."""
    import loky

    def new_pool() -> Any:
        return loky.ProcessPoolExecutor(
            1, initializer=_serve, initargs=(os.getpid(),), env=_WORKER_ENVIRONMENT
        )

    pools = [new_pool() for _ in range(count)]
    idle: queue.SimpleQueue[int] = queue.SimpleQueue()
    for place in range(count):
        idle.put(place)

    def run(job: bytes) -> bytes:
        place = idle.get()
        try:
            return bytes(pools[place].submit(_run_packed, __version__, job).result())
        except loky.BrokenProcessPool as error:
            pools[place] = new_pool()
            raise BackendError(
                "its worker process died; if memory ran out, lower --workers"
            ) from error
        finally:
            idle.put(place)

    with ThreadPoolExecutor(count) as threads:
        try:
            yield Workers(lambda job: threads.submit(run, job), 2 * count)
        finally:
            with uninterrupted():
                threads.shutdown(wait=False, cancel_futures=True)
                for pool in pools:
                    pool.shutdown(kill_workers=True)


def _serve(parent: int) -> None:
    """Ctrl-C is for the parent to answer, and a worker must not outlive it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def _dask(cluster: Cluster) -> Iterator[Workers]:
    try:
        import dask
        from distributed import Client
    except ImportError as error:
        raise BackendError("a cluster needs Dask; install advmimo's `cluster` extra") from error
    try:
        client = Client(cluster, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise BackendError(f"cannot reach a Dask scheduler at {cluster}: {error}") from error
    # Dask's advice, to scatter large inputs, would lose them with the worker that held them.
    with client, dask.config.set({"distributed.admin.large-graph-warning-threshold": "4GB"}):
        if not client.nthreads():
            logging.getLogger(__name__).warning("The cluster has no worker yet; waiting for one.")
        executor = client.get_executor(pure=False)
        yield Workers(
            lambda job: executor.submit(_run_packed, __version__, job), _CLUSTER_JOBS_AT_ONCE
        )
