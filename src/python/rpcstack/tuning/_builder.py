"""MetaSchedule's builder interface, over a fork server or a concurrent.futures.Executor."""

import atexit
import concurrent.futures
import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

import cloudpickle

from ._build_client import BuildClient
from ._build_executor import build_on_executor
from ._build_server import BuildJob, BuildOutcome, BuildRequest
from ._run import get_current_run
from ._tvm import derived_object, iterate_statements, ms, raise_lost_interrupt, tvm

_directory_owners: dict[str, int] = {}  # build directories that may exist, and their creator's PID


def _create_directory() -> str:
    directory = tempfile.mkdtemp(prefix="rpcstack-build-")
    _directory_owners[directory] = os.getpid()
    return directory


def _remove_directories(directories: list[str]) -> None:
    for directory in directories:
        if _directory_owners.pop(directory, None) == os.getpid():
            shutil.rmtree(directory, ignore_errors=True)


atexit.register(lambda: _remove_directories(list(_directory_owners)))


def _remove_after_run(directories: list[str]) -> None:
    """TVM removes an artifact after measuring it, which an interrupted run does not reach."""

    def remove(error_type: object, *_: object) -> None:
        # Artifacts that outlive a complete run were kept by the script's measure_callbacks.
        _remove_directories(
            [each for each in directories if error_type or not _contains_files(each)]
        )

    if run := get_current_run():
        run.cleanup.push(remove)


def _contains_files(directory: str) -> bool:
    return any(names for _, _, names in os.walk(directory))


def _get_unroll_limit(module: Any) -> int:
    """Returns the largest unroll limit in `module`, which predicts a long build best."""
    for function in module.functions.values():
        for statement in iterate_statements(function.body):
            annotations = getattr(statement, "annotations", None) or {}
            if limit := annotations.get("pragma_auto_unroll_max_step"):
                return int(limit)
    return 0


def _create_job(build_input: Any) -> BuildJob:
    params = bytes(tvm.runtime.save_param_dict(build_input.params)) if build_input.params else None
    module, target = map(tvm.ir.save_json, (build_input.mod, build_input.target))
    return BuildJob(module, target, params, _create_directory())


@derived_object
class Builder(ms.builder.PyBuilder):  # type: ignore[misc]
    """Replaces LocalBuilder, and takes its keywords. `executor` runs the builds elsewhere."""

    def __init__(
        self,
        *,
        max_workers: int | None = None,
        timeout_sec: float | None = 30.0,
        f_build: str | Callable[..., Any] | None = None,
        f_export: str | Callable[..., str] | None = None,
        initializer: Callable[[], None] | None = None,
        executor: concurrent.futures.Executor | None = None,
        _client: BuildClient | None = None,
    ) -> None:
        if max_workers is not None and max_workers < 1:
            raise ValueError(f"max_workers must be at least 1, not {max_workers}")
        # An executor has its own limit, and max_workers then only sizes Search's batches.
        self.max_workers = max_workers or (None if executor else len(os.sched_getaffinity(0)))
        self.timeout_sec = timeout_sec
        self.f_build, self.f_export, self.initializer = f_build, f_export, initializer
        self.executor = executor
        self._callbacks = cloudpickle.dumps((initializer, f_build, f_export))
        has_local_callbacks = not executor and (f_build or f_export or initializer)
        if has_local_callbacks:
            self._client = BuildClient(self._callbacks)
            self._client.wait_until_ready()
        else:
            # The server imports TVM while the tuner searches. With an executor, its only job is
            # to remove the build directories if the tuner is killed.
            self._client = _client or BuildClient(cloudpickle.dumps((None, None, None)))

    def copy(self, **keywords: Any) -> Any:
        """Returns Builder(**keywords), which shares this builder's server if it can."""
        return Builder(**keywords, _client=self._client)

    def _run_jobs(self, jobs: list[BuildJob]) -> list[BuildOutcome]:
        request = BuildRequest(jobs, self.max_workers or 1, self.timeout_sec)
        if self.executor is None:
            return self._client.build(request)
        self._client.register_directories([job.directory for job in jobs])
        return build_on_executor(self.executor, self._callbacks, request)

    def build(self, build_inputs: list[Any]) -> list[Any]:
        raise_lost_interrupt()
        for directory in list(_directory_owners):
            if not os.path.exists(directory):
                _directory_owners.pop(directory, None)
        inputs = list(build_inputs)
        # Long builds start first, so that none runs alone at the end.
        order = sorted(range(len(inputs)), key=lambda i: -_get_unroll_limit(inputs[i].mod))
        jobs: list[BuildJob] = []
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(lambda: _remove_directories([job.directory for job in jobs]))
            self._client.wait_until_ready()
            jobs.extend(_create_job(inputs[index]) for index in order)
            outcomes = self._run_jobs(jobs)
            on_failure.pop_all()
        pairs = zip(jobs, outcomes, strict=True)
        _remove_directories([job.directory for job, outcome in pairs if outcome.error])
        _remove_after_run([job.directory for job in jobs])
        outcome_by_index = dict(zip(order, outcomes, strict=True))
        return [ms.builder.BuilderResult(*outcome_by_index[i]) for i in range(len(inputs))]

    def close(self) -> None:
        """Stops the builder's processes, as garbage collection does. build() restarts them."""
        self._client.close()
