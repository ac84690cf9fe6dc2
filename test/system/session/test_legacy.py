"""Clients and modules of TVM 0.8 to 0.20, and the client of its main branch.

fixtures/client-*.txt are recorded sessions of real clients with this server. A line that starts
with ">" is a request, and the next is its reply. Only the length of a "~" reply is checked.
"""

import re
import shutil
import struct

import numpy as np
import pytest
import wire
from harness import ROOT
from tvm.error import RPCError
from wire import RemoteError, Session, Tensor
from workloads import check_add, check_binary, load

TRANSCRIPTS = sorted(ROOT.glob("test/fixtures/client-*.txt"))


def strip_session_id(reply):
    return re.sub(rb"session \w{8}\)", b"", reply)


@pytest.mark.parametrize("transcript", TRANSCRIPTS, ids=lambda path: path.stem)
def test_recorded_client_session_gets_same_replies(any_stack, handwritten, work, transcript):
    shutil.copy(handwritten("legacy"), work)
    session = Session.lease(any_stack, initialise=False)
    lines = [(line[0], bytes.fromhex(line[1:])) for line in transcript.read_text().splitlines()]
    assert len(lines) > 50
    for direction, data in lines:
        if direction == ">":
            session.send(data)
            continue
        length = session.receive(8)
        reply = length + session.receive(struct.unpack("<Q", length)[0])
        assert len(reply) == len(data)
        assert direction == "~" or strip_session_id(reply) == strip_session_id(data)
    assert session.is_closed()


def test_server_runs_both_module_generations_for_both_clients(any_stack, handwritten, add_library):
    for library in [handwritten("legacy"), add_library]:
        old = Session.lease(any_stack, legacy=True)
        tensors = [Tensor(old.allocate([1024], (2, 32, 1)), [1024], (2, 32, 1)) for _ in range(3)]
        for tensor in tensors:
            old.write(tensor, np.ones(1024, "float32").tobytes())
        old.call(old.function(old.load(library), "__tvm_main__"), *tensors)
        assert old.read(tensors[2], 4096) == np.full(1024, 2, "float32").tobytes()
        old.close()
        check_add(any_stack.open_session(), library)
    remote = any_stack.open_session()
    module = load(remote, handwritten("legacy"))
    check_binary(remote, module, np.add)
    assert module["add_two"](40) == 42
    with pytest.raises(AttributeError):
        module["printf"]


@pytest.mark.parametrize("legacy", [False, True], ids=["ffi", "legacy"])
def test_first_request_determines_dialect(stack, legacy):
    for code, arguments, expected in [
        (wire.GET_GLOBAL, ["absent"], 0),
        (wire.ALLOC_SCOPED, [Tensor(0, [1]), None], 256),
        (wire.ALLOC_SCOPED, [Tensor(0, [1]), "global"], 256),
        (wire.GET_ATTR, [wire.Device((4, 3)), 0], 0),
        (wire.SYNC, [wire.CPU, wire.Pointer()], None),
        (wire.SET_DEVICE, [wire.CPU], 0),
    ]:
        session = Session.lease(stack, legacy=legacy)
        assert session.request(code, *arguments) == expected
        assert session.call("rpc.test.strcat", "a", 1) == "a:1"
        session.close()


def test_legacy_client_gets_errors_in_its_dialect(any_stack, handwritten, faults):
    session = Session.lease(any_stack, legacy=True)
    with pytest.raises(RemoteError, match="TVM 0.20 or older asks for device type 2, but rpcstack"):
        session.allocate([1], device=wire.Device((2, 0)))
    with pytest.raises(RemoteError, match="from a client of TVM 0.20 or older embeds.*--runtime"):
        session.load(handwritten("legacy", "EMBEDS_MODULES"))
    with pytest.raises(RemoteError, match="SIGABRT"):
        session.call(session.function(session.load(faults), "abort"))

    idle_session = Session.lease(any_stack, " -timeout=0.3", legacy=True)
    any_stack.wait_for_log("timeout after")
    with pytest.raises(RemoteError, match=r"^RPCSessionTimeoutError: "):
        idle_session.request(wire.GET_GLOBAL, "testing.echo")


def test_module_of_0_21_is_rejected(remote, handwritten):
    with pytest.raises(RPCError, match="compiled by TVM 0.21"):
        load(remote, handwritten("legacy", "HYBRID"))


def test_legacy_client_hops_to_second_server(stack, start):
    second_server = start("server", "--key=far")
    session = Session.lease(stack, legacy=True, initialise=False)
    session.initialise("rpc.Connect", "127.0.0.1", second_server.port, "far")
    assert session.call("rpc.test.addone", 1) == 2
