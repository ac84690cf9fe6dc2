"""A board behind --ssh, compared with TVM's server behind `ssh -L`. It needs root."""

import contextlib
import os
import pathlib
import statistics
import subprocess
import tempfile

import harness
import wire
from contenders import WORK_DIRECTORY, RpcstackStack, UpstreamStack
from hosts import Network
from simulated_boards import SshBoard
from slow_link import create_delayed_link
from stack import BULK_SIZE, time_start, time_trial, time_zero_copy_write
from timing import format_ratio, format_value, measure_median, print_row


@contextlib.contextmanager
def create_veth_link():
    with Network(2) as network:
        yield network.hosts


@contextlib.contextmanager
def forward_ports(board, ports):
    forwards = [word for port in ports for word in ["-L", f"{port}:127.0.0.1:{port}"]]
    with subprocess.Popen([*board.ssh, "-qN", *forwards, "board"]) as ssh:
        listed = ["ss", "-Hltn", f"sport = {ports[-1]}"]
        harness.wait_until(lambda: subprocess.check_output(listed))
        yield
        ssh.terminate()


def time_cat(board, to_board, size):
    """Times a copy through a login that is already open, as the agent's is."""
    data = os.urandom(size)
    remote_command = (
        f"while head -c {size} >/dev/null; do echo; done"
        if to_board
        else "while read x; do cat bulk; done"
    )
    (board.home / "bulk").write_bytes(data)
    with subprocess.Popen(
        [*board.ssh, "-q", "board", remote_command], stdin=-1, stdout=-1, pipesize=2**18
    ) as ssh:
        buffer = bytearray(1 if to_board else size)

        def transfer():
            ssh.stdin.write(data if to_board else b"\n")
            ssh.stdin.flush()
            ssh.stdout.readinto(buffer)

        seconds = measure_median(transfer)
        ssh.terminate()
    return seconds


def time_zero_copy_read(stack):
    session, buffer = wire.Session.lease(stack), bytearray(BULK_SIZE)
    tensor = wire.Tensor(session.allocate([BULK_SIZE]), [BULK_SIZE])
    session.write(tensor, os.urandom(BULK_SIZE))
    return measure_median(lambda: session.read_into(tensor, buffer))


def print_comparison(name, baseline_seconds, seconds):
    print_row(
        name,
        format_value(baseline_seconds),
        format_value(seconds),
        format_ratio(baseline_seconds / seconds),
    )


def measure_link(title, local_host, host):
    board = SshBoard(pathlib.Path(tempfile.mkdtemp(dir=WORK_DIRECTORY)), local_host, host)
    os.environ["PATH"] = f"{board.path}:{os.environ['PATH']}"
    board.boot()
    try:
        print_row(f"\n{title}", "beside", "rpcstack", "ratio", first=47)
        login = measure_median(
            lambda: subprocess.run(["ssh", "-q", "board", "true"], check=True), 2
        )
        print_comparison(
            "first start, beside a bare login",
            login,
            time_start(lambda: RpcstackStack("--ssh=board"), 1),
        )
        print_comparison(
            "a later start", login, time_start(lambda: RpcstackStack("--ssh=board"), 15)
        )
        with host.inside():
            upstream = UpstreamStack()
        with (
            upstream,
            forward_ports(board, [upstream.port, upstream.parts[0].port]),
            RpcstackStack("--ssh=board") as rpcstack,
        ):
            cases = [("lease, beside TVM", lambda stack: measure_median(stack.open_session))]
            cases += [
                (f"trial from {suffix}, beside TVM", time_trial(suffix))
                for suffix in [".so", ".tar"]
            ]
            for name, time_function in cases:
                rounds = [(time_function(upstream), time_function(rpcstack)) for _ in range(3)]
                print_comparison(name, *map(statistics.median, zip(*rounds, strict=True)))
            for name, to_board, time_function in [
                ("to", True, time_zero_copy_write),
                ("from", False, time_zero_copy_read),
            ]:
                rounds = [
                    (time_cat(board, to_board, BULK_SIZE), time_function(rpcstack))
                    for _ in range(3)
                ]
                print_comparison(
                    f"64 MiB {name} the board, beside ssh cat",
                    *map(statistics.median, zip(*rounds, strict=True)),
                )
    finally:
        board.power_off()


def main():
    for title, link in [
        ("A veth pair", create_veth_link()),
        ("A round trip of 1 ms", create_delayed_link(0.0005)),
    ]:
        with link as (local_host, host), local_host.inside():
            measure_link(title, local_host, host)


if __name__ == "__main__":
    main()
