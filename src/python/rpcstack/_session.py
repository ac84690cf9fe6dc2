"""Sessions on a leased device, without TVM. See rpcstack-client(7)."""

import ctypes
import operator
import os
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

from . import _dlpack
from . import _session_native as native
from ._dlpack import Device
from ._native import encode
from ._program import Error
from ._remote_objects import Function, Module, Tensor, describe_source, find_function, read_bytes
from ._stack import LocalRPC
from ._tracker_selection import select_tracker

_INT_MAX = 2**31 - 1


def _close_session(connection: native.Connection, private_stack: LocalRPC | None) -> None:
    connection.close()
    if private_stack:
        private_stack.terminate()


class Session:
    """Holds a device until close(), the end of a with block, or its garbage collection.

    Threads may share it; their operations run one at a time.
    """

    def __init__(self, options: native.Options, private_stack: LocalRPC | None = None) -> None:
        self._connection = native.Connection()
        self._finalizer = weakref.finalize(self, _close_session, self._connection, private_stack)
        self._result = native.Value()
        self._result_address = ctypes.addressof(self._result)
        try:
            self._handle = self._connection.open(options)
        except BaseException:
            self.close()
            raise

    def load_module(self, path: str | os.PathLike[str]) -> Module:
        """Uploads a local .so, .tar or .o, and loads it."""
        arguments = self._handle, encode(os.fsdecode(path))
        return Module(self, self._connection.invoke(native.load_module, arguments))

    def get_function(self, name: str) -> Function:
        """A global function of the server's runtime."""
        if function := find_function(self, None, name):
            return function
        raise Error(f"the server has no function {name!r}")

    def create_tensor(self, array: Any, device: str | Device = "cpu") -> Tensor:
        """Copies a NumPy array, or any array with DLPack, to the device."""
        return self._create_tensor(describe_source(array), device)

    def allocate_tensor(
        self, shape: int | Iterable[int], dtype: Any, device: str | Device = "cpu"
    ) -> Tensor:
        """The contents are uninitialized."""
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        return self._create_tensor(_dlpack.describe_shape(sizes, dtype), device)

    def upload(self, source: str | os.PathLike[str] | bytes, name: str | None = None) -> None:
        """Stores a local file, or bytes, in the session's directory."""
        if isinstance(source, str | os.PathLike):
            name, source = name or Path(source).name, Path(source).read_bytes()
        if name is None:
            raise Error("uploading bytes needs a name")
        data = bytes(memoryview(source)) if type(source) is not bytes else source
        self._connection.invoke(native.upload, (self._handle, encode(name), data, len(data)))

    def download(self, name: str) -> bytes:
        contents = native.Bytes()
        arguments = self._handle, encode(name), contents
        return bytes(
            self._connection.invoke(native.download, arguments, lambda _: read_bytes(contents))
        )

    def close(self) -> None:
        """Ends any running call, releases the device, and stops a private stack. Idempotent."""
        self._finalizer()

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Session cannot be copied or pickled")

    def _create_tensor(self, source: _dlpack.DLTensor, device: str | Device) -> Tensor:
        arguments = self._handle, source, _dlpack.encode_device(device)
        tensor: Tensor = self._connection.invoke(
            native.create_tensor, arguments, lambda handle: Tensor(self, handle)
        )
        return tensor


def connect(
    tracker_host: str | None = None,
    tracker_port: int | None = None,
    tracker_key: str | None = None,
    *,
    server: tuple[str, int] | None = None,
    priority: int = 0,
    timeout: float | None = None,
    session_timeout: float | None = None,
    **flags: Any,
) -> Session:
    """Leases a device, as Runner does. Other keywords are flags of a private stack.

    `server` names a server to use without a tracker. `timeout` limits the wait for a busy device.
    """
    for name, seconds in {"timeout": timeout, "session_timeout": session_timeout}.items():
        if seconds is not None and not seconds > 0:
            raise Error(f"{name} must be positive or None, not {seconds!r}")
    if abs(operator.index(priority)) > _INT_MAX:
        raise Error(f"priority must be from {-_INT_MAX} to {_INT_MAX}, not {priority}")
    private_stack = None
    if server is None:
        host, port, key, private_stack = select_tracker(
            tracker_host, tracker_port, tracker_key, flags
        )
    else:
        (host, port), key = server, flags.pop("key", None) or ""
        others = {"tracker_host": tracker_host, "tracker_port": tracker_port} | flags
        others["tracker_key"] = tracker_key
        if names := [name for name, value in others.items() if value is not None]:
            raise Error(f"server cannot be combined with {', '.join(names)}")
        if not 0 < port < 65536:
            raise Error(f"server's port {port} is not from 1 to 65535")
    options = native.Options(encode(host), port, encode(key), server is not None, priority)
    options.timeout, options.session_timeout = timeout or 0, session_timeout or 0
    return Session(options, private_stack)
