"""Sessions of rpcstack.connect(), and kernels from real compilers."""

import contextlib
import os
import pathlib
import subprocess
import sys

import pytest
import rpcstack
import tvm_ffi.cpp
from harness import ROOT, get_upstream_options
from tvm import rpc

HERE = pathlib.Path(__file__).parent


@pytest.fixture
def connect():
    """Opens a session on a stack's tracker."""
    with contextlib.ExitStack() as sessions:
        yield lambda stack, **options: sessions.enter_context(
            rpcstack.connect(stack.host, stack.port, "key", **options)
        )


@pytest.fixture
def session(stack, connect):
    return connect(stack)


@pytest.fixture(scope="session")
def upstream_server():
    server = rpc.Server(**get_upstream_options())
    yield server
    server.terminate()


@pytest.fixture
def open_session(start, connect, request):
    """Opens a session on TVM's server for "upstream", or else on a stack with that runtime."""
    with contextlib.ExitStack() as sessions:

        def open_session(runtime):
            if runtime != "upstream":
                return connect(start("up", "--runtime", runtime))
            port = request.getfixturevalue("upstream_server").port
            return sessions.enter_context(rpcstack.connect(server=("127.0.0.1", port)))

        yield open_session


@pytest.fixture(scope="session")
def scale_library(built):
    (directory := built / "scale").mkdir()
    subprocess.run(
        [sys.executable, HERE / "export_scale.py", directory],
        env=os.environ | {"PYTHONPATH": str(ROOT / "build/tirx")},
        check=True,
    )
    return directory / "scale.so"


@pytest.fixture(scope="session")
def cpp_library(built):
    return tvm_ffi.cpp.build(
        "ffi_kernels",
        sources=[str(HERE / "ffi_kernels.cc")],
        extra_cflags=["-O0"],
        build_directory=str(built / "cpp"),
    )
