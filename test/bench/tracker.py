"""A tracker's cost with many peers and with the web page, and the cost of broken devices."""

import collections
import json
import pathlib
import queue
import resource
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import psutil
import wire
import workloads
from contenders import WORK_DIRECTORY, RpcstackStack
from harness import find_free_port
from stack import time_kernel
from timing import format_value, measure_median, measure_once, print_row


def find_tracker_process(stack):
    return next(p for p in psutil.Process(stack.process.pid).children() if "track" in p.name())


def raise_open_file_limit():
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    return limit


def encode_messages(messages):
    return b"".join(wire.encode_frame(json.dumps(message).encode()) for message in messages)


def connect_peers(port, count):
    """Servers with an offer and clients that wait, each with a different priority."""
    limit = raise_open_file_limit()
    peers = []
    for index in range(count):
        server = wire.TrackerPeer(port)
        # Near the open file limit, some connections act as both server and client.
        client = server if index < 2 * count + 100 - limit else wire.TrackerPeer(port)
        server.offer("offered", f"offered:{index}")
        client.send_message([4, "requested", "", index * 7919 % count])
        peers += [server, client]
    return peers


def create_operations(port):
    server, client = wire.TrackerPeer(port), wire.TrackerPeer(port)

    def lease_with_top_priority():
        client.send_message([4, "requested", "", 10**6])
        client.send_request([1])
        server.send_request([3, "requested", [1, "requested:1"], None])
        client.read_reply()

    def connect_and_disconnect():
        peer = wire.TrackerPeer(port)
        peer.send_message([4, "requested", "", -1])
        peer.send_request([1])

    return {
        "offer and lease": lambda: (
            server.send_request([3, "own", [1, "m"], None]),
            client.request_grant("own"),
        ),
        "overtake the queue": lease_with_top_priority,
        "connect, wait, leave": connect_and_disconnect,
        "poll": lambda: client.send_request([7]),
        "summary": lambda: (client.send_message([6]), client.read_raw_reply()),
    }


def measure_cpu_seconds(process, operation, run_count):
    """The tracker's CPU time per run: wall time would include the client's slow connect()."""
    statistics = pathlib.Path(f"/proc/{process.pid}/schedstat")
    before = int(statistics.read_text().split()[0])
    for index in range(run_count):
        operation(index)
    return (int(statistics.read_text().split()[0]) - before) / 1e9 / run_count


def measure_scaling():
    columns = []
    for count in 10, 10000:
        with RpcstackStack(command="tracker") as stack:
            peers, process = connect_peers(stack.port, count), find_tracker_process(stack)
            column = {
                name: format_value(measure_cpu_seconds(process, lambda _, run=run: run(), 1000))
                for name, run in create_operations(stack.port).items()
            }
            columns.append(column | {"memory": format_value(stack.get_memory_size(), "B")})
            peers.clear()
    print_row("CPU time, with so many servers and waiters each", 10, 10000)
    for name in columns[0]:
        print_row(name, *(column[name] for column in columns))


def measure_million_leases():
    messages = [[3, "k", [1, "k:0123456789"], None], [4, "k", "", 1]]
    batch = encode_messages(messages) * 1000
    with RpcstackStack(command="tracker") as stack:
        peer, process = wire.TrackerPeer(stack.port), find_tracker_process(stack)
        peer.send(batch)
        size = sum(4 + len(peer.read_raw_reply()) for _ in range(2000))
        before = process.memory_info().rss
        seconds = measure_once(
            lambda: [(peer.send(batch), peer.receive(size)) for _ in range(1000)]
        )
        print_row("\nA million leases", "time", "memory before", "after", first=47)
        print_row(
            "",
            format_value(seconds),
            format_value(before, "B"),
            format_value(process.memory_info().rss, "B"),
        )


def measure_web_overhead():
    """A page asks for the status every 2 s. Here, one asks as often as it is answered."""
    port = find_free_port()
    kernel = workloads.export(workloads.create_matmul(128), WORK_DIRECTORY / "kernel.so")
    with RpcstackStack("--web", port) as stack:
        _peers = connect_peers(stack.port, 200)
        done = threading.Event()

        def poll_status():
            while not done.is_set():
                urllib.request.urlopen(f"http://127.0.0.1:{port}/status.json").read()

        def measure_latencies():
            lease = measure_median(stack.open_session, 3)
            return lease, time_kernel(stack, kernel, "matmul", (128, 128), 3000)

        unwatched = measure_latencies()
        threading.Thread(target=poll_status, daemon=True).start()
        watched = measure_latencies()
        done.set()
        urllib.request.urlopen(f"http://127.0.0.1:{port}/healthz")
    print_row("\nWith 200 devices", "unwatched", "page open", first=47)
    for name, *seconds in zip(
        ["lease", "a kernel's reported time"], unwatched, watched, strict=True
    ):
        print_row(name, *map(format_value, seconds))


def measure_broken_device():
    """Simulated servers, of which one fails every trial at once and the other takes 10 ms."""
    trial_count, grant_counts = 2000, collections.Counter()

    def serve(port, loads):
        server = wire.TrackerPeer(stack.port)
        last = {"outcome": "completed", "loads": loads, "failed_loads": 1 - loads}
        while True:
            report = {
                "id": str(port),
                "name": str(port),
                "sessions": grant_counts[port],
                "last": last,
            }
            server.send_request([5, {"key": "server:k", "addr": [None, port], "rpcstack": report}])
            server.send_request([3, "k", [port, "k:1"], None])
            if not grants[port].get():
                return
            time.sleep(0.01 * loads)

    grants = {1: queue.Queue(), 2: queue.Queue()}
    with RpcstackStack(command="tracker") as stack, ThreadPoolExecutor() as servers:
        servers.map(serve, grants, [0, 1])
        client = wire.TrackerPeer(stack.port)
        for _ in range(trial_count):
            grant_counts[port := client.request_grant("k")[1]] += 1
            grants[port].put(True)
        for grant_queue in grants.values():
            grant_queue.put(False)
    print_row("\nOne of two boards is broken", "trials", "that it took", first=47)
    print_row("", trial_count, grant_counts[1])


def measure_failing_key():
    """Mock servers whose clients never connect. Nothing listens on their ports."""
    raise_open_file_limit()
    device_counts, connect_costs, session_costs = [80, 800, 8000], [], []
    for device_count in device_counts:
        with RpcstackStack(command="tracker") as stack:
            process, client = find_tracker_process(stack), wire.TrackerPeer(stack.port)
            servers = []

            def register(port):
                servers.append(wire.TrackerPeer(stack.port))  # noqa: B023
                servers[-1].offer("key", "key:0", port + 1)  # noqa: B023

            def fail_session(_, client=client, servers=servers):
                port = client.request_grant()[1]
                messages = [[7]] * 4 + [[3, "key", [port, "key:1"], None]]
                servers[port - 1].send(encode_messages(messages))
                for _ in messages:
                    servers[port - 1].read_raw_reply()

            connect_costs.append(measure_cpu_seconds(process, register, device_count))
            measure_cpu_seconds(process, fail_session, 3 * device_count)
            session_costs.append(measure_cpu_seconds(process, fail_session, 2000))
    print_row("\nCPU time when all devices of a key fail", *device_counts, first=47)
    print_row("a registration", *map(format_value, connect_costs))
    print_row("a session", *map(format_value, session_costs))


BENCHMARKS = {
    "scaling": measure_scaling,
    "leases": measure_million_leases,
    "web": measure_web_overhead,
    "broken-device": measure_broken_device,
    "failing-key": measure_failing_key,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
