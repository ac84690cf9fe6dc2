"""The settings of one run, and the reading of its model. TVM is not imported here."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .._program import Error
from ._inputs import Array, load_arrays
from ._onnx import OnnxModel, read_model

_MAX_THREAD_COUNT = 1024


@dataclasses.dataclass
class Options:
    output_directory: Path
    start_time: float  # of time.monotonic()
    time_seconds: float
    thread_count: int | None
    target: Any
    executor: Any
    flags: dict[str, Any]  # that select the device

    def __post_init__(self) -> None:
        if not self.time_seconds > 0:
            raise Error(f"the time is {self.time_seconds} s, expected a number above 0")
        if self.thread_count not in (None, *range(1, _MAX_THREAD_COUNT + 1)):
            raise Error(f"threads is {self.thread_count!r}, expected 1 to {_MAX_THREAD_COUNT}")


def load_model(
    model: Any,
    shapes: Mapping[str, Sequence[int]],
    inputs: str | os.PathLike[str] | Mapping[str, Any] | None,
) -> OnnxModel | tuple[Any, dict[str, Array] | None]:
    """Returns an ONNX model that is valid and has static shapes, or a module with its inputs."""
    arrays = None if inputs is None else load_arrays(inputs)
    if isinstance(model, str | os.PathLike):
        return read_model(Path(model), shapes, arrays)
    if shapes:
        raise Error("shape applies only to an ONNX file; use BindSymbolicVars for a Relax module")
    return model, arrays
