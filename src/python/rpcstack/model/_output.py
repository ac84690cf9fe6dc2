"""An output directory, whose files are replaced only by a complete set of new ones."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from .._program import Error
from ._linker import EXAMPLE_FILES
from ._runtime import RUNTIME_FILES

_FILES = [*RUNTIME_FILES, *EXAMPLE_FILES, "model.tar", "model.so", "latency.png", "report.json"]


@contextlib.contextmanager
def create_staging_directory(directory: Path) -> Iterator[Path]:
    """Yields an empty directory, whose parent is for scratch files. Both are removed afterwards."""
    scratch_directory = directory.absolute() / ".rpcstack-staging"
    with contextlib.ExitStack() as cleanup:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            cleanup.callback(os.close, fd := os.open(directory, os.O_RDONLY))
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(scratch_directory, ignore_errors=True)  # of a run that was killed
            (scratch_directory / "model").mkdir(parents=True)
        except BlockingIOError as error:
            raise Error(f"another run is writing to {directory}") from error
        except OSError as error:
            raise Error(f"cannot write to {directory}: {error.strerror}") from error
        cleanup.callback(shutil.rmtree, scratch_directory, ignore_errors=True)
        yield scratch_directory / "model"


def publish_files(staging_directory: Path, directory: Path) -> None:
    """Also removes the files of an earlier output that have no replacement."""
    staged = [name for name in _FILES if (staging_directory / name).exists()]
    for name in staged:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        with open(staging_directory / name, "rb") as file:
            os.fsync(file.fileno())
    has_earlier_output = (directory / "report.json").exists()
    for name in _FILES:
        if name in staged:
            (staging_directory / name).replace(directory / name)
        elif has_earlier_output:
            (directory / name).unlink(missing_ok=True)
