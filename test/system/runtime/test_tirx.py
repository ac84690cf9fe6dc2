"""The runtime and the kernels of the package tvm_tirx, through a client of protocol 0.9.0."""

import os
import pathlib
import subprocess
import sys

import numpy as np
import pytest
import wire
from harness import ROOT, TVM_LIBRARIES, run_rpcstack
from mock_cuda import build_mock_driver
from wire import CPU, RemoteError, Session, Tensor

PACKAGES = ROOT / "build/tirx"
LIBRARIES = (PACKAGES / "tvm_tirx/lib").resolve()
GPU, FLOAT32 = wire.Device((2, 0)), (2, 32, 1)
VALUES = np.arange(32, dtype="float32")


@pytest.fixture(scope="module")
def kernels(built):
    (directory := built / "tirx").mkdir()
    subprocess.run(
        [sys.executable, pathlib.Path(__file__).with_name("export_tirx_kernels.py"), directory],
        env=os.environ | {"PYTHONPATH": str(PACKAGES), "TVM_TIRX_COMPILE_FORCE_FALLBACK": "1"},
        check=True,
    )
    return directory


@pytest.fixture
def gpu_stack(start, built):
    toolkit = pathlib.Path(TVM_LIBRARIES, "../../nvidia/cu13")
    variables = f"LD_LIBRARY_PATH={build_mock_driver(built)} CUDA_PATH={toolkit} CXX=false"
    return start("up", "--runtime", PACKAGES, "--env", variables)


def open_session(stack):
    session = Session.lease(stack, initialise=False)
    session.initialise(version=b"0.9.0")
    return session


def create_tensor(session, device):
    tensor = Tensor(session.allocate([32], FLOAT32, device), [32], FLOAT32, device=device)
    session.write(tensor, VALUES.tobytes())
    return tensor


@pytest.mark.parametrize("runtime", ["builtin", "auto"])
def test_cpu_kernel_runs_in_either_runtime(start, monkeypatch, kernels, runtime):
    monkeypatch.setenv("PYTHONPATH", str(PACKAGES))
    stack = start("up", "--runtime", runtime, "--env", "CXX=false")
    expected_runtime = "builtin" if runtime == "builtin" else str(LIBRARIES)
    assert stack.get_child("server.0")["runtime"] == expected_runtime
    session = open_session(stack)
    for name in ["cpu.so", "cpu.tar"]:
        function = session.function(session.load(kernels / name), "add_one")
        source, target = create_tensor(session, CPU), create_tensor(session, CPU)
        session.call(function, source, target)
        assert session.read(target, VALUES.nbytes) == (VALUES + 1).tobytes()
        with pytest.raises(RemoteError, match="Expected 2 arguments"):
            session.call(function)


def test_cuda_source_is_compiled_with_module_options_and_timed(gpu_stack, kernels):
    session = open_session(gpu_stack)
    assert session.request(wire.GET_ATTR, GPU, "compute_version") == "8.6"
    assert session.request(wire.SET_DEVICE, GPU) is None
    module = session.load(kernels / "cuda.tar")
    tensors = [create_tensor(session, GPU) for _ in range(2)]
    assert session.read(tensors[0], VALUES.nbytes) == VALUES.tobytes()
    session.call(session.function(module, "halve"), *tensors)
    gpu_stack.wait_for_log("launched halve_kernel in 1 blocks of 32")
    assert b"-O 1" in session.call("tvm.rpc.server.download", "loaded.cubin")
    timing = "runtime.RPCTimeEvaluator", module, "halve", *GPU, 2, 3, 0, 100, 0, 1
    seconds = np.frombuffer(session.call(session.call(*timing, 0, ""), *tensors))
    assert len(seconds) == 3 and all(seconds > 0)
    with pytest.raises(RemoteError, match="cache_flush_bytes on a device"):
        session.call(*timing, 1024, "")
    with pytest.raises(RemoteError, match="selects the compiler nvcc"):
        session.load(kernels / "nvcc.tar")


def test_client_of_protocol_0_8_gets_attributes_by_number(gpu_stack):
    session = Session.lease(gpu_stack)
    assert [session.request(wire.GET_ATTR, GPU, number) for number in (0, 4)] == [1, "8.6"]


def test_extra_library_of_sibling_tvm_package_is_loaded(start, tmp_path, handwritten):
    for package in ["tvm_tirx", "tvm_ffi", "tvm"]:
        (tmp_path / package / "lib").mkdir(parents=True)
    for library in ["tvm_tirx/lib/libtvm_runtime.so", "tvm_ffi/lib/libtvm_ffi.so"]:
        (tmp_path / library).symlink_to(PACKAGES / library)
    (tmp_path / "tvm/lib/libtvm_runtime_extra.so").symlink_to(handwritten("ext_dev"))
    session = open_session(start("up", "--runtime", tmp_path))
    assert session.request(wire.GET_ATTR, wire.Device((12, 0)), "exist") is True


def test_runtime_of_unknown_release_is_rejected(tmp_path, handwritten):
    (tmp_path / "libtvm_ffi.so").symlink_to(PACKAGES / "tvm_ffi/lib/libtvm_ffi.so")
    (tmp_path / "libtvm_runtime.so").symlink_to(handwritten("symbol_provider"))
    result = run_rpcstack("up", "--port=0", "--runtime", tmp_path)
    assert result.returncode == 1
    line = result.stderr.splitlines()[-1]
    assert "newer than this rpcstack supports" in line and "--runtime builtin" in line
