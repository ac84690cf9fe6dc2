"""Compiles a scheduled kernel, with vectorizable math, prefetches and tiles on the stack."""

import functools
import math
from collections.abc import Callable
from typing import Any

import tvm_ffi

from ..tuning._tvm import tvm
from ._prefetch import insert_prefetches
from ._schedule import count_bytes

tirx = tvm.tirx
_ROUNDING_OFFSET = 1.5 * 2**23  # adding it leaves the nearest integer in the low mantissa bits
_LN2_HIGH = 355 / 512  # few bits, so that its product with an exponent is exact
_MIN_EXP_ARGUMENT, _MAX_EXP_ARGUMENT = -87.336, 88.7228  # of a normal float32 result
_EXP_DEGREE = 7
_MAX_STACK_BYTES = 16 << 10  # of one buffer


def _create_float(value: float) -> Any:
    return tirx.const(value, "float32")


def _bind(value: Any, create_body: Callable[[Any], Any]) -> Any:
    variable = tirx.Var("x", "float32")
    return tirx.Let(variable, value, create_body(variable))


def _expand_exp(x: Any) -> Any:
    """exp(x) = 2^n exp(r), where |r| <= ln(2) / 2. A subnormal result becomes 0."""

    def evaluate(shifted: Any, r: Any) -> Any:
        coefficients = [_create_float(1 / math.factorial(i)) for i in range(_EXP_DEGREE, -1, -1)]
        polynomial = functools.reduce(lambda total, each: total * r + each, coefficients)
        exponent = tirx.reinterpret("uint32", shifted) << 23
        return tirx.reinterpret("float32", tirx.reinterpret("uint32", polynomial) + exponent)

    def reduce_range(shifted: Any) -> Any:
        n = shifted - _create_float(_ROUNDING_OFFSET)
        r = n * _create_float(_LN2_HIGH - math.log(2)) + (n * _create_float(-_LN2_HIGH) + x)
        return _bind(r, functools.partial(evaluate, shifted))

    shifted = x * _create_float(1 / math.log(2)) + _create_float(_ROUNDING_OFFSET)
    result = tirx.Select(x < _MIN_EXP_ARGUMENT, _create_float(0), _bind(shifted, reduce_range))
    return tirx.Select(x < _MAX_EXP_ARGUMENT, result, x * _create_float(math.inf))


def _expand_topi_function(function: Any, x: Any, limit: float) -> Any:
    """Applies one of TOPI's rational approximations, for a function that is 1 beyond `limit`."""
    body = function(tvm.te.placeholder((1,), "float32")).op.body[0]
    approximation = tvm_ffi.structural_map(body, (tvm.ir.Call, lambda _: x))
    # NaN fails every comparison, and so is kept. TVM cannot vectorize isnan().
    sign = tirx.Select(x > 0, _create_float(1), tirx.Select(x < 0, _create_float(-1), x))
    return tirx.Select(tirx.abs(x) < limit, approximation, sign)


_EXPANSIONS: dict[str, Callable[[Any], Any]] = {
    "tirx.exp": _expand_exp,
    "tirx.sigmoid": lambda x: 1 / (1 + _bind(-x, _expand_exp)),
    "tirx.erf": lambda x: _expand_topi_function(tvm.topi.fast_erf, x, 4),
    "tirx.tanh": lambda x: _expand_topi_function(tvm.topi.fast_tanh, x, 9),
}


def _expand_call(call: Any) -> Any:
    """LLVM would call libm for each lane of a vector."""
    name = getattr(call.op, "name", "")
    is_expanded = name in _EXPANSIONS and str(call.ty.dtype) == "float32"
    return _bind(call.args[0], _EXPANSIONS[name]) if is_expanded else call


def _allocate_on_stack(allocation: Any) -> Any:
    """TVM would call its allocator, and LLVM would then store a tile's sums in every iteration."""
    buffer = allocation.buffer
    is_static = all(isinstance(each, tirx.IntImm) for each in buffer.shape)
    if buffer.scope() != "local" or not is_static or count_bytes(buffer) > _MAX_STACK_BYTES:
        return allocation
    return tirx.AllocBuffer(
        buffer, {**allocation.annotations, "disable_lower_builtin": tirx.const(1)}
    )


def _create_pipeline() -> tuple[Any, ...]:
    lower, finalize_host, finalize_device = tirx.get_tir_pipeline("default")
    annotate = tirx.transform.Apply(
        lambda function: tvm_ffi.structural_map(function, (tirx.AllocBuffer, _allocate_on_stack))
    )
    return lower, lambda: tvm.transform.Sequential([annotate, finalize_host()]), finalize_device


tirx.register_tir_pipeline(__name__, _create_pipeline)


def build_kernel(module: Any, target: Any, _params: object = None) -> Any:
    """A builder's f_build. The global_symbol of `module`'s main is its name in the model."""
    callbacks = [(tvm.ir.Call, _expand_call), (tirx.For, insert_prefetches)]
    function = tvm_ffi.structural_map(module["main"], callbacks)
    module = tvm.IRModule({str(function.attrs["global_symbol"]): function})
    return tirx.build(module, target, pipeline=__name__)
