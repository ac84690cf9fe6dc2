"""--data-dir: uploads that outlive their session."""

import pytest
import wire
from harness import wait_until
from tvm.error import RPCError
from workloads import check_add


@pytest.fixture(params=["local", "board"])
def mode(request, via):
    return list(via) if request.param == "board" else []


@pytest.fixture
def data(tmp_path):
    return tmp_path / "new/data"


def test_upload_to_data_directory_outlives_session_and_stack(start, data, add_library):
    first = start("up", "--data-dir", data)
    first.open_session().upload(str(add_library), str(data / "add.so"))
    first.stop()
    remote = start("up", "--data-dir", data).open_session()
    assert remote.load_module(str(data / "add.so"))["add"]
    assert [path.name for path in data.iterdir()] == ["add.so"]
    remote.remove(str(data / "add.so"))
    assert not list(data.iterdir())
    check_add(remote, add_library)


def test_upload_outside_data_directory_is_refused(start, data, tmp_path):
    with pytest.raises(RPCError, match="give the server --data-dir DIR"):
        start("up").open_session().upload(bytearray(1), str(tmp_path / "weights"))
    remote = start("up", "--data-dir", data).open_session()
    (data / "link").symlink_to(tmp_path)
    (tmp_path / "new/data2").mkdir()
    for name in ["../weights", "link/weights", "../data2/weights"]:
        with pytest.raises(RPCError, match="outside the server's --data-dir"):
            remote.upload(bytearray(1), f"{data}/{name}")
    assert not list(tmp_path.glob("**/weights"))


def test_aborted_upload_leaves_previous_file(start, data):
    stack = start("up", "--data-dir", data)
    session = wire.Session.lease(stack)
    session.call("tvm.rpc.server.upload", str(data / "weights"), b"old")
    upload = session.request(wire.GET_GLOBAL, "tvm.rpc.server.upload")
    arguments = session.sequence(str(data / "weights"), bytes(2**20))
    session.send(wire.encode_packet(wire.CALL, wire.payload(int(upload)) + arguments)[:-1])
    wait_until(lambda: list(data.glob("*/upload")))
    assert (data / "weights").read_bytes() == b"old"
    stack.run_control("kick", "server.0")
    stack.wait_free()
    assert {path.name: path.read_bytes() for path in data.iterdir()} == {"weights": b"old"}
