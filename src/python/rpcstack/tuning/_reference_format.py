"""Writes the task and signature formats of protocol/tvm/measure_task.h."""

import ctypes
import dataclasses
import enum
import functools
import math
import struct
from typing import Any, NamedTuple

import numpy as np

from .._native import library
from .._program import Error
from ._reference_arithmetic import Array, Value, get_numpy_dtype, is_float
from ._reference_interpreter import Interpreter
from ._tvm import tvm

SET_COUNT_MAX = 256
_HEADER, _ENTRY = struct.Struct("<IIIf"), struct.Struct("<32sQQdII")
_UNCHECKED, _CODES_PER_OCTAVE = 255, 4

_generate = library.rpcstack_tuning_generate_data
_generate.restype = None
_generate.argtypes = [ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_void_p]


class TensorType(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    def is_raw(self) -> bool:
        """Returns whether devices treat it as bytes, since its elements are not whole scalars."""
        dtype = tvm.DataType(self.dtype)
        return bool(dtype.bits % 8 != 0 or dtype.lanes != 1)

    def count_elements(self) -> int:
        dtype, count = tvm.DataType(self.dtype), math.prod(self.shape)
        return -(-count * dtype.bits * dtype.lanes // 8) if self.is_raw() else count


class Role(enum.IntEnum):
    INPUT, OUTPUT, UNKNOWN = range(3)


class DataSpec(NamedTuple):
    low: int
    high: int
    scale: float
    density: float
    seed: int

    def encode(self) -> bytes:
        return struct.pack("<qqdfI", *self)


class ExpectedOutput(NamedTuple):
    data: bytes
    tolerance_unit: float


@dataclasses.dataclass
class Entry:
    """One argument in one data set."""

    spec: DataSpec
    element_count: int
    role: Role
    literal: bytes | None = None
    expected: ExpectedOutput | None = None


@functools.cache
def _encode_dtype(name: str) -> bytes:
    dtype = tvm.DataType(name)
    return struct.pack("<BBH", int(dtype.type_code), dtype.bits, dtype.lanes)


def generate_array(spec: DataSpec, tensor: TensorType) -> Array:
    """Returns what a device generates from `spec`."""
    array = np.empty(tensor.shape, get_numpy_dtype(tensor.dtype))
    _generate(spec.encode(), _encode_dtype(tensor.dtype), array.size, array.ctypes.data)
    return array


def encode_expected_output(value: Value, dtype: str) -> ExpectedOutput:
    with np.errstate(all="ignore"):
        expected, tolerance = value.array.astype(get_numpy_dtype(dtype)), value.get_error()
        if is_float(dtype):
            tolerance = tolerance + abs(expected.astype(value.array.dtype) - value.array)
        if not np.any(tolerance):
            return ExpectedOutput(expected.tobytes() + bytes(expected.size), 0)
        tolerance = np.broadcast_to(tolerance, expected.shape).ravel()
        is_checked = np.isfinite(tolerance)
        # Code 254 is the largest tolerance, so the smallest are rounded up if they span 63 octaves.
        largest = max(float(np.max(tolerance, where=is_checked, initial=0)), 1e-280)
        unit = largest * 2 ** (-(_UNCHECKED - 1) / _CODES_PER_OCTAVE)
        octaves = np.log2((tolerance / unit).astype(np.float32))
        codes = np.clip(np.ceil(octaves * _CODES_PER_OCTAVE), 1, _UNCHECKED - 1).astype(np.uint8)
        codes *= tolerance != 0
        codes[~is_checked] = _UNCHECKED
    return ExpectedOutput(expected.tobytes() + codes.tobytes(), unit)


def encode_task(sets: list[list[Entry]], timed_set_count: int, summary_tolerance: float) -> bytes:
    parts = [_HEADER.pack(len(sets[0]), len(sets), timed_set_count, summary_tolerance)]
    offsets: dict[bytes, int] = {}  # equal arrays are stored once
    size = _HEADER.size + _ENTRY.size * len(sets) * len(sets[0])

    def add_array(data: bytes | None) -> int:
        nonlocal size
        if data and data not in offsets:
            offsets[data] = size
            size += len(data) + -len(data) % 8
        return offsets[data] if data else 0

    for entry in (entry for entries in sets for entry in entries):
        if entry.element_count >= 2**32:
            raise Error(f"an argument has {entry.element_count} elements, over the limit of 2^32")
        data, unit = entry.expected or (None, 0)
        members = add_array(entry.literal), add_array(data), unit, entry.element_count, entry.role
        parts.append(_ENTRY.pack(entry.spec.encode(), *members))
    return b"".join(parts + [data + bytes(-len(data) % 8) for data in offsets])


def _encode_layout(index_map: Any, logical: TensorType, stored: TensorType) -> tuple[Array, Array]:
    """Returns digits for a layout that only splits and reorders axes, and otherwise a table."""

    def get_positions(logical_indices: Array) -> Array:
        points = list(np.unravel_index(logical_indices, logical.shape))
        indices = Interpreter().evaluate_at(
            index_map.final_indices, index_map.initial_indices, points
        )
        return np.ravel_multi_index(
            np.broadcast_arrays(logical_indices, *indices)[1:], stored.shape
        )

    count = logical.count_elements()
    small = [n for n in range(1, math.isqrt(count) + 1) if count % n == 0]
    divisors = sorted({*small, *(count // n for n in small)})[:-1]
    positions = dict(zip(divisors, get_positions(np.array(divisors, int)).tolist(), strict=True))
    digits, stride = [], 1  # (stride in memory, extent, logical stride)
    while stride < count:
        multiples = (n for n in divisors if n % stride == 0)
        end = next((n for n in multiples if positions[n] != positions[stride] * n // stride), count)
        digits.append((positions[stride], end // stride, stride))
        stride = end
    digits.sort(reverse=True)
    extents, strides = [digit[1] for digit in digits], [digit[2] for digit in digits]
    if digits and count == stored.count_elements():
        sample = np.random.default_rng(0).integers(count, size=4096)
        if np.array_equal(
            get_positions(np.dot(strides, np.unravel_index(sample, extents))), sample
        ):
            return np.column_stack([extents, strides]), np.empty(0)
    table = np.full(stored.count_elements() + stored.count_elements() % 2, count)
    table[get_positions(np.arange(count))] = np.arange(count)
    return np.empty(0), table


def encode_signature(
    stored: list[TensorType], logical: list[TensorType], index_maps: dict[int, Any]
) -> bytes:
    parts = []
    for index, tensor in enumerate(stored):
        digits = table = np.empty(0)
        if index in index_maps:
            digits, table = _encode_layout(index_maps[index], logical[index], tensor)
        parts += [
            _encode_dtype(tensor.dtype),
            struct.pack(
                f"<III{len(tensor.shape)}q",
                len(tensor.shape),
                len(digits),
                len(table),
                *tensor.shape,
            ),
            digits.astype("<u4").tobytes(),
            table.astype("<u4").tobytes(),
        ]
    return b"".join(parts)
