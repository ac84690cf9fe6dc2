"""Describes NumPy arrays, and the arrays of any library with DLPack, as DLTensors."""

import contextlib
import ctypes
import importlib
import re
from collections.abc import Iterator
from ctypes import POINTER, c_char_p, c_int, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from ._program import Error

_DEVICE_TYPES = {"cpu": 1, "cuda": 2, "opencl": 4, "vulkan": 7, "metal": 8, "rocm": 10}
_DEVICE_TYPES |= {"ext_dev": 12, "webgpu": 15, "hexagon": 16}
_FLOAT8_FORMATS = "e3m4 e4m3 e4m3b11fnuz e4m3fn e4m3fnuz e5m2 e5m2fnuz e8m0fnu"
# DLPack's code and bits, by the name that NumPy or ml_dtypes uses.
_DTYPES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    "bfloat16": (4, 16),
    **{f"complex{bits}": (5, bits) for bits in (64, 128)},
    "bool": (6, 8),
    **{f"float8_{name}": (code, 8) for code, name in enumerate(_FLOAT8_FORMATS.split(), 7)},
}
_DTYPE_NAMES = {(*fields, 1): name for name, fields in _DTYPES.items()}
_FLAG_READ_ONLY, _FLAG_COPIED, _FLAG_PADDED = 1, 2, 4
_INT64_MAX = 2**63 - 1


class Device(NamedTuple):
    """DLPack's device type, and the number of the device among those of that type."""

    type: int
    id: int = 0


class DLDevice(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class DLDataType(ctypes.Structure):
    _fields_ = (("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16))


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", DLDevice),
        ("ndim", c_int),
        ("dtype", DLDataType),
        ("shape", POINTER(c_int64)),
        ("strides", c_void_p),
        ("byte_offset", c_uint64),
    )
    owner: object  # keeps `data` alive


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", DLTensor),
    )


_get_capsule_name = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_get_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def encode_device(device: str | Device) -> DLDevice:
    if not isinstance(device, str):
        return DLDevice(*device)
    match = re.fullmatch(r"(\w+)(?::([0-9]{1,9}))?", device)
    if not match or match[1] not in _DEVICE_TYPES:
        raise Error(f"device {device!r} is not TYPE[:ID] with a type of {', '.join(_DEVICE_TYPES)}")
    return DLDevice(_DEVICE_TYPES[match[1]], int(match[2] or 0))


def encode_dtype(dtype: Any) -> DLDataType:
    name = dtype if isinstance(dtype, str) and dtype in _DTYPES else np.dtype(dtype).name
    if name not in _DTYPES:
        raise Error(f"dtype {name} has no equivalent in DLPack")
    return DLDataType(*_DTYPES[name], 1)


def get_dtype_name(dtype: DLDataType) -> str:
    fields = dtype.code, dtype.bits, dtype.lanes
    return _DTYPE_NAMES.get(fields) or "DLDataType(code={}, bits={}, lanes={})".format(*fields)


def get_numpy_dtype(name: str) -> "np.dtype[Any]":
    advice = "use Tensor.copy_to() with a DLPack array of that type"
    if name not in _DTYPES:
        raise Error(f"NumPy cannot hold {name}; {advice}")
    try:
        scalar_type: type[np.generic] = np.sctypeDict.get(name) or getattr(
            importlib.import_module("ml_dtypes"), name
        )
    except (ImportError, AttributeError):
        raise Error(f"NumPy cannot hold {name}; install ml_dtypes, or {advice}") from None
    return np.dtype(scalar_type)


def describe_shape(shape: tuple[int, ...], dtype: Any, address: int | None = None) -> DLTensor:
    """A compact tensor on the CPU."""
    if not all(0 <= size <= _INT64_MAX for size in shape):
        raise Error(f"shape {shape} has a size that is negative or too large")
    sizes = (c_int64 * len(shape))(*shape)
    return DLTensor(address, encode_device(Device(1)), len(shape), encode_dtype(dtype), sizes)


def _export_tensor(array: Any, is_output: bool) -> DLTensor:
    """The capsule is not consumed, so its destructor releases the array."""
    try:
        capsule = array.__dlpack__(max_version=(1, 0))
    except TypeError:  # the library predates DLPack 1.0
        capsule = array.__dlpack__()
    name = _get_capsule_name(capsule)
    address = _get_capsule_pointer(capsule, name)
    if name == b"dltensor":
        tensor, flags = DLTensor.from_address(address), 0
    else:
        versioned = _VersionedTensor.from_address(address)
        if name != b"dltensor_versioned" or versioned.version[0] != 1:
            raise Error(f"{type(array).__name__}.__dlpack__() returned no capsule of DLPack 1")
        tensor, flags = versioned.tensor, versioned.flags
    if is_output and flags & (_FLAG_READ_ONLY | _FLAG_COPIED):
        raise Error("the array is read-only")
    if flags & _FLAG_PADDED:
        raise Error("the array's elements are padded to whole bytes, but a tensor's are packed")
    tensor.owner = capsule
    return tensor


def _make_compact(array: "np.ndarray[Any, Any]") -> "np.ndarray[Any, Any]":
    """Copies only if the array is strided, or in a foreign byte order."""
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return array.astype(dtype, order="C", copy=False)


def describe_input(array: Any) -> DLTensor:
    # NumPy's own DLPack export refuses the types of ml_dtypes, and a foreign byte order.
    if hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray):
        return _export_tensor(array, False)
    array = _make_compact(np.asarray(array))
    tensor = describe_shape(array.shape, array.dtype, array.ctypes.data)
    tensor.owner = array
    return tensor


@contextlib.contextmanager
def describe_output(array: Any) -> Iterator[DLTensor]:
    """What the block writes to the tensor is in `array` afterwards."""
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"a {type(array).__name__} is not an array with DLPack")
    if not isinstance(array, np.ndarray):
        yield _export_tensor(array, True)
        return
    if not array.flags.writeable:
        raise Error("the array is read-only")
    compact = _make_compact(array)
    yield describe_input(compact)
    if compact is not array:
        array[...] = compact
