"""Cache flushing on processors whose user mode has no flush instruction."""

import numpy as np
import pytest
import tvm
from harness import get_descendants
from simulated_boards import create_emulated_board


@pytest.mark.static_agent
@pytest.mark.parametrize("machine", ["armv7l", "riscv64"])
def test_cache_flush_without_instruction_sweeps_memory_and_keeps_data(start, tmp_path, machine):
    """An emulator has no cache to observe, but the sweep's buffer becomes resident."""
    stack = start("up", "--via", create_emulated_board(tmp_path / "root", machine))
    remote = stack.open_session()

    def get_resident_kib():
        return sum(each.memory_info().rss for each in get_descendants(stack.process.pid)) >> 10

    array = np.random.default_rng(0).integers(0, 256, 1001, dtype="uint8")
    tensors = [tvm.runtime.tensor(array, remote.cpu()) for _ in range(3)]
    resident_kib = get_resident_kib()
    remote.get_function("cache_flush_cpu_non_first_arg")(*tensors)
    assert get_resident_kib() - resident_kib >= 4 * 256
    for tensor in tensors:
        np.testing.assert_array_equal(tensor.numpy(), array)
