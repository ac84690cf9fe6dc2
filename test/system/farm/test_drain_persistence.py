"""A drained device gets no session after a restart of its server, its tracker or its stack."""

import os
import signal

import pytest
from harness import RPCSTACK_SERVER, find_free_port, suspend_process, wait_until
from simulated_boards import write_script
from wire import TIMEOUT_SECONDS, Session, TrackerPeer


def get_states(stack):
    return {device["name"]: device["state"] for device in stack.get_status()["devices"]}


def wait_for_states(stack, expected):
    wait_until(lambda: get_states(stack) == expected)


def list_drain_files(tmp_path):
    return list(tmp_path.glob("state/rpcstack/drains/*.json"))


def kill_tracker(stack):
    tracker = stack.get_child("tracker")
    os.kill(tracker["pid"], signal.SIGKILL)
    wait_until(lambda: stack.get_child("tracker")["restarts"] > tracker["restarts"])


def register_upstream_server(tracker, port, key="key"):
    server = TrackerPeer(tracker.port)
    server.offer(key, f"{key}:{port}", port)
    return server


@pytest.fixture
def start_on_fixed_port(launch):
    port = find_free_port()
    return lambda *arguments: launch(*arguments, "--port", port).wait_ready()


@pytest.mark.both_fork_modes
@pytest.mark.parametrize("restart", ["process", "stack", "killed-stack"])
def test_drain_survives_tracker_restart(start_on_fixed_port, start, tmp_path, restart):
    tracker = start_on_fixed_port("tracker")
    start("server", "--key=key", "--tracker", tracker.address)
    assert tracker.run_control("drain", "--wait", "key").returncode == 0
    if restart == "process":
        kill_tracker(tracker)
    else:
        tracker.stop(signal.SIGTERM if restart == "stack" else signal.SIGKILL)
        wait_until(lambda: not is_listening(tracker.port))
        tracker = start_on_fixed_port("tracker")
    client = TrackerPeer(tracker.port)
    client.send_message([4, "key", "", 1])
    wait_for_states(tracker, {"server.0": "drained"})
    assert tracker.get_status()["devices"][0]["grants"] == 0
    assert tracker.run_control("resume", "key").returncode == 0
    assert Session(*client.read_reply()[1]).call("rpc.test.addone", 1) == 2
    assert list_drain_files(tmp_path) == []


def is_listening(port):
    try:
        TrackerPeer(port).close()
    except ConnectionRefusedError:
        return False
    except (OSError, EOFError):
        pass
    return True


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_drain_stays_with_one_of_two_servers_with_same_name(start, order):
    def register(index):
        server = TrackerPeer(tracker.port)
        report = {"id": f"id{index}", "name": "server.0", "state": "free"}
        server.send_request(
            [5, {"key": "server:key", "addr": [None, index + 1], "rpcstack": report}]
        )
        server.send_request([3, "key", [index + 1, "key:0"], None])
        return server

    tracker = start("tracker")
    _servers = [register(0), register(1)]
    tracker.run_control("drain", "127.0.0.1:1")
    kill_tracker(tracker)
    _servers = [register(index) for index in order]
    states = {device["address"]: device["state"] for device in tracker.get_status()["devices"]}
    assert states == {"127.0.0.1:1": "drained", "127.0.0.1:2": "free"}


def test_drain_follows_upstream_server_to_new_port(start):
    tracker = start("tracker")
    _servers = [register_upstream_server(tracker, port) for port in (1, 2)]
    tracker.run_control("drain", "127.0.0.1:1")
    kill_tracker(tracker)
    _servers = [register_upstream_server(tracker, port) for port in (2, 3)]
    assert get_states(tracker) == {"127.0.0.1:2": "free", "127.0.0.1:3": "drained"}


def test_drain_survives_upstream_server_reconnect_with_half_open_connection(start):
    tracker = start("tracker")
    half_open = register_upstream_server(tracker, 1)
    tracker.run_control("drain")
    _server = register_upstream_server(tracker, 1)
    assert tracker.get_queue()["free"] == 0
    half_open.close()
    wait_until(lambda: list(get_states(tracker).values()) == ["drained"])


def test_drained_lost_device_is_removed_only_by_name(start):
    tracker = start("tracker")
    server = register_upstream_server(tracker, 1, "board")
    tracker.run_control("drain")
    server.close()
    for port in range(2, 1030):  # more than the tracker retains
        register_upstream_server(tracker, port)
    wait_until(lambda: set(get_states(tracker).values()) == {"lost"})
    assert tracker.run_control("forget").returncode == 0
    assert get_states(tracker) == {"127.0.0.1:1": "lost"}
    assert tracker.run_control("forget", "board").returncode == 0
    kill_tracker(tracker)
    assert get_states(tracker) == {}


def test_stack_restart_resumes_local_servers_but_not_boards(
    start_on_fixed_port, config, tmp_path, monkeypatch
):
    ssh = write_script(
        tmp_path / "bin/ssh", f'for line; do :; done; HOME={tmp_path} exec sh -c "$line"'
    )
    monkeypatch.setenv("PATH", f"{ssh.parent}:{os.environ['PATH']}")
    flags = config("[server local]\n[server key]\nssh = pi@board\n")
    stack = start_on_fixed_port("up", *flags)
    assert stack.run_control("drain", "--wait").returncode == 0
    stack.stop()
    stack = start_on_fixed_port("up", *flags)
    assert get_states(stack) == {"local.0": "free", "key.0@board": "drained"}
    assert "devices that are still drained: 1" in stack.log and stack.get_queue()["free"] == 0
    assert stack.run_control("resume").returncode == 0
    assert Session.lease(stack).call("rpc.test.addone", 1) == 2


def test_drain_survives_reload_of_remote_server(start, config):
    tracker = start("tracker")
    remote = start("up", "--tracker", tracker.address, *config("[server key]\n"))
    tracker.run_control("drain")
    config("[server key]\nmax-session = 60\n")
    assert remote.run_control("reload").returncode == 0
    wait_for_states(tracker, {"key.0": "drained"})


def test_command_server_drained_by_own_stack_is_withheld_until_watcher_reconnects(
    start, config, tmp_path
):
    tracker = start("tracker")
    flags = config(f"[server key]\ncommand = {RPCSTACK_SERVER}\n")
    remote = start("up", "--tracker", tracker.address, *flags)
    assert remote.run_control("drain", "--wait").returncode == 0
    wait_until(lambda: list_drain_files(tmp_path))
    with suspend_process(remote.get_child("key.0")["pid"]):
        kill_tracker(tracker)
        wait_for_states(tracker, {"server.0": "drained"})
    assert remote.run_control("resume").returncode == 0
    assert Session.lease(tracker).call("rpc.test.addone", 1) == 2


def test_command_server_drained_by_own_stack_gets_no_session_when_it_restarts(start, config):
    tracker = start("tracker")
    flags = config(f"[server key]\ncommand = {RPCSTACK_SERVER}\n")
    remote = start("up", "--tracker", tracker.address, *flags)
    assert remote.run_control("drain", "--wait").returncode == 0
    client = TrackerPeer(tracker.port)
    client.send_message([4, "key", "", 1])
    os.kill(remote.get_child("key.0")["pid"], signal.SIGTERM)
    wait_until(
        lambda: (child := remote.get_child("key.0"))["restarts"] and child["state"] == "ready"
    )
    assert [device["grants"] for device in tracker.get_status()["devices"]] == [0]
    assert remote.run_control("resume").returncode == 0
    assert Session(*client.read_reply()[1]).call("rpc.test.addone", 1) == 2


def test_drain_with_unwritable_state_directory_applies_and_reports_error(start, tmp_path):
    (tmp_path / "state/rpcstack").touch()
    tracker = start("tracker")
    _server = register_upstream_server(tracker, 1)
    result = tracker.run_control("drain")
    assert result.returncode == 1 and "will not survive a restart" in result.stderr
    assert tracker.get_queue()["free"] == 0
    assert tracker.run_control("resume").returncode == 0 and tracker.get_queue()["free"] == 1


@pytest.mark.parametrize("contents", ["[{", '[{"key": 1}]', "{}"])
def test_tracker_with_corrupt_drain_file_refuses_to_start(launch, start, tmp_path, contents):
    tracker = launch("tracker", "--port", find_free_port()).wait_ready()
    _server = register_upstream_server(tracker, 1)
    tracker.run_control("drain")
    tracker.stop()
    (path,) = list_drain_files(tmp_path)
    path.write_text(contents)
    restarted = launch("tracker", "--port", tracker.port)
    assert restarted.process.wait(TIMEOUT_SECONDS) != 0 and str(path) in restarted.log
    assert path.read_text() == contents
