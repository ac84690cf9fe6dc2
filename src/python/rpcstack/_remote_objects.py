"""Modules, functions and tensors on a device, and the values that calls take and return."""

import ctypes
import dataclasses
import operator
import statistics
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from . import _dlpack
from . import _session_native as native
from ._dlpack import Device
from ._native import encode
from ._program import Error

if TYPE_CHECKING:
    from ._session import Session

_SAMPLE_COUNT_MAX = 1_000_000


def _create_packer(payload_format: str) -> Callable[..., bytes]:
    """Encodes an rpcstack_value several times faster than ctypes does."""
    padding = ctypes.sizeof(native.Value) - struct.calcsize(f"i0q{payload_format}")
    return struct.Struct(f"i0q{payload_format}{padding}x").pack


_pack_integer, _pack_real, _pack_address, _pack_bytes = map(_create_packer, ["q", "d", "P", "PN"])


@dataclasses.dataclass(frozen=True)
class Timing:
    """Each sample is the mean seconds of a call, in a batch of calls on the device."""

    samples: tuple[float, ...]

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def min_seconds(self) -> float:
        return min(self.samples)


class Object:
    """An object on the device. It keeps its session from being garbage-collected."""

    def __init__(self, session: "Session", handle: int) -> None:
        self.session, self._connection, self._handle = session, session._connection, handle
        self._encoded = _pack_address(native.OBJECT, handle)

    def __del__(self) -> None:
        if hasattr(self, "_handle"):
            self._connection.released_objects.append(self._handle)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} on a device cannot be copied or pickled")


class Tensor(Object):
    def __init__(self, session: "Session", handle: int) -> None:
        super().__init__(session, handle)
        descriptor = native.get_descriptor(handle).contents
        self.shape: tuple[int, ...] = tuple(descriptor.shape[: descriptor.ndim])
        self.dtype: str = _dlpack.get_dtype_name(descriptor.dtype)
        self.device: Device = Device(descriptor.device.type, descriptor.device.id)

    def __repr__(self) -> str:
        return f"rpcstack.Tensor(shape={self.shape}, dtype={self.dtype}, device={self.device})"

    def numpy(self) -> "np.ndarray[Any, Any]":
        """Returns a copy."""
        array = np.empty(self.shape, _dlpack.get_numpy_dtype(self.dtype))
        self.copy_to(array)
        return array

    def copy_from(self, array: Any) -> None:
        """`array` has the tensor's shape and dtype."""
        self._connection.invoke(native.write_tensor, (self._handle, describe_source(array)))

    def copy_to(self, array: Any) -> None:
        """`array` has the tensor's shape and dtype."""
        with _dlpack.describe_output(array) as target:
            self._connection.invoke(native.read_tensor, (self._handle, target))


class Function(Object):
    def __call__(self, *arguments: Any) -> Any:
        buffers: list[bytes] = []
        session = self.session
        encoded = _encode_arguments(session, arguments, buffers)
        return self._connection.invoke(
            native.call,
            (self._handle, encoded, len(arguments), session._result_address),
            self._decode_result,
        )

    def benchmark(
        self,
        *arguments: Any,
        sample_count: int = 11,
        min_sample_seconds: float = 0.01,
        device: str | Device | None = None,
    ) -> Timing:
        """Times calls on the device, after one to warm up. `device` defaults to the tensors'."""
        if not 1 <= operator.index(sample_count) <= _SAMPLE_COUNT_MAX:
            raise Error(f"sample_count must be from 1 to {_SAMPLE_COUNT_MAX}, not {sample_count}")
        buffers: list[bytes] = []
        encoded = _encode_arguments(self.session, arguments, buffers)
        timer_device = _dlpack.encode_device(device or Device(0))
        options = native.BenchmarkOptions(sample_count, min_sample_seconds, timer_device)
        samples = (ctypes.c_double * sample_count)()
        self._connection.invoke(
            native.benchmark, (self._handle, encoded, len(arguments), options, samples)
        )
        return Timing(tuple(samples))

    def _decode_result(self, _status: int) -> Any:
        result = self.session._result
        if (result_type := result.type) < native.OBJECT:
            return _DECODERS[result_type](result)
        return _OBJECT_CLASSES[result_type](self.session, result.object)


class Module(Object):
    def __getitem__(self, name: str) -> Function:
        if function := find_function(self.session, self, name):
            return function
        raise Error(f"the module has no function {name!r}")

    def __contains__(self, name: str) -> bool:
        return find_function(self.session, self, name) is not None


def find_function(session: "Session", module: Module | None, name: str) -> Function | None:
    handle = ctypes.c_void_p()
    arguments = session._handle, module and module._handle, encode(name), handle
    session._connection.invoke(native.find_function, arguments)
    return Function(session, handle.value) if handle.value else None


def describe_source(array: Any) -> _dlpack.DLTensor:
    return _dlpack.describe_input(array.numpy() if isinstance(array, Tensor) else array)


def read_bytes(contents: native.Bytes) -> bytes:
    return ctypes.string_at(contents.data, contents.size)


_OBJECT_CLASSES = {
    native.OBJECT: Object,
    native.FUNCTION: Function,
    native.TENSOR: Tensor,
    native.MODULE: Module,
}
_DECODERS: dict[int, Callable[[native.Value], Any]] = {
    native.NONE: lambda _: None,
    native.INTEGER: operator.attrgetter("integer"),
    native.BOOLEAN: lambda value: bool(value.integer),
    native.REAL: operator.attrgetter("real"),
    native.POINTER_TYPE: lambda value: ctypes.c_void_p(value.integer),
    native.DTYPE: lambda value: _dlpack.get_numpy_dtype(_dlpack.get_dtype_name(value.dtype)),
    native.DEVICE: lambda value: Device(value.device.type, value.device.id),
    native.STRING: lambda value: value.string.decode(errors="surrogateescape"),
    native.BYTES: lambda value: read_bytes(value.bytes),
}


def _encode_arguments(
    session: "Session", arguments: tuple[Any, ...], buffers: list[bytes]
) -> bytes:
    """Appends to `buffers` what the result points to."""
    encoded: list[bytes] = []
    try:
        for argument in arguments:
            if type(argument) is int:
                encoded.append(_pack_integer(native.INTEGER, argument))
            elif not isinstance(argument, Object):
                encoded.append(_encode_value(argument, buffers))
            elif argument.session is session:
                encoded.append(argument._encoded)
            else:
                raise Error(f"argument {len(encoded)} belongs to another session")
    except struct.error:
        raise Error(f"argument {len(encoded)} does not fit in a signed 64-bit integer") from None
    return b"".join(encoded)


def _encode_value(value: Any, buffers: list[bytes]) -> bytes:
    match value.item() if isinstance(value, np.generic) else value:
        case float(real):
            return _pack_real(native.REAL, real)
        case int(integer):
            return _pack_integer(
                native.BOOLEAN if type(integer) is bool else native.INTEGER, integer
            )
        case None:
            return _pack_integer(native.NONE, 0)
        case str() | bytes() | bytearray() | memoryview():
            is_text = isinstance(value, str)
            buffers.append(data := encode(value) if is_text else bytes(value))
            address = ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value
            return _pack_bytes(native.STRING if is_text else native.BYTES, address, len(data))
        case Device():
            return bytes(native.Value(native.DEVICE, device=_dlpack.encode_device(value)))
        case np.dtype():
            return bytes(native.Value(native.DTYPE, dtype=_dlpack.encode_dtype(value)))
        case ctypes.c_void_p():
            return bytes(native.Value(native.POINTER_TYPE, integer=value.value or 0))
    advice = "; pass Session.create_tensor(array)" if hasattr(value, "__dlpack__") else ""
    raise TypeError(f"a remote function cannot take a value of type {type(value).__name__}{advice}")
