"""The Python package, in scripts, notebooks and test suites."""

import asyncio
import concurrent.futures
import os
import signal
import subprocess
import sys

import psutil
import pytest
import rpcstack
from harness import TVM_LIBRARIES, find_free_port, get_descendants, is_alive, read_pid, wait_until
from jupyter_client.manager import start_new_kernel
from tvm import rpc
from workloads import check_add, load


def request_session(local):
    return rpc.connect_tracker(local.tracker_host, local.tracker_port).request(local.tracker_key)


@pytest.mark.both_fork_modes
def test_local_rpc_serves_sessions_and_stops(mode, add_library, capfd):
    with rpcstack.LocalRPC(tracker_key="mine", no_fork=bool(mode), slots=2, port=0) as local:
        assert (local.tracker_host, local.tracker_key) == ("127.0.0.1", "mine")
        check_add(request_session(local), add_library)
        processes = [psutil.Process(local.pid), *get_descendants(local.pid)]
    assert not any(map(is_alive, processes))
    assert f"runtime: {os.path.realpath(TVM_LIBRARIES)}" in capfd.readouterr().err


def test_tracker_and_server_classes_serve_sessions_and_stop(add_library):
    first = find_free_port()
    tracker = rpcstack.Tracker(host="127.0.0.1", port=first, port_end=first + 2, silent=True)
    address = tracker.host, tracker.port
    server = rpcstack.Server(port=first, port_end=first + 2, key="k", tracker_addr=address)
    alone = rpcstack.Server(port=0, key="direct")
    check_add(rpc.connect_tracker(tracker.host, tracker.port).request("k"), add_library)
    check_add(rpc.connect(alone.host, alone.port, "direct"), add_library)
    assert (tracker.port, server.port) == (first, first + 1)
    processes = [psutil.Process(component.pid) for component in (tracker, server, alone)]
    for component in [server, tracker, tracker]:
        component.terminate()
    del alone
    assert not any(map(is_alive, processes))


def test_local_rpc_defaults_do_not_override_config(config):
    _, path = config("[server cpu]\n[server gpu]\n")
    with rpcstack.LocalRPC(port=0, config=path) as local:
        summary = rpc.connect_tracker(local.tracker_host, local.tracker_port).summary()
        assert (local.tracker_key, sorted(summary["queue_info"])) == ("cpu", ["cpu", "gpu"])


def test_ignored_socket_option_warns():
    with pytest.warns(UserWarning, match="no effect"):
        rpcstack.Tracker(port=0, timeout=5).terminate()


def test_start_error_includes_cause():
    with pytest.raises(rpcstack.Error, match="absent.so"):
        rpcstack.Server(port=0, load_library="absent.so")
    with pytest.raises(rpcstack.Error, match="no flag --frob"):
        rpcstack.LocalRPC(frob=1)


def test_local_rpc_survives_asyncio_thread_exit_and_fork(add_library):
    async def run_in_event_loop():
        with rpcstack.LocalRPC(port=0) as local:
            check_add(request_session(local), add_library)

    asyncio.run(run_in_event_loop())
    with concurrent.futures.ThreadPoolExecutor() as pool:
        local = pool.submit(rpcstack.LocalRPC, port=0).result()
    with local:
        if (pid := os.fork()) == 0:
            local.terminate()
            os._exit(0)
        os.waitpid(pid, 0)
        check_add(request_session(local), add_library)


def test_local_rpc_survives_jupyter_interrupt_and_ends_with_kernel(tmp_path):
    manager, client = start_new_kernel()
    try:
        cell = "import rpcstack; local = rpcstack.LocalRPC(port=0)"
        assert client.execute_interactive(cell)["content"]["status"] == "ok"
        processes = get_descendants(manager.provisioner.pid)

        write_pid = f"print(os.getpid(), file=open('{tmp_path}/pid', 'w'), flush=True)"
        client.execute(
            f"import os, time; {write_pid}\nwhile True: time.sleep(0.01)", stop_on_error=False
        )
        kernel = read_pid(tmp_path / "pid")
        manager.interrupt_kernel()
        assert client.get_shell_msg(timeout=60)["content"]["ename"] == "KeyboardInterrupt"
        cell = """from tvm import rpc
remote = rpc.connect_tracker(local.tracker_host, local.tracker_port).request(local.tracker_key)
assert remote.get_function("rpc.test.addone")(1) == 2"""
        assert client.execute_interactive(cell)["content"]["status"] == "ok"

        kernel.kill()
        wait_until(lambda: len(processes) >= 3 and not any(map(is_alive, processes)))
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


SUITE = """
import os, psutil, pytest, signal
from tvm import rpc

def test_nothing_starts_without_fixture():
    assert psutil.Process().children() == []

@pytest.mark.xfail
def test_failure_releases_device(rpc_session):
    raise ValueError

@pytest.mark.parametrize("value", range(4))
def test_session(rpc_session, value):
    assert rpc_session.get_function("rpc.test.addone")(value) == value + 1

def test_addresses(tvm_tracker_host, tvm_tracker_port, rpc_server, rpc_server_port):
    record = {"key": "server:" + rpc_server.key, "addr": ["127.0.0.1", rpc_server_port]}
    tracker = rpc.connect_tracker(tvm_tracker_host, tvm_tracker_port)
    assert record in tracker.summary()["server_info"]
    assert tvm_tracker_port == int(os.environ.get("TVM_TRACKER_PORT", tvm_tracker_port))

def test_die(rpc_session):
    print(*(p.pid for p in psutil.Process().children(recursive=True)), file=open("pids", "w"))
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def run_suite(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", "-p", "rpcstack.pytest_plugin", "test_suite.py"]
    options = {"cwd": tmp_path, "capture_output": True, "text": True, "check": False}
    return lambda *more, prefix=(): subprocess.run([*prefix, *command, *more], **options)


def test_plugin_works_alone_under_xdist_and_under_run(run_suite):
    assert "6 passed" in run_suite("-k", "not die").stdout
    assert "5 passed" in run_suite("-n2", "-k", "not die and not without_fixture").stdout
    wrapped = run_suite("-k", "not die", prefix=[sys.executable, "-m", "rpcstack", "run", "--"])
    assert "6 passed" in wrapped.stdout


def test_plugin_names_missing_variable(run_suite, monkeypatch):
    monkeypatch.setenv("TVM_TRACKER_HOST", "127.0.0.1")
    assert "TVM_TRACKER_PORT is not set" in run_suite("-k", "addresses").stdout


def test_plugin_leaves_no_process_when_pytest_is_killed(run_suite, tmp_path):
    assert run_suite("-k", "die").returncode == -signal.SIGKILL
    pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    assert len(pids) == 5
    wait_until(lambda: not any(p.pid in pids and is_alive(p) for p in psutil.process_iter()))


def test_keywords_accept_python_values(tmp_path, faults, handwritten):
    variables = {"TEXT": 'it\'s "a" $b, ', "NUMBER": 3, "PATH_VALUE": tmp_path / "a b", "EMPTY": ""}
    cpus = sorted(os.sched_getaffinity(0))[:1]
    flags = {
        "env": variables,
        "cpus": cpus,
        "work_dir": tmp_path / "w x",
        "load_library": [handwritten("symbol_provider"), faults],
        "allow": ["127.0.0.1", "private"],
        "runtime": ["builtin"],
        "via": ["env", f"HOME={tmp_path}/h y", "sh", "-c"],
    }
    with rpcstack.LocalRPC(port=0, **flags) as stack:
        remote = rpc.connect_tracker(stack.tracker_host, stack.tracker_port).request("key")
        module = load(remote, faults)
        assert {name: module["getenv"](name) for name in variables} == {
            name: str(value) for name, value in variables.items()
        }
        assert os.sched_getaffinity(module["pid"]()) == set(cpus)
        assert load(remote, handwritten("needs_driver"))["use_driver"]() == 1
        assert list(tmp_path.glob("w x/*/faults.so")) and list(
            tmp_path.glob("h y/.cache/*/agent-*")
        )
