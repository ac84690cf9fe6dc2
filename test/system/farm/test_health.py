"""The tracker detects failing and lost devices, withholds them, and logs why clients wait."""

import getpass
import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from harness import find_free_port, wait_until
from hosts import create_network_or_skip
from wire import RemoteError, Session, TrackerPeer


def get_device(stack, name):
    return next((entry for entry in stack.get_status()["devices"] if entry["name"] == name), {})


def wait_for_state(stack, name, state):
    wait_until(lambda: get_device(stack, name).get("state") == state)
    return get_device(stack, name)


def open_session(stack, key="key", user=""):
    host, port, match_key = TrackerPeer(stack.port).send_request([4, key, user, 1])[1]
    return Session(host, port, match_key)


def count_failures(run_trial, count):
    def is_failure(trial_index):
        try:
            run_trial(trial_index)
        except RemoteError:
            return True
        return False

    with ThreadPoolExecutor(2) as clients:
        return sum(clients.map(is_failure, range(count)))


def call_kernel(session, library, name, *arguments):
    session.call(session.function(session.load(library), name), *arguments)


def test_device_whose_kernels_return_errors_is_rested(start, config, via, faults):
    broken = f"[server bad]\nkey = key\nvia = {via[1]}\nenv = FAIL=1\n"
    stack = start("up", *config(f"[server good]\nkey = key\n{broken}"))
    assert (
        0
        < count_failures(
            lambda _: call_kernel(open_session(stack), faults, "fail_if_configured"), 300
        )
        < 15
    )
    bad = wait_for_state(stack, "bad.0", "rested")
    assert bad["failures"]["other"] > 0 and "told to fail" in bad["last_error"]


def test_device_that_cannot_load_takes_under_five_percent_of_trials(start, config, handwritten):
    good = f"[server good]\nkey = key\nload-library = {handwritten('driver')}\n"
    stack = start("up", *config(f"{good}[server bad]\nkey = key\n[server other]\n"))
    candidate = handwritten("needs_driver")

    def run_trial(_):
        call_kernel(open_session(stack), candidate, "use_driver")

    failure_count = count_failures(run_trial, 300)
    assert 0 < failure_count < 15
    bad = wait_for_state(stack, "bad.0", "rested")
    assert bad["failures"] == {
        "load": failure_count,
        "crash": 0,
        "timeout": 0,
        "unused": 0,
        "other": 0,
    }
    assert "driver_works" in bad["last_error"]
    assert stack.get_status()["sessions"]["load-failed"] == failure_count
    assert re.search(r"key +bad\.0 +\d+ .*driver_works", stack.run_control("status").stdout)
    assert re.search("device bad.0 of key key is rested.*driver_works", stack.log)
    assert get_device(stack, "other.0")["state"] == "free"

    result = stack.run_control("doctor", "--json")
    results = {entry["name"]: entry for entry in json.loads(result.stdout)["devices"]}
    assert result.returncode == 1
    assert results["good.0"]["result"] == results["other.0"]["result"] == "ok"
    assert re.search("is rested.*driver_works", results["bad.0"]["reason"])

    stack.run_control("drain", "good")
    assert count_failures(run_trial, 2) == 2  # the last device is never rested
    stack.run_control("resume")
    stack.wait_free(2)
    assert get_device(stack, "bad.0")["state"] == "free"


@pytest.mark.parametrize(
    ("kind", "fault"), [("crash", "kill -KILL $PPID"), ("timeout", "sleep 600")]
)
def test_crashing_or_hanging_device_is_rested_until_recovered(
    start, config, faults, tmp_path, kind, fault
):
    (broken := tmp_path / "broken").touch()
    stack = start(
        "up",
        *config(
            f"[tracker]\nrecover-after = 0.01\nrecover-command = rm {broken}\n"
            f"[server good]\nkey = key\n[server bad]\nkey = key\nenv = BROKEN={broken}\n"
        ),
    )
    bad_port = stack.get_child("bad.0")["port"]

    def run_trial(_):
        host, port, match_key = TrackerPeer(stack.port).request_grant()
        limit = " -timeout=0.1" if port == bad_port and broken.exists() else ""
        call_kernel(
            Session(host, port, match_key + limit),
            faults,
            "shell",
            f'[ -e "$BROKEN" ] && {fault}',
        )

    wait_until(lambda: count_failures(run_trial, 10) >= 0 and "is rested" in stack.log)
    assert get_device(stack, "bad.0")["failures"][kind] >= 6
    stack.wait_for_log("recover-command for bad.0 exited with status 0")
    wait_until(lambda: count_failures(run_trial, 2) == 0 and "bad.0 of key key works" in stack.log)
    assert get_device(stack, "bad.0")["recoveries"] == 1


def test_unreachable_upstream_server_is_rested(stack):
    board = TrackerPeer(stack.port)
    board.offer("key", "key:0")
    for index in range(1, 80):
        host, port, match_key = TrackerPeer(stack.port).request_grant()
        if port != 1:
            Session(host, port, match_key).close()
            continue
        assert [board.send_request([7]) for _ in range(4)] == [[]] * 4
        board.offer("key", f"key:{index}")
    unreachable = wait_for_state(stack, "127.0.0.1:1", "rested")
    assert 0 < unreachable["failures"]["unused"] < 10
    assert "never connected" in unreachable["last_error"]


def test_only_device_of_key_is_unreachable_after_three_unused_grants(start):
    tracker = start("tracker")
    server, client = TrackerPeer(tracker.port), TrackerPeer(tracker.port)
    server.offer("key", "key:0")

    def run_grant(poll_count):
        """An upstream server polls only while no client has connected."""
        client.request_grant()
        for _ in range(poll_count):
            server.send_request([7])
        server.offer("key", "key:1")
        return get_device(tracker, "127.0.0.1:1")["state"]

    assert [run_grant(4) for _ in range(4)] == ["free", "free", "unreachable", "unreachable"]
    assert "3 clients in a row did not connect to 127.0.0.1:1" in tracker.log
    assert "unreachable" in client.send_request([1, {"key_status": "key"}])["reason"]
    assert run_grant(0) == "free"


def test_own_server_with_wrong_custom_address_is_unreachable_until_client_connects(start):
    stack = start("up", "--custom-addr", f"127.0.0.1:{find_free_port()}")
    client = TrackerPeer(stack.port)
    for _ in range(3):
        client.request_grant()
    wait_for_state(stack, "server.0", "unreachable")
    match_key = client.request_grant()[2]
    Session("127.0.0.1", stack.get_child("server.0")["port"], match_key).close()
    wait_for_state(stack, "server.0", "free")


def test_key_status_counts_one_key_and_creates_no_queue(start):
    tracker = start("tracker")
    servers = [TrackerPeer(tracker.port) for _ in range(5)]
    for port, server in enumerate(servers, 1):
        server.offer("other" if port == 5 else "key", f"key:{port}", port)
    client = TrackerPeer(tracker.port)
    client.request_grant()
    tracker.run_control("drain", "127.0.0.1:2")
    expected = {"devices": 3, "unavailable": 1, "free": 2, "pending": 0, "reason": None}
    assert client.send_request([1, {"key_status": "key"}]) == expected
    absent = client.send_request([1, {"key_status": "absent"}])
    assert absent["devices"] == 0 and absent["reason"].endswith("exist are: key, other")
    assert "absent" not in client.send_request([6])[1]["queue_info"]


def test_candidate_failures_rest_no_device(start, faults):
    stack = start("up", "--slots=3")

    def run_trial(trial_index):
        is_bad = trial_index < 40 or trial_index % 3
        call_kernel(open_session(stack), faults, *(["exit", 1] if is_bad else ["pid"]))

    assert count_failures(run_trial, 100) == 80
    wait_until(
        lambda: sum(entry["failures"]["crash"] for entry in stack.get_status()["devices"]) == 80
    )
    assert "rested" not in stack.log


@pytest.mark.both_fork_modes
def test_device_is_lost_until_it_returns_or_is_forgotten(start, tmp_path):
    command = f"env | grep ^RPCSTACK_DEVICE | sort >{tmp_path}/x && mv {tmp_path}/x {tmp_path}/env"
    tracker = start("tracker", "--recover-after=0.01", "--recover-command", command)
    flags = ["server", "--key=$(boom)", "--tracker", tracker.address]
    start(*flags).stop(signal.SIGKILL)
    lost = wait_for_state(tracker, "server.0", "lost")
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:]{8}Z", lost["lost_at"])
    wait_until(lambda: get_device(tracker, "server.0")["lost_seconds"] > lost["lost_seconds"])
    result = tracker.run_control("doctor")
    assert result.returncode == 1 and f"been lost since {lost['lost_at']}" in result.stdout
    wait_until((tmp_path / "env").exists)
    assert (tmp_path / "env").read_text().split() == [
        "RPCSTACK_DEVICE=server.0",
        "RPCSTACK_DEVICE_HOST=127.0.0.1",
        "RPCSTACK_DEVICE_KEY=$(boom)",
        "RPCSTACK_DEVICE_STATE=lost",
    ]
    tracker.wait_for_log("device server.0 of key $(boom) is lost")

    board = start(*flags)
    assert [(d["state"], d["lost_at"]) for d in tracker.get_status()["devices"]] == [("free", None)]
    refused = tracker.run_control("forget", "server.0")
    assert refused.returncode == 1 and "is not lost" in refused.stderr
    board.stop()
    wait_for_state(tracker, "server.0", "lost")
    assert tracker.run_control("forget", "server.0").returncode == 0
    assert tracker.get_status()["devices"] == []


def test_board_is_lost_while_server_reports_it_lost(start, tmp_path):
    command = f'echo "$RPCSTACK_DEVICE $RPCSTACK_DEVICE_HOST" >>{tmp_path}/output'
    tracker = start("tracker", "--recover-after=0.01", "--recover-command", command)
    server = TrackerPeer(tracker.port)
    report = {"id": "1", "name": "pi.0", "board": "pi4", "state": "lost", "trouble": "no route"}
    server.send_request([5, {"key": "server:pi", "addr": [None, 1], "rpcstack": report}])
    lost = get_device(tracker, "pi.0@pi4")
    assert (lost["state"], lost["last_error"]) == ("lost", "no route") and lost["lost_at"]
    assert "still runs" in tracker.run_control("forget").stderr
    tracker.wait_for_log("exited with status 0")
    assert (tmp_path / "output").read_text().startswith("pi.0@pi4 pi4\n")
    server.send_request([5, {"rpcstack": report | {"state": "free"}}])
    server.send_request([3, "pi", [1, "pi:1"], None])
    assert get_device(tracker, "pi.0@pi4")["state"] == "free"


def test_server_removed_by_reload_is_not_lost(start, config):
    stack = start("up", *config("[server a]\n[server b]\n"))
    config("[server a]\n")
    stack.run_control("reload")
    wait_until(lambda: [entry["name"] for entry in stack.get_status()["devices"]] == ["a.0"])


def test_lost_devices_over_limit_evict_oldest(start):
    tracker = start("tracker")
    for port in range(1, 1101):
        TrackerPeer(tracker.port).offer("k", "k:1", port)
    wait_until(lambda: {entry["state"] for entry in tracker.get_status()["devices"]} == {"lost"})
    names = [entry["name"] for entry in tracker.get_status()["devices"]]
    assert len(names) == 1024 and "127.0.0.1:1100" in names and "127.0.0.1:1" not in names
    assert tracker.run_control("forget").returncode == 0 and tracker.get_status()["devices"] == []


def test_remote_device_name_includes_host(launch):
    with create_network_or_skip(2) as network:
        tracker_host, board = network.hosts
        tracker = launch(
            "tracker", "--host", tracker_host.address, prefix=tracker_host.prefix
        ).wait_ready()
        for host in tracker_host, board:
            launch(
                "server", "--key=k", "--tracker", tracker.address, prefix=host.prefix
            ).wait_ready()
        assert tracker.run_control("drain", board.address).returncode == 0
        states = {entry["name"]: entry["state"] for entry in tracker.get_status()["devices"]}
        assert states == {"server.0": "free", f"server.0@{board.address}": "drained"}

        with board.inside():
            remote_client = TrackerPeer(tracker.port, tracker_host.address)
            record = remote_client.send_request([6])[1]["server_info"][0]
            assert (
                remote_client.send_request([1, {"watch": {"record": record, "withhold": True}}])
                == -1
            )
            assert remote_client.send_request([6])[1]["queue_info"]["k"]["free"] == 1


def test_waiting_request_is_logged_with_reason(start):
    stack = start("up", "--key=rasp")
    holder = open_session(stack, "rasp", user="alice")
    waiter, wrong_key_client = TrackerPeer(stack.port), TrackerPeer(stack.port)
    waiter.send_message([4, "rasp", "bob", 1])
    wrong_key_client.send_message([4, "raps", "", 1])
    program = f"{psutil.Process().name()}[{os.getpid()}]"
    held = wait_until(lambda: (own := get_device(stack, "server.0"))["program"] and own)
    assert (held["user"], held["account"], held["program"]) == ("alice", getpass.getuser(), program)
    output = stack.run_control("status").stdout
    assert "alice" in output and "bob" in output and program in output

    stack.wait_for_log("has been idle")
    absent, idle = re.findall("a request for key (.*)", stack.log)
    assert re.fullmatch("raps .*the keys that exist are: rasp", absent)
    assert re.match(r"rasp .*bob.*server\.0 has been idle for \d+ s", idle)
    assert idle.endswith(f"{holder.socket.getsockname()[1]}, alice, {held['account']}, {program}")
