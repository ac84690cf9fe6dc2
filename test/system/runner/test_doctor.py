"""doctor tests every device; doctor and query find the running stack."""

import json

import pytest
from harness import get_upstream_options, make_tmpfs_prefix, run_rpcstack
from tvm.rpc.tracker import Tracker
from wire import Session


@pytest.fixture
def mode():
    return []


def run_doctor(*flags, status=0):
    result = run_rpcstack("doctor", "--json", *flags)
    assert result.returncode == status, result.stdout + result.stderr
    return json.loads(result.stdout)["devices"]


def test_doctor_skips_only_busy_and_drained_devices(start):
    stack = start("up", "--slots=4")
    held = Session.lease(stack)
    busy, drained, *others = sorted(stack.get_status()["devices"], key=lambda d: d["state"])
    stack.run_control("drain", drained["name"])
    devices_by_name = {
        each["name"]: each for each in run_doctor("--name", stack.name, "--timeout=1")
    }
    assert devices_by_name[busy["name"]]["reason"] == "the device stayed busy"
    assert devices_by_name[drained["name"]]["reason"] == "the device is drained"
    for device in others:
        assert devices_by_name[device["name"]]["result"] == "ok"
        assert devices_by_name[device["name"]]["address"] == device["address"]
        assert devices_by_name[device["name"]]["steps"][-1]["step"] == "kernel"
    assert held.call("rpc.test.addone", 1) == 2


def test_doctor_with_tvm_tracker_tests_every_device(start):
    tracker = Tracker(**get_upstream_options())
    stack = start("server", "--slots=3", "--key=k", "--tracker", f"127.0.0.1:{tracker.port}")
    tested_addresses = [
        each["address"] for each in run_doctor("--port", tracker.port) if each["result"] == "ok"
    ]
    assert sorted(tested_addresses) == sorted(
        device["address"] for device in stack.get_status()["devices"]
    )
    tracker.terminate()


def test_doctor_and_query_find_running_stack(launch):
    assert run_rpcstack("query", "--name=absent").returncode == 3
    assert "give only one" in run_rpcstack("doctor", "--name=a", "--port=1").stderr
    assert run_rpcstack("up", "--detach", "--port=0", "--key=mine").returncode == 0
    try:
        assert "server:mine" in run_rpcstack("query").stdout
        assert [each["key"] for each in run_doctor()] == ["mine"]
        other = launch("up", "--port=0", "--key=other").wait_ready()
        assert "server:other" in other.run_control("query").stdout
    finally:
        run_rpcstack("down")


def test_doctor_runs_kernel_locally_and_on_board(start, runtime, via):
    for flags in [[], via]:
        (device,) = run_doctor("--name", start("up", "--runtime", runtime, *flags).name)
        assert (device["steps"][-1]["step"], device["result"]) == ("kernel", "ok")


def test_doctor_with_full_work_directory_fails(start, work):
    stack = start("up", prefix=make_tmpfs_prefix(work, "size=4k,nr_inodes=2"))
    (device,) = run_doctor("--name", stack.name, status=1)
    assert device["result"] == "failed" and "No space left" in json.dumps(device)
