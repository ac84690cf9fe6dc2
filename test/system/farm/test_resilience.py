"""A stack survives the failure of one child, keeps its name, and meets its documented limits."""

import json
import os
import pathlib
import resource
import shutil

import pytest
import wire
from harness import RPCSTACK_SERVER, find_free_port, make_tmpfs_prefix, run_rpcstack, wait_until


def test_restart_on_full_disk_is_retried_and_preserves_other_sessions(start, work):
    stack = start("up", "--slots=2", prefix=make_tmpfs_prefix(work, "size=1m,nr_inodes=30"))
    session = wire.Session.lease(stack)
    assert session.call("rpc.test.addone", 1) == 2
    work_in_namespace = pathlib.Path(f"/proc/{stack.process.pid}/root{work}")
    with pytest.raises(OSError, match="No space"):
        for index in range(30):
            (work_in_namespace / f"filler{index}").touch()
    idle = next(
        device["name"] for device in stack.get_status()["devices"] if device["state"] == "free"
    )
    os.kill(stack.get_child(idle)["pid"], 9)
    wait_until(lambda: stack.log.count("No space left on device; restarting") > 3)
    for filler in work_in_namespace.glob("filler*"):
        filler.unlink()
    stack.wait_free()
    assert session.call("rpc.test.addone", 2) == 3


def test_failing_command_server_is_reported_and_registers_later(start, config, tmp_path):
    command = f"test -e {tmp_path}/plugged && exec {RPCSTACK_SERVER}"
    stack = start("up", *config(f"[server cpu]\n[server phone]\ncommand = {command}\n"))
    phone = stack.get_child("phone.0")
    assert phone["state"] == "failed" and "status 1" in phone["trouble"]
    assert stack.open_session("cpu").get_function("rpc.test.addone")(1) == 2
    (tmp_path / "plugged").touch()
    stack.wait_free(key="phone")


@pytest.mark.parametrize(("first", "status"), [("cpu", 0), ("phone", 1)])
def test_run_requires_server_with_its_key(mode, config, first, status):
    sections = {"cpu": "[server cpu]\n", "phone": "[server phone]\ncommand = exit 1\n"}
    flags = config(sections.pop(first) + sections.popitem()[1])
    assert run_rpcstack("run", *mode, "--port=0", *flags, "--", "true").returncode == status


def test_control_socket_is_bound_by_real_path(stack, tmp_path):
    """systemd-tmpfiles does not remove sockets that /proc/net/unix lists."""
    path = tmp_path / f"run/rpcstack/{stack.name}.sock"
    assert len(str(path)) > 107 or f" {path}\n" in pathlib.Path("/proc/net/unix").read_text()


def test_stack_keeps_name_when_socket_is_removed(stack, tmp_path):
    (tmp_path / f"run/rpcstack/{stack.name}.sock").unlink()
    second = run_rpcstack("up", "--detach", "--port=0", "--name", stack.name)
    assert second.returncode == 1 and stack.name in second.stderr
    assert stack.run_control("down").returncode == 0 and stack.process.wait(5) == 0


def test_control_socket_is_recreated_with_its_directory(stack, tmp_path):
    shutil.rmtree(tmp_path / "run/rpcstack")
    wait_until(lambda: stack.run_control("status").returncode == 0)


def test_detach_returns_without_variables_to_print(mode, config):
    try:
        result = run_rpcstack("up", "--detach", *mode, "--port=0", *config("[web]\n"))
        assert (result.returncode, result.stderr) == (0, "")
        assert run_rpcstack("status").returncode == 0
    finally:
        assert run_rpcstack("down").returncode == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[stack]\nvars = 1\n[server vars]", "has the name"),
        ("[server a]\n[vars a]", "name"),
        ("[tracker]\nport = 20001\n[web]\nport = 20001", "port 20001"),
        ("[server a]\nport = 20001\n[server b]\nport = 20001", "port 20001"),
        ("[server a]\nslots = 3\nport = 20001\nport-end = 20003", "every port"),
        ("[tracker]\nhost = 0.0.0.0\n[server a]", "only on loopback"),
        ("[server a]\nenv = A=0, B=2", "A=0,"),
    ],
)
def test_check_rejects_conflicting_settings(config, text, cause):
    result = run_rpcstack("check", *config(text))
    assert result.returncode == 2 and cause in result.stderr


def test_port_range_skips_fixed_port_of_other_child(launch, config):
    port = find_free_port()
    text = f"[server a]\nport = {port}\nport-end = {port + 2}\n[web]\nport = {port}\n"
    flags = config(f"[tracker]\nport = 0\n{text}")
    stack = launch("up", *flags).wait_ready()
    assert (stack.get_child("web")["port"], stack.get_child("a.0")["port"]) == (port, port + 1)


def test_section_env_extends_stack_env(start, config):
    stack = start("up", *config("[stack]\nenv = A=1 B=1\n[server a]\nenv = B=2\n"))
    variables = (
        pathlib.Path(f"/proc/{stack.get_child('a.0')['pid']}/environ").read_text().split("\0")
    )
    assert {"A=1", "B=2"} <= set(variables) and "B=1" not in variables


def test_slots_start_despite_low_soft_open_file_limit(start):
    limits = (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    stack = start(
        "up", "--slots=50", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    )
    assert stack.get_queue()["free"] == 50


@pytest.mark.parametrize(("keys", "waiters"), [(65_535, 65_535), (600, 600_000)])
def test_status_succeeds_at_tracker_limits(start, keys, waiters):
    stack = start("up", "--hang-timeout=60")
    names = [str(index).ljust(1024 if keys == waiters else 0, "k") for index in range(keys)]
    requests = [wire.encode_frame(json.dumps([4, name, "", 1]).encode()) for name in names]
    peers = []
    for first in range(0, waiters, 1000):
        peers.append(wire.TrackerPeer(stack.port))
        indexes = range(first, min(first + 1000, waiters))
        peers[-1].send(b"".join(requests[index % keys] for index in indexes))
        peers[-1].send_request([1])
    status = stack.get_status()
    assert sum(queue["pending"] for queue in status["queues"]) == waiters
    assert status["children"][0]["restarts"] == 0


def test_trace_logs_each_state_transition(start, monkeypatch):
    monkeypatch.setenv("RPCSTACK_TRACE", "1")
    stack = start("up", "--join-timeout=10")
    assert stack.stop() == 0
    lines = [
        line.split("server.0: ")[-1] for line in stack.log.splitlines() if "server.0: " in line
    ]
    assert [line.split(", on ")[1] for line in lines if ", on " in line] == [
        "start",
        "ready",
        "stop",
        "exit",
    ]
