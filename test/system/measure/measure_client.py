"""A client of rpcstack.measure_candidate, written apart from the tuner's."""

import enum
import itertools
import struct
from typing import NamedTuple

from rpcstack.tuning._reference import Reference, prepare_task
from tvm.s_tir import meta_schedule as ms

Outcome = enum.IntEnum(
    "Outcome",
    "OK LOAD_FAILED KERNEL_ERROR CRASHED TIMED_OUT WRONG_RESULT DEVICE_ERROR MODULE_MISSING "
    "TASK_MISSING INVALID_REQUEST",
    start=0,
)
SCREEN, TIME = range(2)
CPU, CUDA = 1, 2
REPLY_HEADER = struct.Struct("<dIIIHH")


class Reply(NamedTuple):
    outcome: Outcome
    seconds: float
    sample_count: int
    is_isolated: bool
    summary: bytes
    message: str


def encode_request(
    module_id,
    task_id,
    suffix,
    mode=SCREEN,
    timeout=20,
    best=0,
    expected=0,
    sample_seconds=0,
    call_count=0,
    sample_count=0,
    device=CPU,
    fresh=False,
):
    times = timeout, best, expected, sample_seconds
    members = module_id, task_id, *times, call_count, sample_count, mode, device, False, fresh
    return struct.pack("<QQ4dIIIi??14s", *members, suffix.encode())


def decode_reply(data):
    seconds, outcome, count, summary_size, _, is_isolated = REPLY_HEADER.unpack_from(data)
    summary, message = (
        data[REPLY_HEADER.size :][:summary_size],
        data[REPLY_HEADER.size + summary_size :],
    )
    return Reply(
        Outcome(outcome),
        seconds,
        count,
        bool(is_isolated),
        summary,
        message.decode(errors="replace"),
    )


class Device:
    def __init__(self, session):
        self.session, self._module_ids = session, itertools.count(1)
        self._function = session.get_function("rpcstack.measure_candidate")

    def call(self, *byte_strings):
        return decode_reply(bytes(self._function(*map(bytearray, byte_strings))))

    def measure(self, path, data, index=0, sends_task=True, **options):
        request = encode_request(next(self._module_ids), data.task_id, path.suffix, **options)
        task = data.task if sends_task else b""
        return self.call(request, data.signatures[index], path.read_bytes(), task)


def prepare_modules(module, candidates=None, **options):
    """Returns the data of the task `module`, for its scheduled `candidates` or for itself."""
    candidates = candidates or [module]
    args_infos = [ms.arg_info.ArgInfo.from_entry_func(each, True) for each in candidates]
    return prepare_task(args_infos, Reference(module), candidates, **options)


def prepare_bare(*tensors, **options):
    return prepare_task([[ms.arg_info.TensorInfo(*tensor) for tensor in tensors]], **options)
