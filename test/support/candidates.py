"""Tuning candidates with specified durations and faults, built from kernels/candidate.c."""

import collections
import struct

from tvm.s_tir import meta_schedule as ms

MARKER = b"@PARAMS\0"


def create_candidates(library, directory, specs, device="cpu", size=10_000):
    """Each spec is milliseconds, or milliseconds and a behavior that candidate.c implements."""
    head, tail = library.read_bytes().split(MARKER)
    arguments = [ms.arg_info.TensorInfo("float32", [size])] * 2
    inputs = []
    for index, spec in enumerate(specs):
        milliseconds, behavior = spec if isinstance(spec, tuple) else (spec, "")
        parameters = struct.pack("ii16s", index, int(milliseconds * 1000), behavior.encode())
        path = directory / f"candidate{index}{library.suffix}"
        path.write_bytes(head + MARKER + parameters + tail[len(parameters) :])
        inputs.append(ms.runner.RunnerInput(str(path), device, arguments))
    return inputs


def get_results(futures):
    """Returns the milliseconds or the error message of each."""
    results = [future.result() for future in futures]
    return [result.error_msg or float(result.run_secs[0]) * 1e3 for result in results]


def select_errors(results):
    return [result for result in results if isinstance(result, str)]


def read_calls(path):
    """Returns the call count of each candidate, and the DEVICE values that made calls."""
    lines = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
    return collections.Counter(int(index) for index, _ in lines), {device for _, device in lines}
