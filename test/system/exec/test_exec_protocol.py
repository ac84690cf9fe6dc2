"""Each end of `rpcstack exec` against a mock of the other, which sends invalid messages."""

import concurrent.futures
import contextlib
import os
import pathlib
import signal
import socket
import struct

import pytest
import wire
from exec_jobs import run_exec, start_exec, wait_for_exit
from exec_records import (
    DATA,
    DIRECTORY,
    END,
    ERROR,
    FILE,
    LINK,
    encode_directory,
    encode_file,
    encode_record,
)
from harness import wait_until

OPEN_INPUTS, WRITE_INPUTS, START, _, EXCHANGE, OPEN_RESULTS, READ_RESULTS = range(7)
FINISHED = struct.pack("<IIIHBB", 0, 0, 0, 0, True, True)


def serve_session(listener, chunks, exchange_reply):
    """After the chunks, a final None keeps the session open, and otherwise it closes."""
    with listener.accept()[0] as peer, peer.makefile("rb") as requests:
        requests.read(struct.unpack("<ii", requests.read(8))[1])
        peer.sendall(struct.pack("<i", wire.ACCEPTED) + wire.encode_frame(b"server:mock"))
        while header := requests.read(12):
            length, code = struct.unpack("<Qi", header)
            body = requests.read(length - 4)
            values = [wire.Pointer(1)] if code == wire.GET_GLOBAL else []
            if code == wire.CALL:
                operation = struct.unpack_from("<q", body, 16)[0]
                payload = exchange_reply if operation == EXCHANGE else b""
                if operation == READ_RESULTS and chunks == [None]:
                    continue
                if operation == READ_RESULTS and not chunks:
                    peer.shutdown(socket.SHUT_WR)
                    return requests.read()
                values = [66, chunks.pop(0) if operation == READ_RESULTS else payload]
            peer.sendall(wire.encode_packet(wire.RETURN, wire.FFI.sequence(*values)))
    return None


@pytest.fixture
def mock_server(start):
    """Returns a function that offers a server to a real tracker, and returns that tracker."""
    tracker = start("tracker")
    with (
        concurrent.futures.ThreadPoolExecutor() as executor,
        socket.create_server(("127.0.0.1", 0)) as listener,
        contextlib.closing(wire.TrackerPeer(tracker.port)) as registration,
    ):
        listener.settimeout(wire.TIMEOUT_SECONDS)

        def offer_server(*chunks, exchange_reply=FINISHED):
            registration.offer("mock", "mock:1", listener.getsockname()[1])
            executor.submit(serve_session, listener, list(chunks), exchange_reply)
            return tracker

        yield offer_server


def list_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {str(path.relative_to(directory)): path.read_text() for path in paths}


def test_valid_archive_from_mock_is_extracted(mock_server, job_directory):
    tracker = mock_server(encode_directory(b"", encode_file(b"file")), None)
    with start_exec(tracker, "--fetch=result", "--output=out", "--", "true"):
        wait_until(lambda: os.path.exists("out/result/file"))
    assert list_files(job_directory) == {"out/result/file": "new"}


def test_server_cannot_write_outside_requested_path(mock_server, job_directory):
    absolute = os.fsencode(job_directory / "escaped")
    names = [b"..", b".", b"", b"../../escaped", absolute, b"a/b", b"a\0b", b"n" * 256]
    cases = [(encode_directory(b"", encode_file(name)), "invalid file name") for name in names]
    link = encode_record(LINK, b"link", b"..")
    cases += [
        (encode_file(b".profile"), "invalid entry"),
        (encode_directory(b"") + encode_file(), "more entries than were requested"),
        (encode_directory(b"", encode_directory(b"..", encode_file(b"x"))), "invalid file name"),
        (encode_directory(b"", link, encode_directory(b"link", encode_file(b"x"))), "not followed"),
        (encode_directory(b"", encode_record(LINK, b"x", absolute)), "may lead outside"),
        (encode_record(DIRECTORY) + encode_record(DIRECTORY, b"d") * 200, "over 200 levels"),
        (encode_record(DATA, data=b"new"), "unexpected record"),
        (encode_record(END), "unexpected record"),
        (encode_record(99), "unexpected record"),
        (encode_record(ERROR, data=b"\x1b[2J"), r"\x1b[2J"),
        (encode_file()[:-1], "truncated record"),
        (b"", "ends before its last entry"),
    ]
    for index, (chunk, cause) in enumerate(cases):
        flags = "--key=mock", "--fetch=result", f"--output=out{index}"
        result = run_exec(mock_server(chunk), *flags, "--", "true", text=True)
        assert result.returncode == 125 and cause in result.stderr, index
        assert list_files(job_directory) == {}


PARTIAL_FILE = encode_record(FILE) + encode_record(DATA, data=b"new")


@pytest.mark.parametrize(
    ("rest", "cause"),
    [(b"", "closed the connection"), (encode_record(ERROR, data=b"I/O error"), "I/O error")],
    ids=["disconnect", "read error"],
)
def test_failure_within_file_keeps_earlier_file(mock_server, job_directory, rest, cause):
    pathlib.Path("result").write_text("earlier")
    result = run_exec(mock_server(PARTIAL_FILE + rest), "--fetch=result", "--", "true", text=True)
    assert result.returncode == 125 and cause in result.stderr
    assert list_files(job_directory) == {"result": "earlier"}


def test_signal_within_file_keeps_earlier_file(mock_server, job_directory):
    pathlib.Path("result").write_text("earlier")
    with start_exec(mock_server(PARTIAL_FILE, None), "--fetch=result", "--", "true") as job:
        wait_until(lambda: len(os.listdir()) == 2)
        job.send_signal(signal.SIGTERM)
        assert wait_for_exit(job) == -signal.SIGTERM
    assert list_files(job_directory) == {"result": "earlier"}


def test_invalid_exchange_reply_is_named(mock_server):
    result = run_exec(mock_server(exchange_reply=b"\xff" * 16), "--", "true", text=True)
    assert result.returncode == 125 and "invalid size of 16 bytes" in result.stderr


def test_invalid_operations_fail_and_session_continues(stack):
    session = wire.Session.lease(stack)
    for operation, payload, cause in [
        (99, b"", "no operation 99"),
        (WRITE_INPUTS, encode_file(), "no inputs are open"),
        (READ_RESULTS, b"", "no results are open"),
        (EXCHANGE, bytes(4), "has not started a program"),
        (OPEN_RESULTS, b"name", "not a list"),
        (START, b"", "not a list"),
        (START, b"cat\0", None),
        (START, b"cat\0", "already started"),
        (EXCHANGE, b"", "invalid size"),
        (EXCHANGE, bytes(2**20), "invalid size"),
        (OPEN_INPUTS, b"../escaped\0", None),
        (WRITE_INPUTS, encode_file(), "invalid entry"),
    ]:
        with pytest.raises(wire.RemoteError, match=cause) if cause else contextlib.nullcontext():
            session.call("rpcstack.exec", operation, payload)
