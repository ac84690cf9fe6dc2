"""No fault costs more than one session."""

import contextlib
import fcntl
import os
import pathlib
import re
import struct

import numpy as np
import psutil
import pytest
import tvm
import wire
from harness import (
    TVM_LIBRARIES,
    get_descendants,
    is_alive,
    make_tmpfs_prefix,
    read_pid,
    wait_until,
)
from tvm.error import RPCError, RPCSessionTimeoutError
from wire import CPU, Pointer, RemoteError, Session, Tensor
from workloads import check_add, load

MIB = 1 << 20


def assert_serves(stack):
    assert stack.open_session().get_function("rpc.test.addone")(1) == 2


@pytest.mark.parametrize(
    ("kernel", "argument", "cause"),
    [
        ("segfault", 0, "SIGSEGV"),
        ("abort", 0, "SIGABRT"),
        ("exit", 3, "exited with status 3"),
        ("exit", 0, "exited with status 0"),
    ],
)
@pytest.mark.both_fork_modes
def test_crash_sends_cause_to_client_and_log(any_stack, faults, kernel, argument, cause):
    remote = any_stack.open_session()
    with pytest.raises(RPCError, match=cause) as crash:
        load(remote, faults)[kernel](argument)
    with pytest.raises(RPCError, match=cause):
        remote.remove("faults.so")  # as a tuner does next
    assert_serves(any_stack)
    (session,) = re.findall(r"session (\w{8})\)", str(crash.value))
    assert re.search(f"session {session} from 127.0.0.1:.*crashed.*{cause}", any_stack.log)


def test_endless_kernel_times_out(any_stack, faults, tmp_path):
    spin = load(any_stack.open_session(session_timeout=1.5), faults)["spin"]
    worker = any_stack.get_worker()
    waiter = wire.TrackerPeer(any_stack.port)
    waiter.send_message([4, "key", "", 1])
    with pytest.raises(RPCSessionTimeoutError):
        spin(str(tmp_path / "pid"))
    assert waiter.read_reply()[0] == 0 and not worker.is_running()


def begin_call(session, faults, name, *arguments):
    session.begin(session.function(session.load(faults), name), *arguments)


def test_client_close_during_endless_call_frees_device(any_stack, faults, tmp_path):
    session = Session.lease(any_stack)
    begin_call(session, faults, "spin", str(tmp_path / "pid"))
    worker = read_pid(tmp_path / "pid")
    session.close()
    any_stack.wait_free()
    assert not worker.is_running()


@pytest.mark.both_fork_modes
def test_kernel_orphans_and_files_end_with_session(any_stack, faults, tmp_path, work):
    remote = any_stack.open_session()
    load(remote, faults)["leak_resources"](str(tmp_path / "pid"))
    orphan = read_pid(tmp_path / "pid")
    del remote
    any_stack.wait_free()
    assert not orphan.is_running() and not list(work.iterdir())


def test_linker_orphans_end_with_session(start, tmp_path):
    linker = tmp_path / "linker"
    linker.write_text(f"#!/bin/sh\nsetsid sleep 600 & echo $! >>{tmp_path}/pids\nexit 1\n")
    linker.chmod(0o755)
    stack = start("up", "--env", f"CXX={linker}")
    remote = stack.open_session()
    remote.upload(bytearray(b"x"), "a.o")
    with contextlib.suppress(RPCError):
        remote.download_linked_module("a.o")
    orphans = [psutil.Process(int(pid)) for pid in (tmp_path / "pids").read_text().split()]
    del remote
    stack.wait_free()
    assert not any(map(is_alive, orphans))


def run_faulty_sessions(stack, faults, pid_path, count):
    for index in range(count):
        kernel = ["segfault", "abort", "exit", "spin", "leak_resources"][index % 5]
        is_abandoned = kernel == "spin" and index % 50 == 3
        has_timeout = kernel == "spin" and not is_abandoned
        try:
            session = Session.lease(stack, " -timeout=0.03" if has_timeout else "")
        except (RemoteError, EOFError, ConnectionError):
            assert has_timeout  # on a busy machine, it may expire before the first reply
            continue
        with contextlib.suppress(RemoteError, *[EOFError, ConnectionError] * has_timeout):
            begin_call(session, faults, kernel, 1 if kernel == "exit" else str(pid_path))
            if not is_abandoned:
                session.read_reply()
        session.close()
    stack.wait_free()


def test_repeated_faults_leak_no_process_descriptor_or_file(stack, faults, tmp_path, work):
    def count_processes_and_descriptors():
        stack.get_worker()
        processes = psutil.Process(stack.process.pid).children(recursive=True)
        return len(processes), sum(p.num_fds() for p in processes if is_alive(p))

    wait_until(lambda: stack.get_worker().num_fds() == 6)
    initial_counts = count_processes_and_descriptors()
    run_faulty_sessions(stack, faults, tmp_path / "pid", 50)
    wait_until(lambda: count_processes_and_descriptors() <= initial_counts)
    assert not list(work.iterdir())
    assert sum(stack.get_status()["sessions"].values()) == 50


def test_repeated_faults_leak_no_memory(stack, faults, tmp_path):
    def get_data_size():
        return sum(
            psutil.Process(c["pid"]).memory_info().data for c in stack.get_status()["children"]
        )

    if "RPCSTACK_SANITIZED" in os.environ:
        pytest.skip("sanitizers multiply memory")
    run_faulty_sessions(stack, faults, tmp_path / "pid", 25)
    initial_size = get_data_size()
    run_faulty_sessions(stack, faults, tmp_path / "pid", 200)
    assert get_data_size() - initial_size < MIB / 4


def test_killed_idle_worker_is_replaced(stack):
    worker = stack.get_worker()
    worker.kill()
    stack.wait_for_log("the waiting worker was killed by SIGKILL")
    assert_serves(stack)


def test_max_session_limits_any_requested_timeout(start, faults):
    stack = start("up", "--max-session", 0.4)
    for timeout in [0, 600]:
        with pytest.raises(RPCSessionTimeoutError, match="max-session"):
            load(stack.open_session(session_timeout=timeout), faults)["sleep_ms"](60000)


def test_idle_timeout_excludes_kernel_run_time(start, faults):
    stack = start("up", "--idle-timeout", 1)
    sleep = load(stack.open_session(), faults)["sleep_ms"]
    sleep(2500)
    stack.wait_free()
    with pytest.raises(RPCSessionTimeoutError, match="idle-timeout"):
        sleep(0)


def test_silent_or_invalid_peers_do_not_block_server(stack):
    port = stack.get_child("server.0")["port"]
    silent = [wire.Connection(p) for p in [port, stack.port] for _ in range(300)]
    for connection in silent[::2]:
        connection.send(b"\x71")
    for key in ["", "client:", "client:key", "server:key", "client:key:" + "0" * 32]:
        assert wire.HandshakeClient(port, key).read_handshake_reply() == wire.MISMATCH
    for garbage in [b"GET / HTTP/1.0\r\n\r\n", struct.pack("<ii", wire.ACCEPTED, 2**31 - 1)]:
        peer = wire.Connection(port)
        peer.send(garbage)
        assert peer.is_closed()
    assert_serves(stack)


@pytest.mark.parametrize("legacy", [False, True], ids=["ffi", "legacy"])
def test_invalid_request_gets_error_and_session_continues(any_stack, legacy):
    session = Session.lease(any_stack, legacy=legacy)
    echo, memory, freed = session.request(9, "testing.echo"), *map(session.allocate, [[16], [16]])
    session.request(wire.FREE_DATA, CPU, freed)
    call, number = wire.payload(int(echo)), wire.payload
    for code, body, cause in [
        (99, b"", "no request with code 99"),
        (wire.RETURN, b"", "no request with code 4"),
        (wire.INIT, wire.encode_string(b"0.8.0") + bytes(4), "already initialised"),
        (wire.CALL, number(0xDEAD) + bytes(4), "not the handle of a live function"),
        (wire.CALL, number(int(memory)) + bytes(4), "not the handle of a live function"),
        (wire.CALL, call, "shorter than its contents"),
        (wire.CALL, call + session.sequence(1) + b"x", "longer than its contents"),
        (wire.CALL, call + struct.pack("<i", -1), "arguments are outside the limit"),
        (wire.CALL, call + struct.pack("<ii", 1, 77), "does not carry"),
        (wire.CALL, call + session.sequence("")[:-8] + number(2**62), "does not fit"),
        (wire.CALL, call + session.sequence(wire.Module(echo)), "live module"),
        (wire.CALL, call + session.sequence(Tensor(memory, [17])), "outside a tensor of 16"),
        (wire.CALL, call + session.sequence(Tensor(0, [1])), "outside a tensor of 0"),
        (wire.CALL, call + session.sequence(Tensor(memory, [-1])), "negative"),
        (wire.CALL, call + session.sequence(Tensor(memory, [2**62, 4])), "impossibly large"),
        (wire.CALL, call + session.sequence(Tensor(memory, [1] * 65)), "65 dimensions"),
        (wire.CALL, call + session.sequence(Tensor(memory, [1], device=(2, 0))), "another device"),
        (wire.COPY_FROM, Tensor(memory, [16]).bytes + number(17), "outside a tensor"),
        (wire.COPY_FROM, Tensor(memory, [1], offset=2**64 - 1).bytes + number(2), "outside"),
        (wire.COPY_FROM, Tensor(freed, [16]).bytes + number(16), "live tensor"),
        (wire.COPY_TO, Tensor(memory, [16], offset=9).bytes + number(8) + bytes(8), "outside"),
        (wire.COPY_TO, Tensor(memory, [16]).bytes + number(8) + bytes(7), "7 bytes of data, but 8"),
        (wire.FREE_DATA, session.sequence(CPU, freed), "live tensor"),
        (wire.FREE_HANDLE, session.sequence(Pointer(7)), "live object"),
        (wire.GET_GLOBAL, session.sequence(1), "must be a string"),
        (wire.SYNC, session.sequence(CPU, Pointer(8)), "only the default stream"),
        (wire.ALLOC_SCOPED, session.sequence(Tensor(0, [2**50]), None), "cannot allocate"),
    ]:
        with pytest.raises(RemoteError, match=cause):
            session.exchange(code, body)
        assert session.call(echo, code) == code


@pytest.mark.parametrize(("code", "length"), [(wire.CALL, 2**63), (wire.SYNC, 2**21), (0, 2)])
def test_packet_with_invalid_length_is_refused_immediately(stack, code, length):
    session = Session.lease(stack)
    session.send(struct.pack("<Qi", length, code))
    with pytest.raises(RemoteError, match=r"over the limit|shorter"):
        session.read_reply()
    assert_serves(stack)


def test_arguments_over_limit_are_refused_before_transfer(stack):
    session = Session.lease(stack)
    echo, size = session.request(wire.GET_GLOBAL, "testing.echo"), 2**32
    head = wire.payload(int(echo)) + session.sequence(b"")[:-8] + wire.payload(size)
    session.send(struct.pack("<Qi", 4 + len(head) + size, wire.CALL) + head + bytes(4096))
    with pytest.raises(RemoteError, match="over the limit of 2 GiB"):
        session.read_reply()


def test_wrong_version_and_request_before_init_are_refused(stack):
    session = Session.lease(stack, legacy=True, initialise=False)
    with pytest.raises(RemoteError, match=r"speaks protocol 0\.7\.0, but rpcstack speaks 0\.8\.0"):
        session.initialise(version=b"0.7.0")
    with pytest.raises(RemoteError, match="InitServer must come first"):
        session.request(wire.GET_GLOBAL, "testing.echo")


@pytest.mark.parametrize("name", ["tracker", "server.0"])
def test_service_resumes_after_descriptor_exhaustion(stack, name):
    child = stack.get_child(name)
    process = psutil.Process(child["pid"])
    process.rlimit(psutil.RLIMIT_NOFILE, (process.num_fds() + 8,) * 2)
    connections = [wire.Connection(child["port"]) for _ in range(30)]
    stack.wait_for_log("Too many open files")
    # A loop that spins makes no voluntary context switches.
    switches = process.num_ctx_switches().voluntary
    wait_until(lambda: process.num_ctx_switches().voluntary > switches + 3)
    connections.clear()
    assert_serves(stack)
    assert stack.get_child(name)["restarts"] == 0


def test_upload_to_full_disk_names_cause_and_keeps_previous_file(start, work, add_library):
    stack = start("up", prefix=make_tmpfs_prefix(work, "size=1m"))
    remote = stack.open_session()
    remote.upload(bytearray(b"first"), "file")
    with pytest.raises(RPCError, match="cannot upload file: No space left on device"):
        remote.upload(bytearray(4 * MIB), "file")
    assert remote.download("file") == b"first"
    check_add(remote, add_library)


def test_work_directory_creation_failure_names_cause(start, work):
    stack = start("up", "--work-dir", work / "deep/er")
    (work / "deep/er").rmdir()
    (work / "deep/er").touch()
    with pytest.raises(RPCError, match="cannot create a work directory"):
        assert_serves(stack)
    (work / "deep/er").unlink()
    assert_serves(stack)


def test_noexec_work_directory_names_cause(start, work, add_library):
    stack = start("up", prefix=make_tmpfs_prefix(work, "noexec"))
    assert "noexec" in stack.log
    with pytest.raises(RPCError, match=r"noexec.*--work-dir"):
        load(stack.open_session(), add_library)


def test_stalled_log_reader_does_not_block_sessions(start):
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    stack = start("up", stderr=writer)
    for _ in range(100):
        assert_serves(stack)
    os.read(reader, MIB)
    assert_serves(stack)
    assert b"lines were dropped" in os.read(reader, MIB)
    for _ in range(100):
        assert_serves(stack)
    assert stack.stop() == 0


def get_peak_memory(process):
    status = pathlib.Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024


@pytest.mark.parametrize("device", ["cpu", "staged"])
def test_large_tensor_transfer_needs_no_second_copy(start, handwritten, device):
    flags = ["--runtime", TVM_LIBRARIES, "--load-library", handwritten("ext_dev")]
    stack = start("up", *(flags if device == "staged" else []))
    session, size = Session.lease(stack), 256 * MIB
    target_device = wire.Device((12, 0)) if device == "staged" else CPU
    session.allocate([1], device=target_device)
    initial_peak = get_peak_memory(stack.get_worker())
    tensor = Tensor(session.allocate([size], device=target_device), [size], device=target_device)
    data = np.arange(size // 8).tobytes()
    session.write(tensor, data)
    assert session.read(tensor, size) == data
    allowance = 8 * MIB + (size // 2 if "RPCSTACK_SANITIZED" in os.environ else 0)
    assert get_peak_memory(stack.get_worker()) - initial_peak < size + allowance


def test_upload_is_streamed_to_disk(stack):
    session, size = Session.lease(stack), 1024 * MIB
    upload = session.request(wire.GET_GLOBAL, "tvm.rpc.server.upload")
    initial_peak = get_peak_memory(stack.get_worker())
    head = wire.payload(int(upload)) + session.sequence("big", b"")[:-8] + wire.payload(size)
    session.send(struct.pack("<Qi", 4 + len(head) + size, wire.CALL) + head)
    for _ in range(1024):
        session.send(bytes(MIB))
    session.read_reply()
    assert os.path.getsize(session.call("tvm.rpc.server.workpath", "big")) == size
    assert get_peak_memory(stack.get_worker()) - initial_peak < 4 * MIB


def test_failed_allocation_raises_exception(stack):
    remote = stack.open_session()
    with pytest.raises(RPCError, match="cannot allocate a tensor of"):
        tvm.runtime.empty((2**46,), "float32", remote.cpu())
    assert len(get_descendants(stack.process.pid)) == 3
    assert remote.get_function("rpc.test.addone")(1) == 2
