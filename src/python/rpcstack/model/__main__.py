"""The Python side of `rpcstack tune`. Its arguments are the model, and NAME=VALUE for each flag."""

import contextlib
import os
import re
import signal
import sys
import time
from pathlib import Path
from typing import Any

from .._program import Error
from . import escape_text

_EXIT_FAILURE, _EXIT_USAGE = 1, 2


def _parse_shapes(texts: list[str]) -> dict[str, list[int]]:
    shapes = {}
    for text in texts:
        match = re.fullmatch(r"(.+)=([1-9][0-9]{0,9}(?:[x,][1-9][0-9]{0,9})*)?", text)
        if not match:
            raise Error(f"--shape: {text!r} is not a name and extents above 0, as in input=1x128")
        shapes[match[1]] = list(map(int, re.findall("[0-9]+", match[2] or "")))
    return shapes


def _connect_to_dask(address: str, cleanup: contextlib.ExitStack) -> Any:
    try:
        from distributed import Client
    except ModuleNotFoundError as error:
        raise Error("--build-scheduler needs Dask: pip install distributed") from error
    try:
        return cleanup.enter_context(Client(address)).get_executor()
    except (OSError, ValueError) as error:
        raise Error(f"--build-scheduler: cannot connect to {address}: {error}") from error


def _run_command(model_path: str, flags: dict[str, list[str]], start_time: float) -> int:
    from ._options import Options, load_model

    def pop_flag(name: str) -> Any:
        return flags.pop(name, [None])[-1]

    try:  # before the import of TVM, which takes seconds
        model = load_model(model_path, _parse_shapes(flags.pop("shape", [])), pop_flag("inputs"))
    except Error as error:
        return _report_error(error, _EXIT_USAGE)
    from ._pipeline import create_artifact
    from ._report import format_summary

    with contextlib.ExitStack() as cleanup:
        address, thread_count = pop_flag("build_scheduler"), pop_flag("threads")
        options = Options(
            Path(pop_flag("output")),
            start_time,
            float(pop_flag("time")),
            thread_count and int(thread_count),
            pop_flag("target"),
            address and _connect_to_dask(address, cleanup),
            {},
        )
        if tracker := pop_flag("tracker"):
            host, _, port = tracker.rpartition(":")
            options.flags |= {"tracker_host": host.strip("[]"), "tracker_port": port}
        options.flags |= {name: x[0] if len(x) == 1 else x for name, x in flags.items()}
        report = create_artifact(model, options)
    print(format_summary(report, options.output_directory))
    return 0


def _report_error(error: object, status: int) -> int:
    lines = str(error).splitlines()
    print("rpcstack:", "\n".join(map(escape_text, lines)), file=sys.stderr)
    return status


def main() -> int:
    start_time = time.monotonic() - time.process_time()
    flags: dict[str, list[str]] = {"time": ["180"]}
    for name, _, value in (each.partition("=") for each in sys.argv[2:]):
        flags.setdefault(name.replace("-", "_"), []).append(value)
    try:
        return _run_command(sys.argv[1], flags, start_time)
    except ModuleNotFoundError as error:
        message = f"tune needs the module {error.name}: pip install 'rpcstack[tuning]'"
        return _report_error(message, _EXIT_FAILURE)
    except (Error, ImportError, OSError) as error:
        return _report_error(error, _EXIT_FAILURE)
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGINT)
        raise


if __name__ == "__main__":
    sys.exit(main())
