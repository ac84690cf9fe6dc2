"""Builds a model's kernels, and spends the available time where it can shorten the model most."""

import dataclasses
import math
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .._program import Error
from ..tuning._allocation import estimate_gain
from ..tuning._reference import Reference
from ..tuning._run import Task, get_seconds
from ..tuning._target import Processor
from ..tuning._tvm import get_python_instance, ms, tvm
from ._kernels import Kernel
from ._ranking import ParameterSearch
from ._schedule import Parameters, Scheduler, get_parameters

_MIN_BATCH_SIZE = 4
_MAX_STALE_TRIAL_COUNT = 24
_NEGLIGIBLE_SHARE = 0.1  # of the model's time, divided equally among its kernels
_FAILED_SECONDS = 1e10  # as in TVM's records


@dataclasses.dataclass(eq=False)
class KernelState:
    kernel: Kernel
    task: Task
    reference: Reference
    scheduler: Scheduler | None = None  # None for a kernel that takes no schedule
    search: ParameterSearch | None = None
    best_schedule: Any = None
    archive: bytes = b""  # best_schedule as a .tar of objects, which is what the model links
    is_converged: bool = False
    error: str | None = None  # of the last candidate that failed on the device

    def is_measured(self) -> bool:
        return self.task.best_seconds < math.inf

    def get_total_seconds(self) -> float:
        return self.task.weight * self.task.best_seconds if self.is_measured() else 0

    def create_schedule(self, parameters: Parameters) -> Any:
        """Returns None if TVM rejects a primitive."""
        assert self.scheduler and self.search
        self.search.tried.add(parameters)
        try:
            return self.scheduler.create_schedule(parameters)
        except (RuntimeError, ValueError, TypeError):
            return None

    def iterate_initial_schedules(self) -> Iterator[Any]:
        """Yields the best guess, and then ever simpler schedules in case it does not compile."""
        if self.search:
            first = self.search.first
            for parameters in (
                first,
                first._replace(is_tiled=False),
                Parameters(is_tiled=False, is_vectorized=False),
            ):
                if (schedule := self.create_schedule(parameters)) is not None:
                    yield schedule
        yield tvm.s_tir.Schedule(self.kernel.module)


def _get_last_line(error: object) -> str:
    return str(error).strip().splitlines()[-1]


def _open_database(directory: Path) -> Any:
    directory.mkdir(parents=True, exist_ok=True)
    try:
        return ms.database.JSONDatabase(work_dir=str(directory))
    except (RuntimeError, ValueError, TypeError) as error:
        raise Error(
            f"a tuned schedule in {directory} cannot be applied; remove that directory to tune "
            f"from the start: {_get_last_line(error)}"
        ) from error


class Tuner:
    def __init__(
        self,
        kernels: list[Kernel],
        target: Any,
        processor: Processor,
        builder: Any,
        directory: Path,
    ) -> None:
        self._builder, self._target = builder, target
        self._database = _open_database(directory)
        is_known = [self._database.has_workload(each.module) for each in kernels]
        self.states = [self._create_state(each, processor) for each in kernels]
        self.trial_count = self.replacement_count = 0
        if not all(is_known):  # a changed model pays only for its changed kernels
            for state in self.states:
                state.is_converged |= state.is_measured()

    def _create_state(self, kernel: Kernel, processor: Processor) -> KernelState:
        task = Task(kernel.name, None, kernel.module, self._target, weight=len(kernel.calls))
        task.load_records(self._database)
        state = KernelState(kernel, task, Reference(kernel.module))
        try:
            state.scheduler = Scheduler(kernel.module, processor)
            state.search = ParameterSearch(state.scheduler, kernel.module["main"], processor)
        except (RuntimeError, ValueError, TypeError):  # such as an opaque block, or a dynamic shape
            return state
        state.search.tried.update(get_parameters(each.trace) for each in task.earlier_records)
        return state

    def _build_schedules(self, jobs: list[tuple[KernelState, Any]]) -> list[bytes | str]:
        """Returns an archive or an error message for each job."""
        functions = [x.mod["main"].with_attr("global_symbol", s.kernel.name) for s, x in jobs]
        modules = [tvm.IRModule({"main": each}) for each in functions]
        inputs = [ms.builder.BuilderInput(each, self._target) for each in modules]
        outcomes: list[bytes | str] = []
        for result in get_python_instance(self._builder).build(inputs):
            if result.error_msg:
                outcomes.append(str(result.error_msg))
            else:
                path = Path(result.artifact_path)
                outcomes.append(path.read_bytes())
                shutil.rmtree(path.parent)
        return outcomes

    def build_initial_kernels(self) -> None:
        """Gives each kernel its best recorded schedule, or else the first that compiles."""
        pending = {
            state: iter([state.task.earlier_records[0].as_measure_candidate().sch])
            if state.is_measured()
            else state.iterate_initial_schedules()
            for state in self.states
        }
        errors: dict[KernelState, str] = {}
        while pending:
            jobs = [(state, next(schedules, None)) for state, schedules in pending.items()]
            for state, schedule in jobs:
                if schedule is None:
                    subject = "the tuned schedule of kernel" if state.is_measured() else "kernel"
                    cause = _get_last_line(errors[state])
                    raise Error(f"TVM cannot compile {subject} {state.kernel.name}: {cause}")
            for (state, schedule), outcome in zip(jobs, self._build_schedules(jobs), strict=True):
                if isinstance(outcome, str):
                    errors[state] = outcome
                else:
                    state.best_schedule, state.archive = schedule, outcome
                    del pending[state]

    def _measure_schedules(self, runner: Any, state: KernelState, built: dict[Any, bytes]) -> None:
        """`built` has the archive of each schedule. Keeps the fastest that is correct."""
        task = state.task
        args_info = ms.arg_info.ArgInfo.from_prim_func(state.kernel.module["main"])
        baseline = (state.archive, task.best_seconds) if state.is_measured() else None
        results = get_python_instance(runner).measure_archives(
            state.reference, args_info, list(built.values()), baseline
        )
        for (schedule, archive), result in zip(built.items(), results, strict=True):
            state.error = result.error_msg or state.error
            seconds = result.run_secs or [_FAILED_SECONDS]
            self._database.commit_tuning_record(
                ms.database.TuningRecord(
                    schedule.trace, task.workload, seconds, self._target, args_info
                )
            )
            if get_seconds(result) == min(map(get_seconds, results)) < task.best_seconds:
                self.replacement_count += archive != state.archive
                state.best_schedule, state.archive = schedule, archive
        task.record_results(results)
        self.trial_count += len(results)

    def _tune_batch(self, runner: Any, state: KernelState) -> None:
        assert state.search
        best = get_parameters(state.best_schedule.trace)
        batch_size = max(_MIN_BATCH_SIZE, self._builder.max_workers or 0)
        proposals = state.search.propose_parameters(best, batch_size)
        if not state.is_measured():  # the first schedule is wrong on this device
            simplest = Parameters(is_tiled=False, is_vectorized=False)
            proposals += {simplest} - state.search.tried
        jobs = [(state, x) for x in map(state.create_schedule, proposals) if x is not None]
        pairs = zip(jobs, self._build_schedules(jobs), strict=True)
        if built := {schedule: x for (_, schedule), x in pairs if isinstance(x, bytes)}:
            self._measure_schedules(runner, state, built)
        is_stale = state.task.stale_trial_count >= _MAX_STALE_TRIAL_COUNT
        state.is_converged = not proposals or is_stale

    def get_total_seconds(self) -> float:
        return sum(state.get_total_seconds() for state in self.states)

    def _choose_state(self) -> KernelState | None:
        negligible_seconds = self.get_total_seconds() * _NEGLIGIBLE_SHARE / len(self.states)
        active = [
            state
            for state in self.states
            if state.search
            and not state.is_converged
            and state.task.weight * state.task.best_seconds >= negligible_seconds
        ]
        return max(active, key=lambda state: estimate_gain(state.task), default=None)

    def measure_initial_kernels(self, runner: Any, on_batch: Callable[[], None]) -> None:
        for state in self.states:
            if not state.is_measured() and state.kernel.is_static():
                self._measure_schedules(runner, state, {state.best_schedule: state.archive})
                on_batch()

    def tune_until_converged(self, runner: Any, on_batch: Callable[[], None]) -> None:
        while self.states and (state := self._choose_state()):
            self._tune_batch(runner, state)
            on_batch()
