"""Copies and fills of sub-byte elements follow the packing of the client's release."""

import pytest
import wire
from harness import TVM_LIBRARIES
from wire import CPU, Session, Tensor

INT4, UINT1, BYTE, PAIR_OF_INT2 = (0, 4, 1), (1, 1, 1), (1, 8, 1), (0, 2, 2)
EXTENSION = wire.Device((12, 0))


@pytest.fixture(params=["builtin", "installed", "device"])
def stack_and_device(request, start, handwritten):

    if request.param == "builtin":
        return start("up", "--runtime=builtin"), CPU
    stack = start("up", "--runtime", TVM_LIBRARIES, "--load-library", handwritten("ext_dev"))
    return stack, EXTENSION if request.param == "device" else CPU


class Memory:
    def __init__(self, session, device, contents, dtype=BYTE):
        self.session, self.device, self.size = session, device, len(contents)
        self.handle = session.allocate([self.size], dtype, device)
        session.write(self.make_view(self.size), contents)

    def make_view(self, count, dtype=BYTE):
        return Tensor(self.handle, [count], dtype, device=self.device)

    def read(self):
        return self.session.read(self.make_view(self.size), self.size)


def count_written_bytes(session, device, dtype):
    """Counts the bytes that a copy or fill of 16 elements writes within a larger tensor."""
    source, copied, filled = (Memory(session, device, bytes([n]) * 32) for n in (7, 0, 0))
    session.request(
        wire.COPY_AMONG, source.make_view(16, dtype), copied.make_view(16, dtype), wire.Pointer()
    )
    if dtype != PAIR_OF_INT2:
        session.call("tvm.contrib.random.random_fill", filled.make_view(16, dtype))
        assert filled.read().count(0) == copied.read().count(0)
    return len(copied.read().rstrip(b"\0"))


@pytest.mark.parametrize(("dtype", "size"), [(INT4, 8), (UINT1, 2), (PAIR_OF_INT2, 8)])
def test_current_client_packs_narrow_elements(stack_and_device, dtype, size):
    session = Session.lease(stack_and_device[0])
    session.write(Memory(session, stack_and_device[1], bytes(16)).make_view(16, UINT1), bytes(2))
    assert count_written_bytes(session, stack_and_device[1], dtype) == size


def test_partial_uint1_view_with_unknown_packing_is_rejected(stack_and_device):
    session = Session.lease(stack_and_device[0])
    source, target = (Memory(session, stack_and_device[1], bytes([n]) * 32) for n in (7, 0))
    views = source.make_view(16, UINT1), target.make_view(16, UINT1)
    with pytest.raises(wire.RemoteError, match="16 uint1 elements is ambiguous"):
        session.request(wire.COPY_AMONG, *views, wire.Pointer())
    with pytest.raises(wire.RemoteError, match="16 uint1 elements is ambiguous"):
        session.call("tvm.contrib.random.random_fill", views[1])
    assert target.read() == bytes(32)
    # 256 elements fit in 32 bytes only if they are packed.
    views = source.make_view(256, UINT1), target.make_view(256, UINT1)
    session.request(wire.COPY_AMONG, *views, wire.Pointer())
    assert target.read() == source.read()


@pytest.mark.parametrize("dtype", [INT4, UINT1, PAIR_OF_INT2])
def test_legacy_client_uses_byte_per_element(any_stack, dtype):
    assert count_written_bytes(Session.lease(any_stack, legacy=True), CPU, dtype) == 16


def test_unpacked_uint1_is_detected_from_transfer(stack_and_device):
    session = Session.lease(stack_and_device[0])
    session.write(Memory(session, stack_and_device[1], bytes(16)).make_view(16, UINT1), bytes(16))
    assert count_written_bytes(session, stack_and_device[1], UINT1) == 16
    assert count_written_bytes(session, stack_and_device[1], INT4) == 8


def test_complete_uint1_tensor_with_unknown_packing_is_covered(stack_and_device):
    session = Session.lease(stack_and_device[0])
    filled, copied = (Memory(session, stack_and_device[1], bytes(16), UINT1) for _ in range(2))
    session.call("tvm.contrib.random.random_fill_for_measure", filled.make_view(16, UINT1))
    session.request(
        wire.COPY_AMONG, filled.make_view(16, UINT1), copied.make_view(16, UINT1), wire.Pointer()
    )
    assert copied.read() == b"\1" * 16


def test_random_fill_of_four_bit_elements_has_no_zero(stack):
    memory = Memory(Session.lease(stack), CPU, bytes(999))
    memory.session.call("tvm.contrib.random.random_fill", memory.make_view(2 * 999, INT4))
    assert all(byte >> 4 and byte & 15 for byte in memory.read())
