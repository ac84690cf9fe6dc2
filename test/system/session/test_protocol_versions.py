"""Protocol 0.9.0, with requests in the form that TVM's main branch sends."""

import sys

import psutil
import pytest
import wire
from harness import ROOT, is_alive, read_pid, wait_until
from wire import CPU, RemoteError, Session, Tensor

VERSION = b"0.9.0"
# Has the interface of TVM's minrpc executable, relays to a real server, and never exits by itself.
RELAY_PROGRAM = """#!{python}
import os, select, signal, sys
sys.path.append({support_directory!r})
import wire
with open({pid_path!r}, "w") as pid_file:
    print(os.getpid(), file=pid_file)
session = wire.Session("127.0.0.1", {port}, "second", initialise=False)
session.socket.settimeout(None)
server = session.socket.fileno()
targets = {{int(sys.argv[1]): server, server: int(sys.argv[2])}}
while data := os.read(source := select.select(targets, [], [])[0][0], 65536):
    os.write(targets[source], data)
signal.pause()
"""


def open_session(stack, *constructor):
    session = Session.lease(stack, initialise=False)
    session.initialise(*constructor, version=VERSION)
    return session


def check_attributes(session):
    assert session.request(wire.GET_ATTR, CPU, "exist") is True
    assert session.request(wire.GET_ATTR, wire.Device((7, 0)), "exist") is False
    total_memory = session.request(wire.GET_ATTR, CPU, "total_global_memory")
    assert total_memory == psutil.virtual_memory().total
    assert session.request(wire.GET_ATTR, CPU, "unknown") is None
    with pytest.raises(RemoteError, match="argument 1 of GetAttr must be a string"):
        session.request(wire.GET_ATTR, CPU, 0)


def test_attributes_are_queried_by_name(any_stack):
    check_attributes(open_session(any_stack))


def test_hop_forwards_client_version(stack, start):
    second_server = start("server", "--key=second")
    check_attributes(open_session(stack, "rpc.Connect", "127.0.0.1", second_server.port, "second"))


@pytest.mark.parametrize("is_uploaded", [True, False], ids=["contents", "path"])
def test_popen_session_runs_program_until_session_ends(start, via, tmp_path, is_uploaded):
    (program := tmp_path / "relay").touch(0o700)
    program.write_text(
        RELAY_PROGRAM.format(
            python=sys.executable,
            support_directory=str(ROOT / "test/support"),
            pid_path=str(tmp_path / "pid"),
            port=start("server", "--key=second").port,
        )
    )
    stack = start("up", *(via if is_uploaded else []))
    argument = program.read_bytes() if is_uploaded else str(program)
    check_attributes(session := open_session(stack, "rpc.PopenSession", argument))
    process = read_pid(tmp_path / "pid")
    session.close()
    wait_until(lambda: not is_alive(process))


def test_popen_session_bad_program_error_names_cause(stack):
    for argument, expected in [
        (b"not a program", "Exec format error"),
        ("absent", "cannot run .*absent: No such file"),
        (1, "argument 0 of rpc.PopenSession"),
        (b"#!/bin/sh\n", "next server"),
    ]:
        with pytest.raises(RemoteError, match=expected):
            open_session(stack, "rpc.PopenSession", argument)


def test_board_serves_version(start, via):
    check_attributes(open_session(start("up", *via)))


def test_proxy_relays_version(start):
    proxy = start("proxy", "--web-port=0")
    start("server", "--through-proxy", "--key=key", "--port", proxy.port)
    session = Session("127.0.0.1", proxy.port, "key", initialise=False)
    session.initialise(version=VERSION)
    check_attributes(session)


def test_view_offset_is_relative_to_allocation(stack):
    session = open_session(stack)
    handle = session.allocate([16])
    session.write(Tensor(handle, [16]), bytes(16))
    session.write(view := Tensor(handle, [4], offset=10), b"abcd")
    session.call("runtime.CacheFlushCPUArguments", view, view)
    assert session.read(Tensor(handle, [16]), 16) == bytes(10) + b"abcd" + bytes(2)


def test_uint1_is_packed_without_prior_transfer(stack):
    session = open_session(stack)
    handle = session.allocate([32])
    session.write(Tensor(handle, [32]), bytes(32))
    session.call("tvm.contrib.random.random_fill", Tensor(handle, [16], (1, 1, 1)))
    assert len(session.read(Tensor(handle, [32]), 32).rstrip(b"\0")) == 2


@pytest.mark.parametrize("version", [b"0.10.0", b"0.9.0\0", b""])
def test_unknown_version_error_names_supported_ones(stack, version):
    with pytest.raises(RemoteError, match=r"rpcstack speaks 0\.8\.0 to 0\.9\.0"):
        Session.lease(stack, initialise=False).initialise(version=version)
