"""--detach and named stacks, as CI jobs and containers use them."""

import json
import os
import signal
import string
import subprocess

import psutil
import pytest
from harness import (
    find_free_port,
    get_descendants,
    is_alive,
    parse_variables,
    run_rpcstack,
    wait_until,
)
from tvm import rpc


@pytest.fixture
def detach(mode):
    yield lambda *args, **options: run_rpcstack(
        "up", "--detach", "--port=0", *mode, *args, **options
    )
    for name in ["default", "other"]:
        run_rpcstack("down", "--name", name)


def get_supervisor(*flags):
    return psutil.Process(json.loads(run_rpcstack("status", "--json", *flags).stdout)["pid"])


def test_detached_stack_supports_env_status_and_down(detach, tmp_path):
    reader, writer = os.pipe()
    started = detach("--slots=2", stdin=subprocess.PIPE, pass_fds=[writer])
    os.close(writer)
    assert (started.returncode, started.stderr, os.read(reader, 1)) == (0, "", b"")
    variables = parse_variables(started.stdout)
    tracker = rpc.connect_tracker(variables["TVM_TRACKER_HOST"], int(variables["TVM_TRACKER_PORT"]))
    assert tracker.summary()["queue_info"][variables["TVM_TRACKER_KEY"]]["free"] == 2
    assert run_rpcstack("env").stdout == started.stdout
    assert "ready after" in (tmp_path / "run/rpcstack/default.log").read_text()

    rows = [line.split() for line in run_rpcstack("status").stdout.splitlines()]
    for child in json.loads(run_rpcstack("status", "--json").stdout)["children"]:
        assert [str(child[key]) for key in ["name", "role", "pid", "port"]] + ["ready", "0"] in [
            row[:6] for row in rows
        ]

    processes = [get_supervisor(), *get_descendants(get_supervisor().pid)]
    assert run_rpcstack("down").returncode == 0 and not any(map(is_alive, processes))
    assert [run_rpcstack(command).returncode for command in ["status", "env", "down"]] == [3, 3, 0]


def test_stacks_with_different_names_are_independent(detach, tmp_path):
    first, duplicate = detach(), detach()
    second = detach("--name=other", "--log-file", tmp_path / "log")
    assert duplicate.returncode == 1 and "default is already running" in duplicate.stderr
    assert first.stdout != second.stdout == run_rpcstack("env", "--name=other").stdout
    run_rpcstack("down", "--name=other")
    assert run_rpcstack("env").stdout == first.stdout and "ready" in (tmp_path / "log").read_text()


def test_killed_stack_releases_name(detach):
    detach()
    killed = get_supervisor()
    killed.kill()
    wait_until(lambda: not is_alive(killed))
    assert run_rpcstack("status").returncode == 3 and detach().returncode == 0


def test_detach_reports_cause_of_failed_start(detach):
    broken = detach("--load-library=absent.so")
    assert (broken.returncode, broken.stdout) == (1, "") and "absent.so" in broken.stderr
    address = f"127.0.0.1:{find_free_port()}"
    assert address in detach("--tracker", address, "--start-timeout=0.2").stderr


def test_supervisor_as_pid_1_reaps_orphans(launch, tmp_path):
    prefix = ["unshare", "-rpf", "--kill-child", "--mount-proc"]
    if subprocess.call([*prefix, "true"]) != 0:
        pytest.skip("this user may not make a PID namespace")
    stack = launch("up", "--port=0", prefix=prefix).wait_ready()
    assert stack.get_status()["pid"] == 1
    assert stack.open_session().get_function("rpc.test.addone")(1) == 2
    (init,) = psutil.Process(stack.process.pid).children()
    orphan = f"(while [ ! -e {tmp_path}/go ]; do sleep 0.01; done) &"
    enter = ["nsenter", "-t", str(init.pid), "--user", "--pid", "--preserve-credentials"]
    subprocess.run([*enter, "sh", "-c", orphan], check=True)
    assert len(init.children()) == 3
    (tmp_path / "go").touch()
    wait_until(lambda: len(init.children()) == 2)
    init.send_signal(signal.SIGTERM)
    assert stack.process.wait() == 0

    script = "exit 5"
    assert launch("run", "--port=0", "sh", "-c", script, prefix=prefix).process.wait() == 5


def test_printed_key_is_same_for_shell_and_line_reader_or_refused(tmp_path):
    source = 'set -a; . ./stack.env; set +a; printf %s "$TVM_TRACKER_KEY"'
    accepted = ""
    for character in string.punctuation + "\u00e9":
        key = f"{character}a:{character}/b{character}"
        result = run_rpcstack("up", "--detach", "--port=0", "--runtime=builtin", f"--key={key}")
        run_rpcstack("down")
        if result.returncode != 0:
            assert (result.returncode, result.stdout) == (2, "") and "a shell" in result.stderr
            continue
        accepted += character
        (tmp_path / "stack.env").write_text(result.stdout)
        assert parse_variables(result.stdout)["TVM_TRACKER_KEY"] == key
        for shell in ["sh", "bash"]:
            assert subprocess.check_output([shell, "-c", source], cwd=tmp_path, text=True) == key
    assert set(accepted) >= set("-_.:/@+=,\u00e9")


def test_env_refuses_key_that_reload_made_unsafe(start, config):
    stack = start("up", *config("[server a]\n"))
    config("[server a]\nkey = $(boom)\n")
    assert stack.run_control("reload").returncode == 0
    result = stack.run_control("env")
    assert (result.returncode, result.stdout) == (1, "") and "a shell" in result.stderr
