"""librpcstack's variable client, as include/rpcstack/vars.h declares it."""

import ctypes
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint8, c_void_p
from typing import Any

from ._native import encode, library
from ._program import Error

LEVELS_MAX = 4


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int),
        ("device_id", c_int),
        ("ndim", c_int),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


class Var(ctypes.Structure):
    _fields_ = (
        ("tensor", Tensor),
        ("ids", c_void_p),
        ("levels", c_int),
        ("offsets", POINTER(c_int64) * LEVELS_MAX),
        ("offset_counts", c_size_t * LEVELS_MAX),
    )


class Spec(ctypes.Structure):
    _fields_ = (
        ("is_table", c_int),
        ("rule", c_char_p),
        *((name, c_double) for name in ["rate", "beta1", "beta2", "epsilon", "scale"]),
        ("seed", ctypes.c_uint64),
    )


class Info(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 256),
        ("endpoint", c_char_p),
        ("spec", Spec),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", ctypes.c_uint16),
        ("ndim", c_int),
        ("shape", c_int64 * 8),
        ("rows", c_int64),
    )


free = ctypes.CDLL(None).free
free.restype, free.argtypes = None, [c_void_p]
_named = [c_void_p, c_char_p, c_char_p, POINTER(Var)]
_signatures: dict[str, list[Any]] = {
    "open": [c_void_p, c_char_p, c_int, c_int, c_double],
    "observe": [c_void_p, c_char_p, c_double],
    "interrupt": [None, c_void_p],
    "copy_inputs": [None, c_void_p],
    "close": [None, c_void_p],
    "rank": [c_int, c_void_p],
    "ranks": [c_int, c_void_p],
    "endpoint": [c_char_p, c_void_p, c_int],
    "step": [c_int64, c_void_p],
    "declare": [c_int, *_named, POINTER(Spec), c_double],
    "send": [c_int, *_named, c_double],
    "load": [c_int, *_named, c_double],
    "set_rate": [c_int, c_void_p, c_char_p, c_char_p, c_double, c_double],
    "get": [c_int, *_named, c_double],
    "prefetch": [c_int, *_named, POINTER(Var), c_double],
    "batch_barrier": [c_int, c_void_p, c_char_p, c_double],
    "fetch_barrier": [c_int, c_void_p, c_char_p, c_double],
    "wait": [c_int, c_void_p],
    "poll": [c_size_t, c_void_p, c_double],
    "checkpoint": [c_int64, c_void_p, c_double],
    "complete": [c_int, c_void_p, c_double],
    "variables": [c_int64, c_void_p, POINTER(POINTER(Info)), c_double],
    "export": [c_int, c_void_p, c_char_p, c_char_p, POINTER(POINTER(Var)), c_double],
}
_functions = {name: getattr(library, f"rpcstack_vars_{name}") for name in _signatures}
for _name, (_result, *_arguments) in _signatures.items():
    _functions[_name].restype, _functions[_name].argtypes = _result, _arguments


def call(name: str, *arguments: object) -> Any:
    """Calls rpcstack_vars_NAME, and raises its failure."""
    result = _functions[name](*[encode(a) if isinstance(a, str) else a for a in arguments])
    if (result == -1 and name != "rank") or (result is None and name in ("open", "observe")):
        raise Error(library.rpcstack_error().decode(errors="replace"))
    return result
