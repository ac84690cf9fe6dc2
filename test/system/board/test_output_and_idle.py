"""A worker's output and the idle timeout behave alike on a local server and on a board."""

import fcntl
import json
import os
import select
import subprocess
import time

import pytest
import wire
from harness import wait_until


@pytest.fixture(params=["local", "board"])
def location(request, via):
    return via if request.param == "board" else ()


def start_shell(stack, faults, command):
    session = wire.Session.lease(stack)
    session.begin(session.function(session.load(faults), "shell"), command)
    return session


def test_json_log_wraps_output_in_records(start, location, faults, tmp_path):
    long_line = "a" + "é" * 3000
    output = f'plain\n{{"level": "x"}}\n{long_line}\n'.encode() + b"\0\xff\x1b\nprogress: 50"
    (tmp_path / "output").write_bytes(output)
    stack = start("up", *location, "--log-format=json")
    session = start_shell(stack, faults, f"cat {tmp_path}/output")
    session.read_reply()
    session.close()
    stack.wait_for_log('"outcome"')
    stack.stop()
    records = [json.loads(line) for line in stack.log.splitlines()]
    assert all(record.keys() >= {"time", "level", "source", "message"} for record in records)
    messages = [record["message"] for record in records if record.get("stream") == "output"]
    assert messages[:2] == ["plain", '{"level": "x"}']
    assert "".join(messages[2:-2]) == long_line
    assert messages[-2:] == [r"\x00\xff\x1b", "progress: 50"]
    assert any(record["message"].startswith("runtime: builtin") for record in records)


def test_text_log_ends_unterminated_output_line(start, location, faults):
    stack = start("up", *location)
    start_shell(stack, faults, "printf progress").read_reply()
    stack.wait_for_log("disconnected after")
    assert "progress" in stack.log.splitlines()


def test_stalled_log_blocks_only_printing_kernel_and_loses_no_output(start, via, faults, tmp_path):
    """The login prints too, and so would stop if the host did not read its standard error."""
    line_count = 200_000
    login = f"(until [ -e {tmp_path}/go ]; do sleep 0.05; done; head -c 1000000 /dev/zero >&2; "
    login += f"touch {tmp_path}/printed) >&- & {via[1]}"
    stack = start("up", "--via", login, stderr=subprocess.PIPE)
    with stack.process.stderr as log:
        fcntl.fcntl(log, fcntl.F_SETPIPE_SZ, 4096)
        session = start_shell(stack, faults, f"seq {line_count}")
        (tmp_path / "go").touch()
        wait_until((tmp_path / "printed").exists)
        assert not select.select([session.socket], [], [], 0)[0]
        assert stack.get_status()["devices"][0]["state"] == "busy"
        output = b""
        while b"\n%d\n" % line_count not in output:
            output += os.read(log.fileno(), 65536).replace(b"\0", b"")
        session.read_reply()
    assert output.decode().splitlines()[-line_count:] == [str(n + 1) for n in range(line_count)]


def test_idle_timeout_spares_client_whose_requests_host_answers(start, location):
    session = wire.Session.lease(start("up", *location, "--idle-timeout", 1))
    for _ in range(8):
        session.request(wire.GET_GLOBAL, "tvm.rpc.server.upload")
        time.sleep(0.2)
    assert session.call("rpc.test.addone", 1) == 2
    with pytest.raises(wire.RemoteError, match="idle for 1s.*--idle-timeout"):
        session.read_reply()


def test_requested_idle_timeout_spares_long_call_and_ends_partial_request(start, location, faults):
    stack = start("up", *location)
    session = wire.Session.lease(stack, " -idle-timeout=0.7")
    session.call(session.function(session.load(faults), "sleep_ms"), 1500)
    session.send(wire.encode_packet(wire.GET_GLOBAL, session.sequence("x" * 100))[:80])
    with pytest.raises(wire.RemoteError, match="idle for 0.7s.*that it requested"):
        session.read_reply()
    stack.wait_for_log("idle after")
