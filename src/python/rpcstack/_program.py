"""Finds the program, and runs one of its starting commands."""

import importlib.util
import os
import shlex
import subprocess
import sys
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

_Self = TypeVar("_Self", bound="Process")


class Error(RuntimeError):
    """An operation failed; the message is rpcstack's."""


def find_native_file(name: str) -> str | None:
    """A file that the wheel carries, or that `make` built in this checkout."""
    package = Path(__file__).resolve().parent
    search_paths = [package / "native" / name]
    if package.parent.name == "python":
        search_paths.append(package.parents[2] / "build" / name)
    return next((str(path) for path in search_paths if path.is_file()), None)


def find_program() -> str:
    return os.environ.get("RPCSTACK_PROGRAM") or find_native_file("rpcstack") or "rpcstack"


def build_environment() -> dict[str, str]:
    """os.environ, with this interpreter and its TVM, which is not imported."""
    specs = filter(None, map(importlib.util.find_spec, ["tvm", "tvm_tirx", "tvm_ffi"]))
    packages = [path for spec in specs for path in spec.submodule_search_locations or []]
    search_paths = [
        os.path.join(package, subdirectory)
        for package in packages
        for subdirectory in ["lib", ".", "../../build/lib", "../../build"]
    ]
    user_path = os.environ.get("TVM_LIBRARY_PATH")
    library_path = ":".join(filter(None, [user_path, *search_paths]))
    return os.environ | {"TVM_LIBRARY_PATH": library_path, "RPCSTACK_PYTHON": sys.executable}


def _quote_value(value: object) -> str:
    """Always quotes, since --env refuses an unquoted value that ends in a comma."""
    text = os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)
    return "'" + text.replace("'", "'\"'\"'") + "'"


def _format_values(name: str, value: object) -> list[str]:
    """Converts a keyword's value to one text for each repetition of its flag."""
    if value is None:
        return []
    if isinstance(value, str | bytes | os.PathLike):
        return [os.fsdecode(value)]
    if isinstance(value, Mapping):
        return [f"{key}={_quote_value(item)}" for key, item in value.items() if item is not None]
    if name in ("tracker", "custom_addr") and isinstance(value, tuple | list):
        return ["[{}]:{}".format(*value)]
    if name in ("via", "recover_command") and isinstance(value, tuple | list):
        return [shlex.join(text for item in value for text in _format_values(name, item))]
    if isinstance(value, Iterable):
        return [text for item in value for text in _format_values(name, item)] or [""]
    return [str(value)]


def _stop_process(process: "subprocess.Popen[str]", owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked copy must not stop its parent's stack
        process.terminate()
        process.wait()


class Process:
    """Runs until terminate(), the end of a with block, its collection, or this process's end."""

    def __init__(self, command: str, **flags: object) -> None:
        arguments = [
            f"--{name.replace('_', '-')}={text}"
            for name, value in flags.items()
            for text in _format_values(name, value)
        ]
        try:
            # A new session shields the stack from Ctrl-C and a notebook's interrupts.
            process = subprocess.Popen(
                [find_program(), command, f"--parent={os.getpid()}", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                encoding="utf-8",
                env=build_environment(),
                start_new_session=True,
            )
        except OSError as error:
            raise Error(f"cannot run {find_program()}: {error.strerror}") from error
        self.pid = process.pid
        self._finalizer = weakref.finalize(self, _stop_process, process, os.getpid())
        assert process.stdout
        try:
            with process.stdout as output:
                # The lines arrive in one write. EOF may never come if another thread has forked.
                lines = os.read(output.fileno(), 65536).decode().splitlines()
            self._variables = dict(line.split("=", 1) for line in lines)
            if "RPCSTACK_ERROR" in self._variables or not lines:
                raise Error(
                    self._variables.get(
                        "RPCSTACK_ERROR", "rpcstack exited before the stack was ready"
                    )
                )
        except BaseException:
            self.terminate()
            raise

    def terminate(self) -> None:
        """Returns once every process of the stack has exited. Idempotent."""
        self._finalizer()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate()
