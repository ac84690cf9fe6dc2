"""The variable service's client, for numpy arrays. rpcstack_vars(3) has the calls' meaning."""

import ctypes
import dataclasses
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import _vars_native
from ._native import encode
from ._program import Error
from ._vars_inputs import convert_values, is_narrow_float, is_sparse_tensor, split_sparse_tensor
from ._vars_results import Array, PendingResult

Offsets = Sequence[Sequence[int]]
_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_Output = tuple[_vars_native.Var, Array | PendingResult]  # what the library writes to
_POLL_INTERVAL_SECONDS = 0.1  # the longest delay before Ctrl-C interrupts a wait
_ZERO = -0.0  # RPCSTACK_ZERO


@dataclasses.dataclass(frozen=True)
class Variable:
    """One entry of variables(). A table's shape is that of one row."""

    name: str
    is_table: bool
    dtype: "np.dtype[Any]"
    shape: tuple[int, ...]
    rows: int
    rule: str
    rate: float
    endpoint: str | None


def _convert_dtype(code: int, bits: int) -> "np.dtype[Any]":
    kind = next((kind for kind, type_code in _TYPE_CODES.items() if type_code == code), "V")
    return np.dtype(f"{kind}{bits // 8}")


def _convert_info(info: _vars_native.Info) -> Variable:
    return Variable(
        info.name.decode(errors="surrogateescape"),
        bool(info.spec.is_table),
        _convert_dtype(info.code, info.bits),
        tuple(info.shape[: info.ndim]),
        info.rows,
        info.spec.rule.decode(),
        abs(info.spec.rate),
        info.endpoint and info.endpoint.decode(),
    )


def _create_spec(
    is_table: bool, rule: str, rate: float | None, adam: dict[str, float]
) -> _vars_native.Spec:
    if unknown := adam.keys() - {"beta1", "beta2", "epsilon"}:
        raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
    numbers = {
        name: value or _ZERO for name, value in {"rate": rate, **adam}.items() if value is not None
    }
    return _vars_native.Spec(is_table, encode(rule), **numbers)


def _check_range(name: str, value: int, low: int, high: int) -> int:
    """ctypes would silently drop the high bits."""
    if not low <= value < high:
        raise Error(f"{name} is out of range: {value}")
    return value


def _describe_tensor(shape: Sequence[int], dtype: "np.dtype[Any]") -> _vars_native.Var:
    if dtype.kind not in _TYPE_CODES or not dtype.isnative:
        raise Error(f"arrays of {dtype} cannot be variables")
    extents = (ctypes.c_int64 * len(shape))(*shape)
    code, bits = _TYPE_CODES[dtype.kind], 8 * dtype.itemsize
    return _vars_native.Var(_vars_native.Tensor(None, 1, 0, len(shape), code, bits, 1, extents))


def _describe_array(array: Array, offsets: Offsets = ()) -> _vars_native.Var:
    if len(offsets) > _vars_native.LEVELS_MAX:
        raise Error(f"offsets have at most {_vars_native.LEVELS_MAX} levels")
    variable = _describe_tensor(array.shape, array.dtype)
    variable.tensor.data = array.ctypes.data
    variable.levels = len(offsets)
    for level, numbers in enumerate(offsets):
        variable.offsets[level] = (ctypes.c_int64 * len(numbers))(*numbers)
        variable.offset_counts[level] = len(numbers)
    return variable


def _convert_ids(ids: ArrayLike) -> Array:
    array = convert_values(ids)
    if array.size and array.dtype.kind not in "iu":
        raise Error(f"ids must be integers, not {array.dtype}")
    return np.ascontiguousarray(array, np.int64)


def _start_thread(future: futures.Future[Any], function: Callable[[], Any]) -> None:
    """Runs a blocking native call in a daemon thread, so that the caller still receives Ctrl-C."""

    def run_function() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()


def _wait_for_future(future: futures.Future[Any]) -> futures.Future[Any]:
    while not futures.wait([future], _POLL_INTERVAL_SECONDS).done:
        pass
    return future


def _open_handle(function_name: str, *arguments: object) -> int:
    def close_abandoned_handle(finished: futures.Future[Any]) -> None:
        if not finished.exception():
            _vars_native.call("close", finished.result())

    future: futures.Future[Any] = futures.Future()
    try:
        _start_thread(future, lambda: _vars_native.call(function_name, *arguments))
        return int(_wait_for_future(future).result())
    except KeyboardInterrupt:
        if not future.cancel():
            future.add_done_callback(close_abandoned_handle)
        raise


def _publish_results(outputs: list[_Output], count: int) -> None:
    for _, destination in outputs[:count]:
        if isinstance(destination, PendingResult):
            destination.publish()
    del outputs[:count]


def _close_handle(
    handle: int, owner_pid: int, outputs: list[_Output], blocking_call_lock: threading.Lock
) -> None:
    if os.getpid() == owner_pid:  # a forked child, such as a data loader, does not own the handle
        _vars_native.call("interrupt", handle)
        with blocking_call_lock:
            _vars_native.call("close", handle)
        _publish_results(outputs, len(outputs))


class Vars:
    """A trainer's connections. Leaving a with block without an exception calls complete().

    Input arrays are copied by each call. Results cannot be computed with until wait().
    An observer only reads, and has no rank.
    """

    def __init__(
        self,
        endpoints: str | Sequence[str] | None = None,
        rank: int = -1,
        ranks: int = 0,
        timeout: float = 0,
        *,
        observer: bool = False,
    ) -> None:
        endpoint_list = (
            endpoints if endpoints is None or isinstance(endpoints, str) else ",".join(endpoints)
        )
        if observer and (rank, ranks) != (-1, 0):
            raise Error("an observer has no rank")
        identity = (
            ()
            if observer
            else [_check_range("rank or ranks", n, -(2**31), 2**31) for n in (rank, ranks)]
        )
        self._handle = _open_handle(
            "observe" if observer else "open", endpoint_list, *identity, timeout
        )
        self._outputs: list[_Output] = []  # of the calls that no wait() has covered yet
        self._released_output_count = 0
        self._outputs_lock = threading.Lock()
        self._blocking_call_lock = threading.Lock()
        self._interrupted_call: futures.Future[Any] | None = None
        self._finalizer = weakref.finalize(
            self, _close_handle, self._handle, os.getpid(), self._outputs, self._blocking_call_lock
        )
        self._call("copy_inputs")
        self._layouts: dict[str, tuple[tuple[int, ...], np.dtype[Any]]] = {}
        self._fetched: dict[str, _vars_native.Var] = {}
        self.rank: int = self._call("rank")
        self.ranks: int = self._call("ranks")
        names = itertools.takewhile(bool, (self._call("endpoint", i) for i in itertools.count()))
        self.endpoints: list[str] = [name.decode() for name in names]

    def _call(self, name: str, *arguments: object) -> Any:
        if not self._finalizer.alive:
            raise Error("the handle is closed")
        if interrupted_call := self._interrupted_call:
            error, self._interrupted_call = _wait_for_future(interrupted_call).exception(), None
            if error:
                raise error
        return _vars_native.call(name, self._handle, *arguments)

    def _call_blocking(self, name: str, *arguments: object) -> Any:
        """After Ctrl-C the native call continues, and the next call waits for it."""
        self.wait()
        handle, lock, finalizer = self._handle, self._blocking_call_lock, self._finalizer

        def call_with_lock() -> Any:
            with lock:
                if not finalizer.alive:
                    raise Error("the handle is closed")
                return _vars_native.call(name, handle, *arguments)

        future: futures.Future[Any] = futures.Future()
        try:
            _start_thread(future, call_with_lock)
            return _wait_for_future(future).result()
        except KeyboardInterrupt:
            self._interrupted_call = None if future.cancel() else future
            raise

    def _call_with_output(self, output: _Output, name: str, *arguments: object) -> None:
        """Keeps `output` alive until a wait() has seen the call end."""
        with self._outputs_lock:
            self._outputs.append(output)
            self._call(name, *arguments)

    def _get_layout(self, name: str) -> tuple[tuple[int, ...], "np.dtype[Any]"]:
        if name not in self._layouts and name not in self.variables():
            raise Error(f"variable {name!r} has not been declared")
        return self._layouts[name]

    def _prepare_output(
        self, name: str, out: Array | None, leading_shape: tuple[int, ...] = ()
    ) -> tuple[Array, Array, Array | PendingResult]:
        """Returns the array for the caller, the array for the library, and their owner."""
        if out is None:
            shape, dtype = self._get_layout(name)
            result = PendingResult(leading_shape + shape, dtype)
            return result.array, result.destination, result
        if not (out.flags.writeable and out.flags.c_contiguous):
            raise Error("out must be contiguous and writeable, and not an unfilled result")
        return out, out, out

    @property
    def step(self) -> int:
        """The shards' step at opening, plus this trainer's batch barriers since."""
        return int(self._call("step"))

    def declare(
        self,
        name: str,
        first: ArrayLike,
        rule: str = "assign",
        rate: float | None = None,
        *,
        offsets: Offsets = (),
        endpoint: str | None = None,
        timeout: float = 0,
        **adam: float,
    ) -> None:
        """A dense variable, unless it exists. `adam` may set beta1, beta2 and epsilon."""
        array = convert_values(first)
        spec = _create_spec(False, rule, rate, adam)
        self._call("declare", endpoint, name, _describe_array(array, offsets), spec, timeout)
        self._layouts.setdefault(name, (array.shape, array.dtype))

    def declare_table(
        self,
        name: str,
        width: int,
        rule: str = "assign",
        rate: float | None = None,
        *,
        scale: float = 0,
        seed: int = 0,
        dtype: DTypeLike = "float32",
        endpoint: str | None = None,
        timeout: float = 0,
        **adam: float,
    ) -> None:
        """A table, unless it exists, whose new rows are uniform in [-scale, scale)."""
        spec = _create_spec(True, rule, rate, adam)
        spec.scale, spec.seed = scale, _check_range("seed", seed, -(2**63), 2**64)
        self._call(
            "declare", endpoint, name, _describe_tensor([width], np.dtype(dtype)), spec, timeout
        )
        self._layouts.setdefault(name, ((width,), np.dtype(dtype)))

    def set_rate(
        self, name: str, rate: float, *, endpoint: str | None = None, timeout: float = 0
    ) -> None:
        """The rate of the next update, and of those after it."""
        self._call("set_rate", endpoint, name, rate, timeout)

    def _send_values(
        self,
        call: str,
        name: str,
        values: ArrayLike,
        ids: ArrayLike | None,
        offsets: Offsets,
        endpoint: str | None,
        timeout: float,
    ) -> None:
        if ids is None and is_sparse_tensor(values):
            shape, dtype = self._get_layout(name)
            if np.shape(values) != shape:
                values, ids = split_sparse_tensor(values, dtype)
        array = convert_values(
            values, self._get_layout(name)[1] if is_narrow_float(values) else None
        )
        if call == "load" and ids is None and array.ndim == 2:
            ids = np.arange(len(array)) if self._get_layout(name)[0] == array.shape[1:] else None
        if ids is None:
            self._call(call, endpoint, name, _describe_array(array, offsets), timeout)
            return
        id_array = _convert_ids(ids)
        if not array.ndim or array.shape[:-1] != id_array.shape:
            raise Error(f"ids of shape {id_array.shape} do not match rows of shape {array.shape}")
        rows = _describe_array(array.reshape(-1, array.shape[-1]), offsets)
        rows.ids = id_array.ctypes.data
        self._call(call, endpoint, name, rows, timeout)

    def load(
        self,
        name: str,
        values: ArrayLike,
        ids: ArrayLike | None = None,
        *,
        offsets: Offsets = (),
        endpoint: str | None = None,
        timeout: float = 0,
    ) -> None:
        """Replaces values, whatever the rule. Without ids, a table's rows count from 0."""
        self._send_values("load", name, values, ids, offsets, endpoint, timeout)

    def send(
        self,
        name: str,
        gradient: ArrayLike,
        ids: ArrayLike | None = None,
        *,
        offsets: Offsets = (),
        endpoint: str | None = None,
        timeout: float = 0,
    ) -> None:
        """A dense gradient, a sparse tensor, or one row for each of the ids, which may repeat."""
        self._send_values("send", name, gradient, ids, offsets, endpoint, timeout)

    def get(
        self,
        name: str,
        out: Array | None = None,
        *,
        endpoint: str | None = None,
        timeout: float = 0,
    ) -> Array:
        """A dense variable's value."""
        out, destination, owner = self._prepare_output(name, out)
        self._fetched[name] = value = _describe_array(destination)
        self._call_with_output((value, owner), "get", endpoint, name, value, timeout)
        return out

    def offsets(self, name: str) -> list[list[int]]:
        """The sequence offsets that came with the last get, once it has been waited for."""
        if self._call("poll", 0):
            raise Error("calls are outstanding; wait() first")
        value = self._fetched[name]
        return [value.offsets[level][: value.offset_counts[level]] for level in range(value.levels)]

    def prefetch(
        self,
        name: str,
        ids: ArrayLike,
        out: Array | None = None,
        *,
        endpoint: str | None = None,
        timeout: float = 0,
    ) -> Array:
        """A table's rows, in the shape of the ids with one dimension more."""
        id_array = _convert_ids(ids)
        out, destination, owner = self._prepare_output(name, out, id_array.shape)
        rows = _describe_array(destination.reshape(-1, destination.shape[-1]))
        self._call_with_output(
            (rows, owner), "prefetch", endpoint, name, _describe_array(id_array), rows, timeout
        )
        return out

    def batch_barrier(self, *, endpoint: str | None = None, timeout: float = 0) -> None:
        """Marks the end of this step's gradients."""
        self._call("batch_barrier", endpoint, timeout)

    def fetch_barrier(self, *, endpoint: str | None = None, timeout: float = 0) -> None:
        """Ends once the last step has been applied."""
        self._call("fetch_barrier", endpoint, timeout)

    def wait(self) -> None:
        """Waits for every outstanding call, and raises the first failure."""
        with self._outputs_lock:
            output_count = self._released_output_count + len(self._outputs)
        while self._call("poll", _POLL_INTERVAL_SECONDS):
            pass
        with self._outputs_lock:
            if output_count > self._released_output_count:
                _publish_results(self._outputs, output_count - self._released_output_count)
                self._released_output_count = output_count
        self._call("wait")

    def variables(self, timeout: float = 0) -> dict[str, Variable]:
        """Every variable, by name. Of several with one name, the key has @ENDPOINT added."""
        infos = ctypes.POINTER(_vars_native.Info)()
        count = self._call_blocking("variables", infos, timeout)
        variables = [_convert_info(infos[i]) for i in range(count)]
        _vars_native.free(infos)
        by_name: dict[str, Variable] = {}
        for variable in variables:
            by_name[
                f"{variable.name}@{variable.endpoint}"
                if variable.name in by_name
                else variable.name
            ] = variable
            self._layouts.setdefault(variable.name, (variable.shape, variable.dtype))
        return by_name

    def export(
        self, name: str, *, endpoint: str | None = None, timeout: float = 0
    ) -> tuple[Array, Array]:
        """A table's stored ids, ascending, and their rows."""
        table = ctypes.POINTER(_vars_native.Var)()
        self._call_blocking("export", endpoint, name, table, timeout)
        tensor, start = table.contents.tensor, table.contents.ids
        count, width = tensor.shape[:2]
        dtype = _convert_dtype(tensor.code, tensor.bits)
        memory = (ctypes.c_char * (count * (8 + width * dtype.itemsize))).from_address(start)
        weakref.finalize(memory, _vars_native.free, table).atexit = False
        rows = np.frombuffer(memory, dtype, count * width, tensor.data - start)
        return np.frombuffer(memory, np.int64, count), rows.reshape(count, width)

    def checkpoint(self, timeout: float = 0) -> int:
        """Returns the step that every shard has saved."""
        return int(self._call_blocking("checkpoint", timeout))

    def complete(self, timeout: float = 0) -> None:
        """Leaves the job, so that the others continue without this trainer."""
        self._call_blocking("complete", timeout)

    def close(self) -> None:
        """Without a prior complete(), the other trainers see this as a death."""
        self._finalizer()

    def __enter__(self) -> "Vars":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            if error_type is None and self._finalizer.alive:
                self.complete()
        finally:
            self.close()
