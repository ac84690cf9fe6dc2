"""Starting, watching and stopping."""

import itertools
import os
import re
import signal
import socket
import subprocess

import psutil
import pytest
import wire
from harness import (
    PROGRAM,
    find_free_port,
    get_descendants,
    is_alive,
    read_pid,
    run_rpcstack,
    wait_until,
)
from workloads import check_add, load


def test_up_prints_tracker_variables_once_servers_are_free(launch):
    stack = launch("up", "--slots", 5, "--key", "a:b").wait_ready()
    assert wire.TrackerPeer(stack.port).send_request([6])[1]["queue_info"] == {
        "a:b": {"free": 5, "pending": 0}
    }
    assert list(stack.variables.items()) == [
        ("TVM_TRACKER_HOST", "127.0.0.1"),
        ("TVM_TRACKER_PORT", str(stack.port)),
        ("TVM_TRACKER_KEY", "a:b"),
    ]
    assert 9190 <= stack.port < 12345
    assert "--host 0.0.0.0" in stack.log


def test_concurrent_stacks_get_distinct_ports(launch):
    stacks = [launch("up") for _ in range(16)]
    ports = [
        child["port"] for stack in stacks for child in stack.wait_ready().get_status()["children"]
    ]
    assert len(set(ports)) == 32


def test_recently_used_port_can_be_bound(launch):
    port = find_free_port()
    for _ in range(3):
        stack = launch("up", "--port", port).wait_ready()
        assert stack.port == port
        lingering = wire.TrackerPeer(port)
        assert stack.stop() == 0 and lingering.is_closed()


def test_exhausted_port_range_is_reported(mode):
    with socket.create_server(("127.0.0.1", find_free_port())) as occupied:
        port = occupied.getsockname()[1]
        alone = run_rpcstack("up", *mode, "--port", port)
        assert alone.returncode == 1 and f"127.0.0.1:{port}: Address already in use" in alone.stderr
        full = run_rpcstack("up", *mode, "--port", port, "--port-end", port + 2, "--slots", 2)
        assert full.returncode == 1 and not full.stdout
        assert f"all from {port} to {port + 1} are in use" in full.stderr


@pytest.mark.both_fork_modes
def test_children_inherit_no_descriptors(start, mode, tmp_path):
    with (tmp_path / "private").open("w") as private:
        stack = start("up", pass_fds=[private.fileno()])
    session = wire.Session.lease(stack)
    worker = stack.get_worker()
    assert sorted(os.listdir(f"/proc/{worker.pid}/fd")) == list("0123456")
    with open(os.open(f"/proc/{worker.pid}/fd/0", os.O_RDONLY | os.O_NONBLOCK), "rb") as stdin:
        assert stdin.read() == b""
    for process in get_descendants(stack.process.pid):
        assert ("--entry" in process.cmdline()) == bool(mode)
        assert os.getpgid(process.pid) == process.pid
        assert private.name not in [file.path for file in process.open_files()]
    session.close()


@pytest.mark.parametrize("name", ["tracker", "server.0"])
@pytest.mark.both_fork_modes
def test_dead_child_is_logged_and_restarted_on_same_port(stack, name, add_library):
    first = stack.get_child(name)
    for count in range(1, 5):
        os.kill(stack.get_child(name)["pid"], signal.SIGKILL)
        socket.create_connection(("127.0.0.1", first["port"])).close()
        wait_until(
            lambda n=count: (c := stack.get_child(name))["restarts"] == n and c["state"] == "ready"
        )
    assert f"{name}: pid {first['pid']} was killed by SIGKILL" in stack.log
    assert re.findall(r"restarting in (\S+) s", stack.log) == ["0", "0.1", "0.2", "0.4"]
    assert stack.get_child(name)["port"] == first["port"]
    check_add(stack.open_session(), add_library)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--load-library", "/absent/driver.so"], "/absent/driver.so"),
        (["--work-dir", "/proc/absent"], "work directory in /proc/absent"),
        (["--runtime", "/absent"], "/absent holds no libtvm_runtime.so"),
        (["--cpus", "1023"], "not all of 1023 are available"),
    ],
)
def test_fatal_start_error_of_only_server_ends_stack(mode, flags, cause):
    result = run_rpcstack("up", *mode, "--port=0", *flags)
    assert result.returncode == 1 and not result.stdout
    assert "server.0 cannot start" in result.stderr and cause in result.stderr


@pytest.mark.parametrize("name", ["tracker", "server.0"])
def test_hung_child_is_restarted(start, name):
    stack = start("up", "--hang-timeout", 1)
    hung = psutil.Process(stack.get_child(name)["pid"])
    hung.suspend()
    wait_until(lambda: not is_alive(hung))
    assert f"{name} (pid {hung.pid}) hangs" in stack.log
    assert stack.open_session().get_function("rpc.test.addone")(1) == 2


def start_spinning(stack, faults, tmp_path):
    """Begins a session that leaves an orphan process and never returns; returns all processes."""
    session = wire.Session.lease(stack)
    module = session.load(faults)
    session.call(session.function(module, "leak_resources"), str(tmp_path / "orphan"))
    session.begin(session.function(module, "spin"), str(tmp_path / "spinner"))
    session_processes = [read_pid(tmp_path / "orphan"), read_pid(tmp_path / "spinner")]
    processes = get_descendants(stack.process.pid)
    assert set(session_processes) < set(processes)
    return session, processes


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.both_fork_modes
def test_stop_during_session_leaves_no_process_or_file(
    stack, faults, tmp_path, work, signal_number
):
    session, processes = start_spinning(stack, faults, tmp_path)
    assert stack.stop(signal_number) == 0
    assert not any(map(is_alive, processes))
    assert not list(work.iterdir()) and not list((tmp_path / "run/rpcstack").iterdir())
    with pytest.raises(wire.RemoteError, match="the server is stopping"):
        session.read_reply()
    assert ": stopped after" in stack.log and "warning" not in stack.log


def test_child_ignoring_term_is_killed(stack, faults, tmp_path, work):
    _session, processes = start_spinning(stack, faults, tmp_path)
    server = stack.get_child("server.0")["pid"]
    # A ptrace stop outlasts CONT, so the server cannot handle TERM.
    tracer_script = (
        f"import ctypes,sys; print(ctypes.CDLL(None).ptrace(16,{server},0,0),flush=True)"
    )
    tracer_script += "; import os\nwhile not os.WIFSIGNALED(os.wait()[1]): pass"
    with subprocess.Popen(
        ["python3", "-c", tracer_script], stdout=subprocess.PIPE, text=True
    ) as tracer:
        if tracer.stdout.readline() != "0\n":
            pytest.skip("this user may not trace processes")
        assert stack.stop() == 0
    assert not any(map(is_alive, processes)) and not list(work.iterdir())


@pytest.mark.both_fork_modes
def test_killing_supervisor_ends_every_descendant(stack, faults, tmp_path, work):
    _session, processes = start_spinning(stack, faults, tmp_path)
    os.kill(stack.get_child("server.0")["pid"], signal.SIGSTOP)
    stack.stop(signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, processes)))
    assert not list(work.iterdir())


def test_killed_server_leaves_no_process_or_file(stack, faults, tmp_path, work):
    _session, _ = start_spinning(stack, faults, tmp_path)
    server = stack.get_child("server.0")["pid"]
    killed = get_descendants(server)
    os.kill(server, signal.SIGKILL)
    stack.wait_free()
    assert not any(map(is_alive, killed)) and not list(work.iterdir())


def test_start_removes_only_abandoned_directories(start, faults, work):
    surviving, killed = start("up"), start("up")
    sessions = [wire.Session.lease(stack) for stack in (surviving, killed)]
    retained, _ = (session.call("tvm.rpc.server.workpath", "") for session in sessions)
    sessions[1].load(faults)
    processes = [psutil.Process(killed.process.pid), *get_descendants(killed.process.pid)]
    for signal_number, process in itertools.product(
        [signal.SIGSTOP, signal.SIGKILL], processes[::-1]
    ):
        process.send_signal(signal_number)
    wait_until(lambda: not any(map(is_alive, processes)))
    (work / "mine").mkdir()
    assert len(list(work.iterdir())) == 3
    start("up")
    assert {f"{path}/" for path in work.iterdir()} == {retained, f"{work}/mine/"}


def test_children_from_before_exec_survive_stop(launch, tmp_path):
    script = f'sleep 60 >/dev/null & echo $! >{tmp_path}/pid; exec "$@"'
    stack = launch("up", "--port=0", prefix=["sh", "-c", script, "sh"]).wait_ready()
    earlier_child = read_pid(tmp_path / "pid")
    assert stack.stop() == 0 and is_alive(earlier_child)
    earlier_child.kill()


def test_kernels_print_to_standard_error(stack, faults):
    load(stack.open_session(), faults)["print"]("hello from a kernel")
    stack.wait_for_log("hello from a kernel")


def test_orderly_stop_logs_no_warning(mode):
    for _ in range(10):
        assert "warning" not in run_rpcstack("run", *mode, "--port=0", "--slots=3", "true").stderr


def test_silent_logs_only_errors(start):
    stack = start("up", "--silent")
    stack.open_session()
    stack.wait_free()
    assert stack.log == ""


@pytest.mark.both_fork_modes
def test_run_works_with_standard_streams_closed(mode):
    script = '"$@" <&- >&- 2>&-'
    command = [PROGRAM, "run", *mode, "--port=0", "--", PROGRAM, "query"]
    assert subprocess.call(["sh", "-c", script, "sh", *command]) == 0


def test_error_that_fails_start_is_logged_once(launch):
    stack = launch("up", "--port=0", "--runtime=/absent")
    assert stack.process.wait() == 1
    assert stack.log.count("holds no libtvm_runtime.so") == 1 and "restarting" not in stack.log
