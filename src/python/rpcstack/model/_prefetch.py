"""Makes a product fetch its next weights while it multiplies by the current ones.

A model's other layers evict a layer's weights from the caches. Without this, the first register
tile of each block waits for memory, and the memory is idle during all other tiles.
"""

import math
from typing import Any

import tvm_ffi

from ..tuning._tvm import get_buffer, iterate_statements, tvm
from ._schedule import PREFETCH_KEY, get_extents

tirx = tvm.tirx
_READ, _SECOND_LEVEL, _DATA_CACHE = 0, 2, 1  # the arguments of llvm.prefetch
_LINE_BYTES = 64


def _substitute(expression: Any, values: dict[Any, Any]) -> Any:
    return tvm_ffi.structural_map(expression, (tirx.Var, lambda each: values.get(each, each)))


def _flatten_indices(indices: list[Any], extents: list[int]) -> Any:
    return sum(index * math.prod(extents[axis + 1 :]) for axis, index in enumerate(indices))


def insert_prefetches(loop: Any) -> Any:
    """Spreads the fetches evenly over the tiles of a block, if `loop` has PREFETCH_KEY.

    That annotation has the block's and the tile's extents, the tile's width, and the unroll count.
    """
    if PREFETCH_KEY not in loop.annotations:
        return loop
    *sizes, vector_count, unroll_count = map(int, loop.annotations[PREFETCH_KEY])
    statements = list(iterate_statements(loop.body))
    realize = next(each for each in statements if isinstance(each, tvm.s_tir.SBlockRealize))
    zeros = {x.loop_var: x.min for x in statements if isinstance(x, tirx.For)}
    block = realize.block
    values = [_substitute(each, zeros) for each in realize.iter_values]
    reduction_count = sum(each.iter_type == each.CommReduce for each in block.iter_vars)
    weights = get_buffer(block.reads[-1])
    shape = list(map(int, weights.shape))  # (vector, *positions, *reductions, lane)
    row_count = len(values) - len(shape)
    outer_indices = values[row_count : -reduction_count - 1]
    depth, lane_count = math.prod(get_extents(block)[-reduction_count:]), shape[-1]

    tile_index, tile_count = 0, 1
    for row, extent, tile in zip([0, *values[:row_count]][-2:], sizes[:2], sizes[2:], strict=True):
        tile_index = tile_index * (extent // tile) + row % extent // tile
        tile_count *= extent // tile
    share_count = tile_count // vector_count  # of tiles that fetch one vector's weights
    step = -(-lane_count // share_count)
    distance = depth * lane_count * (1 if len(outer_indices) > 1 else vector_count)
    start = _flatten_indices(outer_indices, shape[: len(outer_indices)]) * depth * lane_count
    start += distance + tile_index // vector_count * depth * step
    progress = _flatten_indices(values[-reduction_count:], get_extents(block)[-reduction_count:])
    element_bytes = tvm.DataType(str(weights.dtype)).bits // 8

    flags = [tirx.const(each, "int32") for each in (_READ, _SECOND_LEVEL, _DATA_CACHE)]
    start = (start + tile_index % vector_count * math.prod(shape[1:])) % math.prod(shape)
    offset = (start + progress * step) * element_bytes
    prefetches = [
        tirx.call_llvm_intrin(
            "void",
            "llvm.prefetch",
            tirx.handle_add_byte_offset(weights.data, offset + each),
            *flags,
        )
        for each in range(0, step * unroll_count * element_bytes, _LINE_BYTES)
    ]
    body = tirx.SeqStmt([*map(tirx.Evaluate, prefetches), loop.body])
    return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body)
