"""MetaSchedule's runner interface, over librpcstack's measurer. See rpcstack-runner(7)."""

import dataclasses
import functools
import math
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._native import encode
from .._program import Error
from .._stack import LocalRPC
from .._tracker_selection import select_tracker
from ._measurer import Batch, Candidate, Measurer, Options, Request, Results, Span
from ._reference import AllocationError, Reference, TaskData, prepare_task
from ._run import PendingBatch, UnsupportedError, get_pending_batch
from ._tvm import derived_object, ms, tvm

_INT_MAX = 2**31 - 1
_MIN_SAMPLE_SECONDS = 0.005
_DEVICES_BY_TARGET_KIND = {"llvm": "cpu", "c": "cpu", "nvptx": "cuda"}


@dataclasses.dataclass
class _TaskState:
    """What carries over from one batch of a task to the next."""

    reference: Reference
    baseline: Candidate | None = None  # the best kernel so far
    baseline_seconds: float = 0

    def update_baseline(self, candidates: list[Candidate], results: Results) -> None:
        if self.baseline and isinstance(results[-1], str):
            self.baseline, self.baseline_seconds = None, 0
        for candidate, result in zip(candidates, results, strict=False):
            if isinstance(result, float) and result < (self.baseline_seconds or math.inf):
                self.baseline, self.baseline_seconds = candidate, result


def _check_number(name: str, value: Any, minimum: int, kind: Any = int | float) -> Any:
    if not (isinstance(value, kind) and minimum <= value <= _INT_MAX):
        noun = "an integer" if kind is int else "a number"
        raise Error(f"{name} must be {noun} from {minimum} to {_INT_MAX}, not {value!r}")
    return value


def _create_candidate(path: str, module: bytes, signature: bytes) -> Candidate:
    return Candidate(Span(module), Span(signature), os.fsencode(os.path.splitext(path)[1]))


def _get_group_key(runner_input: Any) -> tuple[object, ...]:
    """Inputs without a task can share test data only if their arguments have the same sizes."""
    arguments = [(str(info.dtype), math.prod(info.shape)) for info in runner_input.args_info]
    return str(runner_input.device_type), *arguments


def _close_runner(measurers: dict[int, Measurer], private_stack: LocalRPC | None) -> None:
    if measurer := measurers.get(os.getpid()):
        measurer.cancel_batches()
    if private_stack:
        private_stack.terminate()


@derived_object
class Runner(ms.runner.PyRunner):  # type: ignore[misc]
    """Measures each batch on every device of a key.

    It takes the keywords of TVM's RPCRunner and LocalRunner. Others are flags of a private stack.
    """

    def __init__(
        self,
        rpc_config: Any = None,
        evaluator_config: Any = None,
        cooldown_sec: float = 0,
        alloc_repeat: int = 1,
        *,
        timeout_sec: float | None = None,
        max_workers: int | None = None,
        f_alloc_argument: Callable[..., Any] | str | None = None,
        f_create_session: object = None,
        f_upload_module: object = None,
        f_run_evaluator: object = None,
        f_cleanup: object = None,
        initializer: Callable[[], None] | None = None,
        enable_cpu_cache_flush: bool = False,
        check_outputs: bool = True,
        **flags: Any,
    ) -> None:
        unsupported = {
            "f_create_session": f_create_session,
            "f_upload_module": f_upload_module,
            "f_run_evaluator": f_run_evaluator,
            "f_cleanup": f_cleanup,
        }
        if names := [name for name, value in unsupported.items() if value is not None]:
            raise UnsupportedError(
                f"Runner cannot call {', '.join(names)}, since the device loads, times and removes "
                "each candidate in one request; use TVM's RPCRunner for such a callback"
            )
        config = rpc_config or ms.runner.RPCConfig()
        evaluator = evaluator_config or ms.runner.EvaluatorConfig(1, 1, 0)
        timeout_sec = (config.session_timeout_sec or 0) if timeout_sec is None else timeout_sec
        max_workers = _INT_MAX if max_workers is None else max_workers
        min_repeat_seconds = _check_number("min_repeat_ms", evaluator.min_repeat_ms, 0) / 1e3
        self._options = Options(
            priority=_check_number("session_priority", config.session_priority, -_INT_MAX, int),
            lease_limit=_check_number("max_workers", max_workers, 1, int),
            timeout_seconds=_check_number("timeout_sec", timeout_sec, 0),
            cooldown_seconds=_check_number("cooldown_sec", cooldown_sec, 0),
            min_sample_seconds=max(min_repeat_seconds, _MIN_SAMPLE_SECONDS),
            min_call_count=_check_number("number", evaluator.number, 1, int),
            min_sample_count=_check_number("repeat", evaluator.repeat, 1, int),
            flushes_cache=enable_cpu_cache_flush or evaluator.enable_cpu_cache_flush,
        )
        if initializer:
            initializer()
        allocate: Any = f_alloc_argument
        if isinstance(allocate, str):
            allocate = tvm.get_global_func(allocate)
        self._prepare_task = functools.partial(
            prepare_task,
            f_alloc_argument=allocate,
            alloc_repeat=_check_number("alloc_repeat", alloc_repeat, 1, int),
            check_outputs=check_outputs,
        )
        self._checks_outputs = check_outputs
        self.error_prefix = ""  # that of the runner of TVM's that this one replaces

        host, port, key, private_stack = select_tracker(
            config.tracker_host, config.tracker_port, config.tracker_key, flags
        )
        self._measurers: dict[int, Measurer] = {}  # by process, since threads do not survive a fork
        self._finalizer = weakref.finalize(self, _close_runner, self._measurers, private_stack)
        self.rpc_config = config._replace(tracker_host=host, tracker_port=port, tracker_key=key)
        self._options.tracker_host, self._options.tracker_key = encode(host), encode(key)
        self._options.tracker_port = port

    def run(self, runner_inputs: list[Any]) -> list[Any]:
        measurer, pending = self._get_measurer(), get_pending_batch()
        inputs = list(runner_inputs)
        futures: list[Any] = [None] * len(inputs)
        groups: dict[object, dict[int, bytes]] = {}
        for index, runner_input in enumerate(inputs):
            path = str(runner_input.artifact_path)
            try:
                module = Path(path).read_bytes()
                problem = None if module else "the file is empty"
            except OSError as error:
                problem = error.strerror
            if problem:
                futures[index] = self._create_failed_future(f"cannot read {path}: {problem}")
            else:
                key = None if pending else _get_group_key(runner_input)
                groups.setdefault(key, {})[index] = module
        for modules in groups.values():
            try:
                batch = self._submit_batch(measurer, pending, inputs, modules)
            except AllocationError as error:
                for index in modules:
                    futures[index] = self._create_failed_future(str(error))
                continue
            for position, index in enumerate(modules):
                result = functools.partial(self._wait_for_result, batch, position)
                futures[index] = ms.runner.RunnerFuture(batch.is_done, result)
        return futures

    def measure_archives(
        self,
        reference: Reference,
        args_info: list[Any],
        archives: list[bytes],
        baseline: tuple[bytes, float] | None,
    ) -> list[Any]:
        """Measures CPU kernels outside a run. `baseline` is the best one so far, with its time."""
        data = self._prepare_task([args_info], reference)
        state = _TaskState(reference)
        if baseline:
            state.baseline = _create_candidate("baseline.tar", baseline[0], data.signatures[0])
            state.baseline_seconds = baseline[1]
        candidates = [_create_candidate("new.tar", each, data.signatures[0]) for each in archives]
        batch = self._submit_candidates(self._get_measurer(), "cpu", data, candidates, state)
        return list(map(self._create_result, batch.wait_for_results()[: len(archives)]))

    def call_function(self, name: str) -> str:
        """Calls a global function, which takes no arguments and returns a string, on one device."""
        batch = self._get_measurer().submit(Request(query_function=encode(name)), lambda _: None)
        return str(batch.wait_for_results()[0])

    def close(self) -> None:
        """Releases its devices, and stops its private stack. Garbage collection does the same."""
        self._finalizer()

    def _get_measurer(self) -> Measurer:
        if not self._finalizer.alive:
            raise Error("the runner is closed")
        pid = os.getpid()
        return self._measurers.get(pid) or self._measurers.setdefault(pid, Measurer(self._options))

    def _create_result(self, result: float | str) -> Any:
        if isinstance(result, str):
            return ms.runner.RunnerResult(None, self.error_prefix + result)
        return ms.runner.RunnerResult([result], None)

    def _create_failed_future(self, message: str) -> Any:
        result = self._create_result(f"rpcstack: {message}")
        return ms.runner.RunnerFuture(lambda: True, lambda: result)

    def _wait_for_result(self, batch: Batch, position: int) -> Any:
        """A method, so that a future keeps the runner and its private stack alive."""
        return self._create_result(batch.wait_for_results()[position])

    def _get_task_state(self, pending: PendingBatch) -> _TaskState:
        """A resumed run starts with the database's best record as its baseline."""
        if pending.task.measurement is None:
            state = _TaskState(Reference(pending.task.module))
            if record := pending.run.build_best_record(pending.task):
                path, args_info, state.baseline_seconds = record
                signature = self._prepare_task([args_info], state.reference).signatures[0]
                state.baseline = _create_candidate(path, Path(path).read_bytes(), signature)
            pending.task.measurement = state
        assert isinstance(pending.task.measurement, _TaskState)
        return pending.task.measurement

    def _submit_batch(
        self,
        measurer: Measurer,
        pending: PendingBatch | None,
        inputs: list[Any],
        modules: dict[int, bytes],
    ) -> Batch:
        """`modules` has the contents of the artifacts to measure, by their index in `inputs`."""
        device_type = str(inputs[next(iter(modules))].device_type)
        device_type = _DEVICES_BY_TARGET_KIND.get(device_type, device_type)
        state = self._get_task_state(pending) if pending else None
        data = self._prepare_task(
            [inputs[index].args_info for index in modules],
            state.reference if state else None,
            [pending.candidates[index].sch.mod for index in modules] if pending else None,
        )
        candidates = [
            _create_candidate(str(inputs[index].artifact_path), module, signature)
            for (index, module), signature in zip(modules.items(), data.signatures, strict=True)
        ]
        batch = self._submit_candidates(measurer, device_type, data, candidates, state)
        if pending:
            pending.run.cleanup.callback(batch.cancel)
        return batch

    def _submit_candidates(
        self,
        measurer: Measurer,
        device_type: str,
        data: TaskData,
        candidates: list[Candidate],
        state: _TaskState | None,
    ) -> Batch:
        baseline = [state.baseline] if state and state.baseline else []
        request = Request(
            (Candidate * (len(candidates) + len(baseline)))(*candidates, *baseline),
            len(candidates),
            state.baseline_seconds if state else 0,
            int(tvm.device(device_type).dlpack_device_type()),
            data.task_id,
            Span(data.task),
            compares_outputs=self._checks_outputs and not data.has_reference,
        )
        return measurer.submit(
            request, lambda results: state.update_baseline(candidates, results) if state else None
        )
