"""Constructs candidates for a tiled loop nest from the ranking, and refines the measured ones."""

import collections
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ._space import DesignSpaces, Point
from ._target import Processor
from ._tiling import LoopNest, Tiling, list_levels
from ._tvm import append_layout_changes, find_tiled_block, reorder_tiled_axes

_RANKED_TILING_COUNT = 64
_REPEATED_SHAPE_PENALTY = 1.08  # for each earlier register tile with the same register usage
_MAX_BORROWED_COUNT = 2
_MAX_BORROWED_COST_RATIO = 1.5  # to the best constructed tiling
_TOURNAMENT_SIZE = 12
_ESTIMATE_NOISE = 0.04  # of the logarithm; differences below it are left to measurement
_PARENT_WEIGHTS = [8, 3, 1]  # of the fastest measured points
_MAX_ATTEMPT_COUNT = 20
_COPY_MARK, _EPILOGUE_MARK = (-1, 0), (-2, 0)  # in a list of loops, each (axis, extent)
_ROOT_LOCATION, _INLINE_LOCATION = -1, -2


class _TiledSpace(NamedTuple):
    nest: LoopNest
    tile_positions: list[int]  # among the sampling instructions
    epilogue_level: int | None  # the spatial level at which the output is written back


def list_divisors(value: int) -> list[int]:
    """Returns those above 1."""
    small = [each for each in range(1, math.isqrt(value) + 1) if value % each == 0]
    return sorted({*small, *(value // each for each in small)})[1:]


class Constructor:
    """Proposes points in those design spaces that tile one block with the structure SSRSRS."""

    def __init__(
        self,
        spaces: DesignSpaces,
        tiled_spaces: dict[int, _TiledSpace],
        rng: random.Random,
    ) -> None:
        self._spaces, self._rng = spaces, rng
        self.tiled_spaces = tiled_spaces
        self._ranked_points: Iterator[Point] | None = None
        self._known_keys: set[object] = set()
        self._measured: list[tuple[float, Point]] = []
        self._moves = itertools.cycle(
            [
                *[self._construct_next, self._vary_space, self._vary_choice],
                *[self._vary_outer_levels, self._vary_any_level, self._vary_space],
                *[self._construct_next, self._vary_choice, self._vary_outer_levels],
                *[self._vary_at_random, self._fuse_producers],
            ]
        )

    def get_tiling(self, point: Point) -> Tiling:
        positions = self.tiled_spaces[point.space_index].tile_positions
        return tuple(point.decisions[position] for position in positions)  # type: ignore[misc]

    def _create_point(self, space_index: int, tiling: Tiling, parent: Point | None = None) -> Point:
        """Takes the decisions other than tiles from `parent`, where it has the same ones."""
        instructions = self._spaces.instructions[space_index]
        if parent and len(parent.decisions) != len(instructions):
            parent = None
        tiles = dict(zip(self.tiled_spaces[space_index].tile_positions, tiling, strict=True))
        decisions: list[Any] = []
        for position, instruction in enumerate(instructions):
            if position in tiles:
                decisions.append(tiles[position])
            elif instruction.kind.name == "SampleCategorical":
                index = self._choose_unroll_limit(space_index, position, tiling)
                decisions.append(max(index, parent.decisions[position]) if parent else index)
            else:
                decisions.append(parent.decisions[position] if parent else _ROOT_LOCATION)
        return Point(space_index, tuple(decisions))

    def _choose_unroll_limit(self, space_index: int, position: int, tiling: Tiling) -> int:
        """Returns the index of the smallest limit that unrolls the whole register tile."""
        limits = [int(each) for each in self._spaces.instructions[space_index][position].attrs[0]]
        statement_count = (
            self.tiled_spaces[space_index].nest.estimate_tiling(tiling).statement_count
        )
        sufficient = [limit for limit in limits if limit >= statement_count]
        return limits.index(min(sufficient, default=max(limits)))

    def _get_key(self, point: Point) -> object:
        """Points with equal keys differ only in unit loops, or in the split of one loop."""
        space = self.tiled_spaces[point.space_index]
        loops: list[tuple[int, int]] = []
        for level, extents in enumerate(list_levels(self.get_tiling(point))):
            for axis, extent in enumerate(extents):
                if extent > 1:
                    is_continued = loops and loops[-1][0] == axis and level < 5
                    loops.append((axis, extent * (loops.pop()[1] if is_continued else 1)))
            if level == 0 and space.nest.copied_access:
                loops.append(_COPY_MARK)
            if level == space.epilogue_level:
                loops.append(_EPILOGUE_MARK)
        return (
            space.nest.axis_order,
            *loops,
            *(each for each in point.decisions if isinstance(each, int)),
        )

    def create_candidate(self, point: Point) -> Any:
        """Keeps TVM from vectorizing the epilogue with a length such as 3 vectors of 8 lanes.

        LLVM would give the accumulators that type too, and keep each lane in its own register.
        """
        *_, (_, _, vector_count, lane_count) = (f for f in self.get_tiling(point) if len(f) == 4)
        is_irregular = vector_count.bit_count() > 1 and lane_count > 1
        return self._spaces.create_candidate(point, lane_count if is_irregular else None)

    def add_known_point(self, point: Point, seconds: float = math.inf) -> None:
        if point.space_index in self.tiled_spaces:
            self._known_keys.add(self._get_key(point))
            if seconds < math.inf:
                self._measured = sorted([*self._measured, (seconds, point)], key=lambda x: x[0])
                del self._measured[len(_PARENT_WEIGHTS) :]

    def get_best_seconds(self) -> float:
        return self._measured[0][0] if self._measured else math.inf

    def _rank_points(self, borrowed_tilings: Iterable[Tiling]) -> Iterator[Point]:
        """Yields the ranked tilings, with variety in front, since the estimate may be wrong."""
        # The estimate assumes an epilogue at level 1.
        spaces = sorted(self.tiled_spaces.items(), key=lambda each: each[1].epilogue_level == 1)
        ranked = [
            (estimate, index, tiling)
            for nest, index in {space.nest: index for index, space in spaces}.items()
            for tiling, estimate in nest.rank_tilings(
                self._rng.getrandbits(64), _RANKED_TILING_COUNT
            )
        ]
        shape_counts: collections.Counter[tuple[object, ...]] = collections.Counter()
        costs = {}
        for estimate, index, tiling in sorted(ranked):
            innermost = next((each for each in reversed(estimate.register_tile) if each > 1), 1)
            shape = self.tiled_spaces[index].nest.axis_order, estimate.accumulator_count, innermost
            costs[index, tiling] = estimate.cycles * _REPEATED_SHAPE_PENALTY ** shape_counts[shape]
            shape_counts[shape] += 1
        best, *others = sorted(costs, key=costs.__getitem__)
        yield self._create_point(*best)
        yield self._fuse_producers(self._create_point(*best))
        nest = self.tiled_spaces[best[0]].nest
        similar = [each for each in borrowed_tilings if list(map(len, each)) == nest.factor_counts]
        cycles = {
            each: nest.estimate_tiling(each).cycles for each in map(nest.adapt_tiling, similar)
        }
        for tiling in sorted(cycles, key=cycles.__getitem__)[:_MAX_BORROWED_COUNT]:
            if cycles[tiling] <= costs[best] * _MAX_BORROWED_COST_RATIO:
                yield self._create_point(best[0], tiling)
        yield from itertools.starmap(self._create_point, others)

    def _construct_next(self, _parent: Point | None) -> Point | None:
        assert self._ranked_points is not None
        return next(self._ranked_points, None)

    def _vary_space(self, parent: Point) -> Point:
        """Moves or removes the epilogue, or adds or removes the copy of an operand."""
        axis_order = self.tiled_spaces[parent.space_index].nest.axis_order
        points = [
            self._create_point(index, self.get_tiling(parent), parent)
            for index, space in self.tiled_spaces.items()
            if space.nest.axis_order == axis_order
        ]
        points = [each for each in points if self._get_key(each) not in self._known_keys]
        return self._rng.choice(points or [parent])

    def _vary_choice(self, parent: Point) -> Point | None:
        """Changes the unroll limit or one compute location."""
        instructions = self._spaces.instructions[parent.space_index]
        positions = [i for i, each in enumerate(parent.decisions) if isinstance(each, int)]
        if not positions:
            return None
        position, tiling = self._rng.choice(positions), self.get_tiling(parent)
        if instructions[position].kind.name == "SampleCategorical":
            choices = list(range(len(instructions[position].attrs[0])))
            choices = choices[self._choose_unroll_limit(parent.space_index, position, tiling) :]
        else:  # the index of a loop outside the register tile
            levels = list_levels(tiling)
            extents = [
                levels[level][axis]
                for level, factor_count in enumerate([4, 4, 2, 4])
                for axis, factors in enumerate(tiling)
                if len(factors) == factor_count
            ]
            choices = [index for index, extent in enumerate(extents) if extent > 1]
            choices += [_ROOT_LOCATION, _INLINE_LOCATION]
        decisions = list(parent.decisions)
        decisions[position] = self._rng.choice(choices)
        return parent._replace(decisions=tuple(decisions))

    def _fuse_producers(self, parent: Point) -> Point:
        """Computes producers, such as padding, in slices that stay in the cache until used."""
        instructions = self._spaces.instructions[parent.space_index]
        is_location = [each.kind.name == "SampleComputeLocation" for each in instructions]
        tiling = list(self.get_tiling(parent))
        spatial_axes = [axis for axis, factors in enumerate(tiling) if len(factors) == 4]
        for location, axis in enumerate(spatial_axes):
            *outer_factors, inner_factor = tiling[axis]
            if any(is_location) and math.prod(outer_factors) > 1:
                tiling[axis] = math.prod(outer_factors), 1, 1, inner_factor
                point = self._create_point(parent.space_index, tuple(tiling), parent)
                pairs = zip(is_location, point.decisions, strict=True)
                return point._replace(
                    decisions=tuple(location if is_set else each for is_set, each in pairs)
                )
        return parent

    def _move_factors(self, parent: Point) -> Tiling:
        """Moves a divisor between two levels of an axis, one to three times."""
        factors = list(map(list, self.get_tiling(parent)))
        max_inner_factor = self.tiled_spaces[parent.space_index].nest.max_inner_factor
        sources = [(axis, level) for axis in factors for level in range(len(axis))]
        for _ in range(self._rng.randint(1, 3)):
            axis, source = self._rng.choice([(a, i) for a, i in sources if a[i] > 1] or sources)
            target = self._rng.choice([level for level in range(len(axis)) if level != source])
            divisor = self._rng.choice(list_divisors(axis[source]) or [1])
            if target < len(axis) - 1 or axis[target] * divisor <= max_inner_factor:
                axis[source] //= divisor
                axis[target] *= divisor
        return tuple(map(tuple, factors))

    def _run_tournament(self, parent: Point, keeps_register_tile: bool) -> Point | None:
        """Returns the new neighbour of `parent` with the best estimate, among a few."""
        tiling = self.get_tiling(parent)
        nest = self.tiled_spaces[parent.space_index].nest
        register_tile = nest.estimate_tiling(tiling).register_tile
        costs: dict[Point, float] = {}
        for _ in range(_TOURNAMENT_SIZE * 8):
            neighbour = self._move_factors(parent)
            estimate = nest.estimate_tiling(neighbour)
            if (estimate.register_tile == register_tile) != keeps_register_tile:
                continue
            point = self._create_point(parent.space_index, neighbour, parent)
            if self._get_key(point) not in self._known_keys:
                costs[point] = estimate.cycles * self._rng.lognormvariate(0, _ESTIMATE_NOISE)
            if keeps_register_tile and len(costs) == _TOURNAMENT_SIZE:
                break
        return min(costs, key=costs.__getitem__, default=None)

    def _vary_outer_levels(self, parent: Point) -> Point | None:
        return self._run_tournament(parent, keeps_register_tile=True)

    def _vary_any_level(self, parent: Point) -> Point | None:
        return self._run_tournament(parent, keeps_register_tile=False)

    def _vary_at_random(self, parent: Point) -> Point:
        """Ignores the estimate, so that its errors do not hide a part of the space."""
        return self._create_point(parent.space_index, self._move_factors(parent), parent)

    def propose_point(self, list_borrowed: Callable[[], Iterable[Tiling]]) -> Point | None:
        """Returns a new point, or None. `list_borrowed` gives the best tilings of other tasks."""
        if self._ranked_points is None:
            self._ranked_points = self._rank_points(list_borrowed())
        for _ in range(_MAX_ATTEMPT_COUNT):
            if self._measured:
                weights = _PARENT_WEIGHTS[: len(self._measured)]
                point = next(self._moves)(self._rng.choices(self._measured, weights)[0][1])
            else:
                point = self._construct_next(None)
            if point and self._get_key(point) not in self._known_keys:
                self.add_known_point(point)
                return point
        return None


def _add_spaces(spaces: DesignSpaces, tiled_spaces: dict[int, _TiledSpace]) -> None:
    """TVM's CPU spaces never copy an operand, and vectorize only the output's last axis."""
    index = next((i for i, space in tiled_spaces.items() if space.epilogue_level == 1), None)
    if index is None:
        return
    original = tiled_spaces[index]
    for nest in filter(
        None, [original.nest.create_copying_nest(), original.nest.create_transposed_nest()]
    ):
        trace, output_dimension, copied_read = spaces.traces[index], None, None
        if nest.axis_order != original.nest.axis_order:
            trace = reorder_tiled_axes(trace, nest.axis_order)
            output_dimension = nest.find_vector_dimension(0)
        if access := nest.copied_access:
            copied_read = access - 1, nest.find_vector_dimension(access) or 0
        trace = append_layout_changes(spaces.module, trace, output_dimension, copied_read)
        if trace is not None:
            tiled_spaces[spaces.add_space(trace)] = original._replace(nest=nest)


def create_constructor(
    spaces: DesignSpaces, processor: Processor, rng: random.Random
) -> Constructor | None:
    """Returns None where the estimate does not apply, as for a tensorized or untiled block."""
    if any(each.kind.name == "Blockize" for trace in spaces.traces for each in trace.insts):
        return None
    nest, tiled_spaces = None, {}
    for index, trace in enumerate(spaces.traces):
        tiled = find_tiled_block(spaces.module, trace)
        if tiled is None:
            continue
        try:
            nest = nest or LoopNest(tiled, processor)
        except ValueError:
            return None
        if [int(each.attrs[0]) for each in tiled.tile_instructions] == nest.factor_counts:
            positions = list(map(spaces.instructions[index].index, tiled.tile_instructions))
            tiled_spaces[index] = _TiledSpace(nest, positions, tiled.epilogue_level)
    if not tiled_spaces:
        return None
    _add_spaces(spaces, tiled_spaces)
    return Constructor(spaces, tiled_spaces, rng)
