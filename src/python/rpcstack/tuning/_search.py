"""A search strategy that constructs candidates where it can, and evolves them elsewhere."""

import math
import random
import weakref
from collections.abc import Callable
from typing import Any

from ._construction import create_constructor
from ._cost_model import LazyCostModel
from ._run import Run, Task, create_task, get_current_run, get_seconds
from ._space import DesignSpaces, Point, get_decisions
from ._target import describe_processor
from ._tiling import Tiling
from ._tvm import derived_object, get_target_key, ms

_UNLIMITED_TRIAL_COUNT = 2**30
# In a GPU's space few samples may be valid. These go as far as TVM's 5 rounds of 512.
_MAX_EMPTY_ROUND_COUNT, _MAX_INVALID_SAMPLE_COUNT = 128, 2560
_MAX_POPULATION_SIZE = 64
_EVOLUTION_SETTINGS = {
    "genetic_num_iters": 3,
    "init_measured_ratio": 0.25,
    "max_fail_count": _MAX_EMPTY_ROUND_COUNT,
}
_MAX_DUPLICATE_SAMPLE_COUNT = 64  # in a row; the space then counts as exhausted
_MIN_BATCH_SIZE = 8
_FIRST_BATCH_SIZE_WITH_OTHER_TASKS = 4
# After this many trials without improvement, batches alternate with the evolutionary search.
_MAX_STALE_TRIAL_COUNT = 32


def _list_tiles(trace: Any) -> Tiling:
    return tuple(each for each in get_decisions(trace) if isinstance(each, tuple))


def _get_best_tilings(run: Run) -> dict[Any, tuple[float, Tiling]]:
    """Returns the best time and tiles of each workload of the database, for the run's targets."""
    if _get_best_tilings not in run.state:
        targets = {get_target_key(task.target) for task in run.tasks}
        records = [] if run.database is None else run.database.get_all_tuning_records()
        best_records = {
            record.workload: record
            for record in sorted(records, key=get_seconds, reverse=True)
            if get_seconds(record) < math.inf
            and record.target
            and get_target_key(record.target) in targets
        }
        run.state[_get_best_tilings] = {
            workload: (get_seconds(record), _list_tiles(record.trace))
            for workload, record in best_records.items()
        }
    return run.state[_get_best_tilings]  # type: ignore[no-any-return]


class _TaskSearch:
    """The state of one task, from pre_tuning() to post_tuning()."""

    def __init__(self, task: Task, run: Run | None, schedules: list[Any]) -> None:
        self._task, self._run = task, run
        rng = random.Random(int(task.context.rand_state))
        self._spaces = DesignSpaces(task.context, schedules, rng)
        processor = describe_processor(task.target)
        self.is_for_cpu = processor is not None
        self.constructor = processor and create_constructor(self._spaces, processor, rng)
        self.trial_count = 0
        self._was_last_batch_evolved = False
        self._known_points: set[Point] = set()
        self._known_hashes: set[str] = set()
        for record in task.earlier_records:
            self._add_known_trace(record.trace, get_seconds(record))

    def _add_known_trace(self, trace: Any, seconds: float = math.inf) -> bool:
        """Returns whether the trace is new."""
        point = self._spaces.find_point(trace)
        if point is None:
            return True
        if self.constructor:
            self.constructor.add_known_point(point, seconds)
        is_new = point not in self._known_points
        self._known_points.add(point)
        return is_new

    def _add_if_new(self, batch: list[Any], candidate: Any) -> bool:
        digest = ms.utils.shash2hex(candidate.sch.mod)
        is_new = self._add_known_trace(candidate.sch.trace) and digest not in self._known_hashes
        self._known_hashes.add(digest)
        if is_new:
            batch.append(candidate)
        return is_new

    def _list_borrowed_tilings(self) -> list[Tiling]:
        best_tilings = _get_best_tilings(self._run) if self._run else {}
        return [tiles for key, (_, tiles) in best_tilings.items() if key != self._task.workload]

    def _construct_candidates(self, batch: list[Any], size: int) -> None:
        for _ in range(4 * size):
            if not self.constructor or len(batch) >= size:
                break
            point = self.constructor.propose_point(self._list_borrowed_tilings)
            if point and (candidate := self.constructor.create_candidate(point)) is not None:
                self._add_if_new(batch, candidate)

    def _sample_candidates(self, batch: list[Any], size: int, space_indices: list[int]) -> None:
        has_decisions = any(self._spaces.instructions[index] for index in space_indices)
        max_duplicate_count = (
            _MAX_DUPLICATE_SAMPLE_COUNT if has_decisions else 4 * len(space_indices)
        )
        invalid_count = duplicate_count = 0
        while (
            len(batch) < size
            and invalid_count
            < (_MAX_INVALID_SAMPLE_COUNT if has_decisions else max_duplicate_count)
            and duplicate_count < max_duplicate_count
        ):
            attempt_count = max(size - len(batch), min(invalid_count, 64))
            samples = self._spaces.sample_candidates(attempt_count, space_indices)
            invalid_count = 0 if samples else invalid_count + attempt_count
            for candidate in samples:
                if len(batch) < size:
                    duplicate_count = (
                        0 if self._add_if_new(batch, candidate) else duplicate_count + 1
                    )

    def _should_evolve(self) -> bool:
        if self.constructor is None:
            model = self._run.cost_model if self._run else None
            return self._task.best_seconds < math.inf or (
                isinstance(model, LazyCostModel) and model.is_useful()
            )
        is_stale = self._task.stale_trial_count >= _MAX_STALE_TRIAL_COUNT
        is_best_elsewhere = self._task.best_seconds < self.constructor.get_best_seconds()
        return (is_stale or is_best_elsewhere) and not self._was_last_batch_evolved

    def generate_batch(self, size: int, evolve_candidates: Callable[[int], list[Any]]) -> list[Any]:
        batch: list[Any] = []
        all_indices = self._spaces.original_indices
        self._was_last_batch_evolved = self._should_evolve()
        if self._was_last_batch_evolved:
            for candidate in evolve_candidates(size):
                self._add_if_new(batch, candidate)
        elif self.constructor:
            # Spaces that the estimate does not cover, such as those with rfactor, get a share.
            others = [index for index in all_indices if index not in self.constructor.tiled_spaces]
            if others:
                self._sample_candidates(batch, size // 4, others)
        self._construct_candidates(batch, size)
        self._sample_candidates(batch, size, all_indices)
        self.trial_count += len(batch)
        return batch

    def record_results(self, candidates: list[Any], results: list[Any]) -> None:
        for candidate, seconds in zip(candidates, map(get_seconds, results), strict=True):
            self._add_known_trace(candidate.sch.trace, seconds)
            if self._run and self.constructor:
                best_tilings = _get_best_tilings(self._run)
                if seconds < best_tilings.get(self._task.workload, (math.inf,))[0]:
                    best_tilings[self._task.workload] = seconds, _list_tiles(candidate.sch.trace)
        if self._run is None:
            self._task.record_results(results)


_search_by_context: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def is_search_context(context: Any) -> bool:
    """Returns whether the strategy of a TuneContext is a Search, which TVM's handle hides."""
    return hash(context) in _search_by_context


@derived_object
class Search(ms.search_strategy.PySearchStrategy):  # type: ignore[misc]
    """The keywords are those of EvolutionarySearch, and override the ones chosen here."""

    def __init__(self, **settings: Any) -> None:
        self._settings = settings
        self._context: Any = None
        ms.search_strategy.EvolutionarySearch(**settings)  # rejects an unknown keyword now

    def _initialize_with_tune_context(self, context: Any) -> None:
        self._context = context
        _search_by_context[hash(context)] = self

    def clone(self) -> Any:
        copy = Search(**self._settings)
        copy._context = self._context
        return copy

    def pre_tuning(
        self,
        max_trials: int,
        num_trials_per_iter: int,
        design_spaces: list[Any],
        database: Any = None,
        cost_model: Any = None,
    ) -> None:
        self._max_trial_count, self._max_batch_size = max_trials, num_trials_per_iter
        run = get_current_run()
        task = run and run.find_task(self._context)
        self._run = run if task else None
        self._task = task or create_task(self._context, 1, database)
        self._state = _TaskSearch(self._task, self._run, design_spaces)
        self._evolution_arguments = (
            design_spaces,
            ms.database.MemoryDatabase() if database is None else database,  # an empty one is false
            LazyCostModel(None, False) if cost_model is None else cost_model,
        )
        self._evolution_by_size: dict[int, Any] = {}

    def _evolve_candidates(self, size: int) -> list[Any]:
        """Runs TVM's evolutionary search, with an effort in proportion to the batch's size."""
        if size not in self._evolution_by_size:
            population_size = max(min(4 * size, _MAX_POPULATION_SIZE), size)
            settings = _EVOLUTION_SETTINGS | {"population_size": population_size} | self._settings
            settings.setdefault("init_min_unmeasured", max(settings["population_size"] // 2, 1))
            evolution = ms.search_strategy.EvolutionarySearch(**settings)
            evolution._initialize_with_tune_context(self._context)
            evolution.pre_tuning(_UNLIMITED_TRIAL_COUNT, size, *self._evolution_arguments)
            self._evolution_by_size[size] = evolution
        return list(self._evolution_by_size[size].generate_measure_candidates() or [])

    def post_tuning(self) -> None:
        del self._run, self._task, self._state, self._evolution_arguments, self._evolution_by_size

    def _choose_batch_size(self) -> int:
        run, state = self._run, self._state
        limits = [self._max_batch_size, self._max_trial_count - state.trial_count]
        builder = run and run.builder
        worker_count = getattr(builder, "max_workers", self._context.num_threads) or limits[0]
        has_other_tasks = run is not None and len(run.tasks) > 1
        if state.constructor or (state.is_for_cpu and has_other_tasks):
            # Small batches follow the measurements closely, but must occupy the build workers.
            limits.append(max(_MIN_BATCH_SIZE, worker_count, state.trial_count // 4))
        if run:
            limits.append(run.remaining_trial_count)
            if has_other_tasks and not state.trial_count and not self._task.earlier_records:
                # Every task gets a first batch, and half of the trials remain for the slowest.
                limits.append(max(run.max_trial_count // (2 * len(run.tasks)), 1))
                if state.is_for_cpu:
                    limits.append(max(_FIRST_BATCH_SIZE_WITH_OTHER_TASKS, worker_count))
        return int(min(limits))

    def generate_measure_candidates(self) -> list[Any] | None:
        if self._run:
            self._run.collect_finished_batches()
        size = self._choose_batch_size()
        batch = self._state.generate_batch(size, self._evolve_candidates) if size > 0 else []
        if self._run:
            self._run.remaining_trial_count -= len(batch)
        return batch or None

    def notify_runner_results(self, measure_candidates: list[Any], results: list[Any]) -> None:
        self._state.record_results(list(measure_candidates), list(results))
