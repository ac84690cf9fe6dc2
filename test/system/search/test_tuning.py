"""Whole MetaSchedule runs with rpcstack.tuning."""

import contextlib
import logging
import os
import pty
import re
import select
import signal
import subprocess
import sys
import termios

import numpy as np
import psutil
import pytest
import rpcstack
import rpcstack.tuning
import tuning_workloads
import tvm
import workloads
from candidates import create_candidates
from harness import is_alive, wait_until
from jupyter_client.manager import start_new_kernel
from rpcstack.tuning import Builder, Runner, Search, as_default
from tuning_workloads import TARGET, create_dense, read_task_logs
from tvm import relax, te
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.testing import te_workload


def list_seconds(database):
    return [float(record.run_secs[0]) for record in database.get_all_tuning_records()]


def test_best_kernel_is_correct_and_plotted(tmp_path):
    function = workloads.create_matmul(64, "main")
    with as_default():
        ms.tune_tir(function, TARGET, str(tmp_path), 7, num_trials_per_iter=4, seed=0)
    database = ms.database.JSONDatabase(work_dir=str(tmp_path))
    records = database.get_all_tuning_records()
    assert len({str(record.trace) for record in records}) == 7 and max(list_seconds(database)) < 1
    best = tvm.compile(ms.tir_integration.compile_tir(database, function, TARGET).mod, TARGET)
    workloads.check_binary(None, best["main"], np.matmul, shape=(64, 64), device=tvm.cpu())

    figure = rpcstack.tuning.plot(tmp_path, tmp_path, labels=["a", "$b"], path=tmp_path / "run.png")
    first, _ = figure.axes[0].lines
    assert first.get_ydata()[-1] == pytest.approx(min(list_seconds(database)) * 1e3, rel=1e-3)
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(rpcstack.Error, match="has no logs"):
        rpcstack.tuning.plot(tmp_path / "absent")


CHECKED = {
    "float16": lambda: create_dense(2, 8, 4096, "float16"),
    "bfloat16": lambda: create_dense(4, 16, 256, "bfloat16"),
    "int32": lambda: create_dense(8, 32, 64, "int32"),
    "layouts": lambda: create_dense(32, 32, 32),
    "softmax": lambda: te_workload.softmax_mn(64, 300),
    "long sum": lambda: te_workload.norm_bmn(1, 2048, 2048),
}


@pytest.mark.parametrize("name", CHECKED)
def test_output_check_accepts_correct_candidates(tmp_path, name):
    with as_default():
        function = te.create_prim_func(list(CHECKED[name]()))
        database = ms.tune_tir(function, TARGET, str(tmp_path), 4, num_trials_per_iter=3, seed=1)
    assert "wrong result" not in read_task_logs(tmp_path) and min(list_seconds(database)) < 1


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_output_check_rejects_candidate_with_half_of_sum(tmp_path, dtype):
    """The second wrong candidate is alone in its batch."""

    def create_function(depth):
        a, b = (te.placeholder((64, 64), dtype) for _ in range(2))
        k = te.reduce_axis((0, depth))
        return te.create_prim_func(
            [a, b, te.compute((64, 64), lambda i, j: te.sum(a[i, k] * b[k, j], k))]
        )

    wrong_module, count = tvm.IRModule({"main": create_function(32)}), tmp_path / "count"

    def build(module, target, _):
        with count.open("a") as file:
            file.write(".")
        return tvm.tirx.build(wrong_module if count.stat().st_size in (2, 5) else module, target)

    with as_default(), contextlib.closing(Builder(f_build=build, max_workers=1)) as builder:
        database = ms.tune_tir(
            create_function(64), TARGET, str(tmp_path), 5, num_trials_per_iter=4, builder=builder
        )
    assert read_task_logs(tmp_path).count("wrong result") == 2
    assert sum(seconds < 1 for seconds in list_seconds(database)) == 3


def test_relax_pipeline_uses_rpcstack_and_separates_tasks_of_equal_shape(
    stack, tmp_path, monkeypatch
):
    for name, value in stack.variables.items():
        monkeypatch.setenv(name, value)
    builder = relax.BlockBuilder()
    x = relax.Var("x", tuning_workloads.tensor_type((32, 32), "float32"))
    with builder.function("main", [x]):
        with builder.dataflow():
            y = builder.emit_output(relax.op.nn.log_softmax(relax.op.nn.softmax(x)))
        builder.emit_func_output(y)
    pipeline = relax.get_pipeline(
        "static_shape_tuning",
        total_trials=8,
        target=TARGET,
        work_dir=str(tmp_path),
        max_trials_per_task=4,
    )
    with as_default():
        pipeline(builder.get())
    times = list_seconds(ms.database.JSONDatabase(work_dir=str(tmp_path)))
    assert len(times) == 8 and max(times) < 1
    wait_until(lambda: stack.get_status()["sessions"].get("completed"))


@pytest.mark.tuning_script  # TVM's builder and runner start four interpreters
def test_each_part_works_with_upstream_parts(stack, tmp_path):
    config = ms.runner.RPCConfig(stack.host, stack.port, "key")
    short_evaluation = ms.runner.EvaluatorConfig(min_repeat_ms=0)
    upstream_builder = ms.builder.LocalBuilder(
        max_workers=1, f_build=lambda module, target, _: tvm.tirx.build(module, target)
    )
    for index, parts in enumerate(
        [
            {"builder": Builder(), "runner": ms.runner.RPCRunner(config, short_evaluation)},
            {"builder": upstream_builder, "runner": Runner(config), "strategy": Search()},
        ]
    ):
        directory = str(tmp_path / str(index))
        database = ms.tune_tir(workloads.create_matmul(8, "main"), TARGET, directory, 3, **parts)
        assert len(list_seconds(database)) == 3 and max(list_seconds(database)) < 1


SCRIPT = """
import os, signal, sys, time, rpcstack.tuning, tvm
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.testing import te_workload

def build(module, target, _):
    if os.path.exists("second batch"):
        open("building", "w").close()
        time.sleep(600)
    return tvm.tirx.build(module, target)

@rpcstack.tuning._tvm.derived_object
class MarkBatch(ms.measure_callback.PyMeasureCallback):
    def apply(self, *_):
        open("second batch", "w").close()

def export(built):
    if os.path.exists("second batch"):
        return os.path.abspath("candidate0.so")
    built.export_library(path := os.path.join(os.environ["TMPDIR"], "a.tar"))
    return path

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
function = tvm.te.create_prim_func(te_workload.softmax_mn(16, 16))  # evolved, not constructed
for phase in sys.argv[1:]:
    os.chdir(os.path.join(os.environ["TOP"], phase))
    options = {"building": {"f_build": build}, "measuring": {"f_export": export}}.get(phase, {})
    search = rpcstack.tuning.Search(genetic_num_iters=10**6 if phase == "searching" else 1)
    try:
        with rpcstack.tuning.as_default(env=f"CALLS={os.getcwd()}/measuring"):
            ms.tune_tir(
                function, {"kind": "llvm", "num-cores": 2}, ".", 8,
                num_trials_per_iter=4, strategy=search, builder=rpcstack.tuning.Builder(**options),
                measure_callbacks=[*ms.MeasureCallback.create("default"), MarkBatch()],
            )
    except KeyboardInterrupt:
        open("interrupted", "w").close()
"""


@pytest.mark.tuning_script
def test_sigint_in_each_phase_leaves_only_valid_database(tmp_path, work, handwritten):
    markers = {"building": "building", "measuring": "measuring", "searching": "second batch"}
    for phase in markers:
        (tmp_path / phase).mkdir()
    create_candidates(handwritten("candidate"), tmp_path / "measuring", [(0, "hang")])
    terminal, tuner_terminal = pty.openpty()
    termios.tcsetwinsize(tuner_terminal, (24, 120))
    tuner = subprocess.Popen(
        [sys.executable, "-c", SCRIPT, *markers],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TOP": str(tmp_path)},
        stdout=subprocess.DEVNULL,
        stderr=tuner_terminal,
        start_new_session=True,
    )
    descendants, output = [], b""
    try:
        for phase, marker in markers.items():
            wait_until((tmp_path / phase / marker).exists, 120)
            if phase == "searching":
                wait_until(lambda: "Evolve iter #1" in read_task_logs(tmp_path / "searching"))
            descendants += psutil.Process(tuner.pid).children(recursive=True)
            os.killpg(tuner.pid, signal.SIGINT)
            wait_until((tmp_path / phase / "interrupted").exists)
            assert len(list_seconds(ms.database.JSONDatabase(work_dir=str(tmp_path / phase)))) == 4
        assert tuner.wait(30) == 0
    finally:
        tuner.kill()
        while select.select([terminal], [], [], 0)[0]:
            output += os.read(terminal, 65536)
        print(output.decode())
    assert not any(map(is_alive, descendants)) and not list(work.iterdir())
    assert re.search(rb"4/8 \[\d\d:\d\d<\d\d:\d\d, .*trial.*, best [\d.]+ ms", output)


@pytest.mark.tuning_script
def test_notebook_interrupt_raises_keyboard_interrupt(tmp_path):
    manager, client = start_new_kernel(env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
    cell = f"""
import rpcstack.tuning, workloads
from tvm.s_tir import meta_schedule as ms
with rpcstack.tuning.as_default():
    target = {{"kind": "llvm", "num-cores": 2}}
    kernel = workloads.create_matmul(64, "main")
    ms.tune_tir(kernel, target, "{tmp_path}", 9999, num_trials_per_iter=4)
"""
    try:
        client.execute(cell)
        wait_until(lambda: "Trial #4" in read_task_logs(tmp_path), 120)
        manager.interrupt_kernel()
        # A kernel that starts slowly replies to several kernel_info requests.
        while (reply := client.get_shell_msg(timeout=30))["msg_type"] != "execute_reply":
            pass
        assert reply["content"]["ename"] == "KeyboardInterrupt"
        assert not psutil.Process(manager.provisioner.pid).children()
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_sigint_while_tvm_logs_does_not_abort(tmp_path):
    def raise_sigint(record):
        if "Trial #1" in record.msg:
            signal.raise_signal(signal.SIGINT)
        return True

    logger = logging.getLogger("tvm.s_tir.meta_schedule.logging.task_0_main")
    logger.addFilter(raise_sigint)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), as_default():
            ms.tune_tir(workloads.create_matmul(8, "main"), TARGET, str(tmp_path), 4)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        logger.removeFilter(raise_sigint)
