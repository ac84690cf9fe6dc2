"""A task scheduler that gives each batch to the task where the total time can fall most."""

import math
from typing import Any

from ._run import Run, Task, get_current_run
from ._tvm import derived_object, ms

_MIN_CONVERGED_TRIAL_COUNT = 32
_MIN_CONVERGED_TRIAL_COUNT_ON_GPU = 256  # the evolutionary search improves more slowly
_MAX_NEGLIGIBLE_SHARE = 0.01


def _has_converged(task: Task, run: Run) -> bool:
    """A larger budget, or a late improvement, requires more trials without improvement."""
    is_cpu = task.target.kind.name == "llvm"
    minimum = _MIN_CONVERGED_TRIAL_COUNT if is_cpu else _MIN_CONVERGED_TRIAL_COUNT_ON_GPU
    budget_share = run.max_trial_count // len(run.tasks)
    # After a change to the model, the tasks that an earlier run has tuned get no trials.
    is_model_changed = not all(each.earlier_records for each in run.tasks)
    if is_model_changed and len(task.earlier_records) >= max(min(minimum, budget_share), 1):
        return True
    productive_count = task.trial_count - task.stale_trial_count
    return task.stale_trial_count >= max(minimum, productive_count, budget_share // 4)


def estimate_gain(task: Task) -> float:
    """Returns a value proportional to the seconds that one more trial is expected to save."""
    trial_count = len(task.earlier_records) + task.trial_count + task.stale_trial_count
    return task.weight * task.best_seconds / max(trial_count, 1)


def _choose_measured_task(run: Run, indices: list[int]) -> int | None:
    times = [task.weight * task.best_seconds for task in run.tasks]
    # However many tasks there are, the negligible ones add up to under a tenth of the time.
    negligible_share = min(_MAX_NEGLIGIBLE_SHARE, 0.1 / len(times))
    negligible_seconds = sum(each for each in times if each < math.inf) * negligible_share
    indices = [
        index
        for index in indices
        if times[index] >= negligible_seconds and not _has_converged(run.tasks[index], run)
    ]
    return max(indices, key=lambda index: estimate_gain(run.tasks[index]), default=None)


@derived_object
class TaskAllocator(ms.task_scheduler.PyTaskScheduler):  # type: ignore[misc]
    def next_task_id(self) -> int:
        """Returns a task that has no pending batch, or -1 to end the run."""
        run = get_current_run()
        assert run is not None
        while True:
            run.collect_finished_batches()
            records: list[Any] = list(run.scheduler.tasks_)
            active = [index for index, record in enumerate(records) if not record.is_terminated]
            pending = [index for index in active if records[index].runner_futures is not None]
            unmeasured = [
                index
                for index in active
                if not run.tasks[index].earlier_records and not run.tasks[index].trial_count
            ]
            if unstarted := [index for index in unmeasured if index not in pending]:
                return max(unstarted, key=lambda i: run.tasks[i].weight * records[i].flop)
            choice = unmeasured[0] if unmeasured else _choose_measured_task(run, active)
            if choice is None and not pending:
                return -1
            if choice is not None and choice not in pending:
                return choice
            run.scheduler.join_running_task(pending[0] if choice is None else choice)
