"""Kernels that TVM compiled, run through the upstream client."""

import platform
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import tvm
import workloads
from harness import ROOT, run_rpcstack
from tvm import te
from tvm.error import RPCError
from workloads import check_add, check_binary, export, load


@pytest.mark.parametrize("suffix", [".so", ".o", ".tar"])
def test_vector_add_in_each_format_matches_numpy(remote, tmp_path, suffix):
    check_add(remote, export(workloads.create_add(), tmp_path / f"add{suffix}"))


def test_c_target_kernel_matches_numpy(remote, tmp_path):
    check_add(remote, export(workloads.create_add(), tmp_path / "add.so", target="c"))


@pytest.mark.parametrize("threads", [1, 3])
def test_parallel_matmul_with_workspace_matches_numpy(start, runtime, tmp_path, threads):
    library = export(workloads.create_parallel_matmul(), tmp_path / "matmul.tar")
    remote = start("up", "--runtime", runtime, "--env", f"TVM_NUM_THREADS={threads}").open_session()
    module = load(remote, library)
    linked = remote.download_linked_module(library.name)
    assert b"TVMBackendAllocWorkspace" in linked and b"TVMBackendParallelLaunch" in linked
    for _ in range(2):
        check_binary(remote, module["matmul"], np.matmul, shape=(256, 256))


def test_float16_kernel_matches_numpy(remote, tmp_path):
    module = load(remote, export(workloads.create_add("float16"), tmp_path / "half.tar"))
    check_binary(remote, module["add"], np.add, "float16")


def test_double_to_half_conversion_matches_numpy(remote, tmp_path):
    narrowing_kernel = workloads.create_elementwise(
        "f", "float64", lambda a, b: (a + b).astype("float16"), 4096
    )
    function = load(remote, export(narrowing_kernel, tmp_path / "narrowing_kernel.o"))["f"]
    values = np.random.default_rng(1).standard_normal(4096) * 10.0 ** np.linspace(-9, 4, 4096)
    arrays = values, np.zeros(4096), np.zeros(4096, "float16")
    tensors = [tvm.runtime.tensor(array, remote.cpu()) for array in arrays]
    function(*tensors)
    np.testing.assert_array_equal(tensors[2].numpy(), values.astype("float16"))


def test_linked_module_binds_current_libm_version(remote, tmp_path):
    function = workloads.create_elementwise("f", "float32", lambda a, b: te.exp(a) + te.sin(b))
    library = export(function, tmp_path / "libm.tar")
    check_binary(remote, load(remote, library)["f"], lambda a, b: np.exp(a) + np.sin(b))
    (tmp_path / "linked.so").write_bytes(remote.download_linked_module(library.name))
    symbols = subprocess.check_output(["nm", "-D", tmp_path / "linked.so"], text=True)
    assert "expf@GLIBC_2.27" in symbols


def test_cross_compilation_tutorial_runs(start, runtime, tmp_path):
    """TVM's tutorial: a server without a tracker, a tar archive, and a timed run."""
    server = start("server", "--runtime", runtime)
    remote = tvm.rpc.connect(server.host, server.port)
    target = {
        "kind": "llvm",
        "mtriple": workloads.CROSS or tvm.target.codegen.llvm_get_system_triple(),
    }
    module = load(remote, export(workloads.create_add(), tmp_path / "lib.tar", target))
    check_binary(remote, module, np.add)
    arguments = [tvm.runtime.tensor(np.ones(1024, "float32"), remote.cpu()) for _ in range(3)]
    assert module.time_evaluator(module.entry_name, remote.cpu(), number=10)(*arguments).mean > 0


@pytest.mark.parametrize(("mode", "runtime"), [([], "builtin"), (["--no-fork"], "auto")])
@pytest.mark.tuning_script
def test_metaschedule_tunes_with_only_environment_variables(mode, runtime, tmp_path):
    script = ROOT / "test/support/tune.py"
    result = run_rpcstack(
        "run", *mode, "--runtime", runtime, "--", sys.executable, script, tmp_path, timeout=300
    )
    assert result.returncode == 0, result.stderr
    assert "4 trials measured; the best is right" in result.stdout


def test_failed_argument_check_reaches_client(remote, add_library):
    add = load(remote, add_library)["add"]
    short = tvm.runtime.tensor(np.ones(3, "float32"), remote.cpu())
    with pytest.raises(RPCError, match=r"(?s)A\.shape\[0\].*1024"):
        add(short, short, short)
    with pytest.raises(RPCError, match="Expected 3 arguments"):
        add(short)
    check_binary(remote, add, np.add)


def test_replaced_file_loads_new_contents(remote, tmp_path):
    modules = []
    for operation in [lambda a, b: a + b, lambda a, b: a - b]:
        function = workloads.create_elementwise("f", "float32", operation)
        modules.append(load(remote, export(function, tmp_path / "same.so")))
    check_binary(remote, modules[0]["f"], np.add)
    check_binary(remote, modules[1]["f"], np.subtract)


def test_function_outlives_its_module(remote, add_library):
    check_binary(remote, load(remote, add_library).get_function("add"), np.add)


def test_imported_module_is_searched_and_cycle_is_rejected(remote, add_library, faults):
    parent, child = load(remote, faults), load(remote, add_library)
    with pytest.raises(AttributeError):
        parent["add"]
    parent.import_module(child)
    check_binary(remote, parent["add"], np.add)
    with pytest.raises(RPCError, match="(?i)cycl"):
        child.import_module(parent)


def test_thread_pool_size_follows_configuration(start, runtime, faults):
    remote = start("up", "--runtime", runtime, "--env", "TVM_NUM_THREADS=4").open_session()
    module = load(remote, faults)
    assert module["barriers"]() == remote.get_function("runtime.NumThreads")() == 2
    remote.get_function("runtime.config_threadpool")(1, 4)
    assert module["barriers"]() == 4


def test_parallel_task_error_reaches_client(start, faults):
    module = load(start("up", "--env", "TVM_NUM_THREADS=2").open_session(), faults)
    with pytest.raises(RPCError, match="the last task failed"):
        module["fail_in_task"]()
    assert module["barriers"]() == 2


def test_missing_symbol_error_names_symbol(remote, handwritten):
    with pytest.raises(RPCError, match="driver_works.*--load-library"):
        load(remote, handwritten("needs_driver"))


def test_preloaded_driver_works_in_every_session(start, runtime, handwritten):
    stack = start("up", "--runtime", runtime, "--load-library", handwritten("driver"))
    for _ in range(3):
        remote = stack.open_session()
        assert load(remote, handwritten("needs_driver"))["use_driver"]() == 1
        assert remote.system_lib()["answer"]() == 42
        del remote


@pytest.mark.parametrize("suffix", [".o", ".tar"])
@pytest.mark.parametrize("machine", ["arm", "i686", "riscv64"])
def test_object_for_another_processor_is_rejected(remote, tmp_path, machine, suffix):
    target = {"kind": "llvm", "mtriple": f"{machine}-linux-gnu"}
    server_machine = (workloads.CROSS or platform.machine()).split("-")[0]
    with pytest.raises(
        RPCError, match=f"compiled for {machine}, but this server is {server_machine};.*mtriple"
    ):
        load(remote, export(workloads.create_add(), tmp_path / f"add{suffix}", target))


def test_library_for_another_processor_is_rejected(remote, add_library):
    image = bytearray(add_library.read_bytes())
    image[18] = 243  # RISC-V
    remote.upload(image, "foreign.so")
    with pytest.raises(RPCError, match="compiled for riscv64, but this server is"):
        remote.load_module("foreign.so")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("bad.tar", "not a tar archive"),
        ("bad.o", "bad.o: the file is not an ELF"),
        ("bad.so", "bad.so"),
    ],
)
def test_damaged_module_error_names_cause(remote, name, cause):
    remote.upload(bytearray(b"\1garbage" * 200), name)
    with pytest.raises(RPCError, match=cause):
        remote.load_module(name)
    with pytest.raises(RPCError, match="absent.so.*No such file"):
        remote.load_module("absent.so")


@pytest.mark.parametrize("tar_format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_archive_with_foreign_layout_loads(stack, tmp_path, work, tar_format):
    member = export(workloads.create_add(), tmp_path / "lib0.o")
    with tarfile.open(tmp_path / "mac.tar", "w", format=tar_format) as archive:
        archive.add(tmp_path, "directory", recursive=False)
        archive.add(__file__, "._lib0.o")
        archive.add(member, "../../escape.o")
    check_add(stack.open_session(), tmp_path / "mac.tar")
    assert not list(work.rglob("*escape*"))


def test_archive_with_sources_is_compiled(stack, tmp_path):
    with tarfile.open(tmp_path / "source.tar", "w:gz") as archive:
        (tmp_path / "lib0.cc").write_text('extern "C" int __tvm_ffi_f() { return 0; }\n')
        archive.add(tmp_path / "lib0.cc", "lib0.cc")
    assert load(stack.open_session(), tmp_path / "source.tar")["f"]() is None
