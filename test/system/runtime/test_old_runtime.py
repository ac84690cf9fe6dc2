"""The libtvm_runtime.so of TVM 0.20 and older, mocked by a small library."""

import random
import struct
import subprocess

import numpy as np
import pytest
import wire
from harness import ROOT, TVM_LIBRARIES, run_rpcstack
from tvm.error import RPCError
from wire import RemoteError, Session, Tensor
from workloads import check_add, check_model, load

DEVICE = wire.Device((12, 0))


@pytest.fixture
def make_old_runtime(tmp_path, handwritten):
    def install(macro=""):
        (directory := tmp_path / f"old{macro}/build").mkdir(parents=True)
        (directory / "libtvm_runtime.so").write_bytes(
            handwritten("old_runtime", macro).read_bytes()
        )
        return directory

    return install


@pytest.fixture
def old(start, make_old_runtime):
    return Session.lease(
        start("up", "--runtime", make_old_runtime(), "--env", "CXX=false"), legacy=True
    )


@pytest.fixture(scope="module")
def old_objects(built):
    source, path = ROOT / "test/fixtures/kernels/legacy.c", built / "old_model.o"
    subprocess.run(
        ["cc", "-std=gnu23", "-fPIC", "-DEMBEDS_MODULES", "-c", source, "-o", path], check=True
    )
    return path


def check_old_model(session, path):
    add = session.call("tvm.graph_executor.create", "add", session.load(path))
    tensors = [Tensor(session.allocate([8], (2, 32, 1)), [8], (2, 32, 1)) for _ in range(3)]
    for tensor in tensors:
        session.write(tensor, np.arange(8, dtype="float32").tobytes())
    session.call(add, *tensors)
    assert session.read(tensors[2], 32) == np.arange(0, 16, 2, "float32").tobytes()
    with pytest.raises(RemoteError, match="mock: add takes 3"):
        session.call(add, 1)


def test_model_runs_from_library_and_objects(old, handwritten, old_objects):
    for path in [handwritten("legacy", "EMBEDS_MODULES"), old_objects]:
        check_old_model(old, path)


def test_release_without_prefixes_uses_compiler(start, make_old_runtime, old_objects):
    stack = start("up", "--runtime", make_old_runtime("WITHOUT_PREFIXES"))
    check_old_model(Session.lease(stack, legacy=True), old_objects)


def test_values_round_trip_and_objects_are_released(old):
    echo, live = (old.request(wire.GET_GLOBAL, name) for name in ["old.echo", "old.live"])
    make_array, make_object, open_object = (
        old.request(wire.GET_GLOBAL, f"old.{name}") for name in ["array", "object", "open"]
    )
    before = old.call(live)
    for value in [None, -5, 2.5, "text", b"\0bytes"]:
        assert old.call(echo, value) == value
    old.begin(make_array)
    _, array, handle = old.read_reply()
    assert old.read(Tensor(handle, [3], (0, 32, 1)), 12) == struct.pack("<3i", 1, 2, 3) and array
    remote_object = old.call(make_object, 77)
    old.send(
        wire.encode_packet(wire.CALL, struct.pack("<QiiIQ", open_object, 1, 8, 9, remote_object))
    )
    assert old.read_reply()[1] == 77 and old.call(live) == before + 2
    old.request(wire.FREE_HANDLE, handle, 13)
    old.request(wire.FREE_HANDLE, remote_object, 8)
    assert old.call(live) == before


def test_device_copies_and_errors_reach_client(old):
    assert [old.request(wire.GET_ATTR, device, 0) for device in (DEVICE, wire.Device((2, 0)))] == [
        1,
        0,
    ]
    data = random.Random(0).randbytes(3_000_001)
    tensor = Tensor(old.allocate([len(data)], device=DEVICE), [len(data)], device=DEVICE)
    old.write(tensor, data)
    assert old.read(tensor, len(data)) == data
    with pytest.raises(RemoteError, match="mock: no such device"):
        old.allocate([1], device=wire.Device((2, 0)))
    with pytest.raises(RemoteError, match="lacks the function TVMStreamCreate"):
        old.request(wire.CREATE_STREAM, DEVICE)


@pytest.mark.parametrize("source_of_setting", ["flags", "file", "board"])
def test_client_gets_runtime_of_its_generation(
    start, config, via, make_old_runtime, old_objects, model, source_of_setting
):
    directory = make_old_runtime()
    flags = [
        "--runtime",
        directory.parent,
        "--runtime",
        TVM_LIBRARIES,
        *(via if source_of_setting == "board" else []),
    ]
    if source_of_setting == "file":
        flags = config(f"[server key]\nruntime = {directory}\nruntime = {TVM_LIBRARIES}\n")
    stack = start("up", *flags)
    for _ in range(2):
        check_old_model(Session.lease(stack, legacy=True), old_objects)
        check_model(stack.open_session(), model)


def test_missing_generation_error_names_runtime_to_add(
    start, make_old_runtime, old_objects, model, add_library
):
    remote = start("up", "--runtime", make_old_runtime()).open_session()
    check_add(remote, add_library)
    with pytest.raises(RPCError, match="add --runtime DIR.*0.22 or later"):
        load(remote, model)
    session = Session.lease(start("up", "--runtime", TVM_LIBRARIES), legacy=True)
    for attempt in [
        lambda: session.load(old_objects),
        lambda: session.call("tvm.graph_executor.create"),
    ]:
        with pytest.raises(RemoteError, match="add --runtime DIR.*0.20 or older"):
            attempt()


def test_two_runtimes_of_one_generation_are_rejected(make_old_runtime):
    result = run_rpcstack(
        "up", "--port=0", "--runtime", make_old_runtime(), "--runtime", make_old_runtime("OTHER")
    )
    assert "are both for TVM 0.20 or older" in result.stderr
