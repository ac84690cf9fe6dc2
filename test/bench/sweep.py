"""Every route, at sizes and numbers that nothing was tuned to, listed from the worst ratio up."""

import concurrent.futures
import contextlib
import functools
import os
import subprocess
import sys

import harness
import numpy as np
import tvm
import wire
from contenders import VARIANTS, Contender, RpcstackStack, UpstreamStack, start_quietly
from slow_link import create_delayed_link
from stack import time_trial
from timing import (
    MIB,
    format_ratio,
    format_size,
    format_value,
    measure_median,
    measure_once,
    print_row,
    time_bare_socket,
)
from tvm.rpc.proxy import Proxy
from tvm.rpc.server import Server

results = []
wire.TIMEOUT_SECONDS = 600  # TVM's tracker has a backlog of one, so clients wait for SYN retries


def record_result(name, baseline, measured, unit="s", limit=None):
    results.append(
        (
            baseline / measured,
            name,
            format_value(baseline, unit),
            format_value(measured, unit),
            limit,
        )
    )
    print(f"{name}: {format_ratio(baseline / measured)}", file=sys.stderr)


def time_transfer(work, size):
    return measure_once(work) if size >= 256 * MIB else measure_median(work, 0.1, 3)


def time_upstream_client(session, size):
    array = np.ones(size, "uint8")
    tensor, data = tvm.runtime.empty([size], "uint8", session.cpu()), bytearray(size)
    return {
        "to device": time_transfer(lambda: tensor.copyfrom(array), size),
        "from device": time_transfer(tensor.numpy, size),
        "upload": time_transfer(lambda: session.upload(data, "file"), size),
        "download": time_transfer(lambda: session.download("file"), size),
    }


def time_zero_copy_client(session, size):
    tensor, data = wire.Tensor(session.allocate([size]), [size]), bytearray(size)
    return {
        "zero-copy to device": measure_median(lambda: session.write(tensor, data), 0.1, 2),
        "zero-copy from device": measure_median(lambda: session.read_into(tensor, data), 0.1, 2),
    }


def time_in_new_sessions(client, opener, size):
    """A small transfer's time depends on where the scheduler happens to put its session."""
    rounds = [client(opener(client), size) for _ in range(5 if size < MIB else 1)]
    return {name: np.median([durations[name] for durations in rounds]) for name in rounds[0]}


def compare_transfers(route, baseline_opener, openers, sizes, bare=False):
    """`baseline_opener` and each of `openers` open a session for a kind of client."""
    for size in sizes:
        limit = time_bare_socket(size) if bare else None
        for client in time_upstream_client, time_zero_copy_client:
            baseline = time_in_new_sessions(client, baseline_opener, size)
            for variant, opener in openers.items():
                if size < 256 * MIB or variant == "built-in":
                    for name, duration in time_in_new_sessions(client, opener, size).items():
                        title = f"{route}, {variant}: {name}, {format_size(size)}"
                        record_result(title, baseline[name], duration, limit=limit)


def open_session(stack, client, route=(), legacy=False):
    if client is time_upstream_client:
        return stack.open_session(session_constructor_args=route)
    session = wire.Session.lease(stack, legacy=legacy, initialise=False)
    session.initialise(*route)
    return session


def make_opener(stack, **options):
    return functools.partial(open_session, stack, **options)


def compare_leases(route, upstream, stacks):
    for name, measure in [
        ("lease", lambda s: measure_median(s.open_session)),
        ("trial", time_trial(".tar")),
    ]:
        baseline = measure(upstream)
        for variant, stack in stacks.items():
            record_result(f"{route}, {variant}: {name}", baseline, measure(stack))


def compare_direct_and_hops():
    with contextlib.ExitStack() as running:
        upstream = running.enter_context(UpstreamStack())
        stacks = {
            name: running.enter_context(RpcstackStack(*flags)) for name, flags in VARIANTS.items()
        }
        compare_leases("direct", upstream, stacks)
        openers = {name: make_opener(stacks[name]) for name in ["built-in", "both"]}
        compare_transfers(
            "direct", make_opener(upstream), openers, [1, 3001, 7_000_003, 1024 * MIB], True
        )
        baseline = time_zero_copy_client(make_opener(upstream)(time_zero_copy_client), 7_000_003)
        for name, duration in time_zero_copy_client(
            open_session(stacks["built-in"], 0, legacy=True), 7_000_003
        ).items():
            record_result(f"direct, legacy dialect: {name}, 6.7 MiB", baseline[name], duration)

        last = start_quietly(Server, "127.0.0.1", 9190, 12345, key="k", silent=True)
        running.callback(last.terminate)
        ports = last.port, running.enter_context(RpcstackStack("--key=k", command="server")).port
        upstream_route, rpcstack_route = (
            ["rpc.Connect", "127.0.0.1", port, "k", False] for port in ports
        )
        hop = {"built-in": make_opener(stacks["built-in"], route=rpcstack_route)}
        compare_transfers(
            "two hops", make_opener(upstream, route=upstream_route), hop, [3001, 7_000_003]
        )


class Proxied(Contender):
    """Our server behind either proxy, so that only the proxies differ."""

    def __init__(self, proxy_port):
        self.port = proxy_port
        self.server = RpcstackStack(
            "--through-proxy", "--key=k", "--port", proxy_port, command="server"
        )

    def open(self, client):
        if client is time_upstream_client:
            return tvm.rpc.connect(self.host, self.port, "k")
        return wire.Session(self.host, self.port, "k")

    def __exit__(self, *_):
        self.server.__exit__()


def compare_proxies():
    upstream = start_quietly(Proxy, "127.0.0.1", 9190, 12345)
    with (
        RpcstackStack("--web-port=0", command="proxy") as proxy,
        Proxied(upstream.port) as a,
        Proxied(proxy.port) as b,
    ):
        compare_transfers("proxy", a.open, {"built-in": b.open}, [3001, 7_000_003, 70_000_003])
    upstream.terminate()


def compare_slow_link():
    if os.geteuid() != 0:
        print("The slow link is left out, since it takes root.", file=sys.stderr)
        return
    with create_delayed_link(0.005) as (local, remote), contextlib.ExitStack() as running:
        with remote.inside():
            upstream = running.enter_context(UpstreamStack(host=remote.address))
            stack = running.enter_context(RpcstackStack("--host", remote.address))
        with local.inside():
            compare_leases("5 ms each way", upstream, {"built-in": stack})
            compare_transfers(
                "5 ms each way",
                make_opener(upstream),
                {"built-in": make_opener(stack)},
                [3001, 30_000_003],
            )


def compare_concurrent_clients():
    def lease(stack):
        session = wire.Session.lease(stack, initialise=False)
        session.initialise()
        session.close()

    def time_each_lease(stack, clients):
        with concurrent.futures.ThreadPoolExecutor(clients) as pool:
            return measure_once(lambda: list(pool.map(lease, [stack] * 192))) / 192

    for slots in 1, 6, 64:
        stacks = []
        make = [lambda n=slots: UpstreamStack(n), lambda n=slots: RpcstackStack("--slots", n)]
        with contextlib.ExitStack() as running:
            starts = [
                measure_once(lambda m=m, s=stacks: s.append(running.enter_context(m())))
                for m in make
            ]
            record_result(f"{slots} slots: start", *starts)
            record_result(
                f"{slots} slots: memory", *(stack.get_memory_size() for stack in stacks), "B"
            )
            for clients in 1, 7, 64:
                durations = [time_each_lease(stack, clients) for stack in stacks]
                record_result(f"{slots} slots, {clients} clients: each lease", *durations)


def compare_commands():
    def run(*command):
        return measure_median(
            lambda: subprocess.run(command, check=True, capture_output=True), min_count=3
        )

    with UpstreamStack() as upstream, RpcstackStack() as stack:
        baseline = run(
            sys.executable, "-m", "tvm.exec.query_rpc_tracker", f"--port={upstream.port}"
        )
        record_result("query", baseline, run(harness.PROGRAM, "query", f"--port={stack.port}"))


if __name__ == "__main__":
    parts = [
        compare_direct_and_hops,
        compare_proxies,
        compare_slow_link,
        compare_concurrent_clients,
        compare_commands,
    ]
    for part in parts:
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
    print_row("\nCase", "TVM", "rpcstack", "ratio", "bare socket", first=59, width=12)
    for ratio, name, baseline, measured, limit in sorted(results, key=lambda result: result[0]):
        print_row(
            name,
            baseline,
            measured,
            format_ratio(ratio),
            format_value(limit) if limit else "",
            first=58,
            width=12,
        )
