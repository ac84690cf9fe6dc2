"""Test data for a function of which only the argument types are known.

Its candidates can only be compared with each other. The values are small integers of both signs, so
that a sum is exact in any order.
"""

import math

from ._reference_arithmetic import is_float
from ._reference_format import DataSpec, Entry, Role, TensorType

# For each type: the relative difference that two correct outputs may have, what each term of a sum
# adds to it, and the number of terms that keeps even a sum of squares exact.
_FLOAT_TYPES = {
    "float64": (1e-12, 2**-53, math.inf),
    "float32": (5e-4, 2**-24, math.inf),
    "float16": (0.02, 2**-14, 1024),
    "bfloat16": (0.08, 2**-11, 128),
}
_OTHER_FLOAT_TYPE = (0.1, 0, 128)
_TOLERANCE_MAX = 0.3


def _estimate_sum_length(tensors: list[TensorType]) -> int:
    """Guesses the term count of a reduction, or of a matrix product, from the shapes."""
    counts = [max(math.prod(tensor.shape), 1) for tensor in tensors]
    product_depth = math.isqrt(counts[0] * counts[1] // counts[-1]) if len(counts) > 2 else 1
    return max(max(counts) // counts[-1], product_depth)


def estimate_summary_tolerance(tensors: list[TensorType]) -> float:
    length = _estimate_sum_length(tensors)
    if len(tensors) == 2 and tensors[0] == tensors[1]:  # it may be a softmax
        length = max(tensors[0].shape, default=1)
    limits = [_FLOAT_TYPES.get(t.dtype, _OTHER_FLOAT_TYPE) for t in tensors if is_float(t.dtype)]
    tolerances = [max(base, length * per_term) for base, per_term, _ in limits]
    return min(max(tolerances, default=1e-12), _TOLERANCE_MAX)


def _create_spec(tensor: TensorType, tensors: list[TensorType], seed: int) -> DataSpec:
    if tensor.is_raw() or tensor.dtype == "uint8":
        return DataSpec(1, 255, 1, 1, seed)
    if tensor.dtype in ("bool", "int8"):
        return (
            DataSpec(0, 1, 1, 1, seed)
            if tensor.dtype == "bool"
            else DataSpec(-127, 127, 1, 1, seed)
        )
    if is_float(tensor.dtype):
        term_count = _FLOAT_TYPES.get(tensor.dtype, _OTHER_FLOAT_TYPE)[2]
        amplitude = 2 if term_count == math.inf else 1
        return DataSpec(
            -amplitude, amplitude, 1, min(term_count / _estimate_sum_length(tensors), 1), seed
        )
    # It may index any axis of a floating-point argument. If there is none, it may be a divisor.
    extents = [extent for each in tensors if is_float(each.dtype) for extent in each.shape]
    return (
        DataSpec(0, max(min(*extents, 128) - 1, 0), 1, 1, seed)
        if extents
        else DataSpec(1, 2, 1, 1, seed)
    )


def create_bare_entries(
    tensors: list[TensorType], constant_indices: set[int], seed: int
) -> list[Entry]:
    """The arguments at `constant_indices` are all ones, which is the same in any layout."""
    return [
        Entry(
            DataSpec(1, 1, 1, 1, 0)
            if index in constant_indices
            else _create_spec(tensor, tensors, seed * len(tensors) + index),
            tensor.count_elements(),
            Role.OUTPUT if index == len(tensors) - 1 else Role.UNKNOWN,
        )
        for index, tensor in enumerate(tensors)
    ]
