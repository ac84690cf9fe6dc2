"""Copies TVM's runtime for a device, from this interpreter's wheels or from downloaded ones."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from .._program import Error
from ..tuning._run import LOGGER

GLIBC_MINOR_VERSION = 28  # which TVM's wheels need
_ARCHITECTURES = ["x86_64", "aarch64"]  # of TVM's wheels
# For each distribution, where its files go. {info} is its .dist-info directory.
_FILES = {
    "apache-tvm": {
        "tvm/lib/libtvm_runtime.so": "libtvm_runtime.so",
        "tvm/lib/libtvm_runtime_extra.so": "libtvm_runtime_extra.so",
        "tvm/LICENSE": "licenses/tvm/LICENSE",
        "tvm/NOTICE": "licenses/tvm/NOTICE",
        "tvm/licenses/LICENSE.builtin_fp16.txt": "licenses/tvm/LICENSE.builtin_fp16.txt",
    },
    "apache-tvm-ffi": {
        "tvm_ffi/lib/libtvm_ffi.so": "libtvm_ffi.so",
        "tvm_ffi/include/tvm/ffi/c_api.h": "include/tvm/ffi/c_api.h",
        "tvm_ffi/include/dlpack/dlpack.h": "include/dlpack/dlpack.h",
        "{info}/licenses/LICENSE": "licenses/tvm-ffi/LICENSE",
        "{info}/licenses/NOTICE": "licenses/tvm-ffi/NOTICE",
        "tvm_ffi/3rdparty/libbacktrace/LICENSE": "licenses/libbacktrace/LICENSE",
    },
}
RUNTIME_FILES = [destination for files in _FILES.values() for destination in files.values()]


def has_runtime(triple: str) -> bool:
    return triple.split("-")[0] in _ARCHITECTURES and triple.endswith("linux-gnu")


def _download_files(name: str, version: str, architecture: str, members: list[str]) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rpcstack")
    directory = cache / f"{name}-{version}-{architecture}"
    if directory.exists():
        return directory
    LOGGER.warning("rpcstack: downloading %s %s for %s with pip, once", name, version, architecture)
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "-d", scratch]
        command += ["--platform", f"manylinux_2_{GLIBC_MINOR_VERSION}_{architecture}"]
        result = subprocess.run([*command, f"{name}=={version}"], capture_output=True, text=True)
        if result.returncode != 0:
            raise Error(f"pip cannot download {name} for {architecture}: {result.stderr.strip()}")
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wheel.extractall(Path(scratch, "files"), members)
        if not directory.exists():  # another run may have been faster
            Path(scratch, "files").rename(directory)
    return directory


def copy_runtime(architecture: str, directory: Path) -> None:
    for name, templates in _FILES.items():
        distribution = importlib.metadata.distribution(name)
        info = f"{name.replace('-', '_')}-{distribution.version}.dist-info"
        files = {source.format(info=info): path for source, path in templates.items()}
        root = Path(str(distribution.locate_file("")))
        if architecture != platform.machine():
            root = _download_files(name, distribution.version, architecture, list(files))
        for source, destination in files.items():
            (directory / destination).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(root / source, directory / destination)
