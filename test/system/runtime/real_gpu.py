"""Tests that need a real CUDA GPU. `make test-gpu` runs it."""

import contextlib
import re

import gpu_workloads
import numpy as np
import pytest
import tuning_workloads
import tvm
import workloads
from candidates import get_results
from differential import Program
from gpu_workloads import FALLBACK, export_adder, export_model, run_inference
from harness import TVM_LIBRARIES, get_upstream_options
from rpcstack.tuning import Runner, as_default
from tvm import rpc
from tvm.error import RPCError
from tvm.s_tir import meta_schedule as ms

ILLEGAL = "*(volatile int *)8 = 1"
SPINNING = "for (long long end = clock64() + {}LL; clock64() < end;)"


@pytest.fixture
def stack(start):
    return start("up", "--runtime", TVM_LIBRARIES)


@pytest.fixture(scope="module")
def upstream():
    server = rpc.Server(**get_upstream_options())
    yield lambda: rpc.connect("127.0.0.1", server.port)
    server.terminate()


@pytest.fixture(params=["compiled", "source"])
def export_form(request, monkeypatch):
    if request.param == "source":
        monkeypatch.setenv(FALLBACK, "1")


def check_adder(remote, path):
    function = workloads.load(remote, path)["main"]
    workloads.check_binary(remote, function, np.add, device=remote.cuda())


def measure_candidates(stack, paths, timeout=10):
    arguments = [ms.arg_info.TensorInfo("float32", [1024])] * 3
    config = ms.runner.RPCConfig(stack.host, stack.port, "key", session_timeout_sec=timeout)
    with contextlib.closing(Runner(config)) as runner:
        return get_results(
            runner.run([ms.runner.RunnerInput(str(p), "cuda", arguments) for p in paths])
        )


@pytest.mark.parametrize("suffix", [".so", ".tar"])
def test_kernel_matches_numpy(stack, export_form, tmp_path, suffix):
    check_adder(stack.open_session(), export_adder(tmp_path / f"add{suffix}"))


def test_kernel_on_board_matches_numpy(start, via, export_form, tmp_path):
    stack = start("up", "--runtime", TVM_LIBRARIES, *via)
    check_adder(stack.open_session(), export_adder(tmp_path / "add.tar"))


def test_model_output_matches_upstream_server(stack, upstream, export_form, tmp_path):
    path = export_model(network := tuning_workloads.create_network(), tmp_path / "model.tar")
    actual, _ = run_inference(stack.open_session(), path)
    np.testing.assert_allclose(actual, gpu_workloads.run_local_inference(network), rtol=1e-3)
    np.testing.assert_array_equal(actual, run_inference(upstream(), path)[0])


@pytest.mark.parametrize("seed", range(4))
def test_random_program_matches_upstream_server(stack, upstream, built, seed):
    function = gpu_workloads.bind_threads(workloads.create_add("int32", tvm.te.var("n")))
    library = workloads.export(function, built / "add.so", gpu_workloads.create_target())
    expected = Program(seed, upstream(), library, "cuda").run(60)
    assert sum(outcome == "error" for _, outcome in expected) < 30
    assert Program(seed, stack.open_session(), library, "cuda").run(60) == expected


def test_session_after_gpu_fault_works(stack, tmp_path):
    with pytest.raises(RPCError, match="illegal memory access"):
        check_adder(stack.open_session(), export_adder(tmp_path / "bad.tar", ILLEGAL))
    check_adder(stack.open_session(), export_adder(tmp_path / "good.tar"))


def test_each_slot_sees_its_own_gpu(start):
    flags = ["--runtime", TVM_LIBRARIES, "--env", "CUDA_VISIBLE_DEVICES={slot}"]
    count = next(number for number in range(64) if not tvm.cuda(number).exist)
    stack = start("up", "--slots", count + 1, *flags)
    sessions = [stack.open_session() for _ in range(count + 1)]
    assert sum(each.cuda().exist for each in sessions) == count
    del sessions
    assert stack.run_control("doctor").returncode == 0


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        (ILLEGAL, "crashed: .*illegal memory access"),
        (SPINNING.format(12 * 10**9), "did not return within the timeout of 3 s"),
        ("if (blockIdx.x % 2) return", "wrong result"),
    ],
    ids=["fault", "hang", "half"],
)
def test_bad_candidate_fails_alone(stack, tmp_path, statement, cause):
    paths = [export_adder(tmp_path / f"{n}.tar", s) for n, s in enumerate(["", statement, "", ""])]
    results = measure_candidates(stack, paths, timeout=3)
    assert re.search(cause, results.pop(1), re.DOTALL)
    assert all(isinstance(result, float) for result in results), results


def test_runner_times_include_gpu_work(stack, tmp_path):
    cycles = [4 * 10**6, 10**6, 16 * 10**6]
    times = measure_candidates(
        stack, [export_adder(tmp_path / f"{n}.tar", SPINNING.format(n)) for n in cycles]
    )
    assert times[1] < times[0] < times[2]


def test_tuned_model_matches_reference(stack, export_form, tmp_path):
    network, config = (
        tuning_workloads.create_network(),
        ms.runner.RPCConfig(stack.host, stack.port, "key"),
    )
    with as_default(config), (target := gpu_workloads.create_target()):
        database = ms.relax_integration.tune_relax(network, {}, target, str(tmp_path), 40)
        with database:
            tuned = tvm.relax.transform.MetaScheduleApplyDatabase()(network)
    assert "wrong result" not in "".join(log.read_text() for log in tmp_path.glob("logs/*"))
    assert sum(float(record.run_secs[0]) < 1 for record in database.get_all_tuning_records()) > 30
    output, _ = run_inference(stack.open_session(), export_model(tuned, tmp_path / "model.tar"))
    np.testing.assert_allclose(output, gpu_workloads.run_local_inference(network), rtol=1e-3)
