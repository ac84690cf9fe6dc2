"""Fixtures that start a tracker and a server when a test first requests one."""

import importlib
import os
import subprocess
import uuid
from collections.abc import Iterator
from typing import Any

import pytest

from ._program import find_program
from ._stack import Server, Tracker


@pytest.fixture(scope="session")
def _tvm_tracker() -> Iterator[tuple[str, int]]:
    host, port = os.environ.get("TVM_TRACKER_HOST"), os.environ.get("TVM_TRACKER_PORT")
    if not host and not port:
        with Tracker(port=0, silent=True) as tracker:
            yield tracker.host, tracker.port
        return
    # `run` validates these variables, and reports what is wrong with them.
    command = [find_program(), "run", "--silent", "true"]
    result = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False)
    if result.returncode != 0 or not host or not port:
        pytest.fail(result.stderr.strip(), pytrace=False)
    yield host, int(port)


@pytest.fixture(scope="session")
def tvm_tracker_host(_tvm_tracker: tuple[str, int]) -> str:
    """The host of the tracker that TVM_TRACKER_HOST names, or of a new one."""
    return _tvm_tracker[0]


@pytest.fixture(scope="session")
def tvm_tracker_port(_tvm_tracker: tuple[str, int]) -> int:
    """The port of the tracker that TVM_TRACKER_PORT names, or of a new one."""
    return _tvm_tracker[1]


@pytest.fixture(scope="session")
def rpc_server(tvm_tracker_host: str, tvm_tracker_port: int) -> Iterator[Server]:
    """A server that is registered under a key of its own, `rpc_server.key`."""
    address, key = (tvm_tracker_host, tvm_tracker_port), f"pytest-{uuid.uuid4().hex[:12]}"
    with Server(port=0, tracker_addr=address, key=key) as server:
        yield server


@pytest.fixture(scope="session")
def rpc_server_port(rpc_server: Server) -> int:
    """The port of rpc_server."""
    return rpc_server.port


@pytest.fixture
def rpc_session(tvm_tracker_host: str, tvm_tracker_port: int, rpc_server: Server) -> Iterator[Any]:
    """A tvm.rpc.RPCSession on rpc_server, for one test."""
    rpc = importlib.import_module("tvm.rpc")
    session = rpc.connect_tracker(tvm_tracker_host, tvm_tracker_port).request(rpc_server.key)
    yield session
    # A failed test's traceback keeps the session alive, and the next test would wait for ever.
    session.get_function("CloseRPCConnection")()
