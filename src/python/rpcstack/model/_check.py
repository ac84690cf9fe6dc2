"""Runs a model on the device, and compares its outputs with the reference."""

import contextlib
import functools
import json
import math
import subprocess
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi

from .._program import Error, find_program
from .._session import connect
from .._tracker_selection import TrackerSelection
from ..tuning._tvm import tvm
from ._inputs import Array
from ._kernels import Call, Kernel
from ._layout import invert_permutation
from ._source import Source

_EXIT_NOT_EXECUTABLE = 126, 127


class ExampleStartError(Error):
    """The device lacks a library that TVM's runtime needs, such as glibc."""


class Outcome(NamedTuple):
    relative_errors: dict[str, float]  # by output
    latency_seconds: float | None


def get_relative_error(actual: Array, expected: Array) -> float:
    """Returns the largest difference, relative to the largest finite magnitude of `expected`."""
    if actual.size != expected.size:
        return math.inf
    actual, expected = (np.ravel(each).astype("float64") for each in (actual, expected))
    is_finite = np.isfinite(expected)
    if not np.array_equal(actual[~is_finite], expected[~is_finite], equal_nan=True):
        return math.inf
    difference = float(np.max(abs(actual[is_finite] - expected[is_finite]), initial=0))
    error = difference / (float(np.max(abs(expected[is_finite]), initial=0)) or 1)
    return math.inf if math.isnan(error) else error


def list_node_names(source: Source, calls: Iterable[Call]) -> list[str]:
    names = (source.node_names.get(name) for call in calls for name in call.source_names)
    return list(dict.fromkeys(filter(None, names)))


class Checker:
    def __init__(self, source: Source, tracker: TrackerSelection, scratch_directory: Path) -> None:
        self._source, self._tracker, self._scratch_directory = source, tracker, scratch_directory

    def _compare_outputs(self, outputs: Iterable[Array]) -> dict[str, float]:
        pairs = zip(self._source.expected_outputs.items(), outputs, strict=True)
        return {name: get_relative_error(actual, expected) for (name, expected), actual in pairs}

    def run_example(self, directory: Path) -> Outcome:
        """Runs the files that the user gets, which are in a child of the scratch directory."""
        source, (host, port, key, _) = self._source, self._tracker
        input_names = [f"input{index}" for index in range(len(source.inputs))]
        output_names = [f"output{index}" for index in range(len(source.expected_outputs))]
        for name, array in zip(input_names, source.inputs.values(), strict=True):
            array.tofile(self._scratch_directory / name)
        command = [find_program(), "exec", f"--tracker=[{host}]:{port}", f"--key={key}"]
        command += [f"--send={each}" for each in [directory.name, *input_names]]
        command += [f"--fetch={each}" for each in output_names]
        result = subprocess.run(
            [*command, "--", f"{directory.name}/run_model", *input_names, *output_names],
            cwd=self._scratch_directory,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C ends only the tuning
        )
        if result.returncode in _EXIT_NOT_EXECUTABLE:
            raise ExampleStartError(result.stderr.strip().splitlines()[0])
        if result.returncode != 0:
            raise Error(f"the model failed on the device: {result.stderr.strip()}")
        printed = json.loads(result.stdout)
        triples = zip(
            output_names, source.expected_outputs.values(), printed["outputs"], strict=True
        )
        outputs = [
            np.fromfile(self._scratch_directory / name, expected.dtype)
            if list(expected.shape) == description["shape"]
            else np.empty(expected.size + 1)
            for name, expected, description in triples
        ]
        return Outcome(self._compare_outputs(outputs), printed["latency_seconds"])

    def run_kernels(
        self,
        executable: Any,
        archives: Mapping[Kernel, bytes],
        on_result: Callable[[Kernel, Array], None] = lambda *_: None,
    ) -> Outcome:
        """Runs the virtual machine here, and each kernel on the device, which needs no runtime."""
        functions: dict[Kernel, Any] = {}

        def call_kernel(kernel: Kernel, *arguments: Any) -> None:
            if kernel not in functions:
                path = self._scratch_directory / f"{kernel.name}.tar"
                path.write_bytes(archives[kernel])
                functions[kernel] = session.load_module(path)[kernel.name]
            remote = [session.create_tensor(x) if hasattr(x, "shape") else x for x in arguments]
            functions[kernel](*remote)
            for index in kernel.list_output_indices():
                arguments[index].copyfrom(result := remote[index].numpy())
            on_result(kernel, result)

        with connect(*self._tracker[:3]) as session, contextlib.ExitStack() as cleanup:
            for kernel in archives:
                tvm_ffi.register_global_func(kernel.name, functools.partial(call_kernel, kernel))
                cleanup.callback(tvm_ffi.remove_global_func, kernel.name)
            machine = tvm.relax.VirtualMachine(executable, tvm.cpu())
            result = machine["main"](*map(tvm.runtime.tensor, self._source.inputs.values()))
        outputs = [each.numpy() for each in ([result] if hasattr(result, "numpy") else result)]
        return Outcome(self._compare_outputs(outputs), None)

    def describe_first_difference(
        self, executable: Any, archives: Mapping[Kernel, bytes], tolerance: float
    ) -> str:
        names = [name for each in archives for call in each.calls for name, _ in call.results]
        expected = self._source.compute_variables(names)
        pending_calls = {kernel: iter(kernel.calls) for kernel in archives}
        errors: list[tuple[float, Kernel, Call]] = []

        def compare_result(kernel: Kernel, actual: Array) -> None:
            call = next(pending_calls[kernel], None)
            for name, view in call.results if call else []:
                if call and name in expected:
                    stored = expected[name].transpose(invert_permutation(view.axes))
                    errors.append((get_relative_error(actual, stored), kernel, call))

        self.run_kernels(executable, archives, compare_result)
        for error, kernel, call in errors:
            if error > tolerance:
                return (
                    f"the first kernel that differs is {kernel.name}, by {error:.2g}, "
                    f"for the nodes {list_node_names(self._source, [call])}"
                )
        return "no kernel's result could be matched to a different one in the reference"
