"""When a client disconnects, its queue position, device and files are released."""

import contextlib
import os
import threading

import psutil
import pytest
import wire
from harness import read_pid, wait_until
from wire import Session


@pytest.mark.parametrize("reason", ["busy", "drained"])
def test_closed_clients_leave_server_queue(start, reason):
    server = start("server", "--key", "board")
    process = psutil.Process(server.get_child("server.0")["pid"])
    holder = Session(server.host, server.port, "board") if reason == "busy" else None
    assert holder or server.run_control("drain").returncode == 0
    initial_count = process.num_fds()  # one of these may be about to close
    for _ in range(6):
        clients = [wire.HandshakeClient(server.port, "client:board") for _ in range(100)]
        wait_until(lambda: process.num_fds() >= initial_count + 99)
        clients.clear()
        wait_until(lambda: process.num_fds() <= initial_count + 1)
    next_client = wire.HandshakeClient(server.port, "client:board")
    holder.close() if holder else server.run_control("resume")
    assert next_client.read_handshake_reply() == "server:board"


@pytest.mark.parametrize(
    "command",
    [
        'mv "$PWD" "$PWD/../renamed"',
        'mv "$PWD" "$PWD.old" && ln -s "$PROTECTED" "$PWD"',
        'mv "$PWD" "$PWD.old" && mkdir -p "$PWD/new"',
        'ln -s "$PROTECTED" link && mkfifo pipe && mkdir -p a/b && chmod 0 a/b a .',
        'mkdir inner && mount --bind "$PROTECTED" inner',
        "mkdir inner && touch inner/file && { chattr +i inner/file inner . || true; }",
    ],
)
def test_work_directory_modified_by_kernel_is_removed(start, faults, tmp_path, work, command):
    (protected := tmp_path / "protected").mkdir()
    (protected / "file").write_text("kept")
    prefix = ["unshare", "-rm"] if "mount" in command else []
    stack = start("up", "--allow=127.0.0.1", "--env", f"PROTECTED={protected}", prefix=prefix)
    session = Session.lease(stack)
    assert session.call(session.function(session.load(faults), "shell"), command) == 0
    session.close()
    stack.wait_free()
    assert not list(work.iterdir()) and (protected / "file").read_text() == "kept"


def test_deeply_nested_work_directory_is_removed(start, faults, work):
    stack = start("up", prefix=["prlimit", "--nofile=64"])
    session = Session.lease(stack)
    session.call(session.function(session.load(faults), "nest_directories"), 5000)
    session.close()
    stack.wait_free()
    assert not list(work.iterdir())


@pytest.fixture(params=["direct", "proxy", "hop", "board"])
def route(request, start, via):
    """The stack that has the device, and a session on it."""
    stack = start("up", *(via if request.param == "board" else []))
    if request.param in ("direct", "board"):
        return stack, Session.lease(stack)
    if request.param == "hop":
        last = start("server")
        session = Session.lease(stack, initialise=False)
        session.initialise("rpc.Connect", last.host, last.port, "", False)
        return stack, session
    proxy = start("proxy", "--web-port=0", "--tracker", stack.address)
    start("server", "--through-proxy", "--key=behind", "--port", proxy.port)
    return stack, Session(*wire.TrackerPeer(stack.port).request_grant("behind"))


@pytest.mark.parametrize("size", [1 << 20, 64 << 20])
def test_client_close_with_data_behind_endless_call_ends_worker(route, faults, tmp_path, size):
    stack, session = route
    upload = session.request(wire.GET_GLOBAL, "tvm.rpc.server.upload")
    session.begin(session.function(session.load(faults), "spin"), str(tmp_path / "pid"))
    worker = read_pid(tmp_path / "pid")
    session.socket.settimeout(0.2)
    with contextlib.suppress(TimeoutError):
        session.begin(upload, "file", bytes(size))
    session.close()
    wait_until(lambda: not worker.is_running())
    stack.wait_free()


def test_requests_pipelined_behind_call_arrive_intact(route, faults, tmp_path):
    _, session = route
    upload = session.request(wire.GET_GLOBAL, "tvm.rpc.server.upload")
    shell = session.function(session.load(faults), "shell")
    os.mkfifo(fifo := tmp_path / "fifo")
    for size in [30_000_001, 20_000_003]:  # more than the sockets hold
        session.begin(shell, f"cat {fifo}")
        session.begin(upload, "file", data := os.urandom(size))
        sender = threading.Thread(target=session.begin, args=(upload, "other", data[::-1]))
        sender.start()
        fifo.write_text("")
        assert [session.read_reply()[1] for _ in range(3)] == [0, None, None]
        sender.join()
        assert session.call("tvm.rpc.server.download", "file") == data
        assert session.call("tvm.rpc.server.download", "other") == data[::-1]


@pytest.mark.both_fork_modes
def test_requests_pipelined_beyond_limit_are_refused(stack, faults, tmp_path):
    session = Session.lease(stack)
    upload = session.request(wire.GET_GLOBAL, "tvm.rpc.server.upload")
    session.begin(session.function(session.load(faults), "spin"), str(tmp_path / "pid"))
    session.begin(upload, "file", bytes(257 << 20))
    with pytest.raises(wire.RemoteError, match="limit of 256 MiB"):
        session.read_reply()
