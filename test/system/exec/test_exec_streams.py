"""Arguments, standard streams, signals and exit statuses of `rpcstack exec`."""

import os
import pathlib
import pty
import random
import shlex
import signal
import subprocess

import psutil
import pytest
from exec_jobs import get_exec_command, in_shell, run_exec, start_exec, wait_for_exit
from harness import PROGRAM, is_alive, read_pid, suspend_process, wait_until


def test_arguments_arrive_without_shell_interpretation(device):
    arguments = [b"", b"a b", b"$HOME", b"*", b"'\"`;|&>", b"\n", b"\xff\xfe", b"--help"]
    arguments += [b"x" * 100_000] * 5
    result = run_exec(device, "--", "printf", r"%s\0", *arguments)
    assert (result.returncode, result.stderr) == (0, b"")
    assert result.stdout.split(b"\0")[:-1] == arguments


@pytest.mark.parametrize("size", [0, 1, 2**18, 5_000_001])
def test_binary_streams_are_copied_exactly(device, size):
    data = random.Random(size).randbytes(size)
    result = run_exec(device, *in_shell("tee /dev/stderr"), input=data)
    assert result.returncode == 0 and result.stdout == data and result.stderr == data


def test_streams_are_relayed_before_program_ends(device):
    script = 'while read -r x; do printf "%s" "$x"; printf "%s" "$x" >&2; done; exit 3'
    with start_exec(device, *in_shell(script)) as job:
        for word in [b"one", b"two", b"three"]:
            job.stdin.write(word + b"\n")
            assert (job.stdout.read(99), job.stderr.read(99)) == (word, word)
        job.stdin.close()
        assert wait_for_exit(job) == 3


def test_outputs_on_one_pipe_keep_their_order(stack):
    script = "for i in $(seq 300); do echo $i; echo e$i >&2; done"
    result = run_exec(stack, *in_shell(script), stderr=subprocess.STDOUT)
    assert result.stdout.decode() == "".join(f"{i}\ne{i}\n" for i in range(1, 301))


def test_nonblocking_streams_lose_nothing(stack):
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    with start_exec(stack, "--", "head", "-c3000000", "/dev/zero", stdout=write_end) as job:
        os.close(write_end)
        with open(read_end, "rb") as output:
            assert output.read() == bytes(3_000_000)
        assert wait_for_exit(job) == 0


def test_unread_endless_input_does_not_delay_exit(device):
    with open("/dev/zero") as zeros:
        result = run_exec(device, *in_shell("head -c5; exec <&-; echo"), stdin=zeros)
    assert (result.returncode, result.stdout) == (0, bytes(5) + b"\n")


@pytest.mark.parametrize("loop", ["cat list | {}", "{} <list"], ids=["pipe", "file"])
def test_shell_loop_keeps_input_that_program_does_not_read(device, loop):
    pathlib.Path("list").write_text(
        "true\nread x; echo $x\nfirst\nexec <&-; echo\ncat\n" + "x" * 9999
    )
    job = shlex.join(get_exec_command(device, "--", "sh", "-c"))
    script = loop.format(f'while read -r line; do {job} "$line"; echo "$? $line"; done')
    output = subprocess.check_output(["sh", "-c", script], text=True)
    assert (
        output == "0 true\nfirst\n0 read x; echo $x\n\n0 exec <&-; echo\n" + "x" * 9999 + "0 cat\n"
    )


def test_stalled_output_blocks_neither_input_nor_other_output(device):
    with start_exec(device, *in_shell("yes & head -n1 >&2; wait")) as job:
        assert job.stdout.read(2) == b"y\n"
        job.stdin.write(b"line\n")
        assert job.stderr.read(99) == b"line\n"
        assert psutil.Process(job.pid).memory_info().rss < 2**26
        job.send_signal(signal.SIGTERM)
        assert wait_for_exit(job) == 128 + signal.SIGTERM


def test_closed_pipe_gives_sigpipe_and_results_are_fetched(device):
    with start_exec(device, "--fetch=log", *in_shell("echo text >log; exec yes")) as job:
        assert job.stdout.read(2) == b"y\n"
        job.stdout.close()
        assert (wait_for_exit(job), job.stderr.read()) == (128 + signal.SIGPIPE, b"")
    assert pathlib.Path("log").read_text() == "text\n"


@pytest.mark.parametrize("program", ["echo", "yes"])
def test_full_standard_output_is_named(stack, program):
    with open("/dev/full", "w") as full:
        result = run_exec(stack, "--", program, stdout=full)
    assert result.returncode == 125
    assert result.stderr == b"rpcstack: cannot write standard output: No space left on device\n"


@pytest.mark.parametrize(
    ("script", "status", "message"),
    [
        ("exit 0", 0, b""),
        ("exit 255", 255, b""),
        ("kill -SEGV $$", 139, b"rpcstack: sh was killed by SIGSEGV"),
        ("kill -KILL 0", 137, b"rpcstack: sh was killed by SIGKILL"),
    ],
)
def test_exit_status_is_the_programs(stack, script, status, message):
    result = run_exec(stack, *in_shell(script))
    assert (result.returncode, result.stderr.split(b" (")[0]) == (status, message)
    stack.wait_for_log("completed")


@pytest.mark.parametrize(
    ("program", "contents", "permissions", "status", "cause"),
    [
        ("./absent", "", 0o755, 127, "No such file or directory\n"),
        ("tool", "#!/bin/sh\n", 0o755, 127, "unless it begins with ./"),
        ("./tool", "#!/absent/sh\n", 0o755, 127, "interpreter or dynamic linker"),
        ("./tool", "#!/bin/sh\n", 0o644, 126, "Permission denied"),
        ("./tool", "echo text\n", 0o755, 126, "another architecture"),
    ],
)
def test_unusable_program_is_named_with_cause(stack, program, contents, permissions, status, cause):
    pathlib.Path("tool").write_text(contents)
    os.chmod("tool", permissions)
    result = run_exec(stack, "--send=tool", "--", program, text=True)
    assert (result.returncode, result.stdout) == (status, "")
    assert f"cannot run {program} on the device" in result.stderr and cause in result.stderr


@pytest.mark.parametrize("name", ["HUP", "INT", "QUIT", "TERM", "USR1", "USR2"])
def test_signal_reaches_handler_and_results_are_fetched(stack, name):
    script = f"trap 'echo {name} >log; exit 7' {name}; sleep 99 >&- 2>&- & echo; wait"
    with start_exec(stack, "--fetch=log", *in_shell(script)) as job:
        assert job.stdout.read(1) == b"\n"
        job.send_signal(signal.Signals[f"SIG{name}"])
        assert wait_for_exit(job) == 7
    assert pathlib.Path("log").read_text() == f"{name}\n"


def test_signal_ignored_by_nohup_is_not_forwarded(stack):
    command = ["nohup", *get_exec_command(stack, *in_shell("echo; cat"))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert job.stdout.read(1) == b"\n"
        job.send_signal(signal.SIGHUP)
        assert (job.communicate(b"text")[0], job.returncode) == (b"text", 0)


def test_repeated_signal_ends_client_of_unresponsive_device(stack):
    worker = stack.get_worker()
    with start_exec(stack, *in_shell("echo; cat")) as job:
        assert job.stdout.read(1) == b"\n"
        with suspend_process(worker.pid):
            wait_until(lambda: job.send_signal(signal.SIGINT) or job.poll())
    assert job.returncode == -signal.SIGINT


class Terminal:
    """A command with a controlling terminal."""

    def __init__(self, command):
        self.master, slave = pty.openpty()
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], slave)
        self.process = subprocess.Popen(["setsid", "--ctty", *command], **streams)
        os.close(slave)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self.master)
        wait_for_exit(self.process)

    def write(self, data):
        os.write(self.master, data)

    def read_until(self, expected):
        output = b""
        while expected not in output:
            output += os.read(self.master, 1)


def test_terminal_input_is_relayed_until_ctrl_d(stack):
    with Terminal(get_exec_command(stack, "--", "sed", "-u", "s/^/got /")) as terminal:
        terminal.write(b"line\n")
        terminal.read_until(b"got line")
        terminal.write(b"\x04")
        assert wait_for_exit(terminal.process) == 0


def test_background_job_reads_terminal_only_in_foreground(stack):
    job = shlex.join(get_exec_command(stack, *in_shell("echo ready; read x; echo got $x")))
    with Terminal(["bash", "-mc", f"{job} & read x; echo shell $x; fg"]) as terminal:
        terminal.read_until(b"ready")
        terminal.write(b"first\nsecond\n")
        terminal.read_until(b"shell first")
        terminal.read_until(b"got second")


def test_ctrl_c_ends_process_group_and_calling_script(device, tmp_path):
    script = f"echo text >log; sh -c 'echo $$ >{tmp_path}/pid; exec sleep 99'; :"
    job = shlex.join(get_exec_command(device, "--fetch=log", *in_shell(script)))
    with Terminal(["bash", "-c", f"{job}; touch continued"]) as terminal:
        child = read_pid(tmp_path / "pid")
        terminal.write(b"\x03")
        assert wait_for_exit(terminal.process) == -signal.SIGINT
    assert os.listdir() == ["log"] and not is_alive(child)


def test_ctrl_c_under_run_fetches_results(via):
    script = "trap 'echo text >log; exit 7' INT; echo ready; cat"
    command = [PROGRAM, "run", "--port=0", *via, "--", PROGRAM, "exec", "--fetch=log"]
    with Terminal([*command, *in_shell(script)]) as terminal:
        terminal.read_until(b"ready\r\n")
        terminal.write(b"\x03")
        assert wait_for_exit(terminal.process) == 7
    assert pathlib.Path("log").read_text() == "text\n"
