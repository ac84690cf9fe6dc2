"""The fork server of a builder. It compiles nothing itself, so it stays safe to fork.

The first message is the pickled (initializer, f_build, f_export), and the reply is None or an
error. Each later message is a BuildRequest or a list of directories, and the reply is a list of
BuildOutcome. If the connection closes, the server removes every directory that it was told of.
"""

import contextlib
import ctypes
import gc
import importlib
import math
import os
import resource
import shutil
import signal
import sys
import tarfile
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple, NoReturn

import cloudpickle

from ._tvm import build_module, import_intrinsics, ms, tvm

_PR_SET_PDEATHSIG = 1
_MAX_LEAK_KIB = 256 * 1024
_MAX_STDERR_BYTES = 2000
_MAX_WAIT_SECONDS = 3600
# Scripts match these prefixes of LocalBuilder's error messages.
_EXCEPTION_PREFIX = "LocalBuilder: An exception occurred\n"
_TIMEOUT_PREFIX = "LocalBuilder: Timeout, "


class BuildJob(NamedTuple):
    module_json: str
    target_json: str
    params: bytes | None
    directory: str


class BuildRequest(NamedTuple):
    jobs: list[BuildJob]
    max_workers: int
    timeout_seconds: float | None


class BuildOutcome(NamedTuple):
    artifact_path: str | None
    error: str | None


def _create_archive(path: str, members: list[str]) -> None:
    with tarfile.open(path, "w:gz", compresslevel=1, format=tarfile.GNU_FORMAT) as archive:
        for member in members:
            archive.add(member, os.path.basename(member))
            os.remove(member)  # LocalBuilder's directory has only the artifact


def _export_module(module: Any) -> str:
    path = os.path.join(tempfile.gettempdir(), "tvm_tmp_mod.tar")
    module.export_library(path, fcompile=_create_archive, workspace_dir=tempfile.gettempdir())
    return path


def _get_peak_memory_kib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class _Worker:
    """A forked process that builds jobs of one request, by index."""

    def __init__(self, build_job: Callable[[int], str], tuner: Connection) -> None:
        self.connection, child_end = Pipe()
        self._stderr_fd = os.memfd_create("stderr")
        self.job_index: int | None = None
        self.deadline = 0.0
        self._pid = os.fork()
        if self._pid == 0:
            tuner.close()
            self._serve_jobs(child_end, build_job)
        os.setpgid(self._pid, self._pid)
        child_end.close()

    def _serve_jobs(self, connection: Connection, build_job: Callable[[int], str]) -> NoReturn:
        try:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.dup2(self._stderr_fd, sys.stderr.fileno())
            self.connection.close()
            known_modules, memory_limit_kib = set(sys.modules), None
            while True:
                job_index = connection.recv()
                try:
                    outcome = BuildOutcome(str(build_job(job_index)), None)
                except BaseException:
                    outcome = BuildOutcome(None, _EXCEPTION_PREFIX + traceback.format_exc())
                sys.stdout.flush()
                memory_limit_kib = memory_limit_kib or _get_peak_memory_kib() + _MAX_LEAK_KIB
                new_modules = [name for name in sys.modules if name not in known_modules]
                known_modules.update(new_modules)
                connection.send((outcome, new_modules, _get_peak_memory_kib() > memory_limit_kib))
        finally:
            os._exit(1)

    def drain_stderr(self) -> bytes:
        output = os.pread(self._stderr_fd, os.fstat(self._stderr_fd).st_size, 0)
        os.ftruncate(self._stderr_fd, 0)
        os.lseek(self._stderr_fd, 0, os.SEEK_SET)
        return output

    def kill(self) -> str:
        """Kills the worker's process group. Returns the exit status and stderr, as text."""
        os.killpg(self._pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        output = self.drain_stderr()[-_MAX_STDERR_BYTES:].decode(errors="replace")
        self.connection.close()
        os.close(self._stderr_fd)
        if status < 0:
            return f"was killed by {signal.Signals(-status).name}\n{output}".rstrip()
        return f"exited with status {status}\n{output}".rstrip()


class _Server:
    def __init__(self, tuner: Connection) -> None:
        self._tuner = tuner
        initializer, f_build, f_export = cloudpickle.loads(tuner.recv())
        if initializer:
            initializer()
        self._f_build = ms.utils.get_global_func_with_default_on_worker(f_build, build_module)
        self._f_export = ms.utils.get_global_func_with_default_on_worker(f_export, _export_module)
        self._workers: list[_Worker] = []
        self._modules_to_import: list[str] = []
        self._directories: list[str] = []

    def _build_job(self, job: BuildJob) -> str:
        os.environ["TMPDIR"] = tempfile.tempdir = job.directory
        params = tvm.runtime.load_param_dict(bytearray(job.params)) if job.params else None
        module, target = map(tvm.ir.load_json, (job.module_json, job.target_json))
        return str(self._f_export(self._f_build(module, target, params)))

    def _preload_modules(self, jobs: list[BuildJob]) -> None:
        """Imports what earlier workers imported, so that later workers inherit it."""
        for target_json in {job.target_json for job in jobs}:
            if tvm.ir.load_json(target_json).kind.name not in ("llvm", "c"):
                import_intrinsics()
        for name in self._modules_to_import:
            with contextlib.suppress(Exception):  # a generated module cannot be imported by name
                importlib.import_module(name)
        self._modules_to_import.clear()
        gc.freeze()  # otherwise each worker's collector would copy all inherited pages

    def _kill_worker(self, worker: _Worker) -> str:
        self._workers.remove(worker)
        return worker.kill()

    def _receive_outcome(self, worker: _Worker) -> BuildOutcome:
        try:
            outcome, new_modules, has_leaked = worker.connection.recv()
        except (EOFError, OSError):
            reason = self._kill_worker(worker)
            return BuildOutcome(None, f"{_EXCEPTION_PREFIX}the build process {reason}")
        self._modules_to_import += new_modules
        sys.stderr.buffer.write(worker.drain_stderr())
        sys.stderr.flush()
        worker.job_index = None
        if has_leaked:
            self._kill_worker(worker)
        return BuildOutcome(*outcome)

    def _build_batch(self, request: BuildRequest) -> list[BuildOutcome]:
        jobs, timeout = request.jobs, request.timeout_seconds or math.inf
        self._preload_modules(jobs)
        queued_indices = list(reversed(range(len(jobs))))
        outcomes: dict[int, BuildOutcome] = {}
        while len(outcomes) < len(jobs):
            while len(self._workers) < min(request.max_workers, len(jobs) - len(outcomes)):
                self._workers.append(_Worker(lambda i: self._build_job(jobs[i]), self._tuner))
            for worker in self._workers:
                if worker.job_index is None and queued_indices:
                    worker.job_index = queued_indices.pop()
                    worker.deadline = time.monotonic() + timeout
                    with contextlib.suppress(OSError):  # wait() reports a dead worker
                        worker.connection.send(worker.job_index)
            busy = {each: each.job_index for each in self._workers if each.job_index is not None}
            seconds = min(min(each.deadline for each in busy) - time.monotonic(), _MAX_WAIT_SECONDS)
            readable = wait([self._tuner, *(worker.connection for worker in busy)], seconds)
            if self._tuner in readable:
                raise EOFError
            for worker, index in busy.items():
                if worker.connection in readable:
                    outcomes[index] = self._receive_outcome(worker)
                elif time.monotonic() >= worker.deadline:
                    self._kill_worker(worker)
                    error = f"{_TIMEOUT_PREFIX}killed after {timeout:g} seconds (timeout_sec)"
                    outcomes[index] = BuildOutcome(None, error)
        return [outcomes[index] for index in range(len(jobs))]

    def _handle_message(self, message: BuildRequest | list[str]) -> list[BuildOutcome]:
        self._directories = list(filter(os.path.exists, self._directories))
        if isinstance(message, list):
            self._directories += message
            return []
        self._directories += [job.directory for job in message.jobs]
        try:
            return self._build_batch(message)
        finally:
            while self._workers:
                self._kill_worker(self._workers[0])

    def serve_requests(self) -> None:
        try:
            while True:
                self._tuner.send(self._handle_message(self._tuner.recv()))
        except (EOFError, ConnectionError):  # the tuner died; an orderly stop sends SIGTERM
            for directory in self._directories:
                shutil.rmtree(directory, ignore_errors=True)


def main(fd: int) -> NoReturn:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    os.set_inheritable(fd, False)
    tuner = Connection(fd)
    try:
        try:
            server = _Server(tuner)
        except Exception:
            tuner.send(traceback.format_exc())
        else:
            tuner.send(None)
            server.serve_requests()
    except (EOFError, OSError, SystemExit):
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(0)
