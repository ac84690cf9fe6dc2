"""Admission of this host's users."""

import contextlib
import grp
import os
import pwd
import socket
import struct

import pytest
import wire
from harness import run_rpcstack, suspend_process

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
NOBODY = pwd.getpwnam("nobody")


@contextlib.contextmanager
def as_nobody():
    """A socket belongs to the user who created it."""
    os.seteuid(NOBODY.pw_uid)
    try:
        yield
    finally:
        os.seteuid(0)


def is_admitted(port, host="127.0.0.1"):
    with as_nobody(), contextlib.suppress(EOFError, ConnectionError):
        return wire.TrackerPeer(port, host).send_request([1]) == 0
    return False


def test_other_user_is_refused_by_tracker_and_server(stack):
    assert not is_admitted(stack.port)
    _, port, key = wire.TrackerPeer(stack.port).request_grant()
    with as_nobody(), pytest.raises((EOFError, ConnectionError)):
        wire.HandshakeClient(port, f"client:{key}").read_handshake_reply()
    assert stack.log.count("of local user nobody; --allow user:nobody would admit it") == 2
    assert wire.Session("127.0.0.1", port, key).call("rpc.test.addone", 1) == 2


@pytest.mark.parametrize("close_mode", ["close", "reset", "half-close"])
def test_peer_that_closes_before_accept_is_refused(start, close_mode):
    server = start("server")
    with suspend_process(server.get_child("server.0")["pid"]), as_nobody():
        client = wire.HandshakeClient(server.port, "client:")
        if close_mode == "reset":
            client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.socket.shutdown(socket.SHUT_WR) if close_mode == "half-close" else client.close()
    server.wait_for_log("refused")
    assert close_mode != "close" or "cannot be established" in server.log
    assert server.get_status()["sessions"] == {}


@pytest.mark.parametrize(
    ("flags", "admitted"),
    [
        (["--allow", "user:nobody"], True),
        (["--allow", f"private, user:{NOBODY.pw_uid}"], True),
        (["--allow", f"group:{grp.getgrgid(NOBODY.pw_gid).gr_name}"], True),
        (["--allow", "127.0.0.0/9", "--allow", "::1"], True),
        (["--allow", "127.128.0.0/9,private,user:daemon,group:daemon"], False),
        (["--allow="], False),
    ],
)
def test_allow_list_controls_admission(start, flags, admitted):
    tracker = start("tracker", *flags)
    assert is_admitted(tracker.port) == admitted
    assert wire.TrackerPeer(tracker.port).send_request([1]) == 0


def test_other_user_is_refused_on_ipv6_loopback(start):
    stack = start("up", "--host", "::1")
    assert not is_admitted(stack.port, "::1")
    assert stack.open_session().get_function("rpc.test.addone")(1) == 2


def test_runtime_directory_of_other_user_is_refused(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_RUNTIME_DIR")
    foreign_directory = tmp_path / "work/rpcstack-0"
    foreign_directory.mkdir()
    os.chown(foreign_directory, NOBODY.pw_uid, -1)
    for command in ["up", "status"]:
        assert "is owned or writable by another user" in run_rpcstack(command).stderr
