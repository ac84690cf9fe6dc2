"""Sums with an error bound that holds for any order of addition.

The worst-case bound grows with the term count and would hide a missing term, so rounding errors are
taken as independent, and their systematic part is added separately. A sum of small multiples of a
power of two has no error at all.
"""

import math

import numpy as np

from ._reference_arithmetic import (
    Arithmetic,
    Array,
    Value,
    get_float_format,
    get_largest_magnitude,
    get_numpy_dtype,
    is_float,
)

Shape = tuple[int, ...]
Axes = tuple[int, ...]

_BOUNDED_TERM_COUNT_MIN = 64  # for fewer, another matrix product costs little


def _get_result_shape(shape: Shape, axes: Axes) -> Shape:
    return tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))


def _group_axes(array: Array, shape: Shape, *groups: list[int]) -> Array:
    """Returns `array` with one axis for each group of axes. It has no other axis longer than 1."""
    order = [axis for group in groups for axis in group]
    array = np.broadcast_to(array, [n if axis in order else 1 for axis, n in enumerate(shape)])
    order += [axis for axis in range(len(shape)) if axis not in order]
    return array.transpose(order).reshape([math.prod(shape[a] for a in group) for group in groups])


class _MatrixProduct:
    """Arranges a sum of products over `axes` as a batch of matrix products."""

    def __init__(self, left: Array, right: Array, shape: Shape, axes: Axes) -> None:
        uses = list(
            zip(
                *(np.broadcast_shapes(np.shape(each), (1,) * len(shape)) for each in (left, right)),
                strict=True,
            )
        )
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        self._batch = [axis for axis in kept if min(uses[axis]) > 1]
        self._rows = [axis for axis in kept if uses[axis][1] == 1]
        self._columns = [axis for axis in kept if uses[axis][0] == 1 < uses[axis][1]]
        self._shape, self._axes = shape, list(axes)

    def group_left(self, array: Array) -> Array:
        return _group_axes(array, self._shape, self._batch, self._rows, self._axes)

    def group_right(self, array: Array) -> Array:
        return _group_axes(array, self._shape, self._batch, self._axes, self._columns)

    def ungroup(self, result: Array) -> Array:
        order = self._batch + self._rows + self._columns + self._axes
        shape = _get_result_shape(self._shape, tuple(self._axes))
        return result.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def _multiply_extended(a: Array, b: Array) -> Array:
    """Multiplies matrices of long double with BLAS: products of their leading bits are exact."""
    bit_count = (53 - a.shape[-1].bit_length()) // 2

    def split_bits(array: Array) -> tuple[Array, Array]:
        unit = 2.0 ** (math.frexp(get_largest_magnitude(array))[1] - bit_count)
        high = np.rint(array.astype(np.float64) / unit) * unit
        return high, (array - high).astype(np.float64)

    (a_high, a_low), (b_high, b_low) = split_bits(a), split_bits(b)
    return (a_high @ b_high).astype(np.longdouble) + (a_high @ b_low + a_low @ (b_high + b_low))


def _get_row_norms(a: Array) -> Array:
    return np.sqrt(np.einsum("bmk,bmk->bm", a, a))[:, :, None]


def _get_column_norms(b: Array) -> Array:
    return np.sqrt(np.einsum("bkn,bkn->bn", b, b))[:, None, :]


def _finish_float_sum(
    arithmetic: Arithmetic, total: Value, dtype: str, peak: Array, rounding: Array, term_size: float
) -> Value:
    """Adds `rounding` where partial sums of up to `peak` are not exact."""
    form = get_float_format(dtype)
    if total.error is None and total.quantum >= form.underflow:
        is_exact = peak <= total.quantum / form.unit
        rounding = None if np.all(is_exact) else np.where(is_exact, 0, rounding)
    if rounding is not None:
        total.error, total.quantum = total.get_error() + rounding + form.underflow, 0
        if np.mean(rounding) > term_size / 4:
            arithmetic.observations.imprecise |= total.sources
        arithmetic.observations.has_long_sum |= bool(np.mean(rounding) > term_size / 256)
    arithmetic.mark_overflow(total, peak > form.largest)
    return total


def _finish_integer_sum(arithmetic: Arithmetic, total: Value, dtype: str, peak: Array) -> Value:
    if dtype in ("int32", "int64"):  # these must not wrap around
        arithmetic.mark_overflow(total, peak > np.iinfo(dtype).max)
    total.array = total.array.astype(get_numpy_dtype(dtype))
    return total


def sum_products(
    arithmetic: Arithmetic,
    factors: tuple[Value, Value],
    shape: Shape,
    axes: Axes,
    dtypes: tuple[str, str],
    has_random_signs: bool,
) -> Value:
    """Sums over `axes` of `shape`. `dtypes` are those of a product and of the sum."""
    (left, right), (product_dtype, dtype) = factors, dtypes
    count = math.prod(shape[axis] for axis in axes)
    extents = np.broadcast_shapes(*(np.shape(each.array) for each in factors), (1,) * len(shape))
    shape = tuple(shape[axis] if axis in axes else n for axis, n in enumerate(extents))
    product = _MatrixProduct(left.array, right.array, shape, axes)
    a, b = product.group_left(left.array), product.group_right(right.array)
    is_extended = np.result_type(a, b) == np.longdouble != np.float64
    extended_result = _multiply_extended(a, b) if is_extended else None
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    quantum, sources = left.quantum * right.quantum, left.sources | right.sources
    total = Value(
        product.ungroup(extended_result if is_extended else a @ b), None, quantum, sources
    )

    # Norms bound the further matrix products within a small factor, which a precise type can spare.
    is_precise = is_float(dtype) and all(get_float_format(each).unit < 1e-6 for each in dtypes)
    uses_norms = is_precise and has_random_signs and count >= _BOUNDED_TERM_COUNT_MIN

    def bound_product(x: Array, y: Array) -> Array:
        return product.ungroup(
            _get_row_norms(x) * _get_column_norms(y) if uses_norms else abs(x) @ abs(y)
        )

    b_error = None if right.error is None else product.group_right(right.error)
    if left.error is not None:
        b_bound = b if b_error is None else abs(b) + b_error
        total.error = bound_product(product.group_left(left.error), b_bound)
    if b_error is not None:
        total.error = total.get_error() + bound_product(a, b_error)
    largest_a, largest_b = get_largest_magnitude(a), get_largest_magnitude(b)
    largest_term = largest_a * largest_b

    if not is_float(dtype):
        peak = np.maximum(abs(total.array), largest_term)
        if largest_term * count < 2**53:
            total.array = total.array.astype(np.int64)
        else:
            wide_a, wide_b = (np.asarray(each.array).astype(np.int64) for each in factors)
            total.array = product.ungroup(product.group_left(wide_a) @ product.group_right(wide_b))
        return _finish_integer_sum(arithmetic, total, dtype, peak)

    form, product_format = get_float_format(dtype), get_float_format(product_dtype)
    are_terms_exact = product_format.underflow <= quantum >= largest_term * product_format.unit
    is_sum_exact = largest_term * count <= min(quantum / form.unit, form.largest)
    if are_terms_exact and is_sum_exact and total.error is None and quantum >= form.underflow:
        return total
    if uses_norms:
        norm = np.minimum(_get_row_norms(a) * largest_b, _get_column_norms(b) * largest_a)
    else:
        norm = np.sqrt((a * a) @ (b * b))
    unit, norm, magnitude = form.unit, product.ungroup(norm), abs(total.array)
    peak = magnitude + norm * (4 if has_random_signs else math.sqrt(count))
    # `coherence` is 1 if all terms are equal, in which case so are their rounding errors.
    coherence = np.square(magnitude / (norm + 1e-300)) / count
    rounding = unit * (1.5 * math.sqrt(count) * (magnitude + peak) + count * magnitude * coherence)
    if not are_terms_exact:
        total.quantum = 0
        rounding += norm * (4 * product_format.unit) + math.sqrt(count) * product_format.underflow
    return _finish_float_sum(arithmetic, total, dtype, peak, rounding, largest_term / 4)


def sum_terms(arithmetic: Arithmetic, term: Value, shape: Shape, axes: Axes, dtype: str) -> Value:
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    result_shape = _get_result_shape(shape, axes)

    def sum_rows(rows: Array) -> Array:
        return rows.sum(axis=1).reshape(result_shape)

    terms = _group_axes(term.array, shape, kept, list(axes))
    total = Value(sum_rows(terms), None, term.quantum, term.sources)
    if term.error is not None:
        total.error = sum_rows(_group_axes(term.error, shape, kept, list(axes)))
    if not is_float(dtype):
        return _finish_integer_sum(arithmetic, total, dtype, abs(sum_rows(terms.astype(float))))

    unit, magnitudes = get_float_format(dtype).unit, abs(terms)
    absolute_sum, squares = sum_rows(magnitudes), sum_rows(terms * terms)
    peak = np.minimum(abs(total.array) + 4 * np.sqrt(squares), absolute_sum)
    # An addition loses at most half a unit in the last place, and at most the term.
    typical_sum = np.minimum(abs(total.array) + 2 * np.sqrt(squares), absolute_sum)
    losses = np.minimum(magnitudes, unit * typical_sum.reshape(-1, 1))
    rounding = np.minimum(3 * np.sqrt(sum_rows(losses * losses)), 2 * sum_rows(losses))
    if terms.shape[1] > 32:
        # The unscheduled function's serial sum has the largest systematic error of any order.
        narrow = terms.astype(get_numpy_dtype(dtype))
        drift = np.cumsum(narrow, 1, narrow.dtype).astype(terms.dtype)
        drift -= np.cumsum(narrow, 1, terms.dtype)
        rounding += 2 * abs(drift).max(axis=1).reshape(result_shape)
    if np.finfo(terms.dtype).eps > unit:  # the reference is no wider, so its drift is unknown
        rounding += 2 * sum_rows(losses)
    term_size = float(np.sum(squares) / (np.sum(absolute_sum) + 1e-300))
    return _finish_float_sum(arithmetic, total, dtype, peak, rounding, term_size)


def reduce_extremum(name: str, term: Value, shape: Shape, axes: Axes) -> Value:
    def reduce_array(array: Array) -> Array:
        return (np.max if name == "Max" else np.min)(
            np.broadcast_to(array, shape), axes, keepdims=True
        )

    result = Value(reduce_array(term.array), None, term.quantum, term.sources)
    if term.error is not None:
        low, high = reduce_array(term.array - term.error), reduce_array(term.array + term.error)
        result.error = np.maximum(high - result.array, result.array - low)
    return result
