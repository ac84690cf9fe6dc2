"""The state of one call of TaskScheduler.tune(), which TVM does not pass to a builder or runner."""

import contextlib
import contextvars
import dataclasses
import logging
import math
import os
import shutil
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from tqdm.auto import tqdm
from tqdm.contrib import DummyTqdmFile

from .._program import Error
from ._tvm import TVM_LOGGER, defer_interrupts_while_logging, derived_object, get_target_key, ms

LOGGER = logging.getLogger("rpcstack.tuning")
_MAX_RECORD_COUNT = 100_000
_MAX_CAUSE_LINE_COUNT = 6
_FAILED_RECORD_SECONDS = 1e9
_MIN_IMPROVEMENT = 0.01


class UnsupportedError(Error):
    """Runner cannot honour a setting, or cannot use a server, that TVM's runners can."""


def get_seconds(result: Any) -> float:
    """Returns the time of a RunnerResult or a TuningRecord, or infinity for a failure."""
    seconds = statistics.median(map(float, result.run_secs)) if result.run_secs else math.inf
    return seconds if seconds < _FAILED_RECORD_SECONDS else math.inf


@dataclasses.dataclass(eq=False)
class Task:
    name: str = ""
    context: Any = None  # TVM's TuneContext
    module: Any = None  # unscheduled
    target: Any = None
    workload: Any = None  # None if the run has no database
    weight: float = 1
    earlier_records: list[Any] = dataclasses.field(default_factory=list)  # fastest first
    other_target: Any = None  # of a record that is not among earlier_records
    best_seconds: float = math.inf  # including earlier_records
    trial_count: int = 0  # of this run, without a pending batch
    stale_trial_count: int = 0  # since the batch that last improved best_seconds
    has_failed_batch: bool = False
    measurement: Any = None  # Runner's state

    def load_records(self, database: Any) -> None:
        self.workload = database.commit_workload(self.module)
        key = get_target_key(self.target)
        for record in database.get_top_k(self.workload, _MAX_RECORD_COUNT):
            if record.target is None or get_target_key(record.target) == key:
                self.earlier_records.append(record)
            else:
                self.other_target = record.target
        self.best_seconds = min(map(get_seconds, self.earlier_records), default=math.inf)

    def record_results(self, results: list[Any]) -> None:
        seconds = min(map(get_seconds, results), default=math.inf)
        is_improved = seconds < self.best_seconds * (1 - _MIN_IMPROVEMENT)
        self.stale_trial_count = 0 if is_improved else self.stale_trial_count + len(results)
        self.trial_count += len(results)
        self.best_seconds = min(self.best_seconds, seconds)


def create_task(context: Any, weight: float, database: Any) -> Task:
    task = Task(str(context.task_name), context, context.mod, context.target, weight=weight)
    if database is not None:
        task.load_records(database)
    return task


class Run:
    def __init__(self, arguments: dict[str, Any]) -> None:
        """`arguments` are those of TaskScheduler.tune(), by name."""
        self.scheduler = arguments["self"]
        self.builder = arguments["builder"]
        self.database = arguments["database"]
        self.cost_model = arguments["cost_model"]
        self.tasks = [
            create_task(context, float(weight), self.database)
            for context, weight in zip(arguments["tasks"], arguments["task_weights"], strict=True)
        ]
        task_limit = int(arguments["max_trials_per_task"])
        self.max_trial_count = min(
            int(arguments["max_trials_global"]), task_limit * len(self.tasks)
        )
        self.remaining_trial_count = self.max_trial_count  # Search decrements it
        self.cleanup = contextlib.ExitStack()  # closed when the run ends
        self.state: dict[Any, Any] = {}  # shared by the searches of all tasks
        self._progress_bar: Any = None

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Makes this the current run of the calling thread."""
        with defer_interrupts_while_logging(), self.cleanup:
            self.cleanup.callback(_current_run.reset, _current_run.set(self))
            yield

    def find_task(self, context: Any) -> Task | None:
        return next((task for task in self.tasks if task.context.same_as(context)), None)

    def build_best_record(self, task: Task) -> tuple[str, list[Any], float] | None:
        """Returns the artifact path, args_info and time of the best record of earlier runs."""
        if not task.earlier_records:
            return None
        record = task.earlier_records[0]
        candidate = record.as_measure_candidate()
        (built,) = self.builder.build([ms.builder.BuilderInput(candidate.sch.mod, task.target)])
        if built.error_msg:
            return None
        path = str(built.artifact_path)
        self.cleanup.callback(shutil.rmtree, os.path.dirname(path), ignore_errors=True)
        return path, list(candidate.args_info), get_seconds(record)

    def collect_finished_batches(self) -> None:
        """Records results that TVM would leave pending until every task has had a batch."""
        for index in range(len(self.tasks)):
            self.scheduler.touch_task(index)

    def show_progress_bar(self) -> None:
        bar = tqdm(total=self.max_trial_count, unit="trial", smoothing=0, disable=None)
        if bar.disable:
            return
        self._progress_bar = self.cleanup.enter_context(bar)
        for handler in TVM_LOGGER.handlers:
            if type(handler) is logging.StreamHandler:
                console = handler.stream  # TVM's own lines go above the bar
                handler.setStream(DummyTqdmFile(console))
                self.cleanup.callback(handler.setStream, console)

    def record_batch(self, task: Task, results: list[Any]) -> None:
        task.record_results(results)
        errors = [str(result.error_msg) for result in results if result.error_msg]
        # Once a task has a valid schedule, a small batch may well fail as a whole.
        is_notable = task.best_seconds == math.inf or len(errors) > 1
        if errors and len(errors) == len(results) and is_notable and not task.has_failed_batch:
            task.has_failed_batch = True
            cause = statistics.mode(errors).strip().splitlines()[-_MAX_CAUSE_LINE_COUNT:]
            LOGGER.warning(
                "rpcstack: task '%s': all %d candidates of a batch failed: %s",
                *(task.name, len(errors), "\n".join(cause)),
            )
        if bar := self._progress_bar:
            if task.best_seconds < math.inf:
                prefix = f"{task.name}: " if len(self.tasks) > 1 else ""
                bar.set_postfix_str(f"{prefix}best {task.best_seconds * 1e3:.4g} ms", refresh=False)
            bar.total = max(bar.total, bar.n + len(results))
            bar.update(len(results))
            bar.refresh()

    def report_other_targets(self) -> None:
        if task := next((task for task in self.tasks if task.other_target is not None), None):
            LOGGER.warning(
                "rpcstack: task '%s' has records for another target, %s. TVM applies the fastest "
                "record whatever its target, so use a separate work_dir for each target.",
                *(task.name, task.other_target),
            )

    def report_unscheduled_tasks(self) -> None:
        if names := [task.name for task in self.tasks if task.best_seconds == math.inf]:
            LOGGER.warning(
                "rpcstack: %d of %d tasks have no valid schedule: %s",
                *(len(names), len(self.tasks), ", ".join(names)),
            )


@derived_object
class RunCallback(ms.measure_callback.PyMeasureCallback):  # type: ignore[misc]
    """Passes each batch's results to the current run."""

    def apply(
        self, _scheduler: Any, task_index: int, _candidates: Any, _built: Any, results: Any
    ) -> None:
        if run := get_current_run():
            run.record_batch(run.tasks[task_index], list(results))


_current_run: contextvars.ContextVar[Run | None] = contextvars.ContextVar("run", default=None)


def get_current_run() -> Run | None:
    """Returns None unless the calling thread is inside TaskScheduler.tune()."""
    return _current_run.get()


class PendingBatch(NamedTuple):
    run: Run
    task: Task
    candidates: list[Any]  # TVM's MeasureCandidate for each of the runner's inputs


def get_pending_batch() -> PendingBatch | None:
    """Returns the batch that TVM is passing to Runner.run(), or None outside a run."""
    run = get_current_run()
    if run is None:
        return None
    for task, record in zip(run.tasks, run.scheduler.tasks_, strict=False):
        if record.builder_results is not None and record.runner_futures is None:
            pairs = zip(record.measure_candidates, record.builder_results, strict=True)
            return PendingBatch(run, task, [each for each, built in pairs if not built.error_msg])
    return None
