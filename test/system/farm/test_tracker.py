"""The tracker's protocol, with each kind of peer."""

import os
import random
import re
import signal
import socket
import struct
import subprocess
import sys
import threading

import pytest
import wire
from harness import find_free_port, get_upstream_options, run_rpcstack, suspend_process, wait_until
from tvm import rpc
from tvm.rpc.server import Server
from tvm.rpc.tracker import Tracker
from wire import TrackerPeer
from workloads import check_add


@pytest.fixture
def tracker(start):
    return start("tracker")


def test_each_message_code_gets_expected_reply(tracker):
    server, client = TrackerPeer(tracker.port), TrackerPeer(tracker.port)
    assert client.send_request([1]) == 0
    assert client.send_request([2, "any key"]) == -1
    assert server.send_request([5, {"key": "server:k", "addr": [None, 7], "extra": 1}]) == 0
    assert server.send_request([5, {"more": 2}]) == 0
    assert (
        server.send_request([3, "k", [7, "k:1"], None])
        == server.send_request([3, "k", [8, "k:2"], "far"])
        == 0
    )
    assert server.send_request([7]) == ["k:1", "k:2"]
    assert client.send_request([4, "k", "", 1]) == [0, ["127.0.0.1", 7, "k:1"]]
    assert server.send_request([7]) == ["k:2"]
    record = {"key": "server:k", "addr": ["127.0.0.1", 7], "extra": 1, "more": 2}
    summary = {"queue_info": {"k": {"free": 1, "pending": 0}}, "server_info": [record]}
    assert client.send_request([6]) == [0, summary]
    assert client.request_grant("k") == ["far", 8, "k:2"]


def test_requests_are_granted_by_priority_then_arrival(tracker):
    rng = random.Random(0)
    waiters = []
    for arrival in range(60):
        peer, priority = TrackerPeer(tracker.port), rng.choice([-1, 0, 0.5, 1, 1, 99])
        peer.send_message([4, "k", "", priority])
        assert peer.send_request([1]) == 0
        waiters.append((-priority, arrival, peer))
    for cancelled in rng.sample(waiters, 20):
        waiters.remove(cancelled)
        cancelled[2].close()
    wait_until(lambda: tracker.get_queue("k")["pending"] == 40)
    server = TrackerPeer(tracker.port)
    for index, (_, _, peer) in enumerate(sorted(waiters)):
        server.offer("k", f"k:{index}")
        assert peer.read_reply()[1][2] == f"k:{index}"


@pytest.mark.parametrize(
    ("info", "key", "match_key"),
    [
        (b'[5, {"key" : "server:K", "addr": [null, "5001"]}]', "K", "K:0.1"),
        (b'[5, {"key": "server:K"}]', "K", "K:a/b"),
        (b'[5, {"key": "server:10.0.0.2:5555", "addr": [null, 1]}]', "10.0.0.2:5555", "a:5555:0.1"),
        ('[5, {"key": "server:é", "addr": [null, "1"]}]'.encode(), "é", "é:0.123456"),
        (
            b'[5, {"key": "server:proxy[K]", "addr": [null, 1]}]',
            "{'K:0.1', 'K",
            "{'K:0.1', 'K:0.2'}",
        ),
    ],
    ids=["android", "before-0.8", "adb-serial", "unescaped", "garbled-proxy"],
)
def test_nonstandard_server_messages_are_accepted(tracker, info, key, match_key):
    server = TrackerPeer(tracker.port)
    for message in [f'[3, "{key}", [5001, "{match_key}"]]'.encode(), info]:
        server.send_message(message)
        assert server.read_raw_reply() == b"0"
    server.send_message(b"[7]")
    assert match_key.encode() in server.read_raw_reply()
    assert "server:" in tracker.connect_tracker().text_summary()
    assert TrackerPeer(tracker.port).request_grant(key) == ["127.0.0.1", 5001, match_key]


def test_fragmented_and_pipelined_messages_are_parsed(tracker):
    peer = wire.Connection(tracker.port)
    for byte in wire.TRACKER_MAGIC + wire.encode_frame(b"[1]"):
        peer.send(bytes([byte]))
    peer.send(wire.encode_frame(b"[1]") * 3)
    assert peer.receive(24) == wire.TRACKER_MAGIC + wire.encode_frame(b"0") * 4


def test_queue_counts_update_immediately_on_disconnect(tracker):
    server, client = TrackerPeer(tracker.port), TrackerPeer(tracker.port)
    assert server.send_request([3, "offered", [1, "anything"], None]) == 0
    client.send_message([4, "requested", "", 1])
    assert client.send_request([1]) == 0
    server.close()
    client.close()
    assert (
        tracker.get_queue("offered") == tracker.get_queue("requested") == {"free": 0, "pending": 0}
    )


def test_upstream_server_registers_and_serves(tracker, add_library):
    server = Server(key="py", tracker_addr=(tracker.host, tracker.port), **get_upstream_options())
    for _ in range(2):
        check_add(tracker.open_session("py"), add_library)
    server.terminate()


def test_server_registers_with_upstream_tracker(start, add_library):
    upstream = Tracker(**get_upstream_options())
    start("server", "--key", "rpcstack", "--tracker", f"127.0.0.1:{upstream.port}")
    client = rpc.connect_tracker("127.0.0.1", upstream.port)
    for _ in range(2):
        check_add(client.request("rpcstack"), add_library)
    assert "server:rpcstack" in client.text_summary()
    upstream.terminate()


def test_query_output_matches_upstream(start, monkeypatch):
    stack = start("up", "--key", "rasp", "--slots", 2)
    peers = [TrackerPeer(stack.port) for _ in range(3)]
    peers[0].offer("a-long-key-é", "x:1", "5001")
    peers[1].send_message([4, "absent", "", 1])
    peers[2].send_request([3, "hidden-but-longest", [1, "m"], None])
    monkeypatch.setenv("TVM_TRACKER_PORT", str(stack.port))
    upstream = subprocess.check_output(
        [sys.executable, "-m", "tvm.exec.query_rpc_tracker"], text=True
    )
    assert run_rpcstack("query").stdout == upstream
    monkeypatch.setenv("TVM_TRACKER_PORT", "1")
    assert run_rpcstack("query", "--host=127.0.0.1", "--port", stack.port).stdout == upstream


def test_query_of_non_tracker_port_reports_cause():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        silent = run_rpcstack("query", "--port", port, "--timeout", 0.2)
        listener.accept()[0].close()

        def send_http_error():
            with listener.accept()[0] as connection:
                connection.recv(4)
                connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

        threading.Thread(target=send_http_error).start()
        wrong_protocol = run_rpcstack("query", "--port", port)
    closed = run_rpcstack("query", "--port", port)
    for result, cause in [
        (silent, "silent"),
        (wrong_protocol, "not a tracker"),
        (closed, "refused"),
    ]:
        assert result.returncode == 1 and re.search(f"127.0.0.1:{port}\\b.*{cause}", result.stderr)


def test_server_reconnects_to_late_and_restarted_tracker(launch):
    port = find_free_port()
    server = launch("server", "--port=0", "--key=key", "--tracker", f"localhost:{port}")
    server.wait_for_log("Connection refused")
    tracker = launch("tracker", "--port", port).wait_ready()
    server.wait_ready()
    remote = tracker.open_session("key")
    tracker.stop()
    tracker = launch("tracker", "--port", port).wait_ready()
    wait_until(lambda: tracker.connect_tracker().summary()["server_info"])
    assert tracker.get_queue()["free"] == 0 and remote.get_function("rpc.test.addone")(1) == 2
    del remote
    tracker.wait_free()


def test_unused_grant_is_replaced_by_new_match_key(stack):
    client = TrackerPeer(stack.port)
    (_, port, stale), (_, _, current) = client.request_grant(), client.request_grant()
    assert re.fullmatch("key:[0-9a-f]{32}", current) and current != stale
    assert wire.HandshakeClient(port, f"client:{stale}").read_handshake_reply() == wire.MISMATCH
    session = wire.Session("127.0.0.1", port, current)
    assert wire.HandshakeClient(port, f"client:{current}").read_handshake_reply() == wire.MISMATCH
    session.close()
    stack.wait_free()
    output = stack.log + stack.run_control("status", "--json").stdout
    assert stale[4:] not in output and current[4:] not in output


def test_silence_withholds_only_idle_polling_server(start):
    stack = start("up", "--hang-timeout", 0)
    phone, busy = TrackerPeer(stack.port), TrackerPeer(stack.port)
    phone.offer("phone", "phone:1", "5001")
    busy.offer("busy", "busy:1")
    assert busy.send_request([7]) == ["busy:1"] and TrackerPeer(stack.port).request_grant("busy")
    with suspend_process(stack.get_child("server.0")["pid"]):
        stack.wait_free(0)
        assert stack.get_queue("phone")["free"] == 1
    stack.wait_free(1)
    busy.offer("busy", "busy:2")
    assert len(stack.connect_tracker().summary()["server_info"]) == 3
    assert stack.get_queue("busy")["free"] == 1
    remote = stack.open_session()
    assert stack.get_queue()["free"] == 0 and remote.get_function("rpc.test.addone")(1) == 2


@pytest.mark.parametrize(
    "message",
    [struct.pack("<i", size) for size in (0, -1, 2**20 + 1)]
    + [
        wire.encode_frame(text)
        for text in [
            *[b"[", b"7", b"[]", b"[8]", b'["1"]', b"\xff\xfe", b"[" * 100000, b"[4]", b"[5, 1]"],
            *[b'[3, "k"]', b'[3, "k", [0, "m"]]', b'[3, 1, [1, "m"]]', b'[4, "k", "", "high"]'],
            *[b'[5, {"key": 1}]', b'[5, {"addr": 1}]', b'[4, "%s", "", 1]' % (b"k" * 1025)],
            b'[5, {"note": "%s"}]' % (b"n" * 20000),
            *[b'[5, {"rpcstack": 1}]', b'[5, {"rpcstack": {"id": 1}}]', b'[1, {"watch": {}}]'],
            b'[5, {"rpcstack": {"last": {"outcome": 1}}}]',
        ]
    ],
    ids=lambda message: repr(message[:24]),
)
def test_invalid_message_closes_only_its_connection(stack, message):
    sender, other_client = TrackerPeer(stack.port), TrackerPeer(stack.port)
    sender.send(message)
    assert sender.is_closed()
    assert other_client.send_request([6])[1]["queue_info"]["key"]["free"] == 1
    stack.wait_for_log("dropped 127.0.0.1")


def test_slow_reader_gets_backpressure_and_all_replies(tracker):
    slow_reader, count = TrackerPeer(tracker.port), 3000
    slow_reader.send_request([5, {"key": "server:k", "padding": "x" * 16000}])
    slow_reader.send(wire.encode_frame(b"[6]") * count)
    assert TrackerPeer(tracker.port).send_request([1]) == 0
    assert all(len(slow_reader.read_raw_reply()) > 16000 for _ in range(count))


def test_requests_over_limit_close_connection(tracker):
    client = TrackerPeer(tracker.port)
    client.send(wire.encode_frame(b'[4, "k", "", 1]') * 1025)
    assert client.is_closed() and tracker.get_queue("k")["pending"] == 0
    assert "limit of 1024 waiting requests" in tracker.log


@pytest.mark.both_fork_modes
def test_tracker_restart_preserves_session(stack):
    remote = stack.open_session()
    os.kill(stack.get_child("tracker")["pid"], signal.SIGKILL)
    wait_until(lambda: stack.get_child("tracker")["restarts"])
    assert remote.get_function("rpc.test.addone")(1) == 2
    del remote
    stack.wait_free()
