"""tune_model(), whose implementation is imported on its first call."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


def tune_model(
    model: Any,
    output: str | os.PathLike[str],
    *,
    time_seconds: float = 180,
    threads: int | None = None,
    shape: Mapping[str, Sequence[int]] | None = None,
    inputs: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    target: Any = None,
    executor: Any = None,
    **flags: Any,
) -> dict[str, Any]:
    """Does what `rpcstack tune` does, and returns the report. See rpcstack-models(7).

    `model` is the path of an ONNX file, or a Relax module. `flags` select the device, as those of
    rpcstack.connect() do.
    """
    start_time = time.monotonic()
    from ..model._options import Options, load_model
    from ..model._pipeline import create_artifact

    options = Options(Path(output), start_time, time_seconds, threads, target, executor, flags)
    return create_artifact(load_model(model, shape or {}, inputs), options)
