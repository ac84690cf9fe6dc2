"""Logins that fail are diagnosed, and the daemons that a login starts belong to the user."""

import re

import psutil
import pytest
from harness import ROOT, find_free_port, is_alive, read_pid, wait_until
from simulated_boards import get_start_error, write_script


@pytest.mark.parametrize(
    ("profile", "expected_output"),
    [
        ("exec sh", ""),
        ("printf 'Update now? '; read answer", "printed: Update now?"),
        ("echo 'Verification code:' >&2; read answer", "printed: Verification code:"),
    ],
)
def test_login_that_never_runs_command_is_named(tmp_path, profile, expected_output):
    login = write_script(tmp_path / "login", f'{profile}\nexec sh -c "$1"')
    error = get_start_error("--via", login, "--start-timeout=1").splitlines()[-1]
    assert re.search("the login has not run.*prompt.*replaced the shell", error)
    assert expected_output in error and "tracker" not in error


def test_unreachable_tracker_after_login_is_named(via, launch):
    stack = launch(
        "server",
        *via,
        f"--tracker=127.0.0.1:{find_free_port()}",
        "--key=k",
        "--start-timeout=2",
        "--port=0",
    )
    assert stack.process.wait() != 0
    assert "not registered with the tracker" in stack.log


@pytest.mark.parametrize(
    "message", ["device only supports allocating a pty", "target doesn't support PTY args -Tt"]
)
def test_adb_without_shell_v2_is_named(tmp_path, monkeypatch, message):
    adb = write_script(tmp_path / "bin/adb", f'echo "error: {message}" >&2; exit 1')
    monkeypatch.setenv("PATH", str(adb.parent), prepend=":")
    assert "lacks shell protocol v2" in get_start_error("--adb", "phone")


def test_daemon_started_by_login_survives_restart_and_stop(start, tmp_path):
    """As adb's server, and the master of an ssh with ControlPersist, must."""
    login = write_script(
        tmp_path / "login",
        f"""cd {tmp_path}
        [ -e daemon ] || (setsid sh -c 'echo $$ >daemon; exec sleep 600' <&- >&- 2>&- &)
        (sh -c 'echo $$ >helper; exec sleep 600' <&- >&- 2>&- &)
        HOME={tmp_path} exec sh -c "$1" """,
    )
    stack = start("up", "--via", login)
    daemon, helper = read_pid(tmp_path / "daemon"), read_pid(tmp_path / "helper")
    try:
        psutil.Process(stack.get_child("server.0")["pid"]).kill()
        wait_until(lambda: not is_alive(helper))
        stack.open_session()
        assert stack.stop() == 0
        assert is_alive(daemon)
    finally:
        daemon.kill()


def test_bootstrap_script_needs_no_escapes_in_any_login_shell():
    lines = (ROOT / "src/board/host/bootstrap.sh").read_text().splitlines()
    code = [line for line in lines if not line.lstrip().startswith("#")]
    assert [line for line in code if re.search(r"['\\!#]", line)] == []
