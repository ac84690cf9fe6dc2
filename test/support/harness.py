"""Starts real stacks, and waits for their events."""

import contextlib
import json
import linecache
import os
import pathlib
import select
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import tvm
from tvm import rpc
from wire import TIMEOUT_SECONDS

ROOT = pathlib.Path(__file__).resolve().parents[2]
PROGRAM = str(pathlib.Path(os.environ.get("RPCSTACK", ROOT / "build/rpcstack")).resolve())
TVM_LIBRARIES = str(pathlib.Path(tvm.__file__).parent / "lib")
WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
WORKER_PORTS = iter(range(20000 + 500 * WORKER, 20500 + 500 * WORKER, 2))
UPSTREAM_SERVER = (
    f"{sys.executable} -m tvm.exec.rpc_server --host $RPCSTACK_HOST --port $RPCSTACK_PORT"
    " --port-end $RPCSTACK_PORT_END --key $TVM_TRACKER_KEY"
    " --tracker $TVM_TRACKER_HOST:$TVM_TRACKER_PORT"
)
RPCSTACK_SERVER = UPSTREAM_SERVER.replace(
    f"{sys.executable} -m tvm.exec.rpc_server", f"{PROGRAM} server"
)


_open_stacks = []


def _describe_timeout(condition, last_value, timeout):
    code = getattr(condition, "__code__", None)
    source = linecache.getline(code.co_filename, code.co_firstlineno).strip() if code else condition
    logs = "".join(f"\n--- log of {stack.name}:\n{stack.log[-4000:]}" for stack in _open_stacks)
    return f"timeout after {timeout} s in: {source}\nlast value: {last_value!r}{logs}"


def wait_until(condition, timeout=TIMEOUT_SECONDS):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, _describe_timeout(condition, value, timeout)
        time.sleep(0.005)
    return value


def run_rpcstack(*args, **options):
    """Runs a command to completion."""
    options = {"capture_output": True, "text": True, "timeout": 90, "check": False} | options
    return subprocess.run([PROGRAM, *map(str, args)], **options)


def parse_variables(text):
    return dict(line.split("=", 1) for line in text.splitlines())


def find_free_port():
    """Returns a port outside the ephemeral range, the default ranges and other workers' ranges."""
    for port in WORKER_PORTS:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError(f"pytest worker {WORKER} has exhausted its port range")


def get_upstream_options():
    """Returns options that bind one of TVM's own programs to loopback and a non-default port."""
    port = find_free_port()
    return {"host": "127.0.0.1", "port": port, "port_end": port + 1, "silent": True}


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def get_descendants(pid):
    return [p for p in psutil.Process(pid).children(recursive=True) if is_alive(p)]


def read_pid(path):
    """Returns the process whose pid a kernel or a script writes to `path`."""
    wait_until(lambda: path.exists() and path.read_text().endswith("\n"))
    return psutil.Process(int(path.read_text()))


@contextlib.contextmanager
def suspend_process(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


class Stack:
    """A starting command in the foreground, with its log in a file."""

    def __init__(self, name, directory, args, prefix=(), **options):
        self.name = name
        self.log_path = directory / f"{name}.log"
        self.variables = {}
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                [*prefix, PROGRAM, args[0], "--name", name, *map(str, args[1:])],
                **{"stdout": subprocess.PIPE, "stderr": log, "text": True} | options,
            )
        _open_stacks.append(self)

    def wait_ready(self):
        assert select.select([self.process.stdout], [], [], TIMEOUT_SECONDS)[0], self.log
        self.variables = parse_variables(os.read(self.process.stdout.fileno(), 65536).decode())
        assert self.variables, self.log
        return self

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def wait_for_log(self, text):
        wait_until(lambda: text in self.log)

    def _get_variable(self, suffix):
        return next(value for name, value in self.variables.items() if name.endswith(suffix))

    @property
    def host(self):
        return self._get_variable("_HOST")

    @property
    def port(self):
        return int(self._get_variable("_PORT"))

    @property
    def address(self):
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def connect_tracker(self):
        return rpc.connect_tracker(self.host, self.port)

    def open_session(self, key=None, **options):
        return self.connect_tracker().request(key or self.variables["TVM_TRACKER_KEY"], **options)

    def get_queue(self, key="key"):
        return self.connect_tracker().summary()["queue_info"].get(key, {"free": 0, "pending": 0})

    def wait_free(self, count=1, key="key"):
        wait_until(lambda: self.get_queue(key)["free"] == count)

    def run_control(self, command, *args):
        return run_rpcstack(command, "--name", self.name, *args)

    def get_status(self):
        result = self.run_control("status", "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def get_child(self, name):
        return next((c for c in self.get_status()["children"] if c["name"] == name), None)

    def get_worker(self, server="server.0"):
        parent = psutil.Process(self.get_child(server)["pid"])
        return wait_until(lambda: [p for p in parent.children() if "worker" in p.name()])[0]

    def stop(self, signal_number=signal.SIGTERM):
        self.process.send_signal(signal_number)
        return self.process.wait(TIMEOUT_SECONDS)

    def close(self):
        if self in _open_stacks:
            _open_stacks.remove(self)
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            try:
                self.stop()
            finally:
                self.process.kill()
        if self.process.stdout:
            self.process.stdout.close()


def make_tmpfs_prefix(directory, options):
    """Returns a command prefix that mounts a private tmpfs on `directory`."""
    prefix = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o {options} none "$0" && exec "$@"']
    if subprocess.call([*prefix, directory, "true"]) != 0:
        pytest.skip("this user may not mount a file system")
    return [*prefix, directory]
