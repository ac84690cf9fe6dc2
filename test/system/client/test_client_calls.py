"""Kernels of real compilers, whole models, and the values that calls take and return."""

import ctypes
import math
import pathlib
import shutil

import numpy as np
import pytest
import rpcstack
import tvm_ffi
import workloads
from harness import ROOT, TVM_LIBRARIES

ARRAY = np.arange(4, dtype="float32")
RUNTIMES = {
    "builtin": "builtin",
    "tvm": TVM_LIBRARIES,
    "tirx": ROOT / "build/tirx",
    "ffi": pathlib.Path(tvm_ffi.__file__).parent / "lib",
    "upstream": "upstream",
}


def parametrize_runtimes(*names):
    return pytest.mark.parametrize("runtime", [RUNTIMES[name] for name in names], ids=names)


@parametrize_runtimes("builtin", "tirx", "ffi", "upstream")
def test_tirx_kernel_runs_and_is_timed(open_session, runtime, scale_library):
    session = open_session(runtime)
    for path in [scale_library, scale_library.with_suffix(".tar")]:
        scale = session.load_module(path)["scale"]
        x, y = session.create_tensor(ARRAY), session.allocate_tensor(4, "float32")
        assert scale(x, y, 3) is None
        assert y.numpy().tolist() == [0, 3, 6, 9]
        with pytest.raises(rpcstack.Error, match="Expected 3 arguments"):
            scale(x)
        assert len(scale.benchmark(x, y, 5, sample_count=2, min_sample_seconds=0).samples) == 2
        assert y.numpy().tolist() == [0, 5, 10, 15]


@parametrize_runtimes("tvm", "tirx", "ffi")
def test_cpp_kernel_gets_strides_tensor_objects_and_allocator(open_session, runtime, cpp_library):
    session = open_session(runtime)
    module = session.load_module(cpp_library)
    matrix = np.arange(6, dtype="float32").reshape(2, 3)
    x, y = session.create_tensor(matrix), session.create_tensor(np.empty_like(matrix))
    module["scale"](x, y, 0.5)
    assert np.array_equal(y.numpy(), matrix / 2)
    assert np.array_equal(module["negate"](x).numpy(), -matrix)
    assert module["negate"](session.allocate_tensor((0, 3), "float32")).shape == (0, 3)
    assert module["retain"].benchmark(x, sample_count=1, min_sample_seconds=0).min_seconds > 0
    with pytest.raises(rpcstack.Error, match="ValueError: x must be a matrix"):
        module["scale"](session.create_tensor(ARRAY), y, 1)

    get_retained = module["retain"](x)
    del x
    session.create_tensor(np.zeros_like(matrix))
    assert np.array_equal(get_retained().numpy(), matrix)


def test_cpp_kernel_runs_on_upstream_server(open_session, cpp_library):
    assert open_session("upstream").load_module(cpp_library)["greet"]("TVM") == "hello, TVM"


@parametrize_runtimes("tvm", "upstream")
def test_relax_model_matches_numpy(open_session, runtime, model):
    session = open_session(runtime)
    vm = session.load_module(model)["vm_load_executable"]()
    vm["vm_initialization"](1, 0, 2)
    array = np.random.default_rng(1).standard_normal((4, 16)).astype("float32")
    expected = np.exp(np.maximum(array @ workloads.WEIGHTS, 0))
    expected /= expected.sum(1, keepdims=True)
    np.testing.assert_allclose(vm["main"](session.create_tensor(array)).numpy(), expected, 1e-4)
    vm["set_input"]("main", session.create_tensor(array))
    assert vm["invoke_stateful"].benchmark("main", sample_count=1).median_seconds > 0
    np.testing.assert_allclose(vm["get_output"]("main").numpy(), expected, 1e-4)


@parametrize_runtimes("builtin", "upstream")
def test_values_survive_round_trip(open_session, runtime):
    echo = open_session(runtime).get_function("testing.echo")
    values = [None, True, False, 0, -(2**63), 2**63 - 1, 0.1, -math.inf, "", "short", "é" * 50_000]
    values += [b"", b"a\0b", bytes(range(256)) * 4096, rpcstack.Device(2, 1), np.dtype("int8")]
    assert [(type(result), result) for result in map(echo, values)] == [
        (type(value), value) for value in values
    ]
    converted = [np.int8(-3), np.float32(0.5), np.bool_(True), np.str_("a"), bytearray(b"b")]
    assert repr(list(map(echo, converted))) == "[-3, 0.5, True, 'a', b'b']"
    assert echo(ctypes.c_void_p(2**63 + 8)).value == 2**63 + 8


@parametrize_runtimes("tvm", "upstream")
def test_returned_objects_are_accepted_by_later_calls(open_session, runtime):
    get_function = open_session(runtime).get_function
    array = get_function("ffi.Array")("text", get_function("ffi.Shape")(2, 3))
    assert type(array) is rpcstack.Object
    shape = get_function("ffi.ArrayGetItem")(array, 1)
    assert get_function("rpc.testing.GetShapeElem")(shape, 1) == 3
    add_two = get_function("rpc.test.add_to_lhs")(2)
    assert add_two(3) == 5
    with pytest.raises(rpcstack.Error, match="only a function that was looked up by name"):
        add_two.benchmark(3)


def test_invalid_argument_is_named_and_session_continues(session):
    echo = session.get_function("testing.echo")
    for arguments, error, expected in [
        ([0, 2**63], rpcstack.Error, "argument 1 does not fit"),
        ([np.uint64(2**63)], rpcstack.Error, "argument 0 does not fit"),
        (["a\0b"], rpcstack.Error, "contains a NUL"),
        ([0] * 4097, rpcstack.Error, "4097 arguments are outside the limit of 4096"),
        ([ARRAY], TypeError, r"ndarray; pass Session.create_tensor"),
        ([1j], TypeError, "of type complex"),
    ]:
        with pytest.raises(error, match=expected):
            echo(*arguments)
    assert echo(*range(7, 4096 + 7)) == 7


def test_missing_function_or_file_is_named(session, faults, tmp_path):
    module = session.load_module(faults)
    assert "pid" in module and "absent" not in module
    (tmp_path / "text.so").write_text("not a library")
    for operation, expected in [
        (lambda: module["absent"], "module has no function 'absent'"),
        (lambda: session.get_function("absent"), "server has no function 'absent'"),
        (lambda: session.load_module(tmp_path / "absent.so"), "absent.so: No such file"),
        (lambda: session.load_module(tmp_path / "text.so"), "cannot load .*text.so"),
        (lambda: session.download("absent"), "absent: No such file"),
    ]:
        with pytest.raises(rpcstack.Error, match=expected):
            operation()


@parametrize_runtimes("builtin", "upstream")
def test_rebuilt_library_replaces_earlier_one(open_session, runtime, add_library, faults, tmp_path):
    session = open_session(runtime)
    first, second = [
        session.load_module(shutil.copy(library, tmp_path / "kernel.so"))
        for library in [add_library, faults]
    ]
    assert ("add" in first, "add" in second, "pid" in second) == (True, False, True)


def test_benchmark_calls_once_to_warm_up_and_once_for_each_sample(session, faults):
    module = session.load_module(faults)
    timing = module["count_calls"].benchmark(sample_count=5, min_sample_seconds=0)
    assert module["count_calls"]() == 7
    assert (timing.min_seconds, timing.median_seconds) == tuple(sorted(timing.samples)[0:3:2])
    assert module["sleep_ms"].benchmark(2, sample_count=1).min_seconds >= 0.002
    for name, value in [("sample_count", 0), ("min_sample_seconds", math.nan)]:
        with pytest.raises(rpcstack.Error, match=f"{name} must be from"):
            module["count_calls"].benchmark(**{name: value})


@parametrize_runtimes("builtin", "upstream")
def test_files_survive_round_trip(open_session, runtime, faults):
    session = open_session(runtime)
    session.upload(faults)
    assert session.download(faults.name) == faults.read_bytes()
    for size in [0, 1, 4097, 3_000_000]:
        session.upload(data := np.random.default_rng(size).bytes(size), "file")
        assert session.download("file") == data


def test_upload_rejected_before_it_is_read_leaves_session_usable(session):
    for size in range(1 << 20, 32 << 20, 1 << 18):  # the last write races with the reply
        with pytest.raises(rpcstack.Error, match="outside the session's work directory"):
            session.upload(bytes(size), "../file")
    assert session.get_function("rpc.test.addone")(1) == 2


def test_long_exception_keeps_both_ends(open_session):
    with pytest.raises(rpcstack.Error, match=r"(?s)first x+\n\[\.\.\.\]\nx+ last"):
        open_session("upstream").get_function("rpc.test.except")(f"first {'x' * 9000} last")
