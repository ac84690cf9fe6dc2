"""Agents that are compiled on first use. The package tests run the real build-agent."""

import pathlib
import platform

import pytest
import wire
from harness import PROGRAM, is_alive, read_pid, wait_until
from simulated_boards import get_start_error, write_script

KIND = f"agent-{platform.machine()}"
COPY_AGENT = f'cp {pathlib.Path(PROGRAM).parent}/boards/{KIND}-gnu "$1"'


@pytest.fixture
def create_package(tmp_path, monkeypatch):
    """Returns a function that takes build-agent's command, and returns a log of its arguments."""
    monkeypatch.setenv("RPCSTACK_BOARDS", str(tmp_path / "boards"))

    def create(command, sources="sources"):
        prologue = f'basename "$1" >>{tmp_path}/builds; mkdir -p "$(dirname "$1")"'
        write_script(tmp_path / "boards/build-agent", f"{prologue}\n{command}")
        (tmp_path / "boards/sources.tar.gz").write_text(sources)
        return tmp_path / "builds"

    return create


def start_and_check_board(start, via):
    stack = start("up", *via)
    assert wire.Session.lease(stack).call("rpc.test.addone", 1) == 2
    assert stack.stop() == 0
    return stack.log


def test_missing_agent_is_built_once_for_each_release(start, via, create_package):
    builds = create_package(COPY_AGENT)
    assert start_and_check_board(start, via).count(f"compiling {KIND}-gnu") == 1
    assert "compiling" not in start_and_check_board(start, via)
    create_package(COPY_AGENT, "newer sources")
    start_and_check_board(start, via)
    assert builds.read_text().split() == [f"{KIND}-gnu"] * 2


def test_static_agent_is_built_when_glibc_agent_does_not_run(start, via, create_package):
    builds = create_package(f'case $1 in *-gnu) echo "exit 1" >"$1" ;; *) {COPY_AGENT} ;; esac')
    for _ in range(2):
        start_and_check_board(start, via)
    assert builds.read_text().split() == [f"{KIND}-gnu", f"{KIND}-static"]


def test_agents_that_do_not_run_are_reported_without_rebuilding(via, create_package):
    builds = create_package('echo "exit 1" >"$1"')
    assert "does not run on the board" in get_start_error(*via)
    assert len(builds.read_text().split()) == 2


def test_failed_build_is_reported_with_its_output(via, create_package):
    create_package("echo no compiler; exit 3")
    error = get_start_error(*via)
    assert "no compiler" in error and "build-agent exited with status 3" in error


def test_stop_during_build_kills_compiler(launch, via, create_package, tmp_path):
    create_package(f"sleep 600 & echo $! >{tmp_path}/pid; wait")
    stack = launch("up", "--port=0", *via)
    compiler = read_pid(tmp_path / "pid")
    assert stack.stop() == 0
    wait_until(lambda: not is_alive(compiler))


def test_explicit_start_timeout_bounds_build(via, create_package):
    create_package("sleep 600")
    assert "still being compiled" in get_start_error(*via, "--start-timeout=2")


@pytest.mark.static_agent  # only their builds take this long
def test_build_may_outlast_default_start_timeout(launch, via, create_package):
    create_package(f"sleep 32; {COPY_AGENT}")
    assert launch("run", "--port=0", *via, "--", "true").process.wait() == 0
