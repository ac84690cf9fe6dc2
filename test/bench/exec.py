"""Whole `rpcstack exec` commands, compared with KCoral's and with ssh. The SSH part needs root.

The arguments select parts: kcoral, loopback, ssh. KCoral is installed into build/kcoral.
"""

import contextlib
import os
import pathlib
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile

from exec_jobs import get_exec_command
from harness import ROOT, TVM_LIBRARIES, Stack, find_free_port, wait_until
from hosts import Network
from simulated_boards import SshBoard
from timing import MIB, format_ratio, format_value, measure_median, measure_once, print_row

KCORAL = ROOT / "build/kcoral"
# The `server` extra would add PyTorch and CUDA, which the CPU server does not use.
KCORAL_PACKAGES = ["kcoral==0.1.1", "fastapi", "uvicorn", "grpcio", "protobuf"]
ROUND_TRIP = "--send", "large", "--fetch", "large"


def run_command(command, **options):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    subprocess.run(command, check=True, **streams | options)


def time_command(command, **options):
    return measure_median(lambda: run_command(command, **options), min_count=3)


def time_round_trip(command, name, **options):
    """Checks that the command copies `name` to out/, which is removed outside the timing."""
    samples = []
    for _ in range(4):
        shutil.rmtree("out", ignore_errors=True)
        samples.append(measure_once(lambda: run_command(command, **options)))
    run_command(["diff", "-r", name, f"out/{name}"])
    return statistics.median(samples[1:])


def print_comparison(name, baseline_seconds, seconds):
    values = format_value(baseline_seconds), format_value(seconds)
    print_row(name, *values, format_ratio(baseline_seconds / seconds))


@contextlib.contextmanager
def start_stack(*flags):
    arguments = ["up", "--port=0", *flags]
    with contextlib.closing(Stack(f"bench{os.getpid()}", pathlib.Path.cwd(), arguments)) as stack:
        stack.wait_ready()
        yield lambda *words: get_exec_command(stack, "--key=key", *words)


@contextlib.contextmanager
def start_kcoral():
    if not (KCORAL / "bin/kcoral").exists():
        run_command([sys.executable, "-m", "venv", KCORAL])
        run_command([KCORAL / "bin/pip", "install", "-q", *KCORAL_PACKAGES])
    port = find_free_port()
    address = "--host=127.0.0.1", f"--port={port}"
    flags = "--device=cpu", "--sandbox=none", "--max-requests-per-worker=0"
    flags += "--log-dir=", "--disk-cache-dir=cache"

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (
        open("kcoral.log", "w") as log,
        subprocess.Popen(
            [KCORAL / "bin/kcoral", "server", *address, *flags], stdout=log, stderr=log
        ) as server,
    ):
        try:
            wait_until(is_listening)
            yield lambda *words: [KCORAL / "bin/kcoral", "run", "shell", *address, *words]
        finally:
            server.terminate()


def compare_with_kcoral():
    """KCoral at its fastest: no sandbox, reused workers, and the file in its upload cache."""
    print_row("\nKCoral's CPU server", "KCoral", "rpcstack", "ratio", first=47)
    with start_kcoral() as kcoral:
        start_seconds = time_command(kcoral("--", "true"))
        command = kcoral(*ROUND_TRIP, "--out=out", "--", "true")
        copy_seconds = time_round_trip(command, "large", stderr=subprocess.DEVNULL)
    with start_stack("--runtime", TVM_LIBRARIES) as job:
        seconds = time_command(job("--", "true"))
        print_comparison("true, in workers that load TVM's runtime", start_seconds, seconds)
    with start_stack("--runtime=builtin") as job:
        print_comparison("true", start_seconds, time_command(job("--", "true")))
        seconds = time_round_trip(job(*ROUND_TRIP, "--output=out", "--", "true"), "large")
        print_comparison("64 MiB sent and fetched", copy_seconds, seconds)


def compare_with_shell(job, shell):
    """`shell` runs a script on the device."""
    print_comparison("true", time_command([*shell, "true"]), time_command(job("--", "true")))
    for title, name in [("64 MiB", "large"), ("2000 small files", "small")]:
        remote_script = f'd=$(mktemp -d); tar -xC "$d" && tar -cC "$d" {name}; rm -r "$d"'
        script = f'mkdir out; tar -c {name} | "$@" | tar -xC out'
        flags = "--send", name, "--fetch", name, "--output=out"
        print_comparison(
            f"{title} there and back, beside tar",
            time_round_trip(["sh", "-c", script, "sh", *shell, remote_script], name),
            time_round_trip(job(*flags, "--", "true"), name),
        )
    pipeline = "sh", "-c", 'cat large | "$@" | cat', "sh"
    print_comparison(
        "64 MiB piped through cat",
        time_command([*pipeline, *shell, "cat"]),
        time_command([*pipeline, *job("--", "cat")]),
    )


def compare_on_loopback():
    print_row("\nLoopback", "local shell", "rpcstack", "ratio", first=47)
    with start_stack("--runtime=builtin") as job:
        compare_with_shell(job, ["sh", "-c"])


def compare_with_ssh():
    print_row("\nSSH, with a login that is open", "ControlMaster", "rpcstack", "ratio", first=47)
    os.mkdir("board")
    with Network(2) as network, network.hosts[0].inside():
        board = SshBoard(pathlib.Path("board").resolve(), *network.hosts)
        os.environ["PATH"] = f"{board.path}:{os.environ['PATH']}"
        ssh = "/usr/bin/ssh", "-qF", "board/config", "-S", "control"
        board.boot()
        try:
            with subprocess.Popen([*ssh, "-MN", "board"]) as master:
                try:
                    wait_until(lambda: os.path.exists("control"))
                    with start_stack("--ssh=board") as job:
                        compare_with_shell(job, [*ssh, "board"])
                finally:
                    master.terminate()
        finally:
            board.power_off()


def main():
    parts = {
        "kcoral": compare_with_kcoral,
        "loopback": compare_on_loopback,
        "ssh": compare_with_ssh,
    }
    with tempfile.TemporaryDirectory(prefix="rpcstack-bench-") as path, contextlib.chdir(path):
        pathlib.Path("large").write_bytes(os.urandom(64 * MIB))
        os.mkdir("small")
        for index in range(2000):
            pathlib.Path(f"small/{index}").write_bytes(os.urandom(4096))
        for name in sys.argv[1:] or parts:
            parts[name]()


if __name__ == "__main__":
    main()
