"""Starts a build server, and sends it requests."""

import contextlib
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from multiprocessing.connection import Connection, Pipe

from .._program import Error
from ._build_server import BuildOutcome, BuildRequest

_STOP_TIMEOUT_SECONDS = 0.3


class BuilderStartError(Error, ValueError):
    """An initializer failed, or a callback is not registered. LocalBuilder raises ValueError."""


def _stop_server(process: "subprocess.Popen[bytes]", connection: Connection, owner: int) -> None:
    if os.getpid() == owner:
        process.terminate()
        try:
            process.wait(_STOP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
    connection.close()


class BuildClient:
    """The server is a new interpreter: a fork could inherit a held lock or a GPU context."""

    def __init__(self, callbacks: bytes) -> None:
        self._callbacks = callbacks
        self._lock = threading.Lock()
        self._start_server()
        _clients.add(self)

    def _start_server(self) -> None:
        self._connection, server_end = Pipe()
        code = f"from {BuildRequest.__module__} import main; main({server_end.fileno()})"
        process = subprocess.Popen(
            [sys.executable, "-c", code],
            stdin=subprocess.DEVNULL,
            pass_fds=[server_end.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # the tuner handles Ctrl-C
        )
        server_end.close()
        self._stop = weakref.finalize(self, _stop_server, process, self._connection, os.getpid())
        self._is_ready = False
        self._connection.send(self._callbacks)

    @contextlib.contextmanager
    def _connect(self) -> Iterator[Connection]:
        """Yields exclusive use of a ready server, and stops the server on any exception."""
        with self._lock:
            try:
                if not self._stop.alive:
                    self._start_server()
                if not self._is_ready and (error := self._connection.recv()):
                    raise BuilderStartError(f"the builder cannot start:\n{error}")
                self._is_ready = True
                yield self._connection
            except BaseException:
                self._stop()
                raise

    def _call(self, message: object) -> list[BuildOutcome]:
        for _ in range(2):
            with contextlib.suppress(EOFError, OSError), self._connect() as connection:
                connection.send(message)
                return list(connection.recv())
        raise Error("the build server died twice during one batch")

    def wait_until_ready(self) -> None:
        self.register_directories([])

    def register_directories(self, directories: list[str]) -> None:
        """Has the server remove `directories` if this process dies."""
        self._call(directories)

    def build(self, request: BuildRequest) -> list[BuildOutcome]:
        return self._call(request)

    def close(self) -> None:
        self._stop()

    def detach_after_fork(self) -> None:
        """Closes the child's copy of the connection, which would hide the parent's death."""
        self._lock = threading.Lock()
        self._stop()


_clients: "weakref.WeakSet[BuildClient]" = weakref.WeakSet()


def _detach_clients() -> None:
    for client in _clients:
        client.detach_after_fork()


os.register_at_fork(after_in_child=_detach_clients)
