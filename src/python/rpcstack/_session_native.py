"""librpcstack's session client, as include/rpcstack/session.h declares it."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_char_p, c_double, c_int, c_size_t, c_void_p, py_object
from typing import Any

from ._dlpack import DLDataType, DLDevice, DLTensor
from ._native import library
from ._program import Error

NONE, INTEGER, BOOLEAN, REAL, POINTER_TYPE, DTYPE, DEVICE = range(7)
STRING, BYTES, OBJECT, FUNCTION, TENSOR, MODULE = 8, 9, 64, 68, 70, 73

_InterruptCheck = ctypes.CFUNCTYPE(c_int, py_object)


class Options(ctypes.Structure):
    _fields_ = (
        ("host", c_char_p),
        ("port", c_int),
        ("key", c_char_p),
        ("is_server", c_int),
        ("priority", c_int),
        ("timeout", c_double),
        ("session_timeout", c_double),
        ("is_interrupted", _InterruptCheck),
        ("context", py_object),
    )


class Bytes(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t))


class _Payload(ctypes.Union):
    _fields_ = (
        ("integer", ctypes.c_int64),
        ("real", c_double),
        ("dtype", DLDataType),
        ("device", DLDevice),
        ("string", c_char_p),
        ("bytes", Bytes),
        ("object", c_void_p),
    )


class Value(ctypes.Structure):
    _anonymous_ = ("payload",)
    _fields_ = (("type", ctypes.c_int32), ("payload", _Payload))


class BenchmarkOptions(ctypes.Structure):
    _fields_ = (("sample_count", c_int), ("min_sample_seconds", c_double), ("device", DLDevice))


def _declare_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((f"rpcstack_{name}", library))


_Array = POINTER(DLTensor)
_open = _declare_function("session_open", c_void_p, POINTER(Options))
_close = _declare_function("session_close", None, c_void_p)
_release = _declare_function("object_release", None, c_void_p)
upload = _declare_function("session_upload", c_int, c_void_p, c_char_p, c_char_p, c_size_t)
download = _declare_function("session_download", c_int, c_void_p, c_char_p, POINTER(Bytes))
load_module = _declare_function("session_load_module", c_void_p, c_void_p, c_char_p)
find_function = _declare_function(
    "session_find_function", c_int, c_void_p, c_void_p, c_char_p, POINTER(c_void_p)
)
call = _declare_function("function_call", c_int, c_void_p, c_char_p, c_int, c_void_p)
benchmark = _declare_function(
    "function_benchmark", c_int, c_void_p, c_char_p, c_int, POINTER(BenchmarkOptions), c_void_p
)
create_tensor = _declare_function("session_create_tensor", c_void_p, c_void_p, _Array, DLDevice)
get_descriptor = _declare_function("tensor_get_descriptor", _Array, c_void_p)
write_tensor = _declare_function("tensor_write", c_int, c_void_p, _Array)
read_tensor = _declare_function("tensor_read", c_int, c_void_p, _Array)

_resume_generator = _InterruptCheck(next)
_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class Connection:
    """Owns a native session, and runs one operation on it at a time."""

    def __init__(self) -> None:
        self.released_objects: list[int] = []  # finalizers run at any time, so they only append
        self._handles: list[int] = []
        self._lock = threading.RLock()
        self._is_busy = False
        self._closed_message = ""
        self._interruption: BaseException | None = None
        self._signal_checks = self._check_signals()
        next(self._signal_checks)
        _connections.add(self)

    def _check_signals(self) -> Iterator[bool]:
        """The native wait resumes this, which lets Python run its signal handlers.

        A plain function would not do: a handler's exception would be raised before its `try`.
        """
        try:
            yield False
            while True:
                yield bool(self._closed_message)
        except GeneratorExit:
            raise
        except BaseException as error:
            self._interruption = error
            self._closed_message = "the session is closed, since a call was interrupted"
        while True:
            yield True

    def open(self, options: Options) -> int:
        options.is_interrupted, options.context = _resume_generator, self._signal_checks

        def open_and_store() -> int | None:
            self._handles.extend(map(_open, [options]))  # Ctrl-C cannot come between the two
            return self._handles[0]

        return int(self.invoke(open_and_store, ()))

    def invoke(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        convert_result: Callable[[Any], Any] | None = None,
    ) -> Any:
        """Raises if `function` fails. `convert_result` runs before any other operation."""
        with self._lock:
            if self._closed_message or self._is_busy:
                raise Error(self._closed_message or "a signal handler cannot use a busy session")
            try:
                self._is_busy = True
                while self.released_objects:
                    _release(self.released_objects.pop())
                result = function(*arguments)
                if self._interruption:
                    raise self._interruption
                if result is None or result == -1:
                    message = library.rpcstack_error().decode(errors="backslashreplace")
                    raise Error(self._closed_message or message)
                return convert_result(result) if convert_result else result
            finally:
                self._is_busy = False
                if self._closed_message:
                    self.close()

    def close(self, message: str = "the session is closed") -> None:
        """Interrupts another thread's operation, and waits for it."""
        self._closed_message = self._closed_message or message
        with self._lock:
            if self._handles and not self._is_busy:
                self._interruption = None
                _close(self._handles.pop())

    def close_in_child(self) -> None:
        """The thread that held the lock is gone. The parent's session is not affected."""
        self._lock, self._is_busy = threading.RLock(), False
        self.close(f"the session belongs to the parent process {os.getppid()}")


def _close_inherited_connections() -> None:
    for connection in list(_connections):
        connection.close_in_child()


os.register_at_fork(after_in_child=_close_inherited_connections)
