"""Chooses a task's test data, by evaluating the task and adjusting its inputs.

The first data set is dense, with all significant bits in use. The second has small integers times a
power of two, so that sums are exact in any order and one missing term shows even in float16.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from ._reference_arithmetic import (
    Array,
    Observations,
    UnsupportedModuleError,
    Value,
    get_float_format,
    get_numpy_dtype,
    get_quantum,
    get_wide_dtype,
    is_float,
)
from ._reference_format import (
    DataSpec,
    Entry,
    Role,
    TensorType,
    encode_expected_output,
    generate_array,
)
from ._reference_interpreter import Interpreter

_ADJUSTMENTS_MAX, _RESCALINGS_MAX = 12, 3
_UNCHECKED_FRACTION_MAX = 0.02
_FEW_OUTPUTS = 4096  # so few could all be clipped by chance, and more data sets cost little


@dataclasses.dataclass
class _Distribution:
    """The adjustable parameters of one argument's data."""

    dtype: str
    is_dense: bool
    exponent: float = 0  # scales the values by 2 ** exponent
    density: float = 1
    is_positive: bool = False
    index_limit: int | None = None

    def create_spec(self, seed: int) -> DataSpec:
        if self.dtype == "bool":
            return DataSpec(0, 1, 1, 1, seed)
        factor = 2.0 ** round(self.exponent)
        if is_float(self.dtype):
            form = get_float_format(self.dtype)
            steps = int(min(1 / form.unit, 2**30)) if self.is_dense else 2
            scale = min(
                max(2 * factor / steps, form.underflow),
                2 ** math.floor(math.log2(form.largest / steps)),
            )
            return DataSpec(
                steps // 8 + 1 if self.is_positive else -steps, steps, scale, self.density, seed
            )
        limits = np.iinfo(self.dtype)
        if self.index_limit:
            return DataSpec(0, min(self.index_limit - 1, limits.max, 2**31), 1, 1, seed)
        amplitude = min(limits.max + 1, 2**30 if limits.min else 2**32) if self.is_dense else 3
        amplitude = int(min(max(amplitude * factor, 2), 2**30 if limits.min else 2**32 - 1))
        low = 1 if self.is_positive else max(-amplitude, limits.min)
        density = 1 if self.is_dense or self.is_positive else 7 / 8
        return DataSpec(low, min(amplitude, limits.max), 1, density, seed)


def _adjust_ranges(distributions: dict[int, _Distribution], seen: Observations) -> None:
    for index, each in distributions.items():
        if index in seen.index_limits and not is_float(each.dtype):
            if each.index_limit is None:
                each.index_limit = seen.index_limits[index]
            elif index in seen.out_of_range:
                each.index_limit = max(each.index_limit // 2, 1)
        elif index in seen.out_of_range:
            each.exponent -= 8 * (not is_float(each.dtype)) + 2
            each.is_positive = True
        elif index in seen.outside_domain and not seen.out_of_range:
            each.is_positive, each.density = True, 1


def _avoid_overflow(distributions: dict[int, _Distribution], seen: Observations) -> None:
    sources = [distributions[index] for index in seen.overflowed & distributions.keys()]
    integers = [each for each in sources if not is_float(each.dtype)]
    widest = max((each.create_spec(0).high for each in integers), default=0)
    for each in sources:
        if is_float(each.dtype):
            each.exponent -= 2
        elif each.create_spec(0).high > widest // 2:  # narrow weights keep their whole range
            each.exponent -= 8 if widest > 2**16 else 3


def _avoid_saturation(distributions: dict[int, _Distribution], seen: Observations) -> None:
    adjusted: set[int] = set()
    for sources, ratio in seen.saturations.items():
        indices = sources & distributions.keys()
        if adjusted.isdisjoint(indices) and not 0.5 <= ratio <= 2:
            degree = min(len(indices), 2)  # several sources are probably multiplied
            for each in (distributions[index] for index in indices):
                if is_float(each.dtype) or not each.is_dense:
                    each.exponent -= min(max(math.log2(ratio) / degree, -4), 4)
                elif get_numpy_dtype(each.dtype).itemsize >= 4:
                    each.exponent -= max(math.log2(ratio), 0)
        adjusted |= indices


def _make_sparser(distributions: dict[int, _Distribution], seen: Observations) -> None:
    sources = [distributions[index] for index in seen.imprecise & distributions.keys()]
    for each in sources:
        if not each.is_dense and not each.is_positive and each.density > 2**-12:
            each.density /= 2 if len(sources) > 1 else 4


def _create_poison_spec(dtype: str, seed: int) -> DataSpec:
    """Returns a constant that an output is unlikely to have, and that differs between seeds."""
    if is_float(dtype):
        return DataSpec(
            3, 3, 2 ** (math.floor(math.log2(get_float_format(dtype).largest)) - 1 - seed), 1, 0
        )
    value = seed % 2 if dtype == "bool" else 101 + seed
    return DataSpec(value, value, 1, 1, 0)


def _get_unchecked_fraction(outputs: list[Value]) -> float:
    counts = [np.count_nonzero(~np.isfinite(each.array + each.get_error())) for each in outputs]
    return sum(counts) / max(sum(each.array.size for each in outputs), 1)


@dataclasses.dataclass
class DataSet:
    entries: list[Entry]
    observations: Observations


def create_data_set(
    function: Any, tensors: list[TensorType], literals: dict[int, Array], seed: int, is_dense: bool
) -> DataSet:
    """Generates the arguments that are not in `literals`, and computes the expected outputs."""
    distributions = {
        index: _Distribution(tensor.dtype, is_dense)
        for index, tensor in enumerate(tensors)
        if index not in literals
    }

    def create_specs() -> dict[int, DataSpec]:
        return {i: each.create_spec(seed * len(tensors) + i) for i, each in distributions.items()}

    def create_argument(index: int, spec: DataSpec | None) -> Value:
        tensor = tensors[index]
        array = generate_array(spec, tensor) if spec else literals[index]
        array, quantum = array.astype(get_wide_dtype(tensor.dtype)), 0.0
        if is_float(tensor.dtype):
            quantum = spec.scale if spec else get_quantum(array)
        return Value(array, None, quantum, frozenset([index]))

    rescaling_count, has_floats = 0, any(is_float(tensor.dtype) for tensor in tensors)
    unchanged: dict[tuple[int, DataSpec | None], Value] = {}  # by the previous evaluation
    for _ in range(_ADJUSTMENTS_MAX):
        specs = create_specs()
        keys = [(index, specs.get(index)) for index in range(len(tensors))]
        arguments = [unchanged.get(key) or create_argument(*key) for key in keys]
        interpreter = Interpreter(
            is_dense,
            has_random_signs=not any(is_float(tensors[index].dtype) for index in literals),
        )
        buffers, seen = interpreter.run_function(function, arguments), interpreter.observations
        unchanged = {
            key: each.contents
            for key, each in zip(keys, buffers, strict=True)
            if not each.is_written
        }
        unchecked = _get_unchecked_fraction([each.contents for each in buffers if each.is_written])

        # Each adjustment changes what the later ones would observe.
        _adjust_ranges(distributions, seen)
        if create_specs() == specs and unchecked > (_UNCHECKED_FRACTION_MAX if has_floats else 0):
            _avoid_overflow(distributions, seen)
        if create_specs() == specs and rescaling_count < _RESCALINGS_MAX:
            _avoid_saturation(distributions, seen)
            rescaling_count += create_specs() != specs
        if create_specs() == specs:
            _make_sparser(distributions, seen)
        if create_specs() == specs:
            break

    if seen.out_of_range:
        names = ", ".join(map(str, sorted(seen.out_of_range)))
        raise UnsupportedModuleError(f"indices from arguments {names} are out of range")
    entries = []
    for index, (tensor, buffer) in enumerate(zip(tensors, buffers, strict=True)):
        entry = Entry(
            specs.get(index, DataSpec(0, 0, 1, 1, 0)), tensor.count_elements(), Role.INPUT
        )
        entry.literal = literals[index].tobytes() if index in literals else None
        if buffer.is_written:
            entry.role = Role.OUTPUT
            entry.expected = encode_expected_output(buffer.contents, tensor.dtype)
            if not buffer.is_read and buffer.written.all():
                entry.spec, entry.literal = _create_poison_spec(tensor.dtype, seed), None
        entries.append(entry)
    return DataSet(entries, seen)


def create_data_sets(
    function: Any, tensors: list[TensorType], user_sets: list[list[Array]]
) -> list[list[Entry]]:
    """Returns the user's data sets, and as many generated ones as the function needs."""
    sets = [
        create_data_set(function, tensors, dict(enumerate(each)), 0, True) for each in user_sets
    ]
    # Indices may have a structure, such as sorted offsets, that only the user can supply.
    indices = sets[0].observations.index_limits if sets else {}
    literals = {index: user_sets[0][index] for index in indices}
    sets.append(create_data_set(function, tensors, literals, 1, is_dense=True))
    seen, entries = sets[-1].observations, sets[-1].entries
    output_count = sum(entry.element_count for entry in entries if entry.role == Role.OUTPUT)
    has_narrow_type = any(tensor.dtype not in ("float32", "float64") for tensor in tensors)
    if seen.has_branches or seen.has_long_sum or has_narrow_type:
        for seed in range(2, 5 if output_count < _FEW_OUTPUTS else 3):
            sets.append(create_data_set(function, tensors, literals, seed, is_dense=seed == 3))
    return [each.entries for each in sets]
