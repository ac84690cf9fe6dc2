"""Schedules of fused kernels for a CPU, each determined by a few parameters."""

import contextlib
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tvm_ffi

from ..tuning._target import Processor
from ..tuning._tvm import get_buffer, tvm
from ._operators import ACCUMULATOR, OPERAND_COPY, PACKED_KEY, count_lanes
from ._winograd import INPUT_STAGES, OUTPUT_STAGES

_PARAMETERS_KEY = "rpcstack.parameters"
PREFETCH_KEY = "rpcstack.prefetch"
_PRODUCT_STAGES = {ACCUMULATOR, OPERAND_COPY, *INPUT_STAGES, *OUTPUT_STAGES}
_MIN_PARALLEL_ITERATION_COUNT = 16384
_MIN_PARALLEL_EFFICIENCY = 0.97
_MAX_RECOMPUTATION = 1.5
_EXPENSIVE_FUNCTIONS = {"tirx.exp", "tirx.erf", "tirx.tanh", "tirx.sigmoid", "tirx.pow", "tirx.log"}


class Parameters(NamedTuple):
    """The pairs are extents along the last two row axes of a product."""

    tile: tuple[int, int] = (1, 1)  # whose sums stay in registers
    vector_count: int = 1  # the width of that tile
    block: tuple[int, int] = (1, 1)  # rows that are multiplied by all weights before other rows
    copies_per_block: bool = False  # pads or transforms the operand for each block
    prefetches: bool = False
    unroll_count: int = 1  # of the innermost reduction
    is_parallel: bool = True
    is_tiled: bool = True  # otherwise a product is scheduled as any other kernel
    is_vectorized: bool = True


def get_parameters(trace: Any) -> Parameters | None:
    for instruction in trace.insts:
        if instruction.kind.name == "Annotate" and instruction.attrs[0] == _PARAMETERS_KEY:
            values = json.loads(bytes.fromhex(str(instruction.inputs[1])))
            return Parameters(*(tuple(x) if isinstance(x, list) else x for x in values))  # type: ignore[arg-type]
    return None


def get_extents(block: Any) -> list[int]:
    return [int(each.dom.extent) for each in block.iter_vars]


def count_bytes(buffer: Any) -> int:
    return math.prod(map(int, buffer.shape)) * int(tvm.DataType(str(buffer.dtype)).bits) // 8


def _count_spatial_axes(block: Any) -> int:
    return sum(each.iter_type == each.DataPar for each in block.iter_vars)


def _has_reduction(block: Any) -> bool:
    return _count_spatial_axes(block) < len(block.iter_vars)


def _is_expensive(block: Any) -> bool:
    names = set()
    tvm_ffi.structural_walk(block.body, (tvm.ir.Call, lambda call: names.add(call.op.name)))
    return not names.isdisjoint(_EXPENSIVE_FUNCTIONS)


class Scheduler:
    """Raises TVM's ScheduleError, which is a RuntimeError, for a kernel that it cannot handle."""

    def __init__(self, module: Any, processor: Processor) -> None:
        self._processor = processor
        self._schedule = self._inlined = tvm.s_tir.Schedule(module, error_render_level="none")
        self._root = self._schedule.get_sblock("root")
        self._blocks = self._inline_blocks()  # by name, with producers first
        self._parameters = Parameters()
        self.is_winograd = INPUT_STAGES[0] in self._blocks

    def get_accumulator(self) -> Any:
        """Returns the block that sums a product, or None for any other kernel."""
        return self._inlined.get(self._blocks[ACCUMULATOR]) if ACCUMULATOR in self._blocks else None

    def count_weight_bytes(self) -> int:
        """Returns the size of a product's packed weights, or 0 if it has none."""
        accumulator = self.get_accumulator()
        if accumulator is None or not accumulator.annotations.get(PACKED_KEY):
            return 0
        return count_bytes(get_buffer(accumulator.reads[-1]))

    def count_stage_bytes(self, name: str) -> int:
        """Returns the size of a stage's result, or 0 if the kernel has no such stage."""
        if name not in self._blocks:
            return 0
        return count_bytes(get_buffer(self._inlined.get(self._blocks[name]).writes[0]))

    def create_schedule(self, parameters: Parameters) -> Any:
        self._schedule, self._parameters = self._inlined.copy(), parameters
        if ACCUMULATOR in self._blocks and parameters.is_tiled:
            self._schedule_product()
        else:
            self._schedule_rows(list(self._blocks.values()))
        # In hexadecimal, since TVM's database does not escape quotes and brackets in a string.
        self._schedule.annotate(self._root, _PARAMETERS_KEY, json.dumps(parameters).encode().hex())
        return self._schedule

    def _inline_blocks(self) -> dict[str, Any]:
        schedule, remaining = self._schedule, {}
        handles = schedule.get_child_blocks(self._root)
        blocks = list(map(schedule.get, handles))
        is_product = any(each.name_hint == ACCUMULATOR for each in blocks)
        for handle, block in reversed(list(zip(handles, blocks, strict=True))):
            consumers = list(map(schedule.get, schedule.get_consumers(handle)))
            is_kept = not consumers or _has_reduction(block) or block.name_hint in _PRODUCT_STAGES
            if not is_kept and not is_product:
                sizes = [math.prod(get_extents(each)) for each in consumers]
                is_broadcast = get_extents(block)[-1:] in ([], [1]) and max(sizes) > 1
                is_reused = len(consumers) > 1 or max(sizes) > math.prod(get_extents(block))
                is_kept = is_broadcast or (is_reused and _is_expensive(block))
            if not is_kept:
                with contextlib.suppress(RuntimeError):
                    schedule.compute_inline(handle)
                    continue
            remaining[block.name_hint] = handle
        return dict(reversed(remaining.items()))

    # Steps that all kernels share

    def _get_extent(self, loop: Any) -> int:
        return int(self._schedule.get(loop).extent)

    def _count_iterations(self, block: Any) -> int:
        return math.prod(map(self._get_extent, self._schedule.get_loops(block)))

    def _parallelize(self, loops: Sequence[Any], iteration_count: int) -> None:
        """Fuses as few of the nested `loops` as give every thread an equal share."""
        # A model that was tuned for one thread can still be run with more.
        thread_count = max(self._processor.core_count, 2)
        is_useful = iteration_count >= _MIN_PARALLEL_ITERATION_COUNT
        if not (loops and is_useful and self._parameters.is_parallel):
            return
        job_count, fused = 1, []
        for loop in loops:
            fused.append(loop)
            job_count *= self._get_extent(loop)
            if job_count / (job_count + -job_count % thread_count) >= _MIN_PARALLEL_EFFICIENCY:
                break
        if job_count > 1:
            self._schedule.parallel(self._schedule.fuse(*fused))

    def _vectorize(self, block: Any, loop: Any) -> None:
        """Leaves a loop with a remainder to LLVM, since TVM would scalarize its predicate."""
        statement = self._schedule.get(block)
        dtype = get_buffer(statement.writes[0]).dtype
        lane_count = min(
            count_lanes(dtype, self._processor), count_lanes("float32", self._processor)
        )
        extents = self._get_extent(loop), get_extents(statement)[_count_spatial_axes(statement) - 1]
        divisor = math.gcd(lane_count, *extents)
        is_short = divisor >= 4 and extents[0] <= 4 * lane_count
        if self._parameters.is_vectorized and divisor > 1 and (divisor == lane_count or is_short):
            self._schedule.vectorize(self._schedule.split(loop, [None, divisor])[1])

    def _schedule_inner_loops(self, block: Any) -> None:
        """Vectorizes the last spatial axis, inside any reduction that reads along that axis."""
        schedule = self._schedule
        statement = schedule.get(block)
        spatial_count = _count_spatial_axes(statement)
        if spatial_count == 0 or not isinstance(statement.body, tvm.tirx.BufferStore):
            return
        last, *reductions = schedule.get_loops(block)[
            spatial_count - len(statement.iter_vars) - 1 :
        ]
        if not reductions:
            self._vectorize(block, last)
            return
        variable = statement.iter_vars[spatial_count - 1].var
        read = max(statement.reads, key=lambda each: len(each.region))
        used = tvm.tirx.analysis.undefined_vars(read.region[-1].min)
        is_contiguous = read.region[-1].extent != 1 or any(map(variable.same_as, used))
        if is_contiguous and self._get_extent(last) > 1:
            schedule.reorder(*reductions, last)
            self._vectorize(block, last)
            schedule.decompose_reduction(block, reductions[0])

    def _try_compute_at(self, block: Any, loop: Any) -> bool:
        """Moves `block` into `loop` unless that would repeat much of its work."""
        original, count = self._schedule, self._count_iterations(block)
        self._schedule = original.copy()
        with contextlib.suppress(RuntimeError, TypeError):  # an extent may have become variable
            self._schedule.compute_at(block, loop, preserve_unit_loops=True)
            if self._count_iterations(block) <= count * _MAX_RECOMPUTATION:
                return True
        self._schedule = original
        return False

    def _schedule_rows(self, blocks: list[Any]) -> None:
        """Computes each row of the last block whole, with the parts of its producers."""
        while blocks:
            *producers, output = blocks
            spatial_count = _count_spatial_axes(self._schedule.get(output))
            row_loops = self._schedule.get_loops(output)[: max(spatial_count - 1, 0)]
            moved = [
                x for x in producers[::-1] if row_loops and self._try_compute_at(x, row_loops[-1])
            ]
            iteration_count = sum(map(self._count_iterations, [output, *moved]))
            for block in moved:
                if len(self._schedule.get_consumers(block)) > 0:
                    self._schedule.set_scope(block, 0, "local")
            self._parallelize(row_loops, iteration_count)
            for block in [output, *moved]:
                self._schedule_inner_loops(block)
            blocks = [each for each in producers if each not in moved]

    # Products

    def _schedule_product(self) -> None:
        """The loops are: leading rows, blocks, vectors, positions, tiles, reductions, one tile.

        Only Winograd's algorithm has positions.
        """
        schedule, parameters = self._schedule, self._parameters
        accumulator, is_winograd = self._blocks[ACCUMULATOR], self.is_winograd
        iteration_count = self._count_iterations(accumulator) // 4
        loops = list(schedule.get_loops(accumulator))
        spatial_count = _count_spatial_axes(schedule.get(accumulator))
        *rows, vector = loops[: spatial_count - 1 - 2 * is_winograd]
        *positions, lane = loops[len(rows) + 1 : spatial_count]
        reductions = loops[spatial_count:]
        splits = [
            schedule.split(loop, [None, block // tile, tile])
            for loop, block, tile in zip(
                rows[::-1], parameters.block[::-1], parameters.tile[::-1], strict=False
            )
        ]
        blocks, tiles, tile_rows = map(list, zip(*splits[::-1], strict=True))
        vectors, tile_vector = schedule.split(vector, [None, parameters.vector_count])
        outer = [*rows[:-2], *blocks]
        schedule.reorder(
            *outer, vectors, *positions, *tiles, *reductions, *tile_rows, tile_vector, lane
        )
        schedule.set_scope(accumulator, 0, "local")

        names = list(self._blocks)
        producers = [self._blocks[each] for each in names[: names.index(ACCUMULATOR)]]
        consumers = [self._blocks[each] for each in names[names.index(ACCUMULATOR) + 1 :]]
        if is_winograd:
            self._place_output_transform(consumers, tiles[-1], vectors)
        else:
            for consumer in consumers:
                schedule.reverse_compute_at(consumer, tiles[-1], preserve_unit_loops=True)
        if producers and parameters.copies_per_block:
            schedule.compute_at(producers[-1], outer[-1], preserve_unit_loops=True)
        else:
            outer += [vectors, *([] if is_winograd else tiles)]
        if is_winograd:
            self._schedule_input_transform(producers)
        elif parameters.copies_per_block:
            self._schedule_inner_loops(producers[-1])
        else:
            self._schedule_rows(producers)
        schedule = self._schedule
        self._parallelize(outer, iteration_count)
        self._vectorize(consumers[-1], schedule.get_loops(consumers[-1])[-1])

        for loop in [*tile_rows, tile_vector]:
            schedule.unroll(loop)
        schedule.vectorize(lane)
        schedule.decompose_reduction(accumulator, reductions[0])
        innermost = reductions[-1]
        if len(reductions) > 1 and self._get_extent(innermost) < 8:  # as for 3 input channels
            innermost = schedule.fuse(*reductions[-2:])
        unroll_count = math.gcd(parameters.unroll_count, self._get_extent(innermost))
        if unroll_count > 1:
            innermost, unrolled = schedule.split(innermost, [None, unroll_count])
            schedule.unroll(unrolled)
        # With fewer tiles, the memory is never idle, and prefetches only delay the loads.
        tile_count = math.prod(parameters.block) // math.prod(parameters.tile)
        if parameters.prefetches and tile_count >= max(parameters.vector_count, 2):
            sizes = *parameters.block, *parameters.tile, parameters.vector_count, unroll_count
            schedule.annotate(innermost, PREFETCH_KEY, list(sizes))

    def _schedule_tile_stages(self, copy: Any, row_stage: Any, column_stage: Any) -> None:
        """Unrolls the two loops that index each transform's matrix."""
        schedule = self._schedule
        schedule.vectorize(schedule.get_loops(copy)[-1])
        for stage in row_stage, column_stage:
            row, column, lane, term = schedule.get_loops(stage)[-4:]
            other, selected = (column, row) if stage is row_stage else (row, column)
            schedule.reorder(other, selected, term, lane)
            schedule.unroll(selected)
            schedule.unroll(term)
            schedule.vectorize(lane)

    def _schedule_input_transform(self, stages: list[Any]) -> None:
        schedule, (tile, tile_rows, transformed) = self._schedule, stages
        row, column, *tiles, _, _ = schedule.get_loops(transformed)[-8:]
        schedule.reorder(*tiles, row, column)
        for stage in tile_rows, tile:
            schedule.compute_at(stage, tiles[-1], preserve_unit_loops=True)
            schedule.set_scope(stage, 0, "local")
        if not self._parameters.copies_per_block:
            self._parallelize(tiles, self._count_iterations(transformed))
        self._schedule_tile_stages(*stages)

    def _place_output_transform(self, stages: list[Any], tile_loop: Any, vector_loop: Any) -> None:
        schedule, (products, tile_rows, tile, *epilogues) = self._schedule, stages
        schedule.reverse_compute_at(products, tile_loop, preserve_unit_loops=True)
        schedule.reverse_compute_at(tile_rows, vector_loop, preserve_unit_loops=True)
        loop = schedule.get_loops(tile_rows)[-5]
        for stage in tile, *epilogues:
            schedule.reverse_compute_at(stage, loop, preserve_unit_loops=True)
        for stage in tile_rows, tile:
            schedule.set_scope(stage, 0, "local")
        self._schedule_tile_stages(*stages[:3])
