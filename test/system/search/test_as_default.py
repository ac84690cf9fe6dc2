"""What as_default() replaces, and what it leaves as it found it."""

import contextlib
import gc
import json
import logging
import multiprocessing
import os
import pathlib
import platform
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tvm
import tvm.rpc.tracker
import workloads
from candidates import create_candidates
from harness import wait_until
from rpcstack.tuning import Builder, Runner, Search, as_default, detect_target
from rpcstack.tuning._target import create_target, describe_processor
from tuning_workloads import TARGET
from tvm.s_tir import meta_schedule as ms


def count_valid_trials(directory, trial_count=1, **keywords):
    function = workloads.create_matmul(8, "main")
    database = ms.tune_tir(function, TARGET, str(directory), trial_count, **keywords)
    return sum(float(each.run_secs[0]) < 1 for each in database.get_all_tuning_records())


def list_warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.name == "rpcstack.tuning"]


def is_default_replaced():
    return isinstance(ms.SearchStrategy.create("evolutionary"), Search)


def test_upstream_runners_measure_on_device_of_block(stack, tmp_path, handwritten):
    config = ms.runner.RPCConfig(stack.host, stack.port, "key")
    with as_default(config):
        assert isinstance(ms.Runner.create("rpc", max_workers=2), Runner)
        assert isinstance(ms.Builder.create("local", max_workers=1), Builder)
        assert ms.Builder.create("local", max_workers=1).max_workers == 1
        runner = ms.runner.LocalRunner(timeout_sec=20)
        assert count_valid_trials(tmp_path, runner=runner) == 1
        wait_until(lambda: stack.get_status()["sessions"] == {"completed": 1})
        inputs = create_candidates(handwritten("candidate"), tmp_path, [1])
        assert runner.run(inputs)[0].result().run_secs  # as post_optimization=True calls it
    wait_until(lambda: stack.get_status()["sessions"] == {"completed": 2})


def test_detected_target_describes_device_and_runs_on_it(tmp_path):
    with as_default(cpus=str(min(os.sched_getaffinity(0)))):
        target = detect_target()
        database = ms.tune_tir(workloads.create_matmul(32, "main"), target, str(tmp_path), 1)
    assert float(database.get_all_tuning_records()[0].run_secs[0]) < 1
    assert target.attrs["num-cores"] == 1 and target.attrs["mtriple"].startswith(platform.machine())
    flags = pathlib.Path("/proc/cpuinfo").read_text().split()
    for feature in ["avx2", "fma", "avx512f", "avx512bw"]:
        assert (f"+{feature}" in target.attrs["mattr"]) == (feature in flags)
    cache_bytes = int(subprocess.check_output(["getconf", "LEVEL1_DCACHE_SIZE"]))
    assert describe_processor(target).l1_bytes == cache_bytes or not cache_bytes


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "expected_vector_bytes"),
    [
        ("aarch64-linux-gnu", "generic", ["neon", "fullfp16", "dotprod", "i8mm"], 16),
        ("armv7a-linux-gnueabihf", "generic", ["neon", "vfp4", "vfp3d16"], 16),
        ("armv6-linux-gnueabihf", "generic", ["vfp3d16"], 1),
        ("riscv64-linux-gnu", "generic-rv64", [*"mafdc"], 1),
    ],
)
def test_description_of_board_gives_usable_target(
    triple, cpu, features, expected_vector_bytes, capfd
):
    description = {"kind": "llvm", "mtriple": triple, "mcpu": cpu, "model": "l2=65536"}
    description["mattr"] = [f"+{feature}" for feature in features]
    description |= {"arm": {"mfloat-abi": "hard"}, "ris": {"mabi": "lp64d"}}.get(triple[:3], {})
    target = create_target(json.dumps(description))
    processor = describe_processor(target)
    assert (processor.vector_bytes, processor.l2_bytes) == (expected_vector_bytes, 65536)
    assert "main" in tvm.tirx.build(workloads.create_matmul(8, "main"), target).inspect_source(
        "asm"
    )
    assert not capfd.readouterr().err


def test_upstream_builder_is_converted_with_its_callbacks(tmp_path):
    def build(module, target, _):
        (tmp_path / "parent").write_text(pathlib.Path(f"/proc/{os.getppid()}/cmdline").read_text())
        return tvm.tirx.build(module, target)

    with as_default():
        assert count_valid_trials(tmp_path, builder=ms.builder.LocalBuilder(f_build=build)) == 1
    assert "rpcstack.tuning._build_server" in (tmp_path / "parent").read_text()


def test_runner_with_unsupported_callback_is_kept_and_reported(tmp_path, caplog):
    runner = ms.runner.LocalRunner(f_run_evaluator=lambda *_: [0.25])
    with as_default():
        database = ms.tune_tir(
            workloads.create_matmul(8, "main"), TARGET, str(tmp_path), 1, runner=runner
        )
    assert [float(each.run_secs[0]) for each in database.get_all_tuning_records()] == [0.25]
    (warning,) = list_warnings(caplog)
    assert "keeps TVM's LocalRunner" in warning and "f_run_evaluator" in warning


@pytest.mark.tuning_script  # TVM's tracker, server and runner start an interpreter each
def test_rpc_runner_with_upstream_server_is_kept_and_reported(tmp_path, caplog):
    with contextlib.ExitStack() as cleanup:
        tracker = tvm.rpc.tracker.Tracker("127.0.0.1", 29190, 29990, silent=True)
        cleanup.callback(tracker.terminate)
        address = "127.0.0.1", tracker.port
        server = tvm.rpc.Server(
            "127.0.0.1", 30000, 30990, tracker_addr=address, key="k", silent=True
        )
        cleanup.callback(server.terminate)
        runner = ms.runner.RPCRunner(ms.runner.RPCConfig(*address, "k", session_timeout_sec=60))
        with as_default():
            assert count_valid_trials(tmp_path, runner=runner) == 1
    (warning,) = list_warnings(caplog)
    assert "keeps TVM's RPCRunner" in warning


def test_overlapping_blocks_in_threads_end_independently():
    second_entered, first_exited = threading.Event(), threading.Event()

    def hold_block():
        with as_default():
            second_entered.set()
            assert first_exited.wait(60)
            return is_default_replaced()

    with ThreadPoolExecutor(1) as executor:
        with pytest.raises(ZeroDivisionError), as_default():
            assert executor.submit(is_default_replaced).result()
            second = executor.submit(hold_block)
            assert second_entered.wait(60)
            raise ZeroDivisionError
        first_exited.set()
        assert second.result()
    assert not is_default_replaced()


def test_block_serves_concurrent_threads_and_fork_after_gc_freeze(tmp_path):
    def tune_in_child():
        sys.exit(count_valid_trials(tmp_path / "child") != 1)

    gc.freeze()
    try:
        with as_default():
            with ThreadPoolExecutor(2) as executor:
                counts = executor.map(count_valid_trials, [tmp_path / "a", tmp_path / "b"], [1, 2])
                assert list(counts) == [1, 2]
            child = multiprocessing.get_context("fork").Process(target=tune_in_child)
            child.start()
            child.join(120)
            child.kill()
            assert child.exitcode == 0
            assert count_valid_trials(tmp_path / "parent") == 1
    finally:
        gc.unfreeze()


def test_log_and_signal_handlers_survive_run(tmp_path):
    logger = logging.getLogger(ms.__name__)
    handler = logging.FileHandler(tmp_path / "user.log", "w")  # this mode is not reopened
    logger.addHandler(handler)
    try:
        with as_default():
            assert count_valid_trials(tmp_path, strategy="replay-trace", cost_model="none") == 1
        logger.error("after tuning")
    finally:
        logger.removeHandler(handler)
        handler.close()
    text = (tmp_path / "user.log").read_text()
    assert "Initializing Task #0" in text and text.endswith("after tuning\n")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


INTRINSICS_SCRIPT = """
import sys, rpcstack.tuning, workloads
from tvm.s_tir import TensorIntrin, meta_schedule as ms

def list_loaded(**target):
    target |= {"kind": "llvm", "num-cores": 1}
    function = workloads.create_matmul(8, "main")
    context = ms.TuneContext(function, target=target, space_generator="post-order-apply")
    context.generate_design_space()
    names = ["x86", "arm_cpu", "cuda"]
    return [name for name in names if f"tvm.s_tir.tensor_intrin.{name}" in sys.modules]

assert list_loaded(mtriple="x86_64-linux", mcpu="haswell") == []
assert list_loaded(mtriple="x86_64-linux", mcpu="cascadelake") == ["x86"]
assert list_loaded(mtriple="aarch64-linux-gnu") == ["x86", "arm_cpu"]
import tvm.s_tir.tensor_intrin.x86 as x86
assert TensorIntrin.get(x86.VNNI_DOT_16x4_INTRIN) and TensorIntrin.get("wmma_fill_16x16x16_f32")
"""


@pytest.mark.tuning_script
def test_only_usable_intrinsics_are_loaded_and_others_stay_importable():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", INTRINSICS_SCRIPT], env=environment, check=True)
