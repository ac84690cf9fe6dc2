"""The proxy, its WebSocket, and sessions that hop through a server."""

import contextlib
import http.client
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
import tvm
import websocket
import wire
from harness import find_free_port, get_upstream_options, wait_until
from tvm import rpc
from tvm.error import RPCError, RPCSessionTimeoutError
from tvm.rpc.proxy import Proxy
from tvm.rpc.server import Server
from wire import HandshakeClient
from workloads import check_add, load


@pytest.fixture
def proxy(start):
    return start("proxy", "--web-port", find_free_port(), "--allow-origin", "https://friend.test")


@pytest.fixture
def tracker_and_proxy(start):
    tracker = start("tracker")
    return tracker, start("proxy", "--web-port=0", "--tracker", tracker.address)


@pytest.fixture
def start_proxied_server(launch):
    return lambda proxy: launch(
        "server", "--through-proxy", "--key=key", "--port", proxy.port
    ).wait_ready()


def check_large_transfer(remote):
    array = np.random.default_rng(0).integers(0, 256, 5_000_001, "uint8")
    np.testing.assert_array_equal(tvm.runtime.tensor(array, remote.cpu()).numpy(), array)


def test_proxied_server_runs_kernels_and_times_out(
    proxy, start_proxied_server, add_library, faults
):
    start_proxied_server(proxy)
    check_add(rpc.connect(proxy.host, proxy.port, "key"), add_library)
    check_large_transfer(rpc.connect(proxy.host, proxy.port, "key"))
    with pytest.raises(RPCSessionTimeoutError):
        load(rpc.connect(proxy.host, proxy.port, "key", 0.5), faults)["sleep_ms"](60000)


def test_upstream_server_behind_proxy_is_leased_through_tracker(tracker_and_proxy, add_library):
    tracker, proxy = tracker_and_proxy
    server = Server(proxy.host, proxy.port, is_proxy=True, key="key", silent=True)
    for _ in range(2):
        check_add(tracker.open_session("key"), add_library)
    server.terminate()


def test_server_behind_upstream_proxy_runs_kernels(start_proxied_server, add_library):
    upstream = Proxy("127.0.0.1", port := find_free_port(), port + 1)
    start_proxied_server(upstream)
    for _ in range(2):
        check_add(rpc.connect(upstream.host, upstream.port, "key"), add_library)
    upstream.terminate()


def test_pairing_exchanges_keys_and_rejects_duplicates(proxy):
    clients = {
        connection.socket: connection
        for connection in [HandshakeClient(proxy.port, "client:k -timeout=3") for _ in range(2)]
    }
    (refused,) = select.select(clients, [], [], wire.TIMEOUT_SECONDS)[0]
    assert clients.pop(refused).read_handshake_reply() == wire.DUPLICATE
    (client,) = clients.values()
    server = HandshakeClient(proxy.port, "server:k")
    assert (client.read_handshake_reply(), server.read_handshake_reply()) == (
        "server:k",
        "client:k -timeout=3",
    )
    server.send(b"final data")
    server.close()
    assert client.receive(10) == b"final data" and client.is_closed()
    early_sender = HandshakeClient(proxy.port, "server:k")
    early_sender.send(b"too soon")
    assert early_sender.is_closed()


def test_proxied_server_is_reoffered_after_unused_grant_and_tracker_restart(
    tracker_and_proxy, start_proxied_server
):
    tracker, proxy = tracker_and_proxy
    start_proxied_server(proxy)
    _, port, stale = wire.TrackerPeer(tracker.port).request_grant()
    tracker.wait_free()
    assert HandshakeClient(port, f"client:{stale}").read_handshake_reply() == wire.MISMATCH
    os.kill(tracker.get_child("tracker")["pid"], signal.SIGKILL)
    wait_until(lambda: tracker.get_child("tracker")["restarts"])
    assert tracker.open_session("key", max_retry=1).get_function("rpc.test.addone")(1) == 2


def test_disconnected_server_is_not_offered(tracker_and_proxy):
    tracker, proxy = tracker_and_proxy
    first, second = (
        HandshakeClient(proxy.port, "server:key"),
        HandshakeClient(proxy.port, "server:key"),
    )
    tracker.wait_free(2)
    first.close()
    tracker.wait_free(1)
    _, port, key = wire.TrackerPeer(tracker.port).request_grant()
    client = HandshakeClient(port, f"client:{key}")
    assert (client.read_handshake_reply(), second.read_handshake_reply()) == (
        "server:key",
        f"client:{key}",
    )


def test_proxy_section_registers_with_stack_tracker(start, start_proxied_server, tmp_path):
    (tmp_path / "ini").write_text("[tracker]\n[proxy]\nweb-port = 0\n")
    stack = start("up", "--config", tmp_path / "ini")
    start_proxied_server(type("Proxy", (), {"port": stack.get_child("proxy")["port"]}))
    check_large_transfer(stack.open_session("key"))


def open_websocket(proxy, key, **options):
    url = f"ws://127.0.0.1:{proxy.variables['RPCSTACK_WEBSOCKET_PORT']}/ws"
    web = websocket.create_connection(url, timeout=wire.TIMEOUT_SECONDS, **options)
    for chunk in [struct.pack("<i", wire.ACCEPTED), struct.pack("<i", len(key)), key.encode()]:
        web.send_binary(chunk)
    return web


@pytest.mark.parametrize("child", ["proxy", "gateway"])
def test_slow_receiver_applies_backpressure(proxy, child):
    slow = HandshakeClient(proxy.port, "client:k")
    fast = (
        HandshakeClient(proxy.port, "server:k")
        if child == "proxy"
        else open_websocket(proxy, "server:k")
    )
    send, raw = (fast.send, fast.socket) if child == "proxy" else (fast.send_binary, fast.sock)
    assert slow.read_handshake_reply() == "server:k"
    process = psutil.Process(proxy.get_child(child)["pid"])
    initial_rss, block, block_count = process.memory_info().rss, bytes(range(256)) * 4096, 0
    raw.settimeout(1)
    with contextlib.suppress(TimeoutError, websocket.WebSocketTimeoutException):
        while block_count < 256:
            send(block)
            block_count += 1
    assert block_count < 256
    memory_growth = process.memory_info().rss - initial_rss
    assert all(slow.receive(len(block)) == block for _ in range(block_count))
    if "RPCSTACK_SANITIZED" in os.environ:
        pytest.skip("sanitizers multiply memory")
    assert memory_growth < 2**21


def test_websocket_server_serves_tcp_client(proxy, start, add_library):
    """A WebSocket peer, like a browser, that forwards its messages to a real server."""
    server = start("server", "--key=web")
    web = open_websocket(proxy, "server:web")
    real = HandshakeClient(server.port, "client:web")
    real.read_handshake_reply()

    def forward_to_server():
        real.send(
            web.recv().removeprefix(
                struct.pack("<i", wire.ACCEPTED) + wire.encode_frame(b"client:web")
            )
        )
        web.ping("are you there")
        while data := web.recv():
            real.send(data)
        real.socket.shutdown(socket.SHUT_WR)

    def forward_to_client():
        while data := real.socket.recv(1 << 20):
            web.send_binary(data)

    threads = [threading.Thread(target=target) for target in (forward_to_server, forward_to_client)]
    for thread in threads:
        thread.start()
    # The upstream client would hold the GIL, and block those threads.
    session = wire.Session(proxy.host, proxy.port, "web")
    data = os.urandom(3_000_001)
    assert session.call("testing.echo", data) == data
    assert session.function(session.load(add_library), "add")
    session.close()
    for thread in threads:
        thread.join()


def test_upstream_websocket_server_serves_upstream_client(proxy, add_library):
    url = f"ws://127.0.0.1:{proxy.variables['RPCSTACK_WEBSOCKET_PORT']}/ws"
    script = f"from tvm.rpc.proxy import websocket_proxy_server as s; s('{url}', 'web')"
    with subprocess.Popen([sys.executable, "-c", script]) as server:
        try:
            remote = rpc.connect(proxy.host, proxy.port, "web")
            check_add(remote, add_library)
            check_large_transfer(remote)
        finally:
            server.kill()


@pytest.mark.parametrize(("version", "status"), [(None, 426), ("8", 426), ("13", 101)])
def test_websocket_upgrade_requires_version_13(proxy, version, status):
    peer = http.client.HTTPConnection(proxy.host, int(proxy.variables["RPCSTACK_WEBSOCKET_PORT"]))
    headers = {
        "Upgrade": "WebSocket",
        "Connection": "Upgrade",
        "Sec-WebSocket-Key": "A" * 22 + "==",
    }
    peer.request(
        "GET", "/ws", headers=headers | ({"Sec-WebSocket-Version": version} if version else {})
    )
    response = peer.getresponse()
    assert response.status == status
    assert response.getheader("Sec-WebSocket-Version") == ("13" if status == 426 else None)
    peer.close()


@pytest.mark.both_fork_modes
def test_websocket_from_unlisted_origin_is_refused(proxy):
    rebound = {"origin": "http://evil.test:80", "host": "evil.test:80"}
    for options in [{"origin": "https://evil.test"}, {"origin": "null"}, rebound]:
        with pytest.raises(websocket.WebSocketBadStatusException, match="403"):
            open_websocket(proxy, "server:k", **options)
    assert "--allow-origin https://evil.test would admit it" in proxy.log
    for index, options in enumerate([{"origin": "https://friend.test"}, {"suppress_origin": True}]):
        web = open_websocket(proxy, f"server:{index}", **options)
        assert (
            HandshakeClient(proxy.port, f"client:{index}").read_handshake_reply()
            == f"server:{index}"
        )
        web.close()


def test_two_hop_session_reaches_upstream_server(stack, start, add_library):
    middle = start("server", "--key=middle")
    last = Server(key="last", **get_upstream_options())
    route = ["rpc.Connect", "localhost", middle.port, "middle", False]
    route += ["rpc.Connect", "127.0.0.1", last.port, "last", False]
    remote = stack.open_session(session_constructor_args=route)
    check_add(remote, add_library)
    check_large_transfer(remote)
    del remote
    wait_until(lambda: middle.get_status()["sessions"] == {"completed": 1})
    last.terminate()


def test_failed_hop_reports_cause(stack, start):
    other = start("server", "--key=right")
    for route, cause in [
        (["rpc.Absent"], "no session constructor rpc.Absent"),
        (["rpc.Connect", "127.0.0.1", find_free_port(), "key", False], "Connection refused"),
        (["rpc.Connect", "127.0.0.1", other.port, "wrong", False], "no match for the key"),
    ]:
        host, port, key = wire.TrackerPeer(stack.port).request_grant()
        with pytest.raises(RPCError, match=cause):
            rpc.connect(host, port, key, session_constructor_args=route)
    local = stack.open_session(session_constructor_args=["rpc.LocalSession"])
    assert local.get_function("rpc.test.addone")(1) == 2
