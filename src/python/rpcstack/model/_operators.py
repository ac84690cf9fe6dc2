"""Tensor expressions for products, convolutions and row reductions, in forms that vectorize.

A product sums into the stage ACCUMULATOR, whose axes are (*rows, vector, lane). Its weights are
packed as (vector, *reductions, lane), so that each vector's weights are one sequential stream.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..tuning._target import Processor
from ..tuning._tvm import tvm
from ._inputs import Array

te, tirx = tvm.te, tvm.tirx

ACCUMULATOR = "accumulator"
OPERAND_COPY = "operand_copy"  # padded or transposed; never inlined into the product
PACKED_KEY = "rpcstack.packed"  # annotates an ACCUMULATOR whose weights are from pack_weights()
_MAX_UNPADDED_VECTOR_COUNT = 4
_PADDED_TILE_ROW_COUNT = 6


class Window(NamedTuple):
    """The geometry of a convolution, with an item for each spatial axis."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    leading_padding: tuple[int, ...]


class Columns(NamedTuple):
    """The division of a product's last axis into vectors. The last ones may be padding."""

    extent: int
    vector_count: int
    lane_count: int


def get_shape(tensor: Any) -> tuple[int, ...]:
    return tuple(map(int, tensor.shape))


def get_sum_dtype(dtype: object) -> str:
    return "float32" if str(dtype) in ("float16", "bfloat16") else str(dtype)


def count_lanes(dtype: object, processor: Processor) -> int:
    return max(processor.vector_bytes * 8 // int(tvm.DataType(get_sum_dtype(dtype)).bits), 1)


def divide_columns(extent: int, lane_count: int) -> Columns:
    """Pads to a vector count that has a register tile wider than one vector."""
    lane_count = min(lane_count, 1 << (extent - 1).bit_length())
    count = -(-extent // lane_count)
    is_indivisible = count > _MAX_UNPADDED_VECTOR_COUNT and math.gcd(count, 6) == 1
    return Columns(extent, count + is_indivisible, lane_count)


def pad_row_count(row_count: int, processor: Processor) -> int:
    """Pads a count, such as a prime, that no efficient register tile divides."""
    largest = processor.register_count // 2 - 2
    smallest = 4 + (processor.register_count > 16)
    if row_count <= largest or any(row_count % n == 0 for n in range(smallest, largest + 1)):
        return row_count
    return row_count + -row_count % _PADDED_TILE_ROW_COUNT


def pack_weights(weights: Array, columns: Columns) -> Array:
    """Converts (*reductions, column) to (vector, *reductions, lane)."""
    padding = columns.vector_count * columns.lane_count - columns.extent
    if padding:
        weights = np.pad(weights, [(0, 0)] * (weights.ndim - 1) + [(0, padding)])
    vectors = weights.reshape(*weights.shape[:-1], columns.vector_count, columns.lane_count)
    return np.ascontiguousarray(np.moveaxis(vectors, -2, 0))


def read_element(tensor: Any, axes: Sequence[int], indices: Sequence[Any]) -> Any:
    """Reads permute_dims(tensor, axes)."""
    return tensor[tuple(indices[position] for position in np.argsort(axes))]


def read_padded_element(
    tensor: Any, axes: Sequence[int], indices: Sequence[Any], checked_positions: Sequence[int]
) -> Any:
    """As read_element(), but 0 if an index at one of `checked_positions` is out of range."""
    value = read_element(tensor, axes, indices)
    bounds = [(indices[i] >= 0, indices[i] < tensor.shape[axes[i]]) for i in checked_positions]
    if not bounds:
        return value
    return tirx.if_then_else(tirx.all(*sum(bounds, ())), value, tirx.const(0, str(tensor.dtype)))


def _sum_products(
    rows: Sequence[int],
    padded_row_count: int,
    columns: Columns,
    reduction_extents: Sequence[int],
    read_factors: Callable[..., tuple[Any, Any]],
    dtype: str,
    is_packed: bool,
) -> Any:
    """`read_factors` takes the row indices, the vector, the lane and the reduction indices."""
    reductions = [te.reduce_axis((0, each), f"k{i}") for i, each in enumerate(reduction_extents)]

    def accumulate(*indices: Any) -> Any:
        factors = read_factors(indices[:-2], *indices[-2:], [each.var for each in reductions])
        data, weight = (each.astype(get_sum_dtype(dtype)) for each in factors)
        return te.sum(data * weight, axis=reductions)

    lanes = columns.lane_count
    shape = *rows[:-1], padded_row_count, columns.vector_count, lanes
    sums = te.compute(shape, accumulate, ACCUMULATOR, attrs={PACKED_KEY: int(is_packed)})
    return te.compute(
        (*rows, columns.extent),
        lambda *i: sums(*i[:-1], i[-1] // lanes, i[-1] % lanes).astype(dtype),
        "product",
    )


def _broadcast_indices(indices: Sequence[Any], extents: Sequence[int]) -> list[Any]:
    trailing = indices[len(indices) - len(extents) :]
    return [0 if extent == 1 else index for index, extent in zip(trailing, extents, strict=True)]


def multiply_matrices(
    left: Any,
    right: Any,
    left_axes: tuple[int, ...],
    right_axes: tuple[int, ...] | None,
    rows: tuple[int, ...],
    columns: Columns,
    dtype: str,
    processor: Processor,
) -> Any:
    """`right_axes` is None if `right` comes from pack_weights()."""
    *left_batch, row_count, depth = (int(left.shape[axis]) for axis in left_axes)
    right_batch = [int(right.shape[axis]) for axis in (right_axes or ())[:-2]]
    lanes, padded_row_count = columns.lane_count, pad_row_count(row_count, processor)
    is_packed = right_axes is None
    has_padding = columns.extent < columns.vector_count * lanes
    if right_axes and (has_padding or right_axes[-1] != len(right_axes) - 1):
        source, axes = right, right_axes
        checked = [len(axes) - 1] * has_padding
        right_axes, right = (
            None,
            te.compute(
                (*right_batch, columns.vector_count, depth, lanes),
                lambda *i: read_padded_element(
                    source, axes, [*i[:-3], i[-2], i[-3] * lanes + i[-1]], checked
                ),
                OPERAND_COPY,
            ),
        )

    def read_factors(indices: Any, vector: Any, lane: Any, k: Any) -> tuple[Any, Any]:
        *batch, row = indices
        if padded_row_count > row_count:
            row = tirx.min(row, row_count - 1)
        data = read_element(left, left_axes, [*_broadcast_indices(batch, left_batch), row, *k])
        batch = _broadcast_indices(batch, right_batch)
        if right_axes:
            return data, read_element(right, right_axes, [*batch, *k, vector * lanes + lane])
        return data, right(*batch, vector, *k, lane)

    return _sum_products(rows, padded_row_count, columns, [depth], read_factors, dtype, is_packed)


def convolve(
    image: Any,
    weights: Any,
    axes: tuple[int, ...],
    window: Window,
    rows: tuple[int, ...],
    columns: Columns,
    group_count: int,
    dtype: str,
    processor: Processor,
) -> Any:
    """permute_dims(image, axes) and the result have their channels last."""
    _, *extents, channel_count = (int(image.shape[axis]) for axis in axes)
    lanes, padded_row_count = columns.lane_count, pad_row_count(rows[-1], processor)
    is_depthwise = group_count == channel_count == columns.extent
    read_extents = [
        (count - 1) * stride + (size - 1) * dilation + 1
        for count, size, stride, dilation, _ in zip(
            [*rows[1:-1], padded_row_count], *window, strict=True
        )
    ]
    read_extents.append(columns.vector_count * lanes if is_depthwise else channel_count)
    offsets = *window.leading_padding, 0
    triples = zip(offsets, read_extents, [*extents, channel_count], strict=True)
    checked = [i for i, (offset, read, size) in enumerate(triples, 1) if offset or read > size]
    if checked or list(axes) != sorted(axes):
        source = image
        image = te.compute(
            (rows[0], *read_extents),
            lambda *i: read_padded_element(
                source, axes, [i[0], *(a - b for a, b in zip(i[1:], offsets, strict=True))], checked
            ),
            OPERAND_COPY,
        )
    depth = channel_count // group_count

    def read_factors(indices: Any, vector: Any, lane: Any, k: Any) -> tuple[Any, Any]:
        terms = zip(indices[1:], window.strides, k, window.dilations, strict=False)
        positions = [index * stride + tap * dilation for index, stride, tap, dilation in terms]
        channel = vector * lanes + lane if is_depthwise else k[-1]
        if group_count > 1 and not is_depthwise:
            channel += vector // (columns.vector_count // group_count) * depth
        return image(indices[0], *positions, channel), weights(vector, *k, lane)

    extents = [*window.sizes, depth]
    return _sum_products(rows, padded_row_count, columns, extents, read_factors, dtype, True)


def reduce_rows(tensor: Any, name: str, lane_count: int) -> Any:
    """Reduces the last axis to 1, first in independent lanes. Any `name` but max and min sums."""
    *rows, extent = get_shape(tensor)
    lane_count = min(lane_count, 1 << extent.bit_length() - 1)
    step = te.reduce_axis((0, extent // lane_count), "step")
    extrema = {"max": (te.max, tirx.max), "min": (te.min, tirx.min)}
    reduce, combine = extrema.get(name, (te.sum, tirx.Add))
    partial = te.compute(
        (*rows, lane_count),
        lambda *i: reduce(tensor(*i[:-1], step.var * lane_count + i[-1]), axis=step),
        "lane_reduction",
    )

    def combine_lanes(*indices: Any) -> Any:
        terms = [partial(*indices[:-1], lane) for lane in range(lane_count)]
        terms += [tensor(*indices[:-1], i) for i in range(extent - extent % lane_count, extent)]
        while len(terms) > 1:  # a balanced tree has a short dependency chain
            terms = [functools.reduce(combine, terms[i : i + 2]) for i in range(0, len(terms), 2)]
        return terms[0]

    return te.compute((*rows, 1), combine_lanes, "row_reduction")
