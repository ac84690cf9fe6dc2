"""The session protocol and its functions, through the upstream TVM client."""

import os
import threading

import numpy as np
import psutil
import pytest
import tvm
import wire
from harness import wait_until
from tvm.error import RPCError, RPCSessionTimeoutError
from workloads import load


def test_smoke_functions_return_expected_values(remote):
    function = remote.get_function
    assert function("rpc.test.addone")(10) == 11
    assert function("rpc.test.addone")(0.5) == 1.5
    assert [function("rpc.test.strcat")("a", x) for x in (11, "é", 0.1, 2.0, True)] == [
        f"a:{x}" for x in (11, "é", 0.1, 2.0, True)
    ]
    assert function("rpc.test.runtime_str_concat")("abc", "defghijk") == "abcdefghijk"
    assert function("rpc.test.add_to_lhs")(10)(12) == 22
    with pytest.raises(RPCError, match="100%s sure"):
        function("rpc.test.except")("100%s sure")
    with pytest.raises(RPCError, match="ValueError: why"):
        function("testing.test_raise_error")("ValueError", "why")
    with pytest.raises(RPCError, match="argument 0 of rpc.test.addone must be a number"):
        function("rpc.test.addone")("one")
    with pytest.raises(AttributeError):
        function("no.such.function")


@pytest.mark.parametrize(
    "value",
    [None, 0, -(2**63), True, 1.5, "", "short", "é" * 9999, b"", b"\0a", b"\0" * 99999],
    ids=lambda value: repr(value)[:12],
)
def test_echo_returns_its_argument(stack, value):
    echoed = stack.open_session().get_function("testing.echo")(value)
    assert echoed == value and isinstance(echoed, type(value))


def test_returned_tensor_is_readable_and_writable(remote):
    get_test_function = remote.get_function("rpc.test.remote_return_nd")
    tensor = get_test_function("get_arr")()
    tensor.copyfrom(np.arange(10, dtype="float32"))
    assert get_test_function("get_arr_elem")(tensor, 7) == 7
    assert get_test_function("get_elem")(7) == 0
    assert get_test_function("ref_count")() == 1
    assert remote.get_function("testing.echo")(tensor).numpy().tolist() == list(range(10))
    check_all_ones = remote.get_function("rpc.test.remote_tensor_func")
    check_all_ones(tvm.runtime.tensor(np.ones((3, 4)), remote.cpu()))
    with pytest.raises(RPCError, match="not 1"):
        check_all_ones(tvm.runtime.tensor(np.zeros((3, 4)), remote.cpu()))


def test_tensor_round_trip_preserves_data(remote):
    random = np.random.default_rng(0)
    for shape in [(), (0,), (1,), (3, 0, 2), (4095,), (2**20 - 52,), (2**20,), (3, 1000003)]:
        for dtype in ["uint8", "bool", "float64"]:
            array = random.integers(0, 256, shape).astype(dtype)
            tensor = tvm.runtime.tensor(array, remote.cpu())
            np.testing.assert_array_equal(tensor.numpy(), array)
            np.testing.assert_array_equal(tensor.copyto(remote.cpu()).numpy(), array)


def test_device_attributes_match_host(remote):
    assert remote.cpu().total_global_memory == psutil.virtual_memory().total
    assert not remote.vulkan().exist
    with pytest.raises(RPCError, match="(?i)vulkan|device type 7"):
        tvm.runtime.empty((1,), "float32", remote.vulkan())
    remote.cpu().sync()


def test_every_request_code_gets_valid_reply(any_stack):
    session = wire.Session.lease(any_stack)
    body = session.sequence(wire.CPU, 8, 4096, 0)[:-12] + b"\5\0\0\0\1\10\1\0\0\0\0\0"
    (source,) = session.exchange(wire.ALLOC, body)
    source, target = wire.Tensor(source, [8]), session.allocate([8])
    session.write(source, b"12345678")
    assert (
        session.request(wire.COPY_AMONG, source, wire.Tensor(target, [8]), wire.Pointer()) is None
    )
    assert session.read(wire.Tensor(target, [8], offset=5), 3) == b"678"
    assert session.request(wire.FREE_DATA, wire.CPU, target) is None
    assert session.request(wire.SET_DEVICE, wire.CPU) is None
    assert session.request(wire.GET_ATTR, wire.CPU, 0) == 1
    for code in [wire.CREATE_STREAM, wire.CURRENT_STREAM]:
        assert session.request(code, wire.CPU) == 0
    for code in [wire.SYNC, wire.SET_STREAM, wire.FREE_STREAM]:
        assert session.request(code, wire.CPU, wire.Pointer()) is None
    session.send(bytes(8))  # an empty packet
    assert (
        session.request(wire.FREE_HANDLE, session.request(wire.GET_GLOBAL, "testing.echo")) is None
    )
    session.send(wire.encode_packet(wire.SHUTDOWN))
    assert session.is_closed()


@pytest.mark.parametrize("size", [0, 1, 65537, 3_000_001])
def test_file_round_trip_preserves_data(stack, work, size):
    remote = stack.open_session()
    data = os.urandom(size)
    remote.upload(bytearray(data), "a file, é.bin")
    assert remote.download("a file, é.bin") == data
    path = remote.get_function("tvm.rpc.server.workpath")("a file, é.bin")
    assert path.startswith(str(work)) and os.stat(os.path.dirname(path)).st_mode & 0o777 == 0o700
    assert remote.listdir("") == f"{path},"
    assert remote.listdir("absent") == ""
    remote.remove("a file, é.bin")
    with pytest.raises(RPCError, match="No such file"):
        remote.download("a file, é.bin")


def test_upload_and_remove_outside_work_directory_change_nothing(stack, tmp_path, add_library):
    remote = stack.open_session()
    protected = tmp_path / "protected"
    protected.write_text("kept")
    os.symlink(tmp_path, remote.get_function("tvm.rpc.server.workpath")("link"))
    for name in [str(protected), "../../protected", "link/protected", "..", ".", "./"]:
        with pytest.raises(RPCError, match="outside"):
            remote.upload(bytearray(b"lost" * 100000), name)
        remote.remove(name)
    remote.remove("")
    assert remote.download(str(protected)) == b"kept"
    assert b"Name:" in remote.download("/proc/self/status")
    assert remote.load_module(str(add_library))["add"]
    remote.upload(bytearray(b"inside"), remote.get_function("tvm.rpc.server.workpath")("own"))
    assert remote.download("own") == b"inside"


def test_sessions_have_separate_workers_and_files(stack, faults, work):
    pids = set()
    for _ in range(3):
        remote = stack.open_session()
        assert remote.listdir("") == ""
        pids.add(load(remote, faults)["pid"]())
        del remote
    stack.wait_free()
    assert len(pids) == 3 and not list(work.iterdir())


def test_time_evaluator_call_count_matches_tvm(remote, faults):
    module = load(remote, faults)
    times = module.time_evaluator("count_calls", remote.cpu(), number=5, repeat=3)().results
    assert len(times) == 3 and all(seconds > 0 for seconds in times)
    assert module["count_calls"]() == 1 + 5 * 3 + 1


def test_time_evaluator_keeps_increased_number(remote, faults):
    module = load(remote, faults)
    evaluator = module.time_evaluator("count_calls", remote.cpu(), number=1, min_repeat_ms=5)
    seconds = evaluator().mean
    first = module["count_calls"]()
    assert first * seconds >= 0.005
    evaluator()
    assert module["count_calls"]() - first > 0.005 / seconds


def test_time_evaluator_accepts_flush_and_cooldown_options(remote, faults):
    module = load(remote, faults)
    tensor = tvm.runtime.empty((9999,), "float32", remote.cpu())
    options = {"cache_flush_bytes": 2**20, "cooldown_interval_ms": 1, "number": 2}
    options["f_preproc"] = "cache_flush_cpu_non_first_arg"
    assert module.time_evaluator("sleep_ms", remote.cpu(), **options)(3, tensor).mean >= 0.003
    with pytest.raises(RPCError, match="Cannot find absent"):
        module.time_evaluator("absent", remote.cpu())
    with pytest.raises(RPCError, match="Cannot find absent"):
        module.time_evaluator("pid", remote.cpu(), f_preproc="absent")


@pytest.mark.parametrize("name", ["random_fill", "random_fill_for_measure"])
def test_random_fill_is_uniform_and_uncorrelated(remote, name):
    fill = remote.get_function(f"tvm.contrib.random.{name}")
    for dtype in ["int8", "float16", "float32", "float64"]:
        first, second = (tvm.runtime.empty((300_001,), dtype, remote.cpu()) for _ in range(2))
        fill(first)
        fill(second)
        values = first.numpy().astype("float64")
        assert values.min() >= 1 and values.max() < 10
        assert np.allclose(np.histogram(values, 9, (1, 10))[0] / len(values), 1 / 9, atol=0.005)
        assert abs(np.corrcoef(values, second.numpy())[0, 1]) < 0.02
    with pytest.raises(RPCError, match="2 bits"):
        fill(tvm.runtime.empty((8,), "int2", remote.cpu()))


@pytest.mark.parametrize("has_sent_request", [True, False], ids=["mid-session", "before-any-call"])
def test_idle_client_gets_timeout_error(stack, has_sent_request):
    remote = stack.open_session(session_timeout=0.5)
    if has_sent_request:
        remote.get_function("testing.echo")
    stack.wait_for_log("timeout after")
    with pytest.raises(RPCSessionTimeoutError, match="0.5s"):
        remote.get_function("rpc.test.addone")


@pytest.mark.parametrize("direction", ["call", "upload", "download"])
def test_timeout_during_transfer_does_not_truncate_reply(stack, direction):
    data = bytearray(os.urandom(8 << 20))
    for timeout in [0.21, 0.23, 0.25, 0.27]:
        remote = stack.open_session(session_timeout=timeout)
        with pytest.raises(RPCSessionTimeoutError):
            echo = remote.get_function("testing.echo")
            remote.upload(data, "file")
            while True:
                if direction == "upload":
                    remote.upload(data, "file")
                else:
                    assert remote.download("file") == data if direction == "download" else echo(1)


def test_server_without_tracker_serves_clients_sequentially(start):
    server = start("server", "--key", "board")
    first = wire.Session(server.host, server.port, "board")
    second = wire.HandshakeClient(server.port, "client:board")
    assert wire.HandshakeClient(server.port, "client:other").read_handshake_reply() == wire.MISMATCH
    assert first.call("rpc.test.addone", 1) == 2
    first.close()
    assert second.read_handshake_reply() == "server:board"


def test_slots_serve_sessions_concurrently(start):
    stack = start("up", "--slots", 3)
    sessions = [stack.open_session() for _ in range(3)]
    results = []
    fourth = threading.Thread(
        target=lambda: results.append(wire.Session.lease(stack).call("rpc.test.addone", 1))
    )
    fourth.start()
    wait_until(lambda: stack.get_queue() == {"free": 0, "pending": 1})
    sessions.pop()
    fourth.join()
    assert results == [2]
