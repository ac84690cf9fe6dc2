"""The features that need the user's TVM libraries, and the search for those libraries."""

import json
import os
import pathlib
import sys

import numpy as np
import pytest
import tvm
import wire
import workloads
from harness import TVM_LIBRARIES, run_rpcstack, wait_until
from tvm import relax
from tvm.error import RPCError
from workloads import check_model, load

FFI_LIBRARY = pathlib.Path(TVM_LIBRARIES, "../../tvm_ffi/lib/libtvm_ffi.so").resolve()


@pytest.fixture
def installed(start, handwritten):
    return start("up", "--runtime", TVM_LIBRARIES, "--load-library", handwritten("ext_dev"))


def test_relax_model_runs_and_is_timed(installed, model):
    check_model(installed.open_session(), model)


def test_model_in_archive_needs_no_compiler(start, model):
    stack = start("up", "--runtime", TVM_LIBRARIES, "--env", "CXX=false")
    check_model(stack.open_session(), model.with_suffix(".tar"))


def test_builtin_runtime_rejects_model_with_advice(stack, model):
    with pytest.raises(RPCError, match="embeds GPU code or a whole model.*--runtime DIR"):
        load(stack.open_session(), model)


def test_remote_objects_round_trip(installed):
    function = installed.open_session().get_function
    shape = function("ffi.Shape")(2, 3)
    assert function("rpc.testing.GetShapeSize")(shape) == 2
    assert function("rpc.testing.GetShapeElem")(function("testing.echo")(shape), 1) == 3
    array = function("ffi.Array")("short", "a longer string", b"\0", shape)
    assert [function("ffi.ArrayGetItem")(array, i) for i in range(3)] == [
        "short",
        "a longer string",
        b"\0",
    ]
    with pytest.raises(RPCError, match="IndexError"):
        function("ffi.ArrayGetItem")(array, 9)


def test_device_copies_preserve_data(installed):
    remote = installed.open_session()
    assert remote.ext_dev().exist
    for size in [1, 2**20 + 1, 5_000_003]:
        array = np.random.default_rng(size).integers(0, 256, size, "uint8")
        tensor = tvm.runtime.tensor(array, remote.ext_dev())
        for copy in [tensor, tensor.copyto(remote.ext_dev())]:
            np.testing.assert_array_equal(copy.numpy(), array)
    remote.get_function("tvm.contrib.random.random_fill")(tensor)
    assert set(np.unique(tensor.numpy())) == set(range(1, 10))


def test_device_supports_streams_and_timing(installed, faults):
    remote = installed.open_session()
    stream = remote.ext_dev().create_raw_stream()
    remote.ext_dev().set_raw_stream(stream)
    remote.ext_dev().sync(stream)
    remote.ext_dev().free_raw_stream(stream)
    assert load(remote, faults).time_evaluator("sleep_ms", remote.ext_dev(), 1)(2).mean >= 0.002
    del remote
    with pytest.raises(wire.RemoteError, match="no stream 0x8"):
        wire.Session.lease(installed).request(wire.SYNC, wire.Device((12, 0)), wire.Pointer(8))


def test_error_before_dialect_detection_is_deferred(stack):
    session = wire.Session.lease(stack, legacy=True)
    assert session.request(wire.SET_DEVICE, wire.Device((2, 0))) == 0
    with pytest.raises(wire.RemoteError, match="earlier request failed.*device type 2"):
        session.request(wire.GET_GLOBAL, "testing.echo")


def test_start_and_shutdown_hooks_run(installed):
    installed.open_session()
    installed.wait_free()
    assert "the start hook ran\nthe shutdown hook ran\n" in installed.log


def test_system_library_kernel_runs(start, runtime, tmp_path):
    module = tvm.IRModule({"add": workloads.create_add()}).with_attr("system_lib_prefix", "")
    library = workloads.export(module, tmp_path / "system.so")
    remote = start("up", "--runtime", runtime, "--load-library", library).open_session()
    workloads.check_binary(remote, remote.system_lib()["add"], np.add)


def make_source_build(directory, names):
    directory.mkdir(parents=True)
    for name in names:
        real = FFI_LIBRARY if "ffi" in name else pathlib.Path(TVM_LIBRARIES, name)
        (directory / name).symlink_to(real)
    return directory


@pytest.mark.parametrize(
    "variable", ["TVM_LIBRARY_PATH", "TVM_HOME", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX"]
)
def test_auto_finds_tvm_through_variable(start, monkeypatch, tmp_path, add_library, variable):
    build = make_source_build(tmp_path / "t[v]m/build/lib", ["libtvm_runtime.so", "libtvm_ffi.so"])
    (tmp_path / "t[v]m/python/tvm").mkdir(parents=True)
    value, found = {
        "PYTHONPATH": (f"/absent:{tmp_path}/t[v]m/python", build),
        "TVM_LIBRARY_PATH": (f"/absent:{build}", build),
        "TVM_HOME": (tmp_path / "t[v]m", build),
    }.get(variable, (sys.prefix, os.path.realpath(TVM_LIBRARIES)))
    monkeypatch.setenv(variable, str(value))
    stack = start("up")
    assert stack.get_child("server.0")["runtime"] == str(found) and f"runtime: {found}" in stack.log
    workloads.check_add(stack.open_session(), add_library)


def test_unusable_runtime_is_rejected_or_skipped(start, mode, monkeypatch, tmp_path):
    old = make_source_build(tmp_path / "old", ["libtvm_runtime.so"])
    broken = make_source_build(tmp_path / "broken", ["libtvm_ffi.so"])
    (broken / "libtvm_runtime.so").write_text("not a library" * 99)
    for directory, cause in [(old, "libtvm_ffi.so"), (broken, "invalid ELF header")]:
        result = run_rpcstack("up", *mode, "--port=0", "--runtime", directory)
        assert result.returncode == 1
        assert cause in result.stderr and "--runtime builtin" in result.stderr
    monkeypatch.setenv("TVM_LIBRARY_PATH", str(old))
    stack = start("up")
    assert stack.get_child("server.0")["runtime"] == "builtin" and "cannot use" in stack.log


def make_empty_environment(directory):
    (directory / "bin").mkdir(parents=True)
    (directory / "bin/python").symlink_to(os.path.realpath(sys.executable))
    (directory / "pyvenv.cfg").touch()
    return directory


def install_tvm(environment):
    packages = environment / "lib/python3.99/site-packages"
    make_source_build(packages / "tvm_ffi/lib", ["libtvm_ffi.so"])
    names = ["libtvm_runtime.so", "libtvm_runtime_extra.so"]
    return make_source_build(packages / "tvm/lib", names)


@pytest.mark.parametrize("project", ["", "python"], ids=["from 0.22", "older"])
@pytest.mark.parametrize("record", ["apache_tvm-0.1.dist-info/direct_url.json", "tvm.egg-link"])
def test_auto_finds_editable_install(start, monkeypatch, tmp_path, project, record):
    source = tmp_path / "my tvm 100%"
    build = make_source_build(source / "build", ["libtvm_runtime.so", "libtvm_ffi.so"])
    (source / "python/tvm").mkdir(parents=True)
    environment = make_empty_environment(tmp_path / "environment")
    path = environment / "lib/python3.99/site-packages" / record
    path.parent.mkdir(parents=True)
    origin = {"url": (source / project).as_uri(), "dir_info": {"editable": True}}
    path.write_text(json.dumps(origin) if path.suffix == ".json" else f"{source / project}\n.")
    monkeypatch.setenv("VIRTUAL_ENV", str(environment))
    assert start("up").get_child("server.0")["runtime"] == str(build)


def test_auto_searches_program_then_variables_then_path(mode, monkeypatch, tmp_path):
    program_root, active, on_path = (
        make_empty_environment(tmp_path / name) for name in ["one", "two", "three"]
    )
    found = {root: install_tvm(root) for root in [program_root, active, on_path]}
    (program_root / "bin/tool").symlink_to("/bin/true")
    (script := tmp_path / "deploy").write_text(f"#!{program_root}/bin/python -V\n")
    script.chmod(0o755)

    def get_startup_log(program):
        return run_rpcstack("run", *mode, "--port=0", "--", program).stderr

    monkeypatch.setenv("PATH", f"{on_path}/bin:{os.environ['PATH']}")
    assert f"runtime: {found[on_path]}, found beside the python on PATH" in get_startup_log("true")
    monkeypatch.setenv("VIRTUAL_ENV", str(active))
    assert f"runtime: {found[active]}, found through VIRTUAL_ENV" in get_startup_log("true")
    for program in [program_root / "bin/tool", script]:
        assert f"runtime: {found[program_root]}, found beside {program}" in get_startup_log(program)


def test_runtime_flag_accepts_environment_python_or_source_tree(start, tmp_path):
    libraries = install_tvm(environment := make_empty_environment(tmp_path / "venv"))
    build = make_source_build(tmp_path / "tvm/build/lib", ["libtvm_runtime.so", "libtvm_ffi.so"])
    for name, found in [
        (environment, libraries),
        (environment / "bin/python", libraries),
        (tmp_path / "tvm", build),
        (build / "libtvm_runtime.so", build),
    ]:
        assert start("up", "--runtime", name).get_child("server.0")["runtime"] == str(found)


def test_tvm_installed_after_start_is_used(start, monkeypatch, tmp_path, model):
    monkeypatch.setenv("VIRTUAL_ENV", str(make_empty_environment(tmp_path / "venv")))
    stack = start("up")
    assert "runtime: builtin, since no TVM was found" in stack.log
    install_tvm(tmp_path / "venv")

    def open_session_if_runtime_found():
        remote = stack.open_session()
        return "found through VIRTUAL_ENV" in stack.log and remote

    check_model(wait_until(open_session_if_runtime_found), model)
    check_model(stack.open_session(), model)


def test_python_only_function_error_names_function(installed, tmp_path):
    builder = relax.BlockBuilder()
    x = relax.Var("x", relax.TensorType((4,), "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(relax.op.unique(x)))
    tvm.compile(builder.get(), target="llvm").export_library(str(tmp_path / "unique.tar"))
    remote = installed.open_session()
    with pytest.raises(
        RPCError, match="relax.run.unique is defined only by TVM's Python.*command ="
    ):
        relax.VirtualMachine(load(remote, tmp_path / "unique.tar"), remote.cpu())
    with pytest.raises(RPCError, match="relax.run.print is defined only"):
        remote.get_function("relax.run.print")
