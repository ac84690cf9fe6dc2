"""Turns a task and its candidates into the bytes that a device needs to call and check them."""

import dataclasses
import logging
import threading
import traceback
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._program import Error
from ._reference_arithmetic import Array, UnsupportedModuleError
from ._reference_bare import create_bare_entries, estimate_summary_tolerance
from ._reference_data import create_data_sets
from ._reference_format import SET_COUNT_MAX, Entry, TensorType, encode_signature, encode_task
from ._reference_interpreter import get_parameter_buffers, get_shape
from ._tvm import get_layout_index_maps, ms, tvm

_ALLOC_REPEAT_MAX = SET_COUNT_MAX // 2
_logger = logging.getLogger("rpcstack.tuning")


class TaskData(NamedTuple):
    task_id: int
    task: bytes
    has_reference: bool  # otherwise replies have summaries, unless outputs are not checked
    signatures: list[bytes]


class _Options(NamedTuple):
    f_alloc_argument: Callable[..., Any] | None
    alloc_repeat: int
    check_outputs: bool


class AllocationError(Error):
    """`f_alloc_argument` raised an exception, or returned other tensors than the task has."""


def _call_in_either_signature(allocate: Any, args_info: list[Any], alloc_repeat: int) -> Any:
    """A registered function has no signature to inspect."""
    try:
        return allocate(tvm.cpu(), args_info, alloc_repeat)
    except TypeError:  # RPCRunner's signature
        session = tvm.rpc.LocalSession()
        return allocate(session, session.cpu(), args_info, alloc_repeat)


def _call_allocator(options: _Options, tensors: list[TensorType]) -> list[list[Array]]:
    """Calls `f_alloc_argument` for this machine's CPU. Devices get copies of the results."""
    allocate = options.f_alloc_argument
    if allocate is None:
        return []
    args_info = [ms.arg_info.TensorInfo(*tensor).as_json() for tensor in tensors]
    try:
        sets = [
            [np.asarray(each.numpy() if hasattr(each, "numpy") else each) for each in one]
            for one in _call_in_either_signature(allocate, args_info, options.alloc_repeat)
        ]
    except Exception as error:
        raise AllocationError(f"f_alloc_argument failed:\n{traceback.format_exc()}") from error
    if not 1 <= len(sets) <= _ALLOC_REPEAT_MAX:
        raise AllocationError(
            f"f_alloc_argument returned {len(sets)} argument lists, expected {options.alloc_repeat}"
        )
    for arrays in sets:
        actual = [TensorType(str(array.dtype), array.shape) for array in arrays]
        if actual != tensors:
            raise AllocationError(
                f"f_alloc_argument returned {_format_types(actual)}, "
                f"expected {_format_types(tensors)}"
            )
    return sets


def _format_types(tensors: list[TensorType]) -> str:
    return "(" + ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors) + ")"


def _create_task_data(
    sets: list[list[Entry]], timed_set_count: int, tolerance: float, has_reference: bool
) -> TaskData:
    task = encode_task(sets, timed_set_count, tolerance)
    task_id = zlib.crc32(task) << 32 | zlib.adler32(task)
    return TaskData(task_id, task, has_reference, [])


def _create_bare_task(
    tensors: list[TensorType],
    constant_indices: set[int],
    user_sets: list[list[Array]],
    options: _Options,
) -> TaskData:
    count = len(user_sets) or options.alloc_repeat
    sets = [create_bare_entries(tensors, constant_indices, seed) for seed in range(count)]
    for entries, arrays in zip(sets, user_sets, strict=False):
        for index, array in enumerate(arrays):
            if index not in constant_indices and not tensors[index].is_raw():
                entries[index].literal = array.tobytes()
    is_checked = options.check_outputs and bool(tensors)
    return _create_task_data(
        sets, count, estimate_summary_tolerance(tensors) if is_checked else 0, False
    )


class Reference:
    """A task's test data and expected outputs, computed from its module on first use."""

    def __init__(self, module: Any) -> None:
        self._module, self._lock = module, threading.Lock()
        self._cache: dict[_Options, tuple[TaskData, list[TensorType]]] = {}

    def get_task_data(
        self, options: _Options, stored: list[TensorType]
    ) -> tuple[TaskData, list[TensorType]]:
        """Also returns the logical argument types, of which `stored` is one candidate's layout."""
        with self._lock:
            if options not in self._cache:
                self._cache[options] = self._compute(options, stored)
            return self._cache[options]

    def _compute(
        self, options: _Options, tensors: list[TensorType]
    ) -> tuple[TaskData, list[TensorType]]:
        functions = {name.name_hint: function for name, function in self._module.functions.items()}
        function, user_sets = functions.get("main", next(iter(functions.values()))), None
        try:
            tensors = [
                TensorType(str(b.dtype), get_shape(b)) for b in get_parameter_buffers(function)
            ]
            user_sets = _call_allocator(options, tensors)
            sets = create_data_sets(function, tensors, user_sets)
        except UnsupportedModuleError as error:
            if options.check_outputs:
                _logger.warning(
                    "rpcstack: task %s has no reference, "
                    "so its candidates are only compared with each other: %s",
                    _format_types(tensors),
                    error,
                )
            user_sets = _call_allocator(options, tensors) if user_sets is None else user_sets
            return _create_bare_task(tensors, set(), user_sets, options), tensors
        timed_set_count = len(user_sets) or options.alloc_repeat
        if not user_sets:  # further allocations of the same data
            sets[1:1] = [sets[0]] * (timed_set_count - 1)
        if not options.check_outputs:
            sets = [
                [dataclasses.replace(e, expected=None) for e in each]
                for each in sets[:timed_set_count]
            ]
        return _create_task_data(sets, timed_set_count, 0, options.check_outputs), tensors


def prepare_task(
    args_infos: Sequence[Sequence[Any]],
    reference: Reference | None = None,
    candidate_modules: Sequence[Any] | None = None,
    f_alloc_argument: Callable[..., Any] | None = None,
    alloc_repeat: int = 1,
    check_outputs: bool = True,
) -> TaskData:
    """`args_infos` and `candidate_modules` have an item for each candidate of one task."""
    if not 1 <= alloc_repeat <= _ALLOC_REPEAT_MAX:
        raise Error(f"alloc_repeat is {alloc_repeat}, expected 1 to {_ALLOC_REPEAT_MAX}")
    options = _Options(f_alloc_argument, alloc_repeat, check_outputs)
    candidates = [
        [TensorType(str(info.dtype), tuple(info.shape)) for info in args_info]
        for args_info in args_infos
    ]
    if reference:
        data, logical = reference.get_task_data(options, candidates[0])
    else:
        logical = candidates[0]
        varying = {
            i for i, types in enumerate(zip(*candidates, strict=False)) if len(set(types)) > 1
        }
        data = _create_bare_task(logical, varying, _call_allocator(options, logical), options)
    index_maps = [get_layout_index_maps(module) for module in candidate_modules or []]
    return data._replace(
        signatures=[
            encode_signature(stored, logical, index_maps[number] if index_maps else {})
            for number, stored in enumerate(candidates)
        ]
    )
