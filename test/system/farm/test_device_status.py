"""What status, doctor and the log show of devices, also after drain and kick."""

import json
import os
import re
import signal
import socket
import subprocess

import pytest
import wire
from harness import (
    PROGRAM,
    find_free_port,
    get_upstream_options,
    run_rpcstack,
    suspend_process,
    wait_until,
)
from tvm.error import RPCError
from tvm.rpc.server import Server
from tvm.rpc.tracker import Tracker
from workloads import load


def get_device(stack, key):
    return next(device for device in stack.get_status()["devices"] if device["key"] == key)


def test_status_shows_holders_waiters_and_outcomes(stack, start, faults):
    start("server", "--key=remote", "--tracker", stack.address)
    with pytest.raises(RPCError):
        load(stack.open_session("remote"), faults)["abort"]()
    stack.open_session()
    sessions = [wire.Session.lease(stack), stack.open_session("remote")]
    waiter, phone = wire.TrackerPeer(stack.port), wire.TrackerPeer(stack.port)
    waiter.send_message([4, "key", "", 7])
    phone.offer("\x1b[2Jphone", "p:1", "5001")
    wait_until(lambda: (held := get_device(stack, "remote"))["session"] and held["idle_seconds"])

    status = stack.get_status()
    upstream, own, remote = sorted(status["devices"], key=lambda device: device["key"])
    assert own["holder"] == f"127.0.0.1:{sessions[0].socket.getsockname()[1]}"
    assert own["address"] == f"127.0.0.1:{stack.get_child('server.0')['port']}"
    for busy in own, remote:
        assert (busy["state"], busy["runtime"]) == ("busy", "builtin")
        assert busy["held_seconds"] > 0 and busy["idle_seconds"] > 0
    assert remote["holder"] == "127.0.0.1"
    assert [outcome for outcome, *_ in remote["recent"]] == ["crashed"]
    assert (upstream["state"], upstream["runtime"]) == ("free", None)
    assert upstream["address"] == "127.0.0.1:5001"
    assert status["sessions"] == {"crashed": 1, "completed": 1}
    (waiter_status,) = next(queue for queue in status["queues"] if queue["key"] == "key")["waiters"]
    assert waiter_status["priority"] == 7 and waiter_status["waited_seconds"] > 0

    text = stack.run_control("status").stdout
    assert own["holder"] in text and waiter_status["peer"] in text and "\\x1b[2Jphone" in text


def test_status_of_unregistered_server_shows_error(launch):
    server = launch("server", "--key=k", "--tracker", f"127.0.0.1:{find_free_port()}")
    server.wait_for_log("retrying until")
    assert "Connection refused" in server.get_child("server.0")["trouble"]
    assert get_device(server, "k")["state"] == "unregistered"


def test_status_watch_prints_changes_until_stack_stops(stack):
    command = [PROGRAM, "status", "--name", stack.name, "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        states = (json.loads(line)["devices"][0]["state"] for line in watcher.stdout)
        assert next(states) == "free"
        _session = stack.open_session()
        assert "busy" in states
        stack.stop()
        assert watcher.wait() != 0


def test_drain_survives_server_restart_until_resume(start):
    stack = start("up", "--slots=2")
    remote = stack.open_session()
    assert stack.run_control("drain", "key").returncode == 0
    stack.wait_free(0)
    assert remote.get_function("rpc.test.addone")(1) == 2
    del remote
    os.kill(stack.get_child("server.0")["pid"], signal.SIGKILL)
    wait_until(lambda: stack.get_child("server.0")["restarts"])
    wait_until(lambda: [d["state"] for d in stack.get_status()["devices"]] == ["drained"] * 2)
    assert stack.get_queue()["free"] == 0
    stack.run_control("resume", "server.1")
    stack.wait_free(1)
    stack.run_control("resume")
    stack.wait_free(2)
    wrong = stack.run_control("drain", "server.0", "absent")
    assert wrong.returncode == 1 and "'absent'" in wrong.stderr and stack.get_queue()["free"] == 2


def test_kick_raises_in_client_and_is_logged_as_json(start):
    stack = start("up", "--log-format=json")
    add_one = stack.open_session().get_function("rpc.test.addone")
    assert stack.run_control("kick", "server.0").returncode == 0
    with pytest.raises(RPCError, match="an operator ended this session") as kicked:
        add_one(1)
    stack.wait_free()
    records = [json.loads(line) for line in stack.log.splitlines()]
    (ended,) = [record for record in records if "session" in record]
    assert ended["session"] in str(kicked.value)
    assert (ended["outcome"], ended["source"], ended["level"]) == ("kicked", "server.0", "warning")
    assert ended["peer"].startswith("127.0.0.1:") and ended["seconds"] > 0


def run_doctor(port, *flags):
    return run_rpcstack("doctor", "--port", port, "--timeout=1", *flags)


def test_doctor_passes_with_rpcstack_and_upstream_peers(stack, monkeypatch):
    tracker = Tracker(**get_upstream_options())
    servers = [
        Server(key="upstream", tracker_addr=("127.0.0.1", port), **get_upstream_options())
        for port in (stack.port, tracker.port)
    ]
    stack.wait_free(1, "upstream")
    wait_until(lambda: wire.TrackerPeer(tracker.port).send_request([6])[1]["queue_info"])
    steps = ["lease", "connect", "upload", "download", "tensor"]
    for port, keys in [(stack.port, 2), (tracker.port, 1)]:
        monkeypatch.setenv("TVM_TRACKER_PORT", str(port))
        result = run_rpcstack("doctor")
        assert result.returncode == 0, result.stdout
        passed = re.findall(r"(\w+) +ok +[\d.]+ ms", result.stdout)
        assert [step for step in passed if step != "kernel"] == ["summary", *steps * keys]
    for process in [*servers, tracker]:
        process.terminate()


def test_doctor_failure_names_step_and_cause(stack, start):
    def get_last_line(*arguments):
        result = run_doctor(*arguments)
        assert result.returncode == 1
        return " ".join(result.stdout.splitlines()[-1].split())

    assert re.match("summary FAILED.*Connection refused", get_last_line(find_free_port()))
    assert re.match(
        "summary FAILED.*not a tracker", get_last_line(stack.get_child("server.0")["port"])
    )
    assert get_last_line(start("tracker").port) == "lease FAILED: no server has registered"
    assert get_last_line(stack.port, "--key=kye").endswith("the keys that exist are: key")
    with suspend_process(stack.get_child("server.0")["pid"]):
        assert re.match("connect FAILED.*did not finish the handshake", get_last_line(stack.port))
    _held = stack.open_session()
    assert "not tried: the device stayed busy" in run_doctor(stack.port).stdout
    assert get_last_line(stack.port).startswith("lease FAILED: all 1 devices stayed busy")
    lost = start("up", "--custom-addr", f"127.0.0.1:{find_free_port()}")
    assert re.match(
        "connect FAILED.*advertises an address that cannot be", get_last_line(lost.port)
    )


def test_doctor_suggests_admission_when_server_closes_connection(stack):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        mock_server = wire.TrackerPeer(stack.port)
        mock_server.offer("shut", "shut:1", listener.getsockname()[1])
        command = [PROGRAM, "doctor", "--key=shut", f"--tracker={stack.address}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            listener.accept()[0].close()
            assert "not admitted" in process.stdout.read()


def test_drained_device_keeps_recent_sessions(stack):
    stack.open_session()
    stack.wait_free()
    stack.run_control("drain")
    stack.wait_free(0)
    assert [session[0] for session in get_device(stack, "key")["recent"]] == ["completed"]


def test_drain_withdraws_offer_from_upstream_tracker(start):
    tracker = Tracker(**get_upstream_options())
    server = start("server", "--key=k", "--tracker", f"127.0.0.1:{tracker.port}")
    peer = wire.TrackerPeer(tracker.port)
    for command, free in [("drain", 0), ("resume", 1)]:
        server.run_control(command)
        wait_until(lambda n=free: peer.send_request([6])[1]["queue_info"]["k"]["free"] == n)
    tracker.terminate()
