"""Winograd's algorithm for 3x3 convolutions with stride 1, after Lavin and Gray (2016)."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..tuning._tvm import tvm
from ._inputs import Array
from ._operators import ACCUMULATOR, PACKED_KEY, Columns, Window, pack_weights, read_padded_element

te, tirx = tvm.te, tvm.tirx

# The stages, in the order of evaluation. ACCUMULATOR lies between the two lists.
INPUT_STAGES = ["winograd_input_tile", "winograd_input_rows", "winograd_input"]
OUTPUT_STAGES = ["winograd_products", "winograd_output_rows", "winograd_output_tile"]

_POINTS = {2: [0, 1, -1], 4: [0, 1, -1, 2, -2]}  # of interpolation, by the output tile's size
_MIN_CHANNEL_COUNT = 32
# In vector multiply-adds: reading one byte of weights, which a model's other layers have evicted
# from the caches, and transforming one vector of a tile.
_WEIGHT_BYTE_COST, _TRANSFORM_COST = 0.3, 16
_SERIAL_FRACTION = 0.25  # of the shorter of arithmetic and reading, which prefetching does not hide


@functools.cache
def _create_matrices(tile_size: int) -> tuple[Array, Array, Array]:
    """Returns the transforms of the input, the weights and the output, by Toom-Cook."""
    points = _POINTS[tile_size]

    def evaluate(coefficient_count: int) -> Array:
        finite = np.vander(np.array(points, float), coefficient_count, increasing=True)
        return np.vstack([finite, np.eye(coefficient_count)[-1]])

    scales = np.array([[math.prod(a - b for b in points if b != a)] for a in points] + [[1]])
    interpolation = np.linalg.inv(evaluate(tile_size + 2)).T
    return np.round(interpolation * scales), evaluate(3) / scales, evaluate(tile_size).T


def choose_tile_size(
    rows: tuple[int, ...], channel_count: int, columns: Columns, window: Window
) -> int | None:
    """Returns None where the direct convolution is expected to be faster."""
    lanes = columns.lane_count
    is_supported = window[:3] == ((3, 3), (1, 1), (1, 1)) and channel_count % lanes == 0
    if not is_supported or min(channel_count, columns.extent) < _MIN_CHANNEL_COUNT:
        return None
    vector_count = channel_count * columns.vector_count
    weight_cost = 4 * lanes * vector_count * _WEIGHT_BYTE_COST

    def estimate_cost(product_count: int, tile_count: int) -> float:
        arithmetic_cost = tile_count * vector_count
        longer, shorter = sorted([arithmetic_cost, weight_cost], reverse=True)
        return product_count * (longer + shorter * _SERIAL_FRACTION)

    costs: dict[int | None, float] = {None: estimate_cost(9, math.prod(rows))}
    for size in _POINTS:
        tile_count = rows[0] * math.prod(-(-extent // size) for extent in rows[1:])
        transform_count = (
            (size + 2) ** 2 * tile_count * (channel_count // lanes + columns.vector_count)
        )
        costs[size] = estimate_cost((size + 2) ** 2, tile_count) + transform_count * _TRANSFORM_COST
    return min(costs, key=costs.__getitem__)


def transform_weights(weights: Array, tile_size: int, columns: Columns) -> Array:
    """`weights` has the axes (height, width, input channel, output channel)."""
    matrix = _create_matrices(tile_size)[1]
    flat = np.kron(matrix, matrix) @ weights.reshape(9, -1)
    shape = tile_size + 2, tile_size + 2, *weights.shape[2:]
    return pack_weights(flat.astype(weights.dtype).reshape(shape), columns)


def _apply_matrix(matrix: Array, row: Any, read_term: Callable[[Any], Any]) -> Any:
    """The coefficients become constants, and zeros disappear, once both loops are unrolled."""
    k = te.reduce_axis((0, matrix.shape[1]), "k")
    coefficient = tirx.const(0, "float32")
    for index in np.flatnonzero(matrix).tolist():
        value = tirx.const(float(matrix.flat[index]), "float32")
        coefficient = tirx.Select(row * matrix.shape[1] + k.var == index, value, coefficient)
    return te.sum(coefficient * read_term(k.var), axis=k)


def convolve(
    image: Any,
    weights: Any,
    axes: tuple[int, ...],
    window: Window,
    rows: tuple[int, ...],
    columns: Columns,
    tile_size: int,
) -> Any:
    """As _operators.convolve(). Stages have the axes (*tiles, vector, row, column, lane)."""
    input_matrix, _, output_matrix = _create_matrices(tile_size)
    size, lanes, (top, left) = tile_size + 2, columns.lane_count, window.leading_padding
    channel_count = int(image.shape[axes[-1]])
    tiles = rows[0], *(-(-extent // tile_size) for extent in rows[1:])

    def transform_rows(matrix: Array, source: Any, name: str) -> Any:
        return te.compute(
            (*source.shape[:4], len(matrix), size, lanes),
            lambda *i: _apply_matrix(matrix, i[4], lambda k: source(*i[:4], k, *i[5:])),
            name,
        )

    def transform_column(matrix: Array, source: Any, i: tuple[Any, ...]) -> Any:
        return _apply_matrix(matrix, i[5], lambda k: source(*i[:5], k, i[6]))

    def read_tile(n: Any, y: Any, x: Any, vector: Any, row: Any, column: Any, lane: Any) -> Any:
        position = y * tile_size + row - top, x * tile_size + column - left
        return read_padded_element(image, axes, [n, *position, vector * lanes + lane], [1, 2])

    input_shape = *tiles, channel_count // lanes
    input_tile = te.compute((*input_shape, size, size, lanes), read_tile, INPUT_STAGES[0])
    input_rows = transform_rows(input_matrix, input_tile, INPUT_STAGES[1])
    # A position in the tile comes first here, since each has a matrix product of its own.
    transformed = te.compute(
        (size, size, *input_shape, lanes),
        lambda *i: transform_column(input_matrix, input_rows, (*i[2:6], *i[:2], i[6])),
        INPUT_STAGES[2],
    )
    k = te.reduce_axis((0, channel_count), "k")
    shape = *tiles, columns.vector_count, size, size, lanes
    sums = te.compute(
        shape,
        lambda *i: te.sum(
            transformed(*i[4:6], *i[:3], k.var // lanes, k.var % lanes)
            * weights(*i[3:6], k.var, i[6]),
            axis=k,
        ),
        ACCUMULATOR,
        attrs={PACKED_KEY: 1},
    )
    products = te.compute(shape, lambda *i: sums[i], OUTPUT_STAGES[0])
    output_rows = transform_rows(output_matrix, products, OUTPUT_STAGES[1])
    output_tile = te.compute(
        (*shape[:4], tile_size, tile_size, lanes),
        lambda *i: transform_column(output_matrix, output_rows, i),
        OUTPUT_STAGES[2],
    )
    return te.compute(
        (*rows, columns.extent),
        lambda n, y, x, c: output_tile[
            n, y // tile_size, x // tile_size, c // lanes, y % tile_size, x % tile_size, c % lanes
        ],
        "product",
    )
