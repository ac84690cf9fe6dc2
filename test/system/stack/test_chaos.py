"""Random kills under load. CHAOS_SECONDS and CHAOS_SEED set the duration and the seed."""

import collections
import concurrent.futures
import contextlib
import os
import random
import signal
import time

import psutil
import pytest
import wire
from harness import get_descendants, wait_until

DURATION_SECONDS = float(os.environ.get("CHAOS_SECONDS", "6"))
SEED = int(os.environ.get("CHAOS_SEED", "1"))
SLOT_COUNT, CLIENT_COUNT = 3, 6


def hold_device(stack, rng, intervals):
    """Records an interval during which this client certainly held a server."""
    host, port, key = wire.TrackerPeer(stack.port).request_grant()
    with contextlib.closing(wire.Session(host, port, key)) as session:
        echo = session.request(wire.GET_GLOBAL, "testing.echo")
        first = time.monotonic()
        for number in range(rng.randrange(30)):
            request_time = time.monotonic()
            assert session.call(echo, number) == number
            intervals[port, key] = first, request_time
        if rng.random() < 0.3:
            session.send(wire.encode_packet(wire.CALL, bytes(99))[:50])  # a truncated request


def run_client(stack, seed, end, intervals):
    rng = random.Random(seed)
    while time.monotonic() < end:
        try:
            hold_device(stack, rng, intervals)
        except (OSError, EOFError, wire.RemoteError, wire.Refused):
            continue


def kill_random_processes(stack, rng, end):
    spared_until = collections.defaultdict(float)
    while time.monotonic() < end:
        time.sleep(rng.uniform(0, 0.1))  # the interval between faults; no event is awaited
        with contextlib.suppress(psutil.Error, ProcessLookupError, IndexError):
            child = rng.choice(stack.get_status()["children"])
            if child["pid"] and rng.random() < 0.7:
                rng.choice(get_descendants(child["pid"])).kill()
            elif child["pid"] and time.monotonic() > spared_until[child["name"]]:
                os.kill(child["pid"], signal.SIGKILL)
                # Sometimes a child runs long enough for its restart delay to be reset.
                spared_until[child["name"]] = time.monotonic() + rng.choice([1, 1, 11])


@pytest.mark.timeout(DURATION_SECONDS + 400)
def test_random_kills_never_double_lease_or_lose_device(start, work):
    stack = start("up", "--slots", SLOT_COUNT, "--silent")
    end, intervals = time.monotonic() + DURATION_SECONDS, {}
    with concurrent.futures.ThreadPoolExecutor(CLIENT_COUNT) as pool:
        clients = [
            pool.submit(run_client, stack, SEED + n, end, intervals) for n in range(CLIENT_COUNT)
        ]
        kill_random_processes(stack, random.Random(SEED), end)
    for future in clients:
        future.result()

    released = collections.defaultdict(float)
    for (port, _), (first, last) in sorted(intervals.items(), key=lambda item: item[1]):
        assert last < first or released[port] <= first
        released[port] = max(released[port], last)
    assert len(released) == SLOT_COUNT and any(
        c["restarts"] for c in stack.get_status()["children"]
    )
    wait_until(lambda: stack.get_queue() == {"free": SLOT_COUNT, "pending": 0}, 90)
    wait_until(lambda: len(get_descendants(stack.process.pid)) == 1 + 2 * SLOT_COUNT)
    assert not list(work.iterdir())
