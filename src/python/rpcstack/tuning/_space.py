"""A task's design spaces, and the replay of chosen or random decisions into candidates."""

import concurrent.futures
import random
from typing import Any, NamedTuple

from ._tvm import (
    get_trace_structure,
    limit_vector_lanes,
    list_sampling_instructions,
    ms,
    replay_trace,
    tvm,
)

_MAX_SEED = 2**30

# A tile's factors, the index of a categorical choice, or a compute location.
Decision = tuple[int, ...] | int


class Point(NamedTuple):
    space_index: int
    decisions: tuple[Decision, ...]  # one for each sampling instruction


def get_decisions(trace: Any) -> tuple[Decision, ...]:
    decisions = map(trace.get_decision, list_sampling_instructions(trace))
    return tuple(
        tuple(map(int, each)) if hasattr(each, "__len__") else int(each) for each in decisions
    )


class DesignSpaces:
    def __init__(self, context: Any, schedules: list[Any], rng: random.Random) -> None:
        self.module = context.mod
        self.traces: list[Any] = []
        self.instructions: list[list[Any]] = []  # those of each trace that take a decision
        self._index_by_structure: dict[str, int] = {}
        self.original_indices = [self.add_space(schedule.trace) for schedule in schedules]
        self._postprocs = list(context.space_generator.postprocs)
        self._thread_count = int(context.num_threads)
        self._rng = rng

    def add_space(self, trace: Any) -> int:
        trace = trace.simplified(remove_postproc=True)
        self._index_by_structure[get_trace_structure(trace)] = len(self.traces)
        self.traces.append(trace)
        self.instructions.append(list_sampling_instructions(trace))
        return len(self.traces) - 1

    def find_point(self, trace: Any) -> Point | None:
        """Returns None for a trace from other design spaces."""
        index = self._index_by_structure.get(get_trace_structure(trace))
        return None if index is None else Point(index, get_decisions(trace))

    def _replay(self, module: Any, trace: Any, seed: int) -> Any:
        schedule = replay_trace(module, trace, self._postprocs, seed)
        if schedule is None:
            return None
        args_info = ms.arg_info.ArgInfo.from_entry_func(schedule.mod, remove_preproc=True)
        return ms.MeasureCandidate(schedule, args_info)

    def create_candidate(self, point: Point, max_lane_count: int | None = None) -> Any:
        """Returns None if TVM rejects the decisions."""
        decisions = dict(zip(self.instructions[point.space_index], point.decisions, strict=True))
        instructions = list(self.traces[point.space_index].insts)
        if max_lane_count:
            instructions = limit_vector_lanes(instructions, max_lane_count)
        return self._replay(self.module, tvm.s_tir.Trace(instructions, decisions), 1)

    def sample_candidates(self, attempt_count: int, space_indices: list[int]) -> list[Any]:
        """Returns the valid ones of random samples, which do not depend on the thread count."""
        traces = [tvm.s_tir.Trace(self.traces[index].insts, {}) for index in space_indices]
        attempts = [
            (self._rng.choice(traces), self._rng.randrange(1, _MAX_SEED))
            for _ in range(attempt_count)
        ]
        module_json = tvm.ir.save_json(self.module)  # TVM's threads, too, each get a copy
        pool = concurrent.futures.ThreadPoolExecutor(self._thread_count)
        try:
            samples = pool.map(
                lambda each: self._replay(tvm.ir.load_json(module_json), *each), attempts
            )
            return [candidate for candidate in samples if candidate is not None]
        finally:
            pool.shutdown(cancel_futures=True)
