"""Runs builds on the workers of a concurrent.futures.Executor, which may share no files with us."""

import concurrent.futures
import os
import socket
import tempfile
import threading
import uuid
from pathlib import Path
from typing import NamedTuple

from .._program import Error
from ._build_client import BuildClient
from ._build_server import BuildJob, BuildOutcome, BuildRequest
from ._tvm import tvm

_MAX_ATTEMPT_COUNT = 3


class _RemoteJob(NamedTuple):
    job: BuildJob
    callbacks: bytes
    timeout_seconds: float | None
    tvm_version: str
    attempt_id: str  # Dask would answer an identical call with the earlier attempt's failure


class _RemoteOutcome(NamedTuple):
    file_name: str = ""
    artifact: bytes = b""
    error: str | None = None


# On a worker: the idle build servers, and the callbacks that they were started with.
_idle_clients: list[tuple[bytes, BuildClient]] = []
_idle_clients_lock = threading.Lock()


def _acquire_client(callbacks: bytes) -> BuildClient:
    with _idle_clients_lock:
        # Servers of an earlier builder stop when they are dropped.
        _idle_clients[:] = [each for each in _idle_clients if each[0] == callbacks]
        return _idle_clients.pop()[1] if _idle_clients else BuildClient(callbacks)


def _build_on_worker(remote_job: _RemoteJob) -> _RemoteOutcome:
    if tvm.__version__ != remote_job.tvm_version:
        raise Error(
            f"the build worker on {socket.gethostname()} (PID {os.getpid()}) has TVM "
            f"{tvm.__version__}, but the tuner has TVM {remote_job.tvm_version}"
        )
    client = _acquire_client(remote_job.callbacks)
    client.wait_until_ready()
    try:
        with tempfile.TemporaryDirectory(prefix="rpcstack-build-") as directory:
            job = remote_job.job._replace(directory=directory)
            ((path, error),) = client.build(BuildRequest([job], 1, remote_job.timeout_seconds))
            if path is None:
                return _RemoteOutcome(error=error)
            return _RemoteOutcome(Path(path).name, Path(path).read_bytes())
    finally:
        with _idle_clients_lock:
            _idle_clients.append((remote_job.callbacks, client))


def _save_artifact(outcome: _RemoteOutcome, directory: str) -> BuildOutcome:
    if outcome.error:
        return BuildOutcome(None, outcome.error)
    path = Path(directory, Path(outcome.file_name).name)
    path.write_bytes(outcome.artifact)
    return BuildOutcome(str(path), None)


def build_on_executor(
    executor: concurrent.futures.Executor, callbacks: bytes, request: BuildRequest
) -> list[BuildOutcome]:
    """A build's own failure is an outcome, so an exception means that the worker was lost."""
    pending: dict[concurrent.futures.Future[_RemoteOutcome], int] = {}
    attempt_counts = [0] * len(request.jobs)
    outcomes: dict[int, BuildOutcome] = {}

    def submit_job(index: int) -> None:
        attempt_counts[index] += 1
        remote_job = _RemoteJob(
            *(request.jobs[index], callbacks, request.timeout_seconds),
            *(tvm.__version__, uuid.uuid4().hex),
        )
        pending[executor.submit(_build_on_worker, remote_job)] = index

    try:
        for index in range(len(request.jobs)):
            submit_job(index)
        while pending:
            for future in concurrent.futures.wait(pending, return_when="FIRST_COMPLETED").done:
                index = pending.pop(future)
                try:
                    outcome = future.result()
                except Error:
                    raise
                except Exception as error:
                    if attempt_counts[index] == _MAX_ATTEMPT_COUNT:
                        message = f"the executor failed {_MAX_ATTEMPT_COUNT} times on one build"
                        raise Error(f"{message}: {error!r}") from error
                    submit_job(index)
                else:
                    outcomes[index] = _save_artifact(outcome, request.jobs[index].directory)
    finally:
        for future in pending:
            future.cancel()
    return [outcomes[index] for index in range(len(request.jobs))]
