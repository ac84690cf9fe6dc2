"""The configuration file, reloading it, and command servers."""

import os
import signal

import psutil
import pytest
import wire
from harness import (
    PROGRAM,
    ROOT,
    RPCSTACK_SERVER,
    UPSTREAM_SERVER,
    is_alive,
    parse_variables,
    read_pid,
    run_rpcstack,
    wait_until,
)
from workloads import check_add, load

CANONICAL_CONFIG = """[stack]
max-session = 60
no-fork = true
[tracker]
port = 9300
[server a]
key = board:1
env = A=1 B='x ; y'
"""


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CANONICAL_CONFIG.replace("\n", "\r\n"),
        CANONICAL_CONFIG.replace("\n", "\r").rstrip(),
        CANONICAL_CONFIG.replace("\n", "\n\t  "),
        CANONICAL_CONFIG.replace("[stack]", "[ Stack ]").replace("max-session", "MAX_Session"),
        CANONICAL_CONFIG.replace("board:1", '"board:1"').replace("= 60", ": '60'"),
        CANONICAL_CONFIG.replace("\n", " # port = 1\n", 3).replace("9300", "9300\t; a 'note'"),
        f"# {'long ' * 999} port = 1\n{CANONICAL_CONFIG}".replace("board:1", " " * 999 + "board:1"),
    ],
    ids=["windows", "old-mac", "indented", "case", "quoted", "comments", "long-lines"],
)
def test_config_syntax_variants_give_same_plan(config, text):
    expected = run_rpcstack("check", *config(CANONICAL_CONFIG)).stdout
    assert "env = A=1 B='x ; y'" in expected and "key = board:1" in expected
    assert run_rpcstack("check", *config(text)).stdout == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[stack]\n\nprot = 1", "3: unknown key 'prot'"),
        ("[tracker]\nport = 1\nPORT = 2", "3: key 'PORT' is repeated"),
        ("[tracker]\r\nport = many", "2: key 'port': 'many' is not an integer"),
        ("[tracker]\nslots = 1", "2: key 'slots' does not belong"),
        ("port = 1", "1: key 'port' comes before any section"),
        ("[stack]\nsilent", "2: 'silent' is neither"),
        ("[stak]", "1: unknown section [stak]"),
        ("[server]", "1: write [server] as [server NAME]"),
        ("[server a\n", "1: '[server a' lacks its closing ]"),
        ("[server a] slots = 2", "1: 'slots = 2' follows"),
        ("[server a]\n[server a]", "2: [server a] repeats the name at"),
        ("\n[server a]\nstop-command = x", "2: stop-command needs a command"),
        ("[stack]\nallow = private\n[server a]\ncommand = x", "3: allow has no effect"),
        ("[server a]\nkeep = a\nwork-dir = b", "1: work-dir has no effect"),
        ("[tracker]\nrecover-after = 5", "1: recover-after has no effect"),
        ("[tracker]\nport = 0\nport-end = 5", "1: port-end has no effect"),
        ("[stack]".encode("utf-16"), "1: this is not UTF-8"),
    ],
)
def test_config_error_names_file_and_line(config, text, cause):
    for command in ["check", "up"]:
        result = run_rpcstack(command, *config(text))
        assert (result.returncode, result.stdout) == (2, "")
        assert f"stack.ini:{cause}" in result.stderr


@pytest.mark.parametrize("name", ["rpcstack.ini", "systemd/rpcstack.ini", "systemd/device.ini"])
def test_sample_config_is_valid(config, name):
    text = (ROOT / "etc" / name).read_text().replace("group:rpcstack", "group:root")
    assert run_rpcstack("check", *config(text)).returncode == 0


def test_flags_override_sections_and_sections_override_stack(config):
    file = config("[stack]\nmax-session=1\nidle-timeout=1\nslots=2\n[server a]\nmax-session=2\n")
    assert run_rpcstack("check", *file).stdout.count("max-session = 2\n    idle-timeout = 1") == 2
    assert (
        run_rpcstack("check", *file, "--max-session=3", "--slots=1").stdout.count("session = 3")
        == 1
    )


def test_config_without_tracker_section_joins_remote_tracker(start, config):
    tracker = start("tracker")
    stack = start("up", *config(f"[stack]\ntracker = {tracker.address}\n[server a]\n[server b]\n"))
    assert [child["name"] for child in stack.get_status()["children"]] == ["a.0", "b.0"]
    assert stack.port == tracker.port
    assert tracker.get_queue("a")["free"] == tracker.get_queue("b")["free"] == 1


@pytest.mark.both_fork_modes
def test_section_cpus_and_env_reach_workers(start, config, faults):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    listed = ",".join(map(str, cpus))
    stack = start("up", *config(f"[server a]\nslots={len(cpus)}\ncpus={listed}\nenv=A='$x y'\n"))
    assert [stack.get_worker(f"a.{n}").cpu_affinity() for n in range(len(cpus))] == [
        [c] for c in cpus
    ]
    assert load(stack.open_session(), faults)["getenv"]("A") == "$x y"


def test_reload_adds_changes_and_removes_servers_without_ending_sessions(start, config):
    stack = start(
        "up", *config("[server kept]\n[server gone]\n[server changed]\n"), "--cpus=shared"
    )
    sessions = {key: stack.open_session(key) for key in ["kept", "gone", "changed"]}
    before = {child["name"]: child for child in stack.get_status()["children"]}

    config("[server kept]\nslots = 2\n[server changed]\nkey = renamed\n[server new]\n")
    assert stack.run_control("reload").returncode == 0
    assert [stack.get_queue(key)["free"] for key in ["kept", "new", "renamed"]] == [1, 1, 0]
    assert [s.get_function("rpc.test.addone")(1) for s in sessions.values()] == [2, 2, 2]

    sessions.clear()
    stack.wait_free(2, "kept")
    stack.wait_free(1, "renamed")
    wait_until(lambda: not stack.get_child("gone.0"))
    assert stack.get_queue("gone")["free"] == stack.get_queue("changed")["free"] == 0
    assert stack.get_child("kept.0")["pid"] == before["kept.0"]["pid"]
    assert stack.get_child("changed.0")["port"] == before["changed.0"]["port"]

    config("[server kept]\n")
    stack.process.send_signal(signal.SIGHUP)
    wait_until(lambda: [c["name"] for c in stack.get_status()["children"]] == ["tracker", "kept.0"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[server b]\nslots = x", "stack.ini:2: key 'slots'"),
        ("[server b]\nruntime = /absent", "/absent holds no"),
        ("[server b]\n[server c]\nhost = fe80::1", "cannot listen on"),
        ("[stack]\nlog-file = other.log\n[server b]", "changing log-file takes a restart"),
        ("[tracker]\nhost = ::1\n[server b]", "moving the tracker takes a restart"),
    ],
)
def test_reload_with_invalid_file_changes_nothing(start, config, text, cause):
    stack = start("up", *config("[server a]\n"))
    children = stack.get_status()["children"]
    config(text)
    result = stack.run_control("reload")
    assert result.returncode == 1 and cause in result.stderr
    assert stack.get_status()["children"] == children


def test_reload_with_failing_server_keeps_stack_running(start, config):
    stack = start("up", *config("[server a]\n"))
    config("[server a]\n[server b]\nload-library = absent.so\n")
    result = stack.run_control("reload")
    assert result.returncode == 1 and "b.0 cannot start" in result.stderr
    assert stack.open_session("a").get_function("rpc.test.addone")(1) == 2


def test_command_server_runs_upstream_server(start, config, add_library, tmp_path):
    stop = f"{PROGRAM} query >{tmp_path}/seen"
    stack = start(
        "up", *config(f"[server py]\ncommand = {UPSTREAM_SERVER}\nstop-command = {stop}\n")
    )
    assert stack.get_queue("py") == {"free": 1, "pending": 0}
    check_add(stack.open_session(), add_library)
    processes = psutil.Process(stack.process.pid).children(recursive=True)
    assert stack.stop() == 0 and not any(map(is_alive, processes))
    assert stack.address in (tmp_path / "seen").read_text()


@pytest.mark.both_fork_modes
def test_command_server_gets_literal_key_and_restarts_on_same_port(start, config, tmp_path):
    command = f'env | grep -E "^(TVM_|RPCSTACK_)" >{tmp_path}/env; echo $$ >{tmp_path}/pid; exec '
    text = f"[server first]\n[server a]\nkey = $(boom)\ncommand = {command}{RPCSTACK_SERVER}\n"
    stack = start("up", *config(text))
    port = stack.get_child("a.0")["port"]
    expected = {"RPCSTACK_PORT": str(port), "TVM_TRACKER_KEY": "$(boom)"}
    received = parse_variables((tmp_path / "env").read_text())
    assert received.items() >= (stack.variables | expected).items()
    read_pid(tmp_path / "pid").terminate()
    wait_until(lambda: (child := stack.get_child("a.0"))["restarts"] and child["state"] == "ready")
    assert wire.TrackerPeer(stack.port).request_grant("$(boom)")[1] == port


def test_command_server_stays_ready_after_launcher_exits(start, config):
    stack = start("up", *config(f"[server a]\nslots = 2\ncommand = {RPCSTACK_SERVER} &\n"))
    assert stack.get_queue("a")["free"] == 2
    assert stack.open_session().get_function("rpc.test.addone")(1) == 2


def test_stop_command_runs_after_failed_start(mode, config, tmp_path):
    text = f"[server a]\ncommand = exit 4\nstop-command = echo ran >>{tmp_path}/ran\n"
    result = run_rpcstack("up", *mode, "--port=0", *config(text))
    assert result.returncode == 1 and "command exited with status 4" in result.stderr
    assert (tmp_path / "ran").read_text() == "ran\n" * 3


def test_command_server_without_registration_times_out(mode, config):
    flags = config("[server a]\ncommand = sleep 600\n")
    result = run_rpcstack("up", *mode, "--port=0", "--detach", "--start-timeout=0.5", *flags)
    assert result.returncode == 1 and "a.0 was not ready in time" in result.stderr
