"""A reload loses no variable, aborts no session, and never offers a device twice."""

import signal

import numpy as np
import pytest
import wire
from harness import RPCSTACK_SERVER, UPSTREAM_SERVER, find_free_port, run_rpcstack, wait_until
from rpcstack.vars import Vars


def get_states(stack):
    return {(child["name"], child["state"]) for child in stack.get_status()["children"]}


@pytest.mark.parametrize(
    "text", ["[vars other]", "[server a]", "[vars model]\nshards = 2", "[vars model]\nmode = async"]
)
def test_reload_that_would_lose_variables_is_refused(start, config, text):
    stack = start("up", *config("[tracker]\n[vars model]\n"))
    with Vars(stack.variables["RPCSTACK_VARS"], 0, 1) as service:
        service.declare("w", np.ones(2, "f"))
        service.wait()
        config(f"[tracker]\n{text}\n")
        result = stack.run_control("reload")
        assert result.returncode == 1 and "would lose its variables" in result.stderr
        kept = service.get("w")
        service.wait()
        assert kept.tolist() == [1, 1]


def test_reload_removes_empty_shard(start, config):
    stack = start("up", *config("[server a]\n[vars model]\n"))
    config("[server a]\n")
    assert stack.run_control("reload").returncode == 0
    wait_until(lambda: not stack.get_child("model.0"))


@pytest.mark.parametrize("section", ["old", "new"], ids=["changed", "renamed"])
@pytest.mark.parametrize(
    "command", ["", RPCSTACK_SERVER, UPSTREAM_SERVER], ids=["native", "rpcstack", "upstream"]
)
def test_reload_offers_device_only_after_session_ends(start, config, section, command):
    rest = "key = key\n" + (f"command = {command}\n" if command else "")
    stack = start("up", *config(f"[server old]\n{rest}env = A=1\n"))
    add_one = stack.open_session().get_function("rpc.test.addone")
    config(f"[server {section}]\n{rest}env = A=2\n")
    assert stack.run_control("reload").returncode == 0
    assert get_states(stack) - {("new.0", "waiting")} == {
        ("tracker", "ready"),
        ("old.0", "stopping"),
    }
    assert stack.get_queue()["free"] == 0 and add_one(1) == 2
    del add_one  # which ends the session
    wait_until(lambda: get_states(stack) == {("tracker", "ready"), (f"{section}.0", "ready")})
    assert stack.open_session().get_function("rpc.test.addone")(2) == 3


def test_drain_applies_to_starting_child(launch, config):
    port = find_free_port()
    head = f"[stack]\ncpus = shared\ntracker = 127.0.0.1:{port}\n[server a]\n[server b]\n"
    stack = launch("up", "--port=0", *config(head + "[server c]\n"))
    wait_until(lambda: stack.run_control("drain", "a").returncode == 0)
    config(head)
    wait_until(lambda: stack.run_control("reload").returncode == 0)
    tracker = launch("tracker", "--port", port).wait_ready()
    wait_until(lambda: get_states(stack) == {("a.0", "ready"), ("b.0", "ready")})
    tracker.wait_free(key="b")
    assert tracker.get_queue("a")["free"] == 0 and stack.run_control("resume").returncode == 0
    tracker.wait_free(key="a")


@pytest.mark.parametrize("by_signal", [False, True])
@pytest.mark.both_fork_modes
def test_reload_reopens_log_file(start, tmp_path, by_signal):
    log = tmp_path / "lab.log"
    stack = start("up", "--log-file", log)
    log.rename(tmp_path / "lab.log.1")
    if by_signal:
        stack.process.send_signal(signal.SIGHUP)
    else:
        assert stack.run_control("reload").returncode == 0
    wait_until(log.exists)
    stack.get_status()  # each child has now handled the reopen message
    wire.Session.lease(stack).close()
    wait_until(lambda: "session" in log.read_text())


def test_run_with_log_file_keeps_program_stderr(mode, tmp_path):
    log = tmp_path / "run.log"
    result = run_rpcstack(
        "run", *mode, "--port=0", "--log-file", log, "--", "sh", "-c", "echo a >&2"
    )
    assert (result.returncode, result.stderr) == (0, "a\n") and "ready" in log.read_text()


def test_reload_applies_log_format_to_supervisor(start, config):
    stack = start("up", *config("[server a]\n"))
    config("[stack]\nlog-format = json\n[server a]\n")
    assert stack.run_control("reload").returncode == 0
    assert any(line.startswith("{") and "reloaded" in line for line in stack.log.splitlines())
