"""A slow link or a slow board delays no abort, corrupts no data, and does not count as lost."""

import random
import re
import struct
import subprocess

import pytest
import wire
from harness import suspend_process
from simulated_boards import TRANSFERS, ThrottledBoard, find_agent_process, start_upload

# Four seconds of the link. With a fixed window, the queues hold ten times as much.
DELAY_SIZE_MAX = 400_000


@pytest.fixture
def board(tmp_path):
    return ThrottledBoard(tmp_path)


@pytest.mark.parametrize("transfer", TRANSFERS)
@pytest.mark.parametrize("outcome", ["kicked", "disconnected"])
def test_session_end_during_transfer_frees_board(start, board, faults, transfer, outcome):
    stack = start("up", *board.flags)
    session = wire.Session.lease(stack)
    with TRANSFERS[transfer](session, faults) as close_client:
        board.wait_for_transfer(50_000)
        initial_size = board.transferred_size
        if outcome == "kicked":
            stack.run_control("kick", "server.0")
        else:
            close_client()
        assert wire.Session.lease(stack).call("rpc.test.addone", 1) == 2
    assert board.transferred_size - initial_size < DELAY_SIZE_MAX
    assert f"{outcome} after" in stack.log and "lost" not in stack.log


def test_kick_during_upload_sends_client_exception(start, board):
    stack = start("up", *board.flags)
    session = wire.Session.lease(stack)
    with start_upload(session, None):
        board.wait_for_transfer(50_000)
        stack.run_control("kick", "server.0")
        with pytest.raises(wire.RemoteError, match="rpcstack kick"):
            session.read_reply()


def test_slow_transfer_is_intact_and_not_idle(start, board):
    session = wire.Session.lease(start("up", *board.flags, "--idle-timeout", 1))
    data = random.Random(0).randbytes(200_000)
    tensor = wire.Tensor(session.allocate([len(data)]), [len(data)])
    session.write(tensor, data)
    assert session.read(tensor, len(data)) == data
    with pytest.raises(wire.RemoteError, match="idle-timeout"):
        session.read_reply()


def test_reply_before_crash_arrives_complete(start, board, faults):
    session = wire.Session.lease(start("up", *board.flags))
    size = 100_000
    tensor = wire.Tensor(session.allocate([size]), [size])
    abort = session.function(session.load(faults), "abort")
    session.send(wire.encode_packet(wire.COPY_FROM, tensor.bytes + wire.payload(size)))
    session.begin(abort)
    assert len(session.read_reply()) == size
    with pytest.raises(wire.RemoteError, match="SIGABRT"):
        session.read_reply()


def test_upload_beyond_read_ahead_limit_is_intact(start, via, tmp_path):
    """While the agent is stopped, the host's ring buffer of 256 MiB fills. Then it wraps."""
    stack = start("up", *via)
    session = wire.Session.lease(stack)
    block, block_count = random.Random(0).randbytes(1_000_003), 300
    size = block_count * len(block)
    handle = session.allocate([size])
    header = wire.Tensor(handle, [size]).bytes + wire.payload(size)
    with suspend_process(find_agent_process(tmp_path, "agent").pid):
        session.send(struct.pack("<Qi", 4 + len(header) + size, wire.COPY_TO) + header)
        for _ in range(268):
            session.send(block)
    for _ in range(268, block_count):
        session.send(block)
    session.read_reply()
    for offset in range(0, size, len(block)):
        assert session.read(wire.Tensor(handle, [len(block)], offset=offset), len(block)) == block
    session.close()
    stack.wait_free()


SLOW_UNLINK = """
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
int unlinkat(int directory, const char *name, int flags)
{
    if (strcmp(name, "slow") == 0)
        sleep(8);
    return syscall(SYS_unlinkat, directory, name, flags);
}
"""


def test_cleanup_longer_than_link_timeout_does_not_lose_board(start, via, faults, tmp_path):
    library = tmp_path / "slow_unlink.so"
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(compiler, input=SLOW_UNLINK, text=True, check=True)
    stack = start(
        "up", *via, "--env", f"LD_PRELOAD={library} ASAN_OPTIONS=verify_asan_link_order=0"
    )
    session = wire.Session.lease(stack)
    session.call(session.function(session.load(faults), "shell"), "touch slow; sleep 0.6")
    session.close()
    stack.wait_free()
    assert float(re.search(r"disconnected after (\S+) s", stack.log)[1]) > 8
    assert "lost" not in stack.log
