"""The stacks to compare."""

import contextlib
import logging
import os
import pathlib
import subprocess
import tempfile

import harness
import psutil
import wire
from tvm import rpc
from tvm.rpc.server import Server
from tvm.rpc.tracker import Tracker

TEMP_DIRECTORY = tempfile.TemporaryDirectory(prefix="rpcstack-bench-")
WORK_DIRECTORY = pathlib.Path(TEMP_DIRECTORY.name)
logging.disable(logging.WARNING)


def start_quietly(start, *args, **options):
    """Starts one of TVM's programs, which log every download even with silent=True."""
    stderr = os.dup(2)
    with (WORK_DIRECTORY / "tvm.log").open("a") as log:
        os.dup2(log.fileno(), 2)
    try:
        return start(*args, **options)
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


class Contender(contextlib.AbstractContextManager):
    host = "127.0.0.1"
    port = None

    def open_session(self, **options):
        return rpc.connect_tracker(self.host, self.port).request("key", **options)

    def get_memory_size(self):
        """The proportional set size of all its processes, in bytes."""
        roots = [psutil.Process(pid) for pid in self.pids]
        tree = roots + [child for root in roots for child in root.children(recursive=True)]
        return sum(process.memory_full_info().pss for process in tree)


class UpstreamStack(Contender):
    """TVM's Python tracker and servers, started as its LocalRPC does."""

    def __init__(self, slots=1, host="127.0.0.1"):
        self.host = host
        ports = {"host": self.host, "port": 9190, "port_end": 12345, "silent": True}
        tracker = Tracker(**ports)
        self.port = tracker.port
        address = (self.host, self.port)
        self.parts = [
            start_quietly(Server, key="key", tracker_addr=address, **ports) for _ in range(slots)
        ]
        self.parts.append(tracker)
        self.pids = [part.proc._proc.pid for part in self.parts]
        self.wait_free(slots)

    def wait_free(self, count):
        def is_free():
            queues = wire.TrackerPeer(self.port, self.host).send_request([6])[1]["queue_info"]
            return queues.get("key", {}).get("free") == count

        harness.wait_until(is_free)

    def __exit__(self, *_):
        # Their own terminate() reaches the tracker on loopback only.
        for part in self.parts:
            part.proc.kill()
            part.proc = None


class RpcstackStack(Contender):
    def __init__(self, *flags, command="up", prefix=()):
        self.log = (WORK_DIRECTORY / "rpcstack.log").open("a")
        self.process = subprocess.Popen(
            [*prefix, harness.PROGRAM, command, "--name=", *map(str, flags)],
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
        )
        self.variables = harness.parse_variables(self.process.stdout.read())
        self.host = next(v for name, v in self.variables.items() if name.endswith("_HOST"))
        self.port = next(int(v) for name, v in self.variables.items() if name.endswith("_PORT"))
        self.pids = [self.process.pid]

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()
        self.process.stdout.close()
        self.log.close()


VARIANTS = {
    "built-in": ["--runtime=builtin"],
    "installed": [f"--runtime={harness.TVM_LIBRARIES}"],
    "no-fork": ["--runtime=builtin", "--no-fork"],
    "both": [f"--runtime={harness.TVM_LIBRARIES}", "--no-fork"],
}
