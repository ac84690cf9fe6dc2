"""librpcstack's measurer, as src/client/tuning/measurer.h declares it, on background threads."""

import concurrent.futures
import contextlib
import ctypes
import enum
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_size_t, c_uint32, c_void_p
from typing import Any

from .._native import library
from .._program import Error
from ._run import UnsupportedError

_CANCEL_TIMEOUT_SECONDS = 0.5  # exceeded only while a host name is being resolved
# Python handles a signal that arrives just before a lock blocks only when that wait ends.
_SIGNAL_CHECK_SECONDS = 1
_log = logging.getLogger("rpcstack.tuning")


class Span(ctypes.Structure):
    _fields_ = (("data", c_char_p), ("size", c_size_t))

    def __init__(self, data: bytes) -> None:
        super().__init__(data, len(data))


class Options(ctypes.Structure):
    _fields_ = (
        ("tracker_host", c_char_p),
        ("tracker_key", c_char_p),
        ("tracker_port", c_int),
        ("priority", c_int),
        ("lease_limit", c_int),
        ("timeout_seconds", c_double),
        ("cooldown_seconds", c_double),
        ("min_sample_seconds", c_double),
        ("min_call_count", c_uint32),
        ("min_sample_count", c_uint32),
        ("flushes_cache", c_bool),
    )


class Candidate(ctypes.Structure):
    _fields_ = (("module", Span), ("signature", Span), ("module_suffix", c_char_p))


class Request(ctypes.Structure):
    _fields_ = (
        ("candidates", POINTER(Candidate)),
        ("candidate_count", c_int),
        ("baseline_seconds", c_double),
        ("device_type", c_int),
        ("task_id", ctypes.c_uint64),
        ("task", Span),
        ("compares_outputs", c_bool),
        ("query_function", c_char_p),
    )


class _Event(enum.IntEnum):
    FINISHED = 0
    INTERRUPTED = 1
    DEVICE_FOUND = 2
    WARNING = 3
    FAILED = 4
    UNSUPPORTED_SERVER = 5


def _declare_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((f"rpcstack_measurer_{name}", library))


_create = _declare_function("create", c_void_p, POINTER(Options))
_destroy = _declare_function("destroy", None, c_void_p)
_begin_batch = _declare_function("begin_batch", c_int, c_void_p, POINTER(Request))
_run = _declare_function("run", c_int, c_void_p)
_get_seconds = _declare_function("get_seconds", c_double, c_void_p, c_int)
_get_error = _declare_function("get_error", c_char_p, c_void_p, c_int)
_get_query_result = _declare_function("get_query_result", c_char_p, c_void_p)
_end_batch = _declare_function("end_batch", None, c_void_p)
_shares_processors = _declare_function("shares_processors", c_bool, c_void_p)
_interrupt = _declare_function("interrupt", None, c_void_p)
_add_waiters = _declare_function("add_waiters", None, c_void_p, c_int)

# For each candidate and then the baseline: its seconds, or its error. For a query: its result.
Results = list[float | str]


def _decode_text(text: bytes) -> str:
    return text.decode(errors="backslashreplace")


class Batch:
    """A request that has been submitted to a Measurer."""

    def __init__(self, measurer: "Measurer") -> None:
        self.future: concurrent.futures.Future[Results] = concurrent.futures.Future()
        self.has_started = threading.Event()  # a device is known, or the batch has ended
        self.is_cancelled = self.is_running = False
        self._measurer, self._pid = measurer, os.getpid()

    def is_done(self) -> bool:
        """Also true if the device needs this process's CPUs, so that the caller goes on to wait."""
        return self.future.done() or self._measurer.shares_processors()

    def wait_for_results(self) -> Results:
        if not self.future.done():
            if os.getpid() != self._pid:
                raise Error(f"the batch is being measured by the parent process {self._pid}")
            with self.cancel_on_error(), self._measurer.register_waiter():
                while not self.future.done():
                    concurrent.futures.wait([self.future], _SIGNAL_CHECK_SECONDS)
        return self.future.result()

    def cancel(self) -> None:
        self.is_cancelled = True
        if self.is_running and os.getpid() == self._pid:
            self._measurer.interrupt()
            concurrent.futures.wait([self.future], _CANCEL_TIMEOUT_SECONDS)

    @contextlib.contextmanager
    def cancel_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.cancel()
            raise


class Measurer:
    """Measures one batch at a time. Any thread of the process that created it may use it."""

    def __init__(self, options: Options) -> None:
        self._handle = _create(options)
        if not self._handle:
            raise Error(_decode_text(library.rpcstack_error()))
        weakref.finalize(self, _destroy, self._handle).atexit = False
        self._lock = threading.Lock()
        self._batches: set[Batch] = set()
        self._has_device = False

    def submit(self, request: Request, on_results: Callable[[Results], None]) -> Batch:
        """Waits for the results if the caller's further work could disturb the device."""
        batch = Batch(self)
        self._batches.add(batch)
        arguments = (batch, request, on_results)
        with batch.cancel_on_error():
            threading.Thread(target=self._complete_batch, args=arguments, daemon=True).start()
            # A device that shares this process's CPUs measures only while a thread waits.
            with self.register_waiter():
                while not self._has_device and not batch.has_started.wait(_SIGNAL_CHECK_SECONDS):
                    continue
        if not self._has_device or self.shares_processors():
            batch.wait_for_results()
        return batch

    def cancel_batches(self) -> None:
        batches = list(self._batches)
        for batch in batches:
            batch.is_cancelled = True
        for batch in batches:
            batch.cancel()

    def interrupt(self) -> None:
        _interrupt(self._handle)

    def shares_processors(self) -> bool:
        return bool(_shares_processors(self._handle))

    @contextlib.contextmanager
    def register_waiter(self) -> Iterator[None]:
        _add_waiters(self._handle, 1)
        try:
            yield
        finally:
            _add_waiters(self._handle, -1)

    def _complete_batch(
        self, batch: Batch, request: Request, on_results: Callable[[Results], None]
    ) -> None:
        try:
            with self._lock:
                results = self._run_batch(batch, request)
            on_results(results)
            batch.future.set_result(results)
        except Exception as error:
            batch.future.set_exception(error)
        finally:
            self._batches.discard(batch)
            batch.has_started.set()

    def _run_batch(self, batch: Batch, request: Request) -> Results:
        if _begin_batch(self._handle, request) < 0:
            raise Error(_decode_text(library.rpcstack_error()))
        try:
            batch.is_running = True
            while not batch.is_cancelled:
                event = _run(self._handle)
                if event == _Event.FINISHED:
                    return self._read_results(request)
                self._handle_event(batch, event)
            raise Error("the batch was cancelled")
        finally:
            _end_batch(self._handle)
            batch.is_running = False

    def _handle_event(self, batch: Batch, event: int) -> None:
        message = _decode_text(library.rpcstack_error())
        if event == _Event.DEVICE_FOUND:
            self._has_device = True
            batch.has_started.set()
        elif event == _Event.WARNING:
            _log.warning("rpcstack: %s", message)
        elif event == _Event.UNSUPPORTED_SERVER:
            raise UnsupportedError(message)
        elif event == _Event.FAILED:
            raise Error(message)

    def _read_results(self, request: Request) -> Results:
        if request.query_function:
            return [_decode_text(_get_query_result(self._handle))]
        return [
            f"rpcstack: {_decode_text(error)}"
            if (error := _get_error(self._handle, index))
            else _get_seconds(self._handle, index)
            for index in range(request.candidate_count + (request.baseline_seconds > 0))
        ]
