"""How long recovery takes, beside what rpcstack(7) promises."""

import contextlib
import os
import signal
import subprocess

import psutil
import wire
from contenders import WORK_DIRECTORY, RpcstackStack
from harness import (
    ROOT,
    find_free_port,
    get_descendants,
    is_alive,
    read_pid,
    suspend_process,
    wait_until,
)
from timing import format_value, measure_once, print_row

FAULTS = WORK_DIRECTORY / "faults.so"


def wait_free(stack, count=1):
    peer = wire.TrackerPeer(stack.port)
    wait_until(lambda: peer.send_request([6])[1]["queue_info"].get("key", {}).get("free") == count)


def start_spinning_session(stack):
    session = wire.Session.lease(stack)
    (WORK_DIRECTORY / "pid").unlink(missing_ok=True)
    session.begin(session.function(session.load(FAULTS), "spin"), str(WORK_DIRECTORY / "pid"))
    read_pid(WORK_DIRECTORY / "pid")
    return session


def time_crash(stack):
    session = wire.Session.lease(stack)
    segfault = session.function(session.load(FAULTS), "segfault")
    return measure_once(
        lambda: (session.begin(segfault), wire.TrackerPeer(stack.port).request_grant())
    )


def time_client_exit(stack):
    start_spinning_session(stack).close()
    return measure_once(lambda: wait_free(stack))


def make_stop_timer(signal_number):
    def time_stop(stack):
        _session, processes = start_spinning_session(stack), get_descendants(stack.process.pid)
        stack.process.send_signal(signal_number)
        return measure_once(lambda: wait_until(lambda: not any(map(is_alive, processes))))

    return time_stop


def time_unused_grant(stack):
    wire.TrackerPeer(stack.port).request_grant()
    return measure_once(lambda: wait_free(stack))


def time_suspended_server(stack):
    server = next(p for p in psutil.Process(stack.process.pid).children() if "server" in p.name())
    with suspend_process(server.pid):
        return measure_once(lambda: wait_free(stack, 0))


def time_tracker_restart(_):
    port = find_free_port()
    with contextlib.ExitStack() as running:
        with RpcstackStack("--port", port, command="tracker"):
            running.enter_context(RpcstackStack(f"--tracker=127.0.0.1:{port}"))
        with RpcstackStack("--port", port, command="tracker") as tracker:
            return measure_once(lambda: wait_free(tracker))


CASES = [
    ("a kernel crashes: device free", 1, time_crash),
    ("the client dies in a call: device free", 2, time_client_exit),
    ("TERM in a session: all gone", 1, make_stop_timer(signal.SIGTERM)),
    ("KILL in a session: all gone", 1, make_stop_timer(signal.SIGKILL)),
    ("the tracker returns: registered", 2, time_tracker_restart),
    ("a grant is not used: offered again", 5, time_unused_grant),
    ("an idle server freezes: withheld", 10, time_suspended_server),
]

if __name__ == "__main__":
    source = ROOT / "test/fixtures/kernels/faults.c"
    subprocess.run(["cc", "-std=gnu23", "-shared", "-fPIC", "-o", FAULTS, source], check=True)
    os.environ["TMPDIR"] = str(WORK_DIRECTORY)
    print_row("Recovery", "promised", "fork", "no-fork")
    for name, promised, measure in CASES:
        durations = []
        for flags in [], ["--no-fork"]:
            with RpcstackStack(*flags) as stack:
                durations.append(measure(stack))
        print_row(name, f"{promised} s", *map(format_value, durations))
