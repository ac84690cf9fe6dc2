"""A link with a delay, for other benchmarks. As a program, times aborts on a link of 100 KB/s."""

import collections
import contextlib
import fcntl
import os
import select
import signal
import statistics
import struct
import subprocess
import time

import wire
from contenders import WORK_DIRECTORY, RpcstackStack
from harness import ROOT, run_rpcstack
from hosts import Namespace, Network, ip
from simulated_boards import TRANSFERS, ThrottledBoard
from timing import format_value, print_row

TUNSETIFF, TUN_WITHOUT_HEADERS = 0x400454CA, 0x1001


def forward_packets(devices, delay):
    in_transit = collections.deque()
    while True:
        timeout = max(in_transit[0][0] - time.monotonic(), 0) if in_transit else None
        for device in select.select(devices, [], [], timeout)[0]:
            in_transit.append(
                (time.monotonic() + delay, sum(devices) - device, os.read(device, 65536))
            )
        while in_transit and in_transit[0][0] <= time.monotonic():
            os.write(*in_transit.popleft()[1:])


@contextlib.contextmanager
def create_delayed_link(delay):
    """Yields two network namespaces, each with an `address`, that are `delay` seconds apart."""
    with Network(0) as network:
        sides, devices = [Namespace(network, name) for name in ("local", "remote")], []
        for number, side in enumerate(sides, 1):
            side.address = f"10.9.1.{number}"
            with side.inside():
                devices.append(os.open("/dev/net/tun", os.O_RDWR))
                fcntl.ioctl(
                    devices[-1], TUNSETIFF, struct.pack("16sH22x", b"slow", TUN_WITHOUT_HEADERS)
                )
            ip(side.namespace, f"address add {side.address}/24 dev slow")
            ip(side.namespace, "link set slow up mtu 60000")
        if (pid := os.fork()) == 0:
            forward_packets(devices, delay)
        try:
            yield sides
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            for device in devices:
                os.close(device)


def time_abort(stack, board, start_transfer, is_kick):
    """Returns the seconds from a kick or a close until the next client has made a call."""
    session = wire.Session.lease(stack)
    with start_transfer(session, WORK_DIRECTORY / "faults.so") as close_client:
        board.wait_for_transfer(100_000)
        start_time = time.perf_counter()
        if is_kick:
            run_rpcstack("kick", "--name", f"bench{os.getpid()}", "key", check=True)
        else:
            close_client()
        wire.Session.lease(stack).call("rpc.test.addone", 1)
        return time.perf_counter() - start_time


def main():
    source = ROOT / "test/fixtures/kernels/faults.c"
    flags = ["-std=gnu23", "-D_GNU_SOURCE", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, "-o", WORK_DIRECTORY / "faults.so", source], check=True)
    board = ThrottledBoard(WORK_DIRECTORY)
    print_row("At 100 KB/s, until the next client is served", "after a kick", "after a close")
    with RpcstackStack("--port=0", f"--name=bench{os.getpid()}", *board.flags) as stack:
        for name, start_transfer in TRANSFERS.items():
            medians = [
                statistics.median(
                    time_abort(stack, board, start_transfer, is_kick) for _ in range(3)
                )
                for is_kick in (True, False)
            ]
            print_row(f"during {name}", *map(format_value, medians))


if __name__ == "__main__":
    main()
