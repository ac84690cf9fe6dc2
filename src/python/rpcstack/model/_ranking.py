"""Proposes the parameters of a kernel's schedules, from an estimate and from measurements."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from ..tuning._construction import list_divisors
from ..tuning._target import Processor
from ..tuning._tiling import LoopNest
from ..tuning._tvm import TiledBlock
from ._operators import OPERAND_COPY
from ._schedule import Parameters, Scheduler, get_extents
from ._winograd import INPUT_STAGES

_MAX_TILE_COUNT = 12
_MAX_ESTIMATE_RATIO = 1.4  # to the best estimate; parameters above it are not tried
_UNROLL_COUNTS = [4, 1, 2]
_MIN_PREFETCHED_BYTES = 64 << 10
_COPIED_BYTE_CYCLES = 0.05
_SPILLED_BYTE_CYCLES = 0.3  # to write a byte beyond the second cache, and to read it back


def _list_factors(value: int) -> list[int]:
    return [1, *list_divisors(value)]


class _Product:
    """Translates Parameters into the tilings that librpcstack estimates."""

    def __init__(self, scheduler: Scheduler, function: Any, processor: Processor) -> None:
        if scheduler.count_weight_bytes():
            function = function.with_attr("layout_free_buffers", [1])  # that is, packed
        block = TiledBlock(function, scheduler.get_accumulator(), [], 2**30, 1)
        self._nest, self._processor = LoopNest(block, processor), processor
        self._is_winograd = scheduler.is_winograd
        self._copy_bytes = sum(map(scheduler.count_stage_bytes, [OPERAND_COPY, INPUT_STAGES[-1]]))
        self._lane_axis = self._nest.factor_counts.count(4) - 1
        self._vector_axis = self._lane_axis - 1 - 2 * self._is_winograd
        self._rows = [1, *self._nest.extents[: self._vector_axis]][-2:]

    def _list_blocks(self, tile: tuple[int, int]) -> list[tuple[int, int]]:
        """Returns parts of one line of tiles, and whole numbers of such lines."""
        height, width = self._rows
        parts = [(tile[0], tile[1] * each) for each in _list_factors(width // tile[1])]
        return parts + [(tile[0] * each, width) for each in list_divisors(height // tile[0])]

    def _estimate_cycles(self, parameters: Parameters) -> float:
        extents = self._nest.extents
        tiling = [
            (extent, 1, 1, 1) if count == 4 else (1, extent)
            for extent, count in zip(extents, self._nest.factor_counts, strict=True)
        ]
        pairs = zip(parameters.block[::-1], parameters.tile[::-1], strict=True)
        for axis, (block, tile) in zip(reversed(range(self._vector_axis)), pairs, strict=False):
            tiling[axis] = extents[axis] // block, 1, block // tile, tile
        for axis in range(self._vector_axis, self._lane_axis):
            inner = parameters.vector_count if axis == self._vector_axis else 1
            tiling[axis] = 1, extents[axis] // inner, 1, inner
        tiling[self._lane_axis] = 1, 1, 1, extents[self._lane_axis]
        cycles = self._nest.estimate_tiling(tuple(tiling)).cycles
        return cycles + self._estimate_copy(parameters, cycles)

    def _estimate_copy(self, parameters: Parameters, product_cycles: float) -> float:
        """Returns the cost of copies that overlap or leave the cache, and of idle threads."""
        thread_count, extents = self._processor.core_count, self._nest.extents
        block_count = math.prod(extents[: self._vector_axis]) // math.prod(parameters.block)
        copy_count = block_count if parameters.copies_per_block else 1
        window = [] if self._is_winograd else extents[self._lane_axis + 1 : -1]
        overlap = (window[-2] - 1) / parameters.block[0] if window[1:] and copy_count > 1 else 0
        is_spilled = self._copy_bytes / copy_count > self._processor.l2_bytes / 2
        byte_cycles = overlap * _COPIED_BYTE_CYCLES + is_spilled * _SPILLED_BYTE_CYCLES
        idle_share = -block_count % thread_count / block_count * parameters.copies_per_block
        return self._copy_bytes * byte_cycles / thread_count + product_cycles * idle_share

    def _iterate_points(self, tile: tuple[int, int], vector_count: int) -> Iterator[Parameters]:
        for block in self._list_blocks(tile):
            is_whole = list(block) == self._rows
            if is_whole or not self._is_winograd:
                yield Parameters(tile, vector_count, block)
            if (
                self._copy_bytes
                and not is_whole
                and (self._is_winograd or block[1] == self._rows[1])
            ):
                yield Parameters(tile, vector_count, block, copies_per_block=True)

    def estimate_parameters(self) -> dict[Parameters, float]:
        """Returns cycles, for every block of the best register tiles."""
        factors = map(_list_factors, [*self._rows, self._nest.extents[self._vector_axis]])
        estimates_by_tile = [
            {x: self._estimate_cycles(x) for x in self._iterate_points((height, width), count)}
            for height, width, count in itertools.product(*factors)
            if height * width * count < self._processor.register_count
        ]
        estimates_by_tile.sort(key=lambda each: min(each.values()))
        return {k: v for each in estimates_by_tile[:_MAX_TILE_COUNT] for k, v in each.items()}


class ParameterSearch:
    """Coordinate descent, which visits the neighbours of the best point by their estimates."""

    def __init__(self, scheduler: Scheduler, function: Any, processor: Processor) -> None:
        self.tried: set[Parameters | None] = set()
        self._points = [Parameters()]
        self._options: dict[str, list[Any]] = {}  # the first value of each is the default
        if processor.core_count > 1:
            self._options["is_parallel"] = [True, False]
        if (accumulator := scheduler.get_accumulator()) is not None:
            estimates = _Product(scheduler, function, processor).estimate_parameters()
            limit = min(estimates.values()) * _MAX_ESTIMATE_RATIO
            self._points = sorted(
                (x for x in estimates if estimates[x] <= limit), key=estimates.__getitem__
            )
            depth = get_extents(accumulator)[-1]
            self._options["unroll_count"] = [each for each in _UNROLL_COUNTS if depth % each == 0]
            # Not tuned, since a kernel that is timed alone keeps its weights in the caches.
            self._options["prefetches"] = [scheduler.count_weight_bytes() >= _MIN_PREFETCHED_BYTES]
        self.first = self._points[0]._replace(**{k: v[0] for k, v in self._options.items()})

    def propose_parameters(self, best: Parameters | None, count: int) -> list[Parameters]:
        """Returns nothing once the search has converged."""
        best = best or self.first
        by_tile: dict[object, list[Parameters]] = {}
        for point in self._points:
            neighbour = point._replace(**{name: getattr(best, name) for name in self._options})
            by_tile.setdefault((point.tile, point.vector_count), []).append(neighbour)
        moves = [
            [min(blocks, key=lambda x: x[2:4] != best[2:4]) for blocks in by_tile.values()],
            [best._replace(**{k: v}) for k, values in self._options.items() for v in values],
            by_tile.get((best.tile, best.vector_count), []),
        ]
        tiles, *others = ([each for each in move if each not in self.tried] for move in moves)
        # The register tile matters most, and gets half of the trials.
        neighbours = itertools.chain(*itertools.zip_longest(tiles[::2], tiles[1::2], *others))
        return list(dict.fromkeys(filter(None, neighbours)))[:count]
