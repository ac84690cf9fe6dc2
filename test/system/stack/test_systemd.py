"""The shipped units, under a real systemd: a user's instance, in namespaces of its own."""

import json
import os
import pathlib
import re
import subprocess
import sys

import psutil
import pytest
from harness import PROGRAM, ROOT, get_descendants, is_alive, wait_until

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="a private systemd takes root")
UNITS = ["rpcstack.service", "rpcstack@.service", "rpcstack.socket"]
BOOT = """for group; do echo $$ >"$group/cgroup.procs"; done
mount -t tmpfs none /run && mkdir -p /run/systemd/system /run/user/0 && ip link set lo up &&
exec /lib/systemd/systemd --user --unit=basic.target"""
CLIENT = """from tvm import rpc
import sys; sys.path.insert(0, sys.argv[1]); import pathlib, workloads
remote = rpc.connect_tracker("127.0.0.1", 9190).request("cpu")
workloads.check_add(remote, pathlib.Path(sys.argv[2]))"""


def install_units(directory, configuration):
    directory.mkdir(parents=True)
    for name in UNITS:
        text = (ROOT / "etc/systemd" / name).read_text().replace("/usr/bin/rpcstack", PROGRAM)
        (directory / name).write_text(text.replace("/etc/rpcstack", str(configuration)))
    return [directory / name for name in UNITS]


def test_units_pass_systemd_analyze(tmp_path):
    units = install_units(tmp_path / "units", tmp_path)
    result = subprocess.run(
        ["systemd-analyze", "verify", "--man=no", *units], capture_output=True, check=False
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


@pytest.fixture
def cgroups():
    """systemd takes over the cgroup that it starts in, with whatever else is there."""
    roots = [pathlib.Path("/sys/fs/cgroup", name) for name in [".", "systemd", "unified"]]
    own_groups = [
        root / f"rpcstack-{os.getpid()}" for root in roots if (root / "cgroup.procs").exists()
    ]
    try:
        for group in own_groups:
            group.mkdir()
    except OSError:
        pytest.skip("a private systemd takes a cgroup of its own")
    yield own_groups
    for group in own_groups:
        for directory, _, _ in os.walk(group, topdown=False):
            wait_until(lambda f=directory: not pathlib.Path(f, "cgroup.procs").read_text())
            os.rmdir(directory)


class Systemd:
    def __init__(self, home, mode, cgroups):
        self.home = home
        self.mode = "[stack]\nno-fork = true\n" if mode else ""
        for unit in install_units(home / ".config/systemd/user", home)[:2]:
            # A user's instance can neither switch users nor give a service mounts of its own.
            text = re.sub(r"(?m)^(User|PrivateTmp|Protect\w+)=.*", "", unit.read_text())
            text = text.replace("RuntimeDirectoryPreserve=yes", f"StandardError=append:{home}/log")
            unit.write_text(text.replace("WatchdogSec=30", "WatchdogSec=2"))
        self.environment = os.environ | {"HOME": str(home), "XDG_RUNTIME_DIR": "/run/user/0"}
        self.process = subprocess.Popen(
            ["unshare", "-mn", "sh", "-ec", BOOT, "sh", *cgroups], env=self.environment
        )
        wait_until(lambda: self.process.poll() is not None or self._is_up())
        assert self.process.poll() is None

    def _is_up(self):
        entered = psutil.Process(self.process.pid).name() == "systemd"
        return (
            entered and self.run("systemctl", "--user", "is-active", "basic.target").returncode == 0
        )

    def run(self, *command):
        enter = ["nsenter", "-t", str(self.process.pid), "--mount", "--net"]
        return subprocess.run(
            [*enter, *command], env=self.environment, capture_output=True, text=True, check=False
        )

    def run_systemctl(self, *arguments):
        result = self.run("systemctl", "--user", *arguments)
        assert result.returncode == 0, result.stderr + (self.home / "log").read_text()
        return result.stdout.strip()

    def get_property(self, name):
        return self.run_systemctl("show", "rpcstack.service", "--value", "-p", name)

    def configure(self, text, name="rpcstack"):
        (self.home / f"{name}.ini").write_text(self.mode + text)

    def get_children(self, *flags):
        status = json.loads(self.run(PROGRAM, "status", "--json", *flags).stdout)
        return {child["name"]: child for child in status["children"]}


@pytest.fixture
def systemd(tmp_path, mode, cgroups):
    (tmp_path / "log").touch()
    manager = Systemd(tmp_path, mode, cgroups)
    manager.configure("[server cpu]\n")
    yield manager
    manager.process.terminate()
    manager.process.wait()


def test_service_starts_reloads_restarts_child_and_stops(systemd, add_library):
    systemd.run_systemctl("start", "rpcstack.service")
    client = systemd.run(sys.executable, "-c", CLIENT, ROOT / "test/support", add_library)
    assert client.returncode == 0, client.stderr
    assert systemd.get_property("StatusText") == "2 of 2 children ready"
    assert (
        systemd.run(PROGRAM, "down").returncode == 0
        and systemd.get_property("SubState") == "running"
    )

    systemd.configure("[server cpu]\nslots = 2\n")
    systemd.run_systemctl("reload", "rpcstack.service")
    assert systemd.get_children()["cpu.1"]["state"] == "ready"
    systemd.configure("[server cpu]\nslots = many\n")
    assert systemd.run("systemctl", "--user", "reload", "rpcstack.service").returncode != 0

    os.kill(systemd.get_children()["cpu.0"]["pid"], 9)
    wait_until(lambda: systemd.get_children()["cpu.0"]["restarts"] == 1)
    processes = get_descendants(int(systemd.get_property("MainPID")))
    systemd.run_systemctl("stop", "rpcstack.service")
    assert (systemd.get_property("Result"), systemd.get_property("NRestarts")) == ("success", "0")
    assert not any(map(is_alive, processes))


def test_watchdog_restarts_hung_supervisor(systemd):
    systemd.run_systemctl("start", "rpcstack.service")
    first = int(systemd.get_property("WatchdogTimestampMonotonic"))
    wait_until(lambda: int(systemd.get_property("WatchdogTimestampMonotonic")) > first + 2_500_000)
    assert systemd.get_property("NRestarts") == "0"
    psutil.Process(int(systemd.get_property("MainPID"))).suspend()
    wait_until(
        lambda: (
            systemd.get_property("NRestarts") == "1"
            and systemd.get_property("SubState") == "running"
        )
    )


def test_socket_activates_tracker_for_device_host(systemd):
    systemd.configure("[tracker]\nport = 7000\n")
    systemd.configure("[server board]\ntracker = 127.0.0.1:9190\n", "device")
    systemd.run_systemctl("start", "rpcstack.socket")
    assert systemd.get_property("SubState") == "dead"
    systemd.run_systemctl("start", "rpcstack@device.service")
    assert "server:board" in systemd.run(PROGRAM, "query").stdout
    assert systemd.get_children()["tracker"]["port"] == 9190
    assert list(systemd.get_children("--name=device")) == ["board.0"]


def test_service_starts_without_reachable_tracker(systemd):
    systemd.configure("[server board]\ntracker = 127.0.0.1:9190\n", "device")
    systemd.run_systemctl("start", "rpcstack@device.service")
    assert systemd.get_children("--name=device")["board.0"]["state"] == "starting"
    systemd.run_systemctl("start", "rpcstack.service")
    wait_until(lambda: "server:board" in systemd.run(PROGRAM, "query").stdout)


def test_journal_lines_have_priorities(launch, tmp_path):
    with (tmp_path / "journal").open("w") as journal:
        stat = os.fstat(journal.fileno())
        environment = os.environ | {"JOURNAL_STREAM": f"{stat.st_dev}:{stat.st_ino}"}
        stack = launch("up", "--port=0", stderr=journal, env=environment).wait_ready()
    os.kill(stack.get_child("tracker")["pid"], 9)
    wait_until(lambda: "<3>supervisor: tracker: pid" in (tmp_path / "journal").read_text())
    assert "<6>supervisor: ready" in (tmp_path / "journal").read_text()
