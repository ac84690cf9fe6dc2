"""Describes a loop nest to librpcstack's tile ranking. The types mirror src/tuning/tiling.h."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_double, c_int64, c_size_t, c_uint64
from typing import Any, NamedTuple

from .._native import library
from ._target import Processor
from ._tvm import TiledBlock, evaluate_index, get_argument_index, get_buffer, get_constant, tvm

_MAX_AXES, _MAX_ACCESSES, _LEVEL_COUNT = 12, 8, 6
_LEVELS_BY_FACTOR_COUNT = {4: (0, 1, 3, 5), 2: (2, 4)}  # of a spatial and of a reduction axis
_MAX_PERIOD = 1024
_Axes = c_int64 * _MAX_AXES

# For each axis, its factors from the outermost: 4 for a spatial axis, and 2 for a reduction.
Tiling = tuple[tuple[int, ...], ...]


class _Processor(ctypes.Structure):
    _fields_ = (*((name, c_int64) for name in Processor._fields[:-1]), ("has_fma", c_bool))


class _Access(ctypes.Structure):
    _fields_ = (
        ("strides", _Axes),
        ("periods", _Axes),
        ("element_bytes", c_int64),
        ("is_packed", c_bool),
    )


class _Nest(ctypes.Structure):
    _fields_ = (
        ("axis_count", c_int64),
        ("access_count", c_int64),
        ("extents", _Axes),
        ("max_inner_factor", c_int64),
        ("copied_access", c_int64),
        ("is_reduction", c_bool * _MAX_AXES),
        ("accesses", _Access * _MAX_ACCESSES),
    )


class _Tiling(ctypes.Structure):
    _fields_ = (("factors", _Axes * _LEVEL_COUNT),)


class _Estimate(ctypes.Structure):
    _fields_ = (
        ("cycles", c_double),
        ("arithmetic_cycles", c_double),
        ("register_tile", _Axes),
        ("accumulator_count", c_int64),
        ("statement_count", c_int64),
    )


class _RankedTiling(ctypes.Structure):
    _fields_ = (("tiling", _Tiling), ("estimate", _Estimate))


_rank_tilings = library.rpcstack_tuning_rank_tilings
_rank_tilings.restype = c_size_t
_rank_tilings.argtypes = [
    POINTER(_Nest),
    POINTER(_Processor),
    c_uint64,
    POINTER(_RankedTiling),
    c_size_t,
]
_estimate_tiling = library.rpcstack_tuning_estimate_tiling
_estimate_tiling.restype = _Estimate
_estimate_tiling.argtypes = [POINTER(_Nest), POINTER(_Processor), POINTER(_Tiling)]


class Estimate(NamedTuple):
    cycles: float
    register_tile: tuple[int, ...]
    accumulator_count: int
    statement_count: int


def _describe_access(region: Any, iterators: list[Any], function: Any) -> _Access:
    """Finds each axis's stride by evaluating the indices, which need not be affine."""
    buffer = get_buffer(region)
    shape = [get_constant(extent) for extent in buffer.shape]
    indices = [each.min for each in region.region]

    def get_address(variable: Any, value: int) -> int:
        address = 0
        for extent, index in zip(shape, indices, strict=True):
            address = address * extent + evaluate_index(index, variable, value)
        return address

    dtype = tvm.DataType(str(buffer.dtype))
    packed_indices = function.attrs.get("layout_free_buffers", []) if function.attrs else []
    access = _Access(
        element_bytes=math.ceil(dtype.bits * dtype.lanes / 8),
        is_packed=get_argument_index(function, buffer) in [int(each) for each in packed_indices],
    )
    origin = get_address(None, 0)
    for axis, iterator in enumerate(iterators):
        last = get_constant(iterator.dom.extent) - 1
        access.periods[axis] = 1
        if any(get_address(iterator.var, value) != origin for value in (min(1, last), last)):
            for period in range(1, min(last, _MAX_PERIOD) + 1):
                if stride := abs(get_address(iterator.var, period) - origin):
                    access.strides[axis], access.periods[axis] = stride, period
                    break
    return access


class LoopNest:
    """A tiled block whose loops are in `axis_order`, by default that of its iterators.

    Raises ValueError for a block that the estimate cannot describe, such as a dynamic shape.
    Access 0 is the output, and the reads follow.
    """

    def __init__(
        self, tiled: TiledBlock, processor: Processor, axis_order: tuple[int, ...] = ()
    ) -> None:
        block = tiled.block
        self._tiled, self._processor = tiled, processor
        self.axis_order = axis_order or tuple(range(len(block.iter_vars)))
        self._iterators = [block.iter_vars[axis] for axis in self.axis_order]
        self._regions = [*block.writes, *block.reads]
        if len(self._iterators) > _MAX_AXES or len(self._regions) > _MAX_ACCESSES:
            raise ValueError(f"block '{block.name_hint}' has too many axes or accesses")
        self.extents = [get_constant(each.dom.extent) for each in self._iterators]
        is_reduction = [each.iter_type == each.CommReduce for each in self._iterators]
        if all(is_reduction) or min(self.extents) < 1 or math.prod(self.extents) >= 2**50:
            raise ValueError(f"block '{block.name_hint}' has the extents {self.extents}")
        self.factor_counts = [2 if each else 4 for each in is_reduction]
        self._spatial_axes = [axis for axis, each in enumerate(is_reduction) if not each]
        self.max_inner_factor = tiled.max_inner_factor
        self._native_processor = _Processor(*processor)
        self._nest = _Nest(
            axis_count=len(self.extents),
            access_count=len(self._regions),
            extents=tuple(self.extents),
            max_inner_factor=self.max_inner_factor,
            is_reduction=tuple(is_reduction),
            accesses=tuple(
                _describe_access(each, self._iterators, tiled.function) for each in self._regions
            ),
        )

    @property
    def copied_access(self) -> int:
        return int(self._nest.copied_access)

    def find_vector_dimension(self, access_index: int) -> int | None:
        """Returns the one dimension of a buffer that the innermost spatial axis indexes."""
        axis = self._spatial_axes[-1]
        variable, last = self._iterators[axis].var, self.extents[axis] - 1
        dimensions = [
            dimension
            for dimension, each in enumerate(self._regions[access_index].region)
            if evaluate_index(each.min, variable, last) != evaluate_index(each.min, variable, 0)
        ]
        return dimensions[0] if len(dimensions) == 1 else None

    def _list_vector_reads(self) -> list[int]:
        axis = self._spatial_axes[-1]
        return [i for i in range(1, len(self._regions)) if self._nest.accesses[i].strides[axis]]

    def create_copying_nest(self) -> "LoopNest | None":
        """Returns the nest that copies an argument which is loaded as vectors and reused."""
        for index in self._list_vector_reads():
            access, buffer = self._nest.accesses[index], get_buffer(self._regions[index])
            if (
                get_argument_index(self._tiled.function, buffer) is not None
                and not access.is_packed
                and self.find_vector_dimension(index) is not None
                and any(self.extents[a] > 1 and not access.strides[a] for a in self._spatial_axes)
            ):
                nest = LoopNest(self._tiled, self._processor, self.axis_order)
                nest._nest.copied_access = index
                return nest
        return None

    def create_transposed_nest(self) -> "LoopNest | None":
        """Returns the nest that vectorizes another axis, such as the channels of an NCHW image.

        That axis must index only one read, which is packed or can be copied.
        """
        *outer_axes, innermost = self._spatial_axes
        for axis in sorted(outer_axes, key=lambda each: -math.gcd(self.extents[each], 64)):
            order = [each for each in self.axis_order if each != axis]
            order.insert(innermost, axis)
            nest = LoopNest(self._tiled, self._processor, tuple(order))
            reads = nest._list_vector_reads()
            if (
                nest.factor_counts == self.factor_counts
                and len(reads) == 1
                and nest.find_vector_dimension(0) is not None
            ):
                is_packed = nest._nest.accesses[reads[0]].is_packed
                if result := nest if is_packed else nest.create_copying_nest():
                    return result
        return None

    def _convert_estimate(self, estimate: _Estimate) -> Estimate:
        register_tile = tuple(estimate.register_tile[: len(self.extents)])
        return Estimate(
            estimate.cycles, register_tile, estimate.accumulator_count, estimate.statement_count
        )

    def rank_tilings(self, seed: int, count: int) -> list[tuple[Tiling, Estimate]]:
        """Returns the best tiling for each of the best `count` register tiles, fastest first."""
        entries = (_RankedTiling * count)()
        count = _rank_tilings(self._nest, self._native_processor, seed, entries, count)
        return [
            (self._convert_tiling(each.tiling), self._convert_estimate(each.estimate))
            for each in entries[:count]
        ]

    def _convert_tiling(self, tiling: _Tiling) -> Tiling:
        return tuple(
            tuple(tiling.factors[level][axis] for level in _LEVELS_BY_FACTOR_COUNT[count])
            for axis, count in enumerate(self.factor_counts)
        )

    def estimate_tiling(self, tiling: Tiling) -> Estimate:
        native = _Tiling(tuple(map(tuple, list_levels(tiling))))
        return self._convert_estimate(_estimate_tiling(self._nest, self._native_processor, native))

    def adapt_tiling(self, tiling: Sequence[Sequence[int]]) -> Tiling:
        """Returns the closest tiling of this nest to one of a nest with other extents."""
        adapted = []
        for extent, factors in zip(self.extents, tiling, strict=True):
            inner_factors: list[int] = []
            for factor in reversed(factors[1:]):
                remainder = extent // math.prod(inner_factors)
                inner_factors.append(max(d for d in range(1, factor + 1) if remainder % d == 0))
            adapted.append((extent // math.prod(inner_factors), *reversed(inner_factors)))
        return tuple(adapted)


def list_levels(tiling: Tiling) -> list[list[int]]:
    """Returns the extent of each axis's loop in each level, from the outermost level."""
    levels = [[1] * len(tiling) for _ in range(_LEVEL_COUNT)]
    for axis, factors in enumerate(tiling):
        for level, factor in zip(_LEVELS_BY_FACTOR_COUNT[len(factors)], factors, strict=True):
            levels[level][axis] = factor
    return levels
