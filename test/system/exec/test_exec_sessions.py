"""How `rpcstack exec` gets a device, and how the slot's rules apply to its program."""

import os
import pathlib
import signal

import pytest
from exec_jobs import in_shell, run_exec, start_exec, wait_for_exit
from harness import (
    PROGRAM,
    UPSTREAM_SERVER,
    find_free_port,
    get_upstream_options,
    is_alive,
    make_tmpfs_prefix,
    read_pid,
    run_rpcstack,
    suspend_process,
    wait_until,
)
from simulated_boards import (
    create_busybox_root,
    find_agent_process,
    get_chroot_command,
    write_script,
)
from tvm.rpc.tracker import Tracker


def get_daemon_script(path):
    """Starts a process that leaves the program's session, and waits until it has."""
    return f"setsid sh -c 'echo $$ >{path}; exec sleep 99' & until [ -s {path} ]; do :; done"


def test_tracker_and_key_come_from_flags_variables_or_stack(start):
    stack = start("up", "--env=NAME=first")
    variables = os.environ | start("up", "--key=other", "--env=NAME=second").variables
    for flags, expected in [
        ((), "second\n"),
        (("--name", stack.name), "first\n"),
        (("--tracker", stack.address, "--key=key"), "first\n"),
    ]:
        result = run_rpcstack("exec", *flags, "printenv", "NAME", env=variables, input="")
        assert result.stdout == expected


def test_several_keys_require_key_flag(start, config):
    stack = start("up", *config("[server a]\nkey=a\ncpus=shared\n[server b]\nkey=b\ncpus=shared"))
    result = run_exec(stack, "--", "true", text=True)
    assert result.returncode == 125 and "choose a key with --key" in result.stderr
    assert result.stderr.endswith(("a, b\n", "b, a\n"))


def test_unreachable_tracker_is_named():
    address = f"127.0.0.1:{find_free_port()}"
    result = run_rpcstack("exec", "--tracker", address, "--key=key", "--", "true")
    assert result.returncode == 125 and f"cannot connect to {address}" in result.stderr


def test_busy_device_is_awaited_with_reason(stack):
    with start_exec(stack, *in_shell("echo; cat")) as holder:
        assert holder.stdout.read(1) == b"\n"
        with start_exec(stack, "--", "echo", "second") as job:
            assert job.stderr.readline().startswith(b"rpcstack: waiting for a device: ")
            holder.stdin.close()
            assert (job.stdout.read(), wait_for_exit(job)) == (b"second\n", 0)


def test_wait_timeout_names_reason(stack):
    result = run_exec(stack, "--key=typo", "--wait-timeout=0.3", "--", "true", text=True)
    assert result.returncode == 125 and "the keys that exist are: key" in result.stderr


def test_signal_while_waiting_withdraws_request(stack):
    assert stack.run_control("drain").returncode == 0
    with start_exec(stack, "--key=key", "--", "true") as job:
        wait_until(lambda: stack.get_queue()["pending"] == 1)
        job.send_signal(signal.SIGINT)
        assert wait_for_exit(job) == -signal.SIGINT
    wait_until(lambda: stack.get_queue()["pending"] == 0)


def test_upstream_server_is_named_as_unable(start, config):
    stack = start("up", *config(f"[server a]\ncommand = {UPSTREAM_SERVER}"))
    result = run_exec(stack, "--", "true", text=True)
    assert result.returncode == 125 and "cannot run programs: it is TVM's own" in result.stderr


def test_upstream_tracker_grants_device(start):
    tracker = Tracker(**get_upstream_options())
    try:
        address = f"127.0.0.1:{tracker.port}"
        start("server", "--key=key", "--tracker", address)
        result = run_rpcstack("exec", "--tracker", address, "--", "cat", input="text")
        assert (result.returncode, result.stdout) == (0, "text")
    finally:
        tracker.terminate()


def test_server_behind_proxy_runs_program(start):
    tracker = start("tracker")
    proxy = start("proxy", "--web-port=0", "--tracker", tracker.address)
    start("server", "--through-proxy", "--key=key", "--host", proxy.host, "--port", proxy.port)
    result = run_exec(tracker, "--key=key", "--", "cat", input=bytes(10**6))
    assert (result.returncode, result.stdout) == (0, bytes(10**6))


@pytest.mark.both_fork_modes
def test_program_gets_slot_cpus_environment_and_directory(start, slot_flags, work):
    cpu = max(os.sched_getaffinity(0))
    stack = start("up", *slot_flags, f"--cpus={cpu}", "--env=NAME='a b'")
    script = (
        "echo $NAME/$CLIENT; ls -A /proc/$$/fd .; pwd; grep -E 'Cpus.*list|Sig[BI]' /proc/$$/status"
    )
    result = run_exec(stack, *in_shell(script), env=os.environ | {"CLIENT": "x"}, text=True)
    variables, *listing, directory, _, _, cpus = result.stdout.splitlines()
    assert (variables, cpus) == ("a b/", f"Cpus_allowed_list:\t{cpu}")
    assert listing[:2] == [".:", ""] and listing[3:] == ["0", "1", "2"]
    assert pathlib.Path(directory).parent == work
    wait_until(lambda: not os.path.exists(directory))
    assert run_exec(stack, "--", "grep", "SigBlk", "/proc/self/status").stdout.endswith(
        b"0" * 16 + b"\n"
    )


def test_noexec_work_directory_is_named(start, work, job_directory):
    stack = start("up", prefix=make_tmpfs_prefix(work, "noexec"))
    write_script(job_directory / "tool", ":")
    result = run_exec(stack, "--send=tool", "--", "./tool", text=True)
    assert result.returncode == 126 and "mounted noexec" in result.stderr


@pytest.mark.parametrize("redirection", ["", "exec >/dev/null 2>&1;"], ids=["open", "closed"])
def test_daemon_is_killed_before_exec_returns(device, tmp_path, redirection):
    script = f"{redirection} {get_daemon_script(tmp_path / 'pid')}; read x; exit 3"
    with start_exec(device, *in_shell(script)) as job:
        daemon = read_pid(tmp_path / "pid")
        job.stdin.close()
        assert wait_for_exit(job) == 3 and not is_alive(daemon)


def test_output_of_descendant_after_exit_is_relayed(stack):
    result = run_exec(stack, "--", "bash", "-c", "seq 200000 > >(sort -nr)")
    assert result.stdout.split() == [b"%d" % number for number in range(200_000, 0, -1)]


def test_endless_output_of_descendant_does_not_hold_session(stack):
    assert run_exec(stack, *in_shell("yes &")).returncode == 0


@pytest.mark.parametrize("cause", ["kick", "client killed", "down"])
def test_aborted_session_kills_descendants(device, tmp_path, work, cause):
    with start_exec(device, *in_shell(f"{get_daemon_script(tmp_path / 'pid')}; echo; cat")) as job:
        assert job.stdout.read(1) == b"\n"
        daemon = read_pid(tmp_path / "pid")
        if cause == "client killed":
            job.kill()
        else:
            device.run_control(*(["kick", "key"] if cause == "kick" else ["down"]))
            assert wait_for_exit(job) == 125
            assert (b"kick" if cause == "kick" else b"stopping") in job.stderr.read()
        wait_until(lambda: not is_alive(daemon) and not list(work.iterdir()))
    if cause != "down":
        assert run_exec(device, "--", "true").returncode == 0


def test_lost_board_is_reported_and_its_processes_end(start, via, tmp_path):
    stack = start("up", *via)
    with start_exec(stack, *in_shell(f"{get_daemon_script(tmp_path / 'pid')}; cat")) as job:
        daemon = read_pid(tmp_path / "pid")
        find_agent_process(tmp_path, "agent").kill()
        assert wait_for_exit(job) == 125 and b"board" in job.stderr.read()
    wait_until(lambda: not is_alive(daemon))
    assert run_exec(stack, "--key=key", "--", "true").returncode == 0


def test_max_session_ends_program_and_keeps_its_output(start, slot_flags):
    stack = start("up", *slot_flags, "--max-session=1")
    result = run_exec(stack, *in_shell("echo started; sleep 99"), text=True)
    assert (result.returncode, result.stdout) == (125, "started\n")
    assert "--max-session. (rpcstack session " in result.stderr


def test_idle_timeout_spares_silent_program_and_slow_reader(start, slot_flags):
    stack = start("up", *slot_flags, "--idle-timeout=0.6")
    script = "sleep 0.9; touch log; head -c100000 /dev/zero"
    with start_exec(stack, "--fetch=log", *in_shell(script)) as job:
        wait_until(lambda: (stack.get_status()["devices"][0]["held_seconds"] or 0) > 1.9)
        assert (job.stdout.read(), wait_for_exit(job)) == (bytes(100_000), 0)


def test_idle_timeout_frees_device_of_suspended_client(start, slot_flags):
    stack = start("up", *slot_flags, "--idle-timeout=0.6")
    with start_exec(stack, *in_shell("while :; do echo; sleep 0.05; done")) as job:
        assert job.stdout.read(1) == b"\n"
        with suspend_process(job.pid):
            stack.wait_free()
        assert wait_for_exit(job) == 125 and b"--idle-timeout" in job.stderr.read()


def test_run_timeout_escalates_to_kill_and_fetches_results(stack):
    script = "trap 'echo TERM >log' TERM; while :; do sleep 99 & wait; done"
    flags = "--run-timeout=0.5", "--grace=0.5", "--fetch=log"
    result = run_exec(stack, *flags, *in_shell(script), text=True)
    assert result.returncode == 124 and "--run-timeout of 0.5 s" in result.stderr
    assert pathlib.Path("log").read_text() == "TERM\n"


@pytest.mark.static_agent
def test_busybox_root_runs_program_with_files(tmp_path, job_directory):
    login = get_chroot_command(create_busybox_root(tmp_path / "root"))
    write_script(job_directory / "tests/run", "tr a-z A-Z | tee log; exit 3")
    job = PROGRAM, "exec", "--send=tests", "--fetch=log", "--", "./tests/run"
    result = run_rpcstack("run", "--port=0", "--via", login, "--", *job, input="text")
    assert (result.returncode, result.stdout) == (3, "TEXT"), result.stderr
    assert pathlib.Path("log").read_text() == "TEXT"


@pytest.mark.static_agent
def test_kick_without_proc_kills_daemon(start, tmp_path):
    root = create_busybox_root(tmp_path / "root")
    (root / "dev").mkdir()
    (root / "dev/null").touch()  # the shell opens it for a background command
    stack = start("up", "--via", get_chroot_command(root))
    with start_exec(stack, *in_shell(f"{get_daemon_script('/pid')}; cat")) as job:
        daemon = read_pid(root / "pid")
        stack.run_control("kick", "key")
        assert wait_for_exit(job) == 125
    wait_until(lambda: not is_alive(daemon))
    assert run_exec(stack, "--", "true").returncode == 0
