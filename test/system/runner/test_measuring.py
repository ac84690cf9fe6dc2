"""Runner's results and keywords, on devices that work."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import re
import signal
import threading

import numpy as np
import pytest
import rpcstack
import tvm
from candidates import get_results, read_calls, select_errors
from harness import TVM_LIBRARIES, wait_until
from rpcstack.tuning import Runner
from tvm.s_tir import meta_schedule as ms

CPUS = sorted(os.sched_getaffinity(0))


def test_fastest_candidate_gets_most_calls(
    start, runtime, create_runner, create_inputs, calls, call_logging
):
    stack = start("up", "--runtime", runtime, *call_logging)
    durations = [4, 60, 2, 60, 60, 60]
    times = get_results(
        create_runner(stack).run(create_inputs([(each, "busy") for each in durations]))
    )
    assert times.index(min(times)) == 2 and times[0] < min(times[1], *times[3:])
    call_counts, _ = read_calls(calls)
    assert call_counts[2] > 2 * max(call_counts[index] for index in [1, 3, 4, 5])


@pytest.mark.parametrize(
    ("behavior", "expected"),
    [
        ("crash", "crashed.*SIGSEGV"),
        ("hang", "did not return within.* 2 s"),
        ("error", r"ValueError: injected \\xff"),
        ("half", "wrong result"),
        ("all-but-one", "wrong result"),
        ("shifted", "wrong result"),
    ],
)
def test_faulty_candidate_fails_alone(stack, create_runner, create_inputs, behavior, expected):
    results = get_results(
        create_runner(stack, timeout=2).run(create_inputs([3, (0, behavior), 2, 5]))
    )
    assert re.search(expected, results.pop(1))
    assert not select_errors(results)


@pytest.mark.both_fork_modes
def test_vote_rejects_faster_minority(stack, create_runner, create_inputs):
    results = get_results(create_runner(stack).run(create_inputs([(0, "half")] * 3 + [2] * 4)))
    assert [isinstance(result, str) for result in results] == [True] * 3 + [False] * 4


def test_tied_vote_rejects_both_unless_checking_is_off(stack, create_runner, create_inputs):
    inputs = create_inputs([(0, "half"), 1])
    assert all("no group" in result for result in get_results(create_runner(stack).run(inputs)))
    assert not select_errors(get_results(create_runner(stack, check_outputs=False).run(inputs)))


def test_inputs_of_different_sizes_are_not_compared(stack, create_runner, create_inputs):
    inputs = create_inputs([1, 1]) + create_inputs([1], size=77)
    assert not select_errors(get_results(create_runner(stack).run(inputs)))


def test_unusable_artifacts_fail_alone(stack, create_runner, create_inputs, tmp_path):
    inputs = create_inputs([1, 1, 1, 1])
    (tmp_path / "candidate0.so").write_text("text")
    (tmp_path / "candidate1.so").unlink()
    (tmp_path / "candidate2.so").write_text("")
    corrupt, missing, empty, valid = get_results((runner := create_runner(stack)).run(inputs))
    assert "cannot load" in corrupt and "No such file" in missing and "is empty" in empty
    assert valid >= 1
    assert not runner.run([])


def test_disturbed_call_is_repeated(stack, create_runner, create_inputs):
    _, disturbed = get_results(
        create_runner(stack).run(create_inputs([(1, "busy"), (10, "disturbed")]))
    )
    assert disturbed < 300


def test_batch_larger_than_module_cache_succeeds(stack, create_runner, create_inputs):
    assert not select_errors(
        get_results(create_runner(stack).run(create_inputs([(0.2, "busy")] * 40)))
    )


def test_shared_process_device_confirms_winner(start, create_runner, create_inputs, handwritten):
    stack = start("up", "--runtime", TVM_LIBRARIES, "--load-library", handwritten("ext_dev"))
    inputs = create_inputs([20, (0, "half"), 1], device="ext_dev")
    slow, wrong, fast = get_results(create_runner(stack).run(inputs))
    assert 1 <= fast < slow and "wrong result" in wrong


def test_run_blocks_if_device_shares_cpus(start, create_runner, create_inputs, calls, call_logging):
    runner = create_runner(start("up", *call_logging))
    for count in [2, 3]:
        runner.run(create_inputs([20] * count))
        assert len(read_calls(calls)[0]) == count


@pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
def test_run_returns_early_if_device_is_elsewhere(start, create_runner, create_inputs, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    stack = start("up", "--cpus", CPUS[-1], "--env", f"CALLS={fifo}")
    os.sched_setaffinity(0, CPUS[:1])
    try:
        futures = create_runner(stack).run(create_inputs([1, 2]))
        assert not futures[0].done()
        with open(fifo, "r+b", buffering=0):
            assert not select_errors(get_results(futures))
    finally:
        os.sched_setaffinity(0, CPUS)


def test_environment_names_tracker(stack, create_inputs, monkeypatch):
    for name, value in stack.variables.items():
        monkeypatch.setenv(name, value)
    with contextlib.closing(Runner()) as runner:
        assert get_results(runner.run(create_inputs([1])))[0] >= 1
    wait_until(lambda: stack.get_status()["sessions"] == {"completed": 1})


def test_other_keywords_configure_private_stack(create_inputs, calls, call_logging):
    with contextlib.closing(Runner(slots=3, env=call_logging[1])) as runner:
        runner.run(create_inputs([30] * 9))
    assert read_calls(calls)[1] == {"0", "1", "2"}
    with pytest.raises(RuntimeError, match="closed"):
        runner.run([])


def test_max_workers_limits_devices(start, create_runner, create_inputs, calls, call_logging):
    stack = start("up", "--slots=4", *call_logging)
    create_runner(stack, max_workers=2).run(create_inputs([20] * 8))
    assert len(read_calls(calls)[1]) == 2


def test_evaluator_config_sets_minimum_calls(
    start, create_runner, create_inputs, calls, call_logging
):
    config = ms.runner.EvaluatorConfig(number=25, repeat=2, min_repeat_ms=0)
    runner = create_runner(start("up", *call_logging), evaluator_config=config)
    assert get_results(runner.run(create_inputs([1])))[0] >= 1
    assert read_calls(calls)[0][0] >= 3 * 25 * 2


def test_timeout_sec_overrides_rpc_config(stack, create_runner, create_inputs):
    runner = create_runner(stack, timeout=100, timeout_sec=0.5)
    assert " 0.5 s" in get_results(runner.run(create_inputs([(0, "hang")])))[0]


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("has_session_parameter", [False, True])
def test_f_alloc_argument_supplies_inputs(
    stack, create_runner, create_inputs, has_session_parameter, is_named
):
    """With constant inputs, a kernel that shifts them is right."""

    def allocate(device, args_info, alloc_repeat):
        arrays = [np.full([int(n) for n in shape], 3, str(dtype)) for _, dtype, shape in args_info]
        return [[tvm.runtime.tensor(each, device) for each in arrays] for _ in range(alloc_repeat)]

    def allocate_in_session(_session, device, args_info, alloc_repeat):
        return allocate(device, args_info, alloc_repeat)

    function = allocate_in_session if has_session_parameter else allocate
    if is_named:
        tvm.register_global_func("test.allocate", function, override=True)
        function = "test.allocate"
    runner = create_runner(stack, f_alloc_argument=function, alloc_repeat=2)
    results = get_results(
        runner.run(create_inputs([1, (1, "shifted"), 1, (1, "half")], size=100_000))
    )
    assert [isinstance(result, str) for result in results] == [False, False, False, True]


def test_exception_in_f_alloc_argument_is_each_result(stack, create_runner, create_inputs):
    runner = create_runner(stack, f_alloc_argument=lambda *_: {}["planted"])
    first, second = get_results(runner.run(create_inputs([1, 1])))
    assert first == second and "Traceback" in first and "KeyError: 'planted'" in first


def test_device_type_llvm_runs_on_cpu(stack, create_runner, create_inputs):
    assert get_results(create_runner(stack).run(create_inputs([1], device="llvm")))[0] >= 1


@pytest.mark.tuning_script  # TVM's runner starts an interpreter
def test_converted_runner_keeps_error_prefix(create_inputs):
    with rpcstack.tuning.as_default():
        (error,) = get_results(ms.runner.LocalRunner().run(create_inputs([(0, "error")])))
    assert error.startswith("LocalRunner: An exception occurred\n") and "injected" in error


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"max_workers": 0}, "max_workers must be an integer from 1"),
        ({"timeout_sec": -1}, "timeout_sec must be a number from 0"),
        ({"cooldown_sec": float("nan")}, "cooldown_sec must be a number"),
        ({"f_run_evaluator": print}, "cannot call f_run_evaluator"),
    ],
)
def test_invalid_keyword_raises(keywords, expected):
    with pytest.raises(rpcstack.Error, match=expected):
        Runner(**keywords)


def test_threads_share_runner(stack, create_runner, create_inputs):
    runner, inputs = create_runner(stack), create_inputs([1, 30])
    with concurrent.futures.ThreadPoolExecutor(4) as executor:
        batches = list(executor.map(lambda _: get_results(runner.run(inputs)), range(4)))
    assert all(fast < slow for fast, slow in batches)


def test_forked_process_uses_parents_runner(create_inputs):
    inputs = create_inputs([1, 2])
    with contextlib.closing(Runner()) as runner:

        def measure_and_close():
            assert not select_errors(get_results(runner.run(inputs)))
            runner.close()

        runner.run(inputs)
        child = multiprocessing.get_context("fork").Process(target=measure_and_close)
        child.start()
        child.join()
        assert child.exitcode == 0
        assert not select_errors(get_results(runner.run(inputs)))


def test_interrupt_releases_device(start, create_runner, create_inputs, calls, call_logging):
    stack = start("up", *call_logging)
    runner = create_runner(stack, timeout=1000)

    def interrupt():
        wait_until(calls.exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    (thread := threading.Thread(target=interrupt)).start()
    with pytest.raises(KeyboardInterrupt):
        runner.run(create_inputs([(0, "hang")]))
    thread.join()
    stack.wait_free()
    assert not select_errors(get_results(runner.run(create_inputs([1]))))
