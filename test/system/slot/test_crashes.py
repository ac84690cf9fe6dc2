"""Crash reports in the client's exception, in the log and in retained core files."""

import os
import pathlib
import re
import resource
import subprocess

import pytest
import wire
from harness import PROGRAM, ROOT, run_rpcstack
from tvm.error import RPCError
from workloads import load


@pytest.fixture(scope="module", params=[".so", ".o"])
def crashes(request, built):
    path = built / f"crashes{request.param}"
    flags = ["-std=gnu23", "-fPIC", "-O1", "-g", "-shared" if request.param == ".so" else "-c"]
    subprocess.run(["cc", *flags, "-o", path, ROOT / "test/fixtures/kernels/crashes.c"], check=True)
    return path


def get_crash_report(stack, crashes, name, *arguments):
    with pytest.raises(RPCError) as caught:
        load(stack.open_session(), crashes)[name](*arguments)
    return str(caught.value)


def test_crash_report_names_function_module_address_and_callers(any_stack, crashes):
    text = get_crash_report(any_stack, crashes, "blur_rows", 24)
    expected = (
        rf"SIGSEGV .* while it ran blur_rows of {crashes.name}\n  fault address 0x18\n"
        rf"  #0 store_row\+0x\w+ in {crashes.name}\n"
        rf"  #1 __tvm_ffi_blur_rows\+0x\w+ in {crashes.name}\n"
    )
    assert re.search(expected, text), text
    (session,) = re.findall(r"rpcstack session (\w+)", text)
    any_stack.wait_for_log("#1 __tvm_ffi_blur_rows")
    assert re.search(rf"session {session}\b.*#0 store_row", any_stack.log)


@pytest.mark.both_fork_modes
def test_crash_report_includes_escaped_last_output(stack, crashes):
    text = get_crash_report(stack, crashes, "checked", 1)
    assert "Assertion `args[0].integer == 7' failed" in text and "__tvm_ffi_checked+" in text
    assert "line 9999\n" in text and "line 9980" not in text and r"not text: \xff\x1b[2J" in text
    assert stack.log_path.read_bytes().count(b"\nline ") >= 9999
    assert "line" not in get_crash_report(stack, crashes, "blur_rows", 8)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("overflow", r"SIGSEGV.*#0 descend.*#7 descend[^#]*$"),
        ("parallel", r"SIGSEGV.*ran parallel of.*#0 store_row.*#1 crash_in_task"),
        ("jump", r"SIGSEGV.*ran jump of.*#0 0x8 in no module"),
        ("exit_with_message", r"status 3 while it ran exit_with_message of.*no device"),
    ],
)
def test_crash_report_covers_overflow_threads_wild_jump_and_exit(start, crashes, name, expected):
    text = get_crash_report(start("up", "--env", "TVM_NUM_THREADS=4"), crashes, name, 8)
    assert re.search(expected, text, re.DOTALL), text


def test_crash_report_names_timed_kernel_but_not_finished_one(stack, crashes):
    remote = stack.open_session()
    with pytest.raises(RPCError, match=f"while it ran jump of {crashes.name}"):
        load(remote, crashes).time_evaluator("jump", remote.cpu())(8)
    session = wire.Session.lease(stack)
    session.call(session.function(session.load(crashes), "busy"), 1)
    stack.get_worker().kill()
    with pytest.raises(wire.RemoteError, match=r"Killed\)\n\(rpcstack"):
        session.read_reply()


def test_retained_core_file_shows_kernel_in_gdb(start, crashes, tmp_path):
    if "RPCSTACK_SANITIZED" in os.environ:
        pytest.skip("sanitizers multiply memory")
    pattern = pathlib.Path("/proc/sys/kernel/core_pattern").read_text()
    if pattern[0] in "|/" or resource.getrlimit(resource.RLIMIT_CORE)[1] == 0:
        pytest.skip("this system writes no core into a process's directory")
    stack = start("up", "--keep", tmp_path / "kept")
    load(stack.open_session(), crashes)["busy"](1)
    text = get_crash_report(stack, crashes, "blur_rows", 8)
    stack.wait_free()
    (directory,) = (tmp_path / "kept").iterdir()
    assert f"kept in {directory}" in text and (directory / crashes.name).exists()
    assert "#0 store_row" in (directory / "rpcstack-report.txt").read_text()
    command = ["gdb", "-batch", "-nx", "-ex", "bt", PROGRAM, *directory.glob("core*")]
    frames = subprocess.run(command, capture_output=True, text=True).stdout
    assert re.search(r"#0 .*store_row .*crashes.c:\d+\n#1 .*blur_rows", frames), frames


def test_keep_all_prunes_only_own_directories_beyond_limits(start, crashes, tmp_path):
    kept = tmp_path / "kept"
    (kept / "session-mine").mkdir(parents=True)
    stack = start("up", "--keep", kept, "--keep-all", "--silent")
    for _ in range(102):
        wire.Session.lease(stack).close()
    session = wire.Session.lease(stack)
    session.load(crashes)
    session.call("tvm.rpc.server.remove", crashes.name)
    directory = pathlib.Path(session.call("tvm.rpc.server.workpath", ""))
    session.close()
    stack.wait_free()
    assert len(list(kept.iterdir())) == 101 and (kept / "session-mine").exists()
    assert (directory / crashes.name).exists()
    maps = "".join(path.read_text() for path in directory.glob("perf-*.map"))
    assert bool(re.search(r"(?m)^\w+ \w+ store_row$", maps)) == (crashes.suffix == ".o")

    with (directory / "large").open("wb") as large:
        os.posix_fallocate(large.fileno(), 0, 2**31 + 1)
    wire.Session.lease(stack).close()
    stack.wait_free()
    assert len(list(kept.iterdir())) == 2


def test_keep_all_without_keep_is_refused():
    assert "keep-all needs keep" in run_rpcstack("up", "--port=0", "--keep-all").stderr
