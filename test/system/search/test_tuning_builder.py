"""rpcstack.tuning.Builder."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile

import numpy as np
import psutil
import pytest
import tvm
import workloads
from harness import is_alive, wait_until
from rpcstack.tuning import Builder
from tvm.s_tir import meta_schedule as ms

TARGET = tvm.target.Target("llvm")


@pytest.fixture
def create_builder(work, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(work))
    with contextlib.ExitStack() as builders:
        yield lambda **options: builders.enter_context(contextlib.closing(Builder(**options)))


def create_inputs(*names, params=None):
    function = workloads.create_add().with_attr("global_symbol", "main")
    modules = [tvm.IRModule({"main": function}, attrs={"name": name}) for name in names]
    return [ms.builder.BuilderInput(module, TARGET, params) for module in modules]


def test_artifact_loads_in_tvm(create_builder, work):
    (result,) = create_builder().build(create_inputs("only"))
    kernel = tvm.runtime.load_module(result.artifact_path)["main"]
    workloads.check_binary(None, kernel, np.add, device=tvm.cpu())
    tvm.get_global_func("s_tir.meta_schedule.remove_build_dir")(result.artifact_path)
    assert not list(work.glob("rpcstack-build-*"))


def test_failed_build_affects_one_candidate_and_names_cause(create_builder, work, tmp_path):
    def build_with_fault(module, target, _):
        name = module.attrs["name"]
        if name == "raise":
            raise ValueError("planted")
        if name == "crash":
            os.write(2, b"fatal message")
            os.abort()
        if name == "exit":
            os._exit(3)
        if name == "hang":
            os.system(f"echo $$ >{tmp_path}/pid; exec sleep 600")
        return tvm.tirx.build(module, target)

    names = ["a", "raise", "crash", "b", "exit", "hang", "c"]
    built = create_builder(f_build=build_with_fault, timeout_sec=5, max_workers=2).build(
        create_inputs(*names)
    )
    errors = dict(zip(names, (result.error_msg for result in built), strict=True))
    assert [name for name in names if not errors[name]] == ["a", "b", "c"]
    assert "ValueError: planted" in errors["raise"] and "status 3" in errors["exit"]
    assert "SIGABRT\nfatal message" in errors["crash"] and "after 5 seconds" in errors["hang"]
    assert len(list(work.glob("rpcstack-build-*"))) == 3
    with contextlib.suppress(psutil.NoSuchProcess):
        orphan = psutil.Process(int((tmp_path / "pid").read_text()))
        wait_until(lambda: not is_alive(orphan))


def test_local_builder_keywords_apply(create_builder):
    def register_build():
        tvm.register_global_func("test.build", lambda m, t, params: str(params["w"].numpy()))

    builder = create_builder(
        initializer=register_build, f_build="test.build", f_export=lambda built: built
    )
    params = {"w": tvm.runtime.tensor(np.arange(3))}
    assert builder.build(create_inputs("a", params=params))[0].artifact_path == "[0 1 2]"
    with pytest.raises(ValueError, match="not registered"):
        create_builder(f_build="test.absent")


def test_later_batch_inherits_imports_but_no_leak(create_builder):
    def report_state(*_):
        was_imported = "mailbox" in sys.modules
        import mailbox

        mailbox.leak = [*getattr(mailbox, "leak", []), b"x" * (150 << 20)]
        return f"{was_imported} {len(mailbox.leak)}"

    builder = create_builder(f_build=report_state, f_export=str, max_workers=1)
    first, second = (
        [r.artifact_path for r in builder.build(create_inputs(*"abcd"))] for _ in range(2)
    )
    assert first == ["False 1", "True 2", "True 3", "False 1"] and second[0] == "True 1"


def test_killed_server_is_restarted(create_builder):
    builder = create_builder(f_build=lambda *_: os.getppid(), f_export=str)
    server = int(builder.build(create_inputs("a"))[0].artifact_path)
    os.kill(server, signal.SIGKILL)
    successor = psutil.Process(int(builder.build(create_inputs("a"))[0].artifact_path))
    builder.close()
    assert successor.pid != server and not successor.is_running()


KILLED_TUNER = """
import os, signal, tvm, workloads
from rpcstack.tuning import Builder
from tvm.s_tir import meta_schedule as ms
builder = Builder()
module = tvm.IRModule({"main": workloads.create_add()})
(result,) = builder.build([ms.builder.BuilderInput(module, tvm.target.Target("llvm"))])
print(os.path.exists(result.artifact_path), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_killed_tuner_leaves_no_build_directory(work):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    tuner = subprocess.run(
        [sys.executable, "-c", KILLED_TUNER], env=environment, stdout=subprocess.PIPE
    )
    assert (tuner.returncode, tuner.stdout) == (-signal.SIGKILL, b"True\n")
    wait_until(lambda: not list(work.iterdir()))
