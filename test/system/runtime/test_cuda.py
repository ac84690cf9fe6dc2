"""CUDA source from a client that has no CUDA, with the real NVRTC and a mock driver."""

import contextlib
import struct
import subprocess

import numpy as np
import pytest
import tvm
import workloads
from candidates import create_candidates, get_results
from gpu_workloads import bind_threads
from harness import TVM_LIBRARIES
from mock_cuda import build_mock_driver
from rpcstack.tuning import Runner
from tvm import te
from tvm.error import RPCError
from tvm.s_tir import meta_schedule as ms
from workloads import load


@pytest.fixture
def gpu(start, built):
    driver = build_mock_driver(built)

    def start_with(version=86, extra_variables=""):
        variables = f"LD_LIBRARY_PATH={driver} GPU_VERSION={version} CXX=false {extra_variables}"
        return start("up", "--runtime", TVM_LIBRARIES, "--env", variables)

    return start_with


@pytest.fixture(scope="module")
def source_module(built):
    def operation(a, b):
        return te.max(te.exp(a), b) + (a.astype("int64") // 3).astype("float16")

    kernel = bind_threads(workloads.create_elementwise("f", "float16", operation))
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_86"}, host="llvm")
    return workloads.export(kernel, built / "cuda.tar", target)


def run_and_get_cubin(stack, module):
    """Returns the code that the driver loaded."""
    remote = stack.open_session()
    function = load(remote, module)["f"]
    function(*(tvm.runtime.tensor(np.ones(1024, "float16"), remote.cuda()) for _ in range(3)))
    return bytes(remote.download("loaded.cubin"))


@pytest.mark.parametrize("version", [86, 90])
def test_source_is_compiled_for_installed_gpu(gpu, source_module, version):
    stack = gpu(version)
    cubin = run_and_get_cubin(stack, source_module)
    machine, flags = struct.unpack_from("<H28xI", cubin, 18)
    assert (machine, flags >> 8 & 0xFF) == (190, version) and b".text.f_kernel" in cubin
    stack.wait_for_log("launched f_kernel in 16 blocks of 64")


@pytest.mark.parametrize("mode", [[]])
def test_compiled_code_is_cached_by_content(gpu, source_module, tmp_path):
    cubin = run_and_get_cubin(gpu(), source_module)
    (entry,) = tmp_path.glob("cache/rpcstack/compiled/*")
    written = entry.stat().st_mtime_ns
    assert run_and_get_cubin(gpu(), source_module) == cubin and entry.stat().st_mtime_ns == written
    entry.write_bytes(entry.read_bytes()[:-9] + bytes(9 * [1]))
    assert run_and_get_cubin(gpu(), source_module) == cubin
    with pytest.raises(RPCError, match="(?s)NVRTC could not compile.*nonsense"):
        run_and_get_cubin(
            gpu(extra_variables="TVM_CUDA_NVRTC_EXTRA_OPTS=--nonsense"), source_module
        )


@pytest.mark.parametrize("mode", [[]])
def test_ptxas_variables_reach_nvrtc_and_bypass_cached_code(gpu, source_module):
    """A cubin records the options that ptxas was given."""
    assert b"-regUsageLevel 10" in run_and_get_cubin(gpu(), source_module)
    cubin = run_and_get_cubin(gpu(extra_variables="TVM_CUDA_PTXAS_REG_LEVEL=3"), source_module)
    assert b"-regUsageLevel 3" in cubin
    cubin = run_and_get_cubin(
        gpu(extra_variables="""TVM_CUDA_PTXAS_EXTRA_OPTS="-O1 '--def-load-cache'=c\\g" """),
        source_module,
    )
    assert b"-O 1" in cubin and b"-dlcm cg" in cubin
    with pytest.raises(RPCError, match="TVM_CUDA_PTXAS_EXTRA_OPTS has an unclosed '"):
        run_and_get_cubin(
            gpu(extra_variables="""TVM_CUDA_PTXAS_EXTRA_OPTS="'-O1" """), source_module
        )


@pytest.mark.parametrize("flag", ["-c", "-shared"])
def test_cuda_symbol_resolves_before_device_use(gpu, tmp_path, flag):
    source = "int cudaGetLastError(); int __tvm_ffi_f() { return cudaGetLastError(); }"
    path = tmp_path / ("uses.o" if flag == "-c" else "uses.so")
    subprocess.run(
        ["cc", flag, "-fPIC", "-xc", "-", "-o", path], input=source, text=True, check=True
    )
    assert load(gpu().open_session(), path)["f"]() is None


@pytest.mark.parametrize("position", range(3))
def test_gpu_fault_fails_only_one_candidate(gpu, handwritten, tmp_path, position):
    stack, behaviors = gpu(), [1, 1]
    behaviors.insert(position, (0, "corrupt-gpu"))
    inputs = create_candidates(handwritten("candidate"), tmp_path, behaviors, device="cuda")
    with contextlib.closing(Runner(ms.runner.RPCConfig(stack.host, stack.port, "key"))) as runner:
        results = get_results(runner.run(inputs))
    assert "illegal memory access" in results.pop(position)
    assert results == pytest.approx([1000, 1000], rel=1e-5)  # the mock driver's fixed event time
