"""Each candidate's faults and resources stay in its own process."""

import itertools
import pathlib
import random
import re
import subprocess

import pytest
from harness import TVM_LIBRARIES, get_descendants, make_tmpfs_prefix
from measure_client import TIME, Device, Outcome, encode_request, prepare_bare, prepare_modules
from mutants import create_mutant, parse_module
from operators import create_module, tvm
from simulated_boards import PROCESSORS, create_emulated_board
from tvm import te

EXTENSION_DEVICE = 12


def prepare_doubling(element_count=1000):
    data = te.placeholder((element_count,), "float32")
    doubled = te.compute(data.shape, lambda i: data[i] * 2)
    return prepare_modules(tvm.IRModule({"main": te.create_prim_func([data, doubled])}))


@pytest.fixture(scope="module")
def kernel(built):
    """Returns the path of faulty_kernel.c with the named fault."""
    source = pathlib.Path(__file__).with_name("faulty_kernel.c")
    for suffix, flag in (".so", "-shared"), (".o", "-c"):
        flags = ["-std=gnu23", "-D_GNU_SOURCE", flag, "-fPIC", "-O1"]
        subprocess.run(["cc", *flags, "-o", built / f"faulty{suffix}", source], check=True)

    def patch_fault(name="", suffix=".so"):
        head, marker, tail = (built / f"faulty{suffix}").read_bytes().partition(b"@FAULT@\0")
        path = built / f"faulty-{name}{suffix}"
        path.write_bytes(head + marker + name.encode().ljust(24, b"\0") + tail[24:])
        return path

    return patch_fault


FAULTS = [
    ("far overrun", Outcome.CRASHED, "of argument 1, which has 4000 bytes"),
    ("near overrun", Outcome.KERNEL_ERROR, "wrote byte 4000 of argument 1, which has 4000 bytes"),
    ("underrun", Outcome.KERNEL_ERROR, "byte -4 of argument 1"),
    ("input write", Outcome.CRASHED, "wrote byte 12 of argument 0, which is an input"),
    ("last element", Outcome.WRONG_RESULT, "in 1 of 1000 elements; element [999] is"),
    ("second call", Outcome.WRONG_RESULT, "element [5] is 7,"),
    ("abort", Outcome.CRASHED, "__tvm_ffi_main"),
    ("constructor crash", Outcome.CRASHED, "SIGABRT"),
    ("exit", Outcome.CRASHED, "exited with status 0"),
    ("error", Outcome.KERNEL_ERROR, "ValueError: planted error"),
    ("close", Outcome.OK, ""),
    ("directory mode", Outcome.OK, ""),
    ("directory rename", Outcome.OK, ""),
    ("parallel", Outcome.OK, ""),
]


def check_faults(device, kernel):
    data = prepare_doubling()
    for suffix, (name, outcome, message) in itertools.product([".so", ".o"], FAULTS):
        reply = device.measure(kernel(name, suffix), data)
        assert (reply.outcome, message in reply.message) == (outcome, True), (name, reply)
        reply = device.measure(kernel(suffix=suffix), data)
        assert reply.outcome == Outcome.OK and reply.is_isolated and reply.seconds > 0, name


@pytest.mark.both_fork_modes
def test_fault_is_explained_and_does_not_affect_next_candidate(start, runtime, kernel):
    stack = start("up", "--runtime", runtime, "--env", "TVM_NUM_THREADS=2")
    check_faults(Device(stack.open_session()), kernel)


def test_fault_on_board_is_explained_and_does_not_affect_next_candidate(start, via, kernel):
    check_faults(Device(start("up", *via).open_session()), kernel)


def test_hang_with_closed_descriptors_times_out(stack, kernel):
    device, data = Device(stack.open_session()), prepare_doubling()
    reply = device.measure(kernel("hang"), data, timeout=0.3)
    assert reply.outcome == Outcome.TIMED_OUT and "0.3 s" in reply.message
    assert device.measure(kernel(), data).outcome == Outcome.OK


def test_leftover_thread_child_and_file_end_with_candidate(stack, kernel, work):
    device, data = Device(stack.open_session()), prepare_doubling()
    assert device.measure(kernel(), data).outcome == Outcome.OK
    worker = stack.get_worker()
    descriptor_count = worker.num_fds()
    assert device.measure(kernel("leftovers"), data).outcome == Outcome.OK
    assert get_descendants(worker.pid) == [] and list(work.glob("rpcstack-session-*/*")) == []
    assert device.measure(kernel(), data).outcome == Outcome.OK
    assert (worker.num_threads(), worker.num_fds()) == (1, descriptor_count)
    assert list(work.glob("rpcstack-session-*/*/*")) == []


def test_large_arguments_are_held_once_and_cause_no_timed_page_faults(stack, kernel):
    size = 32 << 20
    device, data = Device(stack.open_session()), prepare_bare(*[("float32", [size // 4])] * 2)
    worker = stack.get_worker()
    initial_size = worker.memory_info().rss
    for mode in range(2):
        reply = device.measure(kernel("page faults"), data, mode=mode, sample_count=4)
        assert reply.outcome == Outcome.OK and reply.sample_count >= 4, reply
    assert size <= worker.memory_info().rss - initial_size < 1.5 * size  # only the input


def test_full_disk_is_device_error_and_modules_do_not_accumulate(start, kernel, tmp_path):
    (directory := tmp_path / "small").mkdir()
    stack = start("up", "--work-dir", directory, prefix=make_tmpfs_prefix(directory, "size=1m"))
    device, data, padded = Device(stack.open_session()), prepare_doubling(), tmp_path / "padded.so"
    padded.write_bytes(kernel().read_bytes() + bytes(2 << 20))
    reply = device.measure(padded, data)
    assert reply.outcome == Outcome.DEVICE_ERROR and "No space left" in reply.message
    padded.write_bytes(kernel().read_bytes() + bytes(400 << 10))
    assert [device.measure(padded, data).outcome for _ in range(8)] == [Outcome.OK] * 8


def test_device_keeps_recent_modules_and_keeps_task_between_sessions(stack, kernel):
    data, module = prepare_doubling(), kernel().read_bytes()

    def call(module_id, module, task):
        request = encode_request(module_id, data.task_id, ".so", mode=TIME)
        return device.call(request, data.signatures[0], module, task).outcome

    device = Device(stack.open_session())
    assert call(0, b"", b"") == call(0, module, b"") == Outcome.TASK_MISSING
    assert call(0, b"", data.task) == Outcome.OK
    assert {call(module_id, module, b"") for module_id in range(1, 17)} == {Outcome.OK}
    assert (call(1, b"", b""), call(0, b"", b"")) == (Outcome.OK, Outcome.MODULE_MISSING)
    del device
    device = Device(stack.open_session())
    assert (call(1, b"", b""), call(1, module, b"")) == (Outcome.MODULE_MISSING, Outcome.OK)


def test_unloadable_module_and_absent_device_have_their_own_outcomes(stack, kernel, tmp_path):
    device, data = Device(stack.open_session()), prepare_doubling()
    (tmp_path / "text.so").write_text("not a module")
    assert device.measure(tmp_path / "text.so", data).outcome == Outcome.LOAD_FAILED
    assert device.measure(kernel(), data, device=EXTENSION_DEVICE).outcome == Outcome.DEVICE_ERROR


def test_corrupt_task_or_signature_never_ends_session(stack, kernel):
    device, data, rng = Device(stack.open_session()), prepare_doubling(100), random.Random(1)
    module, outcomes = kernel().read_bytes(), set()
    for number in range(300):
        signature, task = bytearray(data.signatures[0]), bytearray(data.task)
        target = rng.choice([signature, task])
        index = rng.randrange(min(len(target), 144))
        target[index:] = (
            b"" if number % 10 == 9 else bytes([rng.randrange(256)]) + target[index + 1 :]
        )
        outcomes.add(device.call(encode_request(1, number, ".so"), signature, module, task).outcome)
    assert {Outcome.OK, Outcome.WRONG_RESULT, Outcome.INVALID_REQUEST} <= outcomes
    assert device.call(b"short", b"", b"", b"").outcome == Outcome.INVALID_REQUEST


def test_accelerator_reuses_process_and_confirms_failures_in_fresh_one(start, handwritten, kernel):
    stack = start("up", "--runtime", TVM_LIBRARIES, "--load-library", handwritten("ext_dev"))
    device, data = Device(stack.open_session()), prepare_doubling()

    def measure(fault="", **options):
        reply = device.measure(kernel(fault), data, device=EXTENSION_DEVICE, **options)
        return reply.outcome, reply.is_isolated

    assert [measure(), measure(), measure(fresh=True)] == [
        (Outcome.OK, True),
        (Outcome.OK, False),
        (Outcome.OK, True),
    ]
    for fault in "damage", "input write":
        measure(fault, mode=TIME)
        assert measure() == (Outcome.OK, True), fault
    assert measure("last element") == (Outcome.WRONG_RESULT, True)
    assert measure() == (Outcome.OK, True)
    assert measure("abort") == (Outcome.CRASHED, True)
    assert measure("hang", timeout=0.5) == (Outcome.TIMED_OUT, True)
    assert measure() == (Outcome.OK, True)


@pytest.mark.static_agent
@pytest.mark.parametrize("machine", ["x86_64", "armv7l"])
def test_static_agent_checks_outputs_and_survives_overrun(start, tmp_path, machine):
    stack = start("up", "--via", create_emulated_board(tmp_path / "root", machine))
    target = tvm.target.Target({"kind": "llvm"} | PROCESSORS[machine][1])
    module = create_module("dense_relu-float16")
    device, data = Device(stack.open_session()), prepare_modules(module)
    overrun = parse_module(re.sub(r"(compute\[v_i0, v_i1)\] =", r"\1 + 9] =", module.script()))
    replies = []
    for index, each in enumerate([overrun, create_mutant(module, "missing_term", 0), module]):
        tvm.tirx.build(each, target).export_library(str(path := tmp_path / f"{index}.tar"))
        replies.append(device.measure(path, data))
    outcomes = [reply.outcome for reply in replies]
    assert outcomes == [Outcome.KERNEL_ERROR, Outcome.WRONG_RESULT, Outcome.OK], replies


def test_thread_pool_of_worker_is_restarted_in_candidate_process(start, kernel):
    session = start("up", "--runtime", "builtin", "--env", "TVM_NUM_THREADS=2").open_session()
    assert session.get_function("runtime.NumThreads")() == 2
    assert Device(session).measure(kernel("parallel"), prepare_doubling(), timeout=5).message == ""
