"""rpcstack run."""

import os
import pty
import select
import signal
import socket
import sys

import pytest
from harness import (
    PROGRAM,
    TIMEOUT_SECONDS,
    find_free_port,
    get_descendants,
    is_alive,
    parse_variables,
    read_pid,
    run_rpcstack,
    wait_until,
)


@pytest.fixture
def run(mode):
    return lambda *args, **options: run_rpcstack("run", *mode, "--port=0", *args, **options)


@pytest.fixture
def run_script(launch, tmp_path):
    """Starts a shell script, and returns once it has written its pid to the file `pid`."""

    def run_script(script, *flags):
        stack = launch("run", "--port=0", *flags, "--", "sh", "-c", script, cwd=tmp_path)
        return stack, read_pid(tmp_path / "pid")

    return run_script


def test_program_gets_variables_and_streams(run):
    result = run(
        "--key", "k$(x)", "--", "sh", "-c", "env | grep TVM_TRACKER; cat", input="IN=put\n"
    )
    variables = parse_variables(result.stdout)
    assert variables.pop("TVM_TRACKER_PORT").isdigit()
    assert variables == {"TVM_TRACKER_HOST": "127.0.0.1", "TVM_TRACKER_KEY": "k$(x)", "IN": "put"}


@pytest.mark.both_fork_modes
def test_program_gets_arguments_and_descriptors_unchanged(run):
    assert run("printf", "%s|", "--silent", "a b", "$HOME", "").stdout == "--silent|a b|$HOME||"
    reader, writer = os.pipe()
    run("sh", "-c", f"echo through >/dev/fd/{writer}", pass_fds=[writer])
    os.close(writer)
    assert os.read(reader, 99) == b"through\n"
    masks = run("grep", "-E", "Sig(Blk|Ign)", "/proc/self/status").stdout.split()
    assert [int(mask, 16) & 0x7FFFFFFF for mask in masks[1::2]] == [0, 0]


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["true"], 0),
        (["sh", "-c", "exit 78"], 78),
        (["no-such-command"], 127),
        (["/etc/passwd"], 126),
        (["sh", "-c", "kill -USR1 $$"], 128 + signal.SIGUSR1),
    ],
)
def test_run_returns_program_exit_status(run, command, status):
    result = run("--", *command)
    assert result.returncode == status
    assert status not in (126, 127) or f"cannot run {command[0]}" in result.stderr


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "USR1", "QUIT"])
def test_run_forwards_signals_before_stopping_stack(run_script, name):
    trap = f"{PROGRAM} query && exit 7"
    stack, _ = run_script(f"trap '{trap}' {name}; echo $$ >pid; sleep 60 & wait")
    assert stack.stop(signal.Signals[f"SIG{name}"]) == 7


def test_program_ignoring_term_is_killed_after_grace_period(run_script):
    stack, _ = run_script("trap '' TERM; echo $$ >pid; sleep 600", "--grace", 0.2)
    assert stack.stop() == 128 + signal.SIGKILL


def test_second_signal_skips_grace_period(run_script):
    stack, command = run_script("trap '' TERM; echo $$ >pid; sleep 600", "--grace", 600)
    wait_until(lambda: stack.process.terminate() or stack.process.poll() is not None)
    assert not is_alive(command)


def test_program_orphans_are_killed_at_exit(run_script, tmp_path):
    os.mkfifo(tmp_path / "go")
    stack, orphan = run_script(
        "setsid sh -c \"trap '' TERM; echo \\$\\$ >pid; sleep 600\" & cat go"
    )
    (tmp_path / "go").write_text("")
    assert stack.process.wait(TIMEOUT_SECONDS) == 0 and not is_alive(orphan)


def test_killing_supervisor_ends_program(run_script):
    stack, command = run_script("trap '' TERM; setsid sleep 600 & echo $! >pid; sleep 600")
    processes = get_descendants(stack.process.pid)
    assert command in processes
    stack.stop(signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, processes)))


def test_server_death_spares_program_daemons(run_script):
    stack, daemon = run_script("(setsid sleep 600 & echo $! >pid); sleep 600")
    os.kill(stack.get_child("server.0")["pid"], signal.SIGKILL)
    wait_until(lambda: stack.get_child("server.0")["restarts"])
    assert is_alive(daemon)


def test_program_owns_terminal(launch):
    # sigwait(), since Python defers the handler of a signal that arrives just before a read.
    script = f"""
import signal, subprocess
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("press")
signal.sigwait([signal.SIGINT])
word = input("name? ")
status = subprocess.call(["{PROGRAM}", "query"], stdout=subprocess.DEVNULL)
print("got", word, status, "and", len(signal.sigpending()), "more signals")
"""
    terminal, terminal_slave = pty.openpty()
    streams = {"stdin": terminal_slave, "stdout": terminal_slave, "stderr": terminal_slave}
    command = ["--port=0", "--grace=0", "--", sys.executable, "-c", script]
    stack = launch("run", *command, prefix=["setsid", "--ctty"], **streams)
    screen = b""

    def expect(text):
        nonlocal screen
        while text not in screen:
            assert select.select([terminal], [], [], TIMEOUT_SECONDS)[0], screen
            screen += os.read(terminal, 4096)

    expect(b"press")
    os.write(terminal, b"\3")
    expect(b"name? ")
    os.write(terminal, b"typed\n")
    expect(b"got typed 0 and 0 more signals")
    assert stack.process.wait(TIMEOUT_SECONDS) == 0


def test_run_uses_inherited_tracker(run, start, monkeypatch):
    outer = start("up", "--key", "farm")
    for name, value in outer.variables.items():
        monkeypatch.setenv(name, value)
    assert parse_variables(run("sh", "-c", "env | grep TVM_TRACKER").stdout) == outer.variables
    alone = run("--key", "mine", PROGRAM, "query").stdout
    assert outer.address in alone and "server:mine" not in alone
    joined = run("--key=mine", "--slots=2", PROGRAM, "query").stdout
    assert outer.address in joined and joined.count("server:mine") == 2


@pytest.mark.parametrize("key", ["key", "farm"])
def test_server_flag_with_inherited_tracker_hides_devices_of_same_key(run, start, via, key):
    outer = start("up", "--key", key)
    key_flags = [] if key == "key" else ["--key", key]
    listing = run(*via, *key_flags, PROGRAM, "query", env=os.environ | outer.variables).stdout
    assert outer.address not in listing and listing.count(f"server:{key}") == 1


def test_explicit_tracker_with_devices_of_same_key_is_refused(run, stack, via):
    result = run("--tracker", stack.address, *via, "true")
    assert result.returncode == 2 and "already has devices with key 'key'" in result.stderr
    assert run("--tracker", stack.address, "--slots=0", "true").returncode == 0
    assert run("--tracker", stack.address, "--key=mine", *via, "true").returncode == 0


@pytest.mark.parametrize(("present", "missing"), [("HOST", "PORT"), ("PORT", "HOST")])
def test_run_with_one_tracker_variable_names_missing_one(run, monkeypatch, present, missing):
    monkeypatch.setenv(f"TVM_TRACKER_{present}", {"HOST": "localhost", "PORT": "9"}[present])
    result = run("true")
    assert result.returncode == 2 and f"TVM_TRACKER_{missing} is not set" in result.stderr


def test_run_with_unresponsive_inherited_tracker_names_address(run, monkeypatch):
    port = find_free_port()
    monkeypatch.setenv("TVM_TRACKER_HOST", "127.0.0.1")
    monkeypatch.setenv("TVM_TRACKER_PORT", str(port))
    result = run("true")
    assert result.returncode == 1 and f"cannot connect to 127.0.0.1:{port}" in result.stderr
    assert run("--vars=1", "true").returncode == 0  # which needs no tracker
    with socket.create_server(("127.0.0.1", port)):
        assert f"127.0.0.1:{port} accepts connections but stays silent" in run("true").stderr
