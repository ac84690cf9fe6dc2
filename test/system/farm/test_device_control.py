"""drain, resume and kick work for every kind of server, or report why they cannot."""

import json
import os
import subprocess

import pytest
import wire
from harness import PROGRAM, RPCSTACK_SERVER, UPSTREAM_SERVER, get_upstream_options, wait_until
from tvm.rpc.tracker import Tracker
from wire import Session, TrackerPeer


def get_states(stack):
    return [device["state"] for device in stack.get_status()["devices"]]


@pytest.mark.parametrize("kind", ["own", "remote", "command", "command-remote"])
def test_drain_wait_returns_after_session_ends(start, config, kind):
    command = f"command = {RPCSTACK_SERVER}" if "command" in kind else ""
    if "remote" in kind:
        tracker = start("tracker")
        board = start("up", "--tracker", tracker.address, *config(f"[server key]\n{command}"))
        stack = board if command else tracker
    else:
        stack = tracker = start("up", *config(f"[server key]\n{command}"))
    session = Session.lease(tracker)
    with subprocess.Popen([PROGRAM, "drain", "--wait", "--name", stack.name, "key"]) as drain:
        wait_until(lambda: get_states(tracker) == ["draining"])
        assert session.call("rpc.test.addone", 1) == 2 and drain.poll() is None
        session.close()
        assert drain.wait(wire.TIMEOUT_SECONDS) == 0
    assert get_states(stack) == ["drained"] and tracker.get_queue()["free"] == 0
    assert stack.run_control("resume").returncode == 0
    assert Session.lease(tracker).call("rpc.test.addone", 1) == 2


def test_upstream_server_stays_drained_after_reconnect(start):
    tracker = start("tracker")
    phone = TrackerPeer(tracker.port)
    phone.offer("k", "k:1", 5001)
    assert tracker.run_control("drain", "--wait", "127.0.0.1:5001").returncode == 0
    phone.close()
    wait_until(lambda: get_states(tracker) == ["lost"])
    phone = TrackerPeer(tracker.port)
    phone.offer("k", "k:2", 5001)
    assert get_states(tracker) == ["drained"] and tracker.get_queue("k")["free"] == 0
    assert tracker.run_control("resume", "k").returncode == 0
    assert TrackerPeer(tracker.port).request_grant("k")[2] == "k:2"


def test_grant_cancelled_by_drain_is_no_failure(stack):
    TrackerPeer(stack.port).request_grant()
    assert stack.run_control("drain", "--wait").returncode == 0
    stack.run_control("resume")
    stack.wait_free()
    assert stack.get_status()["devices"][0]["last_error"] is None


def test_unsupported_control_reports_cause(start, launch, config):
    def get_error(stack, *arguments):
        result = stack.run_control(*arguments)
        assert result.returncode == 1
        return result.stderr

    tracker = start("tracker")
    assert "knows of no device" in get_error(tracker, "drain")
    board = start("server", "--key=key", "--tracker", tracker.address)
    assert "did not start its server" in get_error(tracker, "kick", "key")
    board.run_control("drain")
    wait_until(lambda: get_states(tracker) == ["drained"])
    assert "run resume there" in get_error(tracker, "resume", "server.0")

    upstream = Tracker(**get_upstream_options())
    text = f"[server a]\ntracker = 127.0.0.1:{upstream.port}\ncommand = {RPCSTACK_SERVER}"
    stack = start("up", *config(text))
    assert "cannot control a.0" in get_error(stack, "drain")
    refused = launch("up", "--port=0", *config(f"{text}\nmax-session = 9"))
    assert refused.process.wait(wire.TIMEOUT_SECONDS) != 0
    assert "max-session cannot be enforced" in refused.log
    upstream.terminate()


def test_max_session_restarts_upstream_command_server(start, config):
    stack = start("up", *config(f"[server key]\nmax-session = 0.5\ncommand = {UPSTREAM_SERVER}\n"))
    host, port, match_key = TrackerPeer(stack.port).request_grant()
    session = wire.HandshakeClient(port, f"client:{match_key}", host)
    assert session.read_handshake_reply() == "server:key" and session.is_closed()
    stack.wait_for_log("a session outlasted max-session; restarting")
    (device,) = stack.get_status()["devices"]
    assert (device["name"], device["failures"]["timeout"]) == ("key.0", 1)


def test_kick_ends_command_server_session(start, config):
    stack = start("up", *config(f"[server key]\ncommand = {RPCSTACK_SERVER}\n"))
    session = Session.lease(stack)
    assert stack.run_control("kick", "key.0").returncode == 0
    with pytest.raises((wire.RemoteError, EOFError)):
        session.read_reply()
    stack.wait_free()
    assert stack.get_status()["sessions"]["kicked"] == 1


@pytest.mark.both_fork_modes
def test_command_server_output_follows_log_rotation(start, config, tmp_path):
    log_path, fifo = tmp_path / "stack.log", tmp_path / "fifo"
    os.mkfifo(fifo)
    command = f"echo before; (cat {fifo}; cat {fifo} >&2) & {RPCSTACK_SERVER}"
    stack = start("up", "--log-file", log_path, *config(f"[server key]\ncommand = {command}\n"))
    wait_until(lambda: "before" in log_path.read_text())
    rotated_path = log_path.rename(tmp_path / "stack.log.1")
    assert stack.run_control("reload").returncode == 0
    for line in "to stdout\n", "to stderr\n":
        fifo.write_text(line)
        wait_until(lambda line=line: line in log_path.read_text())
        assert line not in rotated_path.read_text()


def test_command_output_is_json_in_json_log(start, config):
    text = f"""[tracker]
recover-after = 0.01
recover-command = printf 'recovering "now"'; echo >&2
[server key]
command = printf 'a "quoted" {{line\\n'; exec {RPCSTACK_SERVER}
"""
    stack = start("up", "--log-format=json", *config(text))
    TrackerPeer(stack.port).offer("lost", "lost:1")
    stack.wait_for_log("recovering ")
    stack.stop()
    records = map(json.loads, stack.log.splitlines())
    messages = {(record["source"], record["message"]) for record in records}
    assert {("key.0", 'a "quoted" {line'), ("tracker", 'recovering "now"')} <= messages
