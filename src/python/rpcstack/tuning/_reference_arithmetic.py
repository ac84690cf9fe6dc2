"""Arithmetic in a wider type that also bounds the rounding error of the task's own types."""

import ctypes
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .._native import library

Array = Any  # a NumPy array or scalar
Sources = frozenset[int]

_apply_erf = ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_void_p)(
    ("rpcstack_tuning_apply_erf", library)
)


class UnsupportedModuleError(Exception):
    """The module has no reference, for the stated reason."""


class FloatFormat(NamedTuple):
    unit: float  # the largest relative error of one rounding
    underflow: float  # the largest absolute error near zero
    largest: float
    operation_unit: float  # `unit` with a margin for the compiler's algebraic rewrites


@functools.cache
def get_numpy_dtype(dtype: str) -> np.dtype[Any]:
    is_extension = dtype.startswith(("bfloat16", "float8")) and hasattr(ml_dtypes, dtype)
    if not (dtype in np.sctypeDict or is_extension) or "e8m0" in dtype:
        raise UnsupportedModuleError(f"dtype {dtype} is not supported")
    return np.dtype(getattr(ml_dtypes, dtype, dtype))


def is_float(dtype: str) -> bool:
    return "float" in dtype


def get_wide_dtype(dtype: str) -> Any:
    """Returns the type in which the reference holds values of `dtype`."""
    if not is_float(dtype):
        return get_numpy_dtype(dtype)
    return np.longdouble if dtype == "float64" else np.float64


@functools.cache
def get_float_format(dtype: str) -> FloatFormat:
    info = ml_dtypes.finfo(get_numpy_dtype(dtype))  # type: ignore[no-untyped-call]
    unit = float(info.eps) / 2
    # Processors flush subnormal numbers of the other types to zero, and so do TVM's conversions.
    underflow = info.smallest_subnormal if dtype == "float16" else info.smallest_normal
    margin = 4 if info.bits >= 32 else 1.5
    return FloatFormat(unit, float(underflow), float(info.max), unit * margin)


@dataclasses.dataclass(slots=True)
class Value:
    """One expression's values in all loop iterations that are evaluated together."""

    array: Array  # of the type that get_wide_dtype() returns
    error: Array = None  # bounds a correct kernel's distance from `array`; None means exact
    quantum: float = 0  # a power of two that divides every element, or 0
    sources: Sources = frozenset()  # the indices of the arguments that it depends on

    def get_error(self) -> Array:
        return 0.0 if self.error is None else self.error


@dataclasses.dataclass
class Observations:
    """What an evaluation showed about its inputs. Sets hold argument indices."""

    index_limits: dict[int, int] = dataclasses.field(default_factory=dict)
    out_of_range: set[int] = dataclasses.field(default_factory=set)
    outside_domain: set[int] = dataclasses.field(default_factory=set)
    overflowed: set[int] = dataclasses.field(default_factory=set)
    imprecise: set[int] = dataclasses.field(default_factory=set)  # rounding hides a term of a sum
    # The root mean square of each saturating function's operand, over the one that tests it best.
    saturations: dict[Sources, float] = dataclasses.field(default_factory=dict)
    has_branches: bool = False  # that depend on the data
    has_long_sum: bool = False


def get_quantum(array: Array) -> float:
    finite = np.asarray(array, np.float64)
    finite = finite[np.isfinite(finite) & (finite != 0)]
    fractions, exponents = np.frexp(finite)
    mantissas = np.ldexp(fractions, 53).astype(np.int64)
    return float(
        np.ldexp((mantissas & -mantissas).astype(float), exponents - 53).min(initial=1e300)
    )


def get_largest_magnitude(array: Array) -> float:
    return max(float(np.max(array)), -float(np.min(array)))


def _erf(array: Array) -> Array:
    result = np.array(array, np.float64, order="C")
    _apply_erf(result.size, result.ctypes.data)
    return result


def _round_away(array: Array) -> Array:
    return np.copysign(np.floor(abs(array) + 0.5), array)


# Each function, and its absolute error in rounding units. Compilers and GPUs evaluate some through
# exp() or a polynomial, which is not relatively accurate near a zero of the function.
_FUNCTIONS: dict[str, tuple[Callable[[Array], Array], float]] = {
    "exp": (np.exp, 0),
    "exp2": (np.exp2, 0),
    "exp10": (lambda x: 10.0**x, 0),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 0),
    "sqrt": (np.sqrt, 0),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 0),
    "erf": (_erf, 4),
    **{
        name: (getattr(np, name), 4)
        for name in ["log", "log2", "log10", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh"]
    },
    **{
        f"a{name}": (getattr(np, f"arc{name}"), 8)
        for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
    },
}
_ARCSINE_SERIES_ERROR = 3e-6  # TVM's LLVM back end sums six terms, in any type
_STEP_FUNCTIONS = {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "nearbyint": np.rint}
_PREDICATES = {"isnan": np.isnan, "isinf": np.isinf, "isfinite": np.isfinite}
_COMPARISONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}
_RING_OPERATORS = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}
_DIVISIONS: dict[str, Callable[[Array, Array], Array]] = {
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "Div": lambda a, b: (a - np.fmod(a, b)) // b,
    "Mod": np.fmod,
}
_BIT_OPERATORS: dict[str, Any] = {
    **dict.fromkeys(["And", "BitwiseAnd", "bitwise_and"], np.bitwise_and),
    **dict.fromkeys(["Or", "BitwiseOr", "bitwise_or"], np.bitwise_or),
    **dict.fromkeys(["BitwiseXor", "bitwise_xor"], np.bitwise_xor),
    **dict.fromkeys(["Not", "BitwiseNot", "bitwise_not"], np.invert),
    **dict.fromkeys(["LShift", "shift_left"], np.left_shift),
    **dict.fromkeys(["RShift", "shift_right"], np.right_shift),
    "popcount": lambda x: np.bitwise_count(x.view(f"u{x.itemsize}")).astype(x.dtype),
}


def get_intrinsic_name(c_name: str) -> str:
    """Returns the intrinsic that a function of the C library computes, such as exp for expf."""
    name = c_name if c_name in _FUNCTIONS else c_name.removesuffix("f")
    if name not in {*_FUNCTIONS, *_STEP_FUNCTIONS, "fabs", "pow", "fma"}:
        raise UnsupportedModuleError(f"the external function {c_name} is not supported")
    return name


def _merge_sources(*operands: Value) -> Sources:
    return frozenset().union(*(operand.sources for operand in operands))


def _add_errors(*operands: Value) -> Array:
    errors = [operand.error for operand in operands if operand.error is not None]
    return functools.reduce(np.add, errors) if errors else None


def _make_discontinuous(array: Array, *operands: Value) -> Value:
    """Returns a result that is unknown wherever an operand is inexact."""
    error = _add_errors(*operands)
    error = None if error is None else np.where(error == 0, 0, np.inf)
    return Value(array, error, 0, _merge_sources(*operands))


def _apply_monotonic(function: Callable[..., Array], *operands: Value) -> Value:
    """Applies a function that is monotonic within its operands' errors."""
    result = Value(function(*(each.array for each in operands)), None, 0, _merge_sources(*operands))
    if any(each.error is not None for each in operands):
        low = function(*(each.array - each.get_error() for each in operands))
        high = function(*(each.array + each.get_error() for each in operands))
        result.error = np.maximum(abs(high - result.array), abs(result.array - low))
    return result


def select_values(condition: Value, if_true: Value, if_false: Value) -> Value:
    array = np.where(condition.array, if_true.array, if_false.array)
    error: Array = None
    if if_true.error is not None or if_false.error is not None:
        error = np.where(condition.array, if_true.get_error(), if_false.get_error())
    if condition.error is not None:
        spread = abs(np.subtract(if_true.array, if_false.array, dtype=np.float64))
        spread = spread + if_true.get_error() + if_false.get_error()
        error = np.where(condition.error == 0, 0 if error is None else error, spread)
    quantum = min(if_true.quantum, if_false.quantum)
    return Value(array, error, quantum, _merge_sources(condition, if_true, if_false))


class Arithmetic:
    """Applies TIR's operators, and records what they show about the inputs."""

    def __init__(self, is_dense: bool) -> None:
        self.observations = Observations()
        self.mask: Array = None  # the iterations that really execute, or None for all
        self._is_dense = is_dense  # otherwise the data is small integers times a power of two

    def is_true_anywhere(self, condition: Array) -> bool:
        return bool(np.any(condition)) and (
            self.mask is None or bool(np.any(condition & self.mask))
        )

    def limit_index(self, index: Value, limit: int) -> Array:
        """Returns `index` clamped to [0, limit), and records its limit for its sources."""
        limits = self.observations.index_limits
        for source in index.sources:
            limits[source] = min(limit, limits.get(source, limit))
        if np.min(index.array) >= 0 and np.max(index.array) < limit:
            return index.array
        if self.is_true_anywhere((index.array < 0) | (index.array >= limit)):
            if not index.sources:
                raise UnsupportedModuleError(f"an index is outside an axis of extent {limit}")
            self.observations.out_of_range |= index.sources
        return np.clip(index.array.astype(np.int64), 0, limit - 1)

    def mark_overflow(self, value: Value, overflows: Array) -> None:
        if self.is_true_anywhere(overflows):
            self.observations.overflowed |= value.sources
            value.error = np.where(overflows, np.inf, value.get_error())

    def round_result(self, value: Value, dtype: str, unit: float, scale: Array = None) -> Value:
        """Adds an error of `unit` times `scale`, which is the magnitude of `value` by default."""
        form, largest = get_float_format(dtype), get_largest_magnitude(value.array)
        is_exact = value.error is None and value.quantum >= form.underflow
        if not is_exact or not largest <= value.quantum / form.unit:
            scale = abs(value.array) if scale is None else scale
            value.error = scale * unit + (value.get_error() * (1 + unit) + form.underflow)
            value.quantum = 0
        if not largest <= form.largest / 2:
            magnitude = abs(value.array)
            self.mark_overflow(value, (magnitude > form.largest) & (magnitude < np.inf))
        return value

    def cast_value(self, value: Value, from_dtype: str, dtype: str) -> Value:
        if is_float(dtype):
            quantum = value.quantum if is_float(from_dtype) else 1
            array = np.asarray(value.array, get_wide_dtype(dtype))
            result = Value(array, value.error, quantum, value.sources)
            target = get_float_format(dtype)
            source = get_float_format(from_dtype) if is_float(from_dtype) else None
            if source and target.unit <= source.unit and target.largest >= source.largest:
                return result
            return self.round_result(result, dtype, target.unit * 1.05)  # it may round twice
        if dtype == "bool":
            return self.apply_operator("NE", dtype, value, Value(np.zeros_like(value.array)))
        limits = np.iinfo(get_numpy_dtype(dtype))
        result = dataclasses.replace(value)
        if is_float(from_dtype):
            result = _apply_monotonic(np.trunc, value)
            self.mark_overflow(
                result, ~((limits.min <= result.array) & (result.array <= limits.max))
            )
        elif value.error is not None:
            wraps = (value.array - value.error < limits.min) | (
                value.array + value.error > limits.max
            )
            result.error = np.where(wraps & (value.error != 0), np.inf, value.error)
        result.array = result.array.astype(limits.dtype)
        return result

    def apply_operator(self, name: str, dtype: str, *operands: Value) -> Value:
        """Applies the node type or intrinsic `name`, whose result has `dtype`."""
        if name in _RING_OPERATORS:
            return self._apply_ring_operator(name, dtype, *operands)
        if name in _COMPARISONS:
            return self._compare(name, *operands)
        if name in ("Min", "Max"):
            return self._apply_extremum(name, *operands)
        if name in _DIVISIONS:
            return self._divide(name, dtype, *operands)
        if name in _FUNCTIONS:
            return self._apply_function(name, dtype, *operands)
        if name in _BIT_OPERATORS:
            if "shift" in name.lower() and operands[1].sources:
                self.limit_index(operands[1], get_numpy_dtype(dtype).itemsize * 8)
            arrays = (np.asarray(each.array) for each in operands)
            return _make_discontinuous(_BIT_OPERATORS[name](*arrays), *operands)
        if name in _STEP_FUNCTIONS:
            return _apply_monotonic(_STEP_FUNCTIONS[name], *operands)
        if name == "round":  # back ends differ on ties
            result = _apply_monotonic(np.rint, *operands)
            away = _apply_monotonic(_round_away, *operands)
            result.error = np.maximum(
                result.get_error(), abs(away.array - result.array) + away.get_error()
            )
            return result
        if name in _PREDICATES:
            error = operands[0].error
            error = None if error is None else np.where(np.isfinite(error), 0, np.inf)
            return Value(_PREDICATES[name](operands[0].array), error, 0, operands[0].sources)
        if name == "fabs":
            return dataclasses.replace(operands[0], array=abs(operands[0].array))
        if name == "pow":
            return self._apply_power(dtype, *operands)
        if name == "fma":
            product = self.apply_operator("Mul", dtype, *operands[:2])
            return self.apply_operator("Add", dtype, product, operands[2])
        raise UnsupportedModuleError(f"operator {name} is not supported")

    def _apply_ring_operator(self, name: str, dtype: str, left: Value, right: Value) -> Value:
        operator = _RING_OPERATORS[name]
        result = Value(operator(left.array, right.array), None, 0, left.sources | right.sources)
        if name != "Mul":
            result.error, result.quantum = (
                _add_errors(left, right),
                min(left.quantum, right.quantum),
            )
        else:
            result.quantum = left.quantum * right.quantum
            if left.error is not None:
                result.error = left.error * (abs(right.array) + right.get_error())
            if right.error is not None:
                result.error = right.error * abs(left.array) + result.get_error()
        if is_float(dtype):
            form = get_float_format(dtype)
            if name == "Add" and not right.sources and np.size(right.array) == 1:
                self._record_epsilon(left, abs(right.array.item()))
            # A reassociated sum rounds at the magnitude of its operands.
            may_reassociate = name != "Mul" and form.unit < 1e-6
            scale = abs(left.array) + abs(right.array) if may_reassociate else None
            return self.round_result(result, dtype, form.operation_unit, scale)
        if result.sources and dtype in ("int32", "int64"):  # these must not wrap around
            magnitude = abs(operator(left.array, right.array, dtype=np.float64))
            self.mark_overflow(result, magnitude > np.iinfo(dtype).max)
        return result

    def _compare(self, name: str, left: Value, right: Value) -> Value:
        error, sources = _add_errors(left, right), left.sources | right.sources
        self.observations.has_branches |= bool(sources)
        if error is not None:
            distance = abs(np.subtract(left.array, right.array, dtype=np.float64))
            error = np.where((distance > error) | (error == 0), 0.0, 1.0)
        return Value(_COMPARISONS[name](left.array, right.array), error, 0, sources)

    def _record_saturation(self, operand: Value, best_size: float, power: float = 1) -> None:
        if operand.sources and operand.sources not in self.observations.saturations:
            sample = np.asarray(operand.array, np.float64).ravel()
            sample = sample[:: sample.size // 4096 | 1]
            sample = sample[abs(sample) < 1e30]  # a mask's value is not data
            if np.any(sample):
                size = math.sqrt(np.mean(sample**2))
                self.observations.saturations[operand.sources] = (size / best_size) ** power

    def _record_epsilon(self, variance: Value, epsilon: float) -> None:
        """A normalisation's epsilon affects the result only if the variance is small too."""
        if 1e-13 < epsilon < 1e-3:
            self.observations.has_branches |= bool(variance.sources)
            if not self._is_dense:
                self._record_saturation(variance, 64 * epsilon, power=0.5)

    def _apply_extremum(self, name: str, left: Value, right: Value) -> Value:
        for operand, bound in (left, right), (right, left):
            self.observations.has_branches |= bool(operand.sources)
            is_constant = np.size(bound.array) == 1 and not bound.sources
            if is_constant and 1e-3 < (limit := get_largest_magnitude(bound.array)) < 6e4:
                self._record_saturation(operand, limit * 0.8)
        result = _apply_monotonic(np.minimum if name == "Min" else np.maximum, left, right)
        result.quantum = min(left.quantum, right.quantum)
        return result

    def _divide(self, name: str, dtype: str, left: Value, right: Value) -> Value:
        if self.is_true_anywhere(right.array == 0):
            self.observations.outside_domain |= right.sources
        if not is_float(dtype):
            return _make_discontinuous(_DIVISIONS[name](left.array, right.array), left, right)
        if name != "Div":
            raise UnsupportedModuleError(f"operator {name} is not supported for {dtype}")
        result = Value(left.array / right.array, None, 0, left.sources | right.sources)
        if left.error is not None or right.error is not None:
            divisor = np.maximum(abs(right.array) - right.get_error(), 0)
            result.error = (left.get_error() + abs(result.array) * right.get_error()) / divisor
        # A compiler may multiply by the rounded reciprocal.
        return self.round_result(result, dtype, get_float_format(dtype).operation_unit * 1.5)

    def _apply_function(self, name: str, dtype: str, operand: Value) -> Value:
        function, absolute_units = _FUNCTIONS[name]
        unit = get_float_format(dtype).operation_unit
        if name in ("sqrt", "rsqrt") or name.startswith("log"):
            if self.is_true_anywhere(~np.isfinite(function(operand.array + operand.get_error()))):
                self.observations.outside_domain |= operand.sources
        else:
            is_softmax = name == "exp" and np.max(operand.array) <= 0
            # Logits far from their maximum keep a long float16 sum accurate.
            best_size = 2 if not is_softmax else 4 if self._is_dense else 16
            self._record_saturation(operand, 0.5 if name in ("asin", "acos") else best_size)
            # GPUs scale the operand, and round it, before their hardware evaluates the function.
            error = abs(operand.array) * min(unit, 2**-22) + operand.get_error()
            operand = dataclasses.replace(operand, error=error)
        result = _apply_monotonic(function, operand)
        if name == "sqrt" and operand.error is not None:  # the lower end may be negative
            result.error = np.fmin(result.error, np.sqrt(operand.error))
        if name in ("asin", "acos"):
            result.error = result.error + _ARCSINE_SERIES_ERROR
        if name == "sigmoid":  # it is 0 once the exponential in its denominator overflows
            result.error = result.error + 1 / get_float_format(dtype).largest
        scale = abs(result.array) + absolute_units / 2
        return self.round_result(result, dtype, unit * (3 if name == "sigmoid" else 2), scale)

    def _apply_power(self, dtype: str, base: Value, exponent: Value) -> Value:
        result = _apply_monotonic(lambda array: array**exponent.array, base)
        result.sources |= exponent.sources
        if self.is_true_anywhere(np.isnan(result.array)):
            self.observations.outside_domain |= base.sources
        # It may be evaluated as exp(exponent * log(base)).
        logarithm = np.nan_to_num(abs(np.log(abs(base.array))), posinf=0)
        unit, magnitude = get_float_format(dtype).operation_unit, abs(result.array)
        exponent_error = exponent.get_error() + abs(exponent.array) * min(unit, 2**-22)
        result.error = result.get_error() + magnitude * np.expm1(logarithm * exponent_error)
        return self.round_result(result, dtype, unit * 2)
