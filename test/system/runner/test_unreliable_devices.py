"""Runner on devices that differ in speed, fail, disappear, or are shared with other tuners."""

import concurrent.futures
import multiprocessing
import os
import shutil
import signal
import types

import pytest
import wire
from candidates import get_results, read_calls, select_errors
from harness import (
    find_free_port,
    get_upstream_options,
    make_tmpfs_prefix,
    suspend_process,
    wait_until,
)
from tvm import rpc
from tvm.rpc.tracker import Tracker


@pytest.fixture
def measure_in_background():
    executor = concurrent.futures.ThreadPoolExecutor(2)
    yield lambda runner, inputs: executor.submit(lambda: get_results(runner.run(inputs)))
    executor.shutdown(wait=False)


@pytest.mark.parametrize("winner", range(3))
def test_times_from_slow_boards_are_scaled(
    start, start_board, create_runner, create_inputs, calls, winner
):
    tracker = start("tracker")
    for index, slowdown in enumerate([8, 1, 8]):
        start_board(tracker, "--env", f"SLOWDOWN={slowdown} CALLS={calls} DEVICE={index}")
    tracker.wait_free(3)
    durations = [10 if index == winner else 20 for index in range(9)]
    times = get_results(create_runner(tracker).run(create_inputs(durations)))
    assert times.index(min(times)) == winner and max(times) < 80
    assert len(read_calls(calls)[1]) == 3


def test_slow_board_alone_is_scaled_by_earlier_batch(
    start, start_board, create_runner, create_inputs
):
    tracker = start("tracker")
    fast = start_board(tracker)
    start_board(tracker, "--env", "SLOWDOWN=20")
    tracker.wait_free(2)
    (runner := create_runner(tracker)).run(create_inputs([5, 5, 5]))
    fast.stop()
    assert get_results(runner.run(create_inputs([4])))[0] < 40


def test_lost_device_fails_no_candidate(start, start_board, create_runner, create_inputs):
    tracker = start("tracker")
    fragile = start_board(tracker, "--env", "BOARD_FAULT=fragile")
    start_board(tracker)
    tracker.wait_free(2)
    inputs = create_inputs([(10, "unplug")] * 2 + [10] * 6)
    assert not select_errors(get_results(create_runner(tracker).run(inputs)))
    fragile.wait_for_log("SIGKILL")


def test_candidate_that_stops_every_board_fails_alone(start, create_runner, create_inputs):
    stack = start("up", "--env", "BOARD_FAULT=fragile")
    results = get_results(create_runner(stack).run(create_inputs([1, (1, "unplug"), 1])))
    assert "the session ended 3 times" in results.pop(1) and not select_errors(results)


@pytest.mark.parametrize("fault", ["cannot-load", "crash", "miscompute"])
def test_faulty_board_fails_no_candidate(
    start, start_board, create_runner, create_inputs, work, caplog, fault
):
    tracker = start("tracker")
    prefix = make_tmpfs_prefix(work, "noexec") if fault == "cannot-load" else ()
    start_board(tracker, "--env", f"BOARD_FAULT={fault}", prefix=prefix)
    for _ in range(2):
        start_board(tracker)
    tracker.wait_free(3)
    faulty_address = tracker.get_status()["devices"][0]["address"]
    runner = create_runner(tracker)
    for _ in range(2):
        results = get_results(runner.run(create_inputs([20, 20, (0, "error"), *[20] * 6])))
        assert isinstance(results.pop(2), str)
        assert not select_errors(results)
    assert f"the device at {faulty_address} fails candidates that others can run" in caplog.text


def test_kick_of_all_devices_fails_no_candidate(
    start, create_runner, create_inputs, calls, call_logging, measure_in_background
):
    stack = start("up", "--slots=6", *call_logging)
    future = measure_in_background(create_runner(stack), create_inputs([200] + [300] * 5))
    wait_until(lambda: read_calls(calls)[0][0] >= 5)
    stack.run_control("kick", "key")
    assert not select_errors(future.result())


def test_results_survive_server_restart(
    start, create_runner, create_inputs, calls, call_logging, measure_in_background
):
    stack = start("up", *call_logging)
    server_pid = stack.get_child("server.0")["pid"]
    future = measure_in_background(create_runner(stack), create_inputs([2] + [30] * 19))
    wait_until(lambda: len(read_calls(calls)[0]) >= 15)
    os.kill(server_pid, signal.SIGKILL)
    earlier_counts, _ = read_calls(calls)
    assert not select_errors(future.result())
    final_counts, _ = read_calls(calls)
    assert sum(final_counts[index] > count for index, count in earlier_counts.items()) <= 4


def test_batch_survives_tracker_restart(start, create_runner, create_inputs, measure_in_background):
    stack = start("up")
    session = wire.Session.lease(stack)
    future = measure_in_background(create_runner(stack), create_inputs([1, 2]))
    wait_until(lambda: stack.get_queue()["pending"])
    os.kill(stack.get_child("tracker")["pid"], signal.SIGKILL)
    session.close()
    assert not select_errors(future.result())


def test_suspended_tuner_loses_devices_and_resumes(
    start, create_runner, create_inputs, calls, call_logging
):
    stack = start("up", "--slots=2", *call_logging)
    runner, inputs = create_runner(stack), create_inputs([50] * 12)

    def measure():
        assert not select_errors(get_results(runner.run(inputs)))

    (tuner := multiprocessing.get_context("fork").Process(target=measure)).start()
    wait_until(lambda: len(read_calls(calls)[1]) == 2)
    with suspend_process(tuner.pid):
        wait_until(lambda: stack.get_status()["sessions"].get("idle") == 2)
    tuner.join()
    assert tuner.exitcode == 0


def test_two_tuners_that_need_each_others_device_finish(
    start, create_runner, create_inputs, measure_in_background
):
    stack = start("up", "--slots=2")
    inputs = create_inputs([(0, "error")])
    futures = [measure_in_background(create_runner(stack, timeout=1000), inputs) for _ in range(2)]
    assert all("injected" in future.result(60)[0] for future in futures)


def test_wait_for_busy_device_is_explained(
    stack, create_runner, create_inputs, caplog, measure_in_background
):
    session = wire.Session.lease(stack)
    future = measure_in_background(create_runner(stack, timeout=1), create_inputs([1]))
    wait_until(
        lambda: "has granted no device with the key key (1 in service, 0 free" in caplog.text
    )
    session.close()
    assert not select_errors(future.result())


def test_wait_for_stopped_server_is_explained(
    stack, create_runner, create_inputs, caplog, measure_in_background
):
    with suspend_process(stack.get_child("server.0")["pid"]):
        future = measure_in_background(create_runner(stack), create_inputs([1]))
        wait_until(lambda: "has not answered for" in caplog.text)
    assert not select_errors(future.result())


def test_unusable_device_raises(start, create_runner, create_inputs, tmp_path):
    (directory := tmp_path / "sessions").mkdir()
    stack = start("up", "--work-dir", directory)
    shutil.rmtree(directory)
    directory.touch()
    with pytest.raises(RuntimeError, match=r"cannot use the device at .*Not a directory"):
        create_runner(stack, timeout=1).run(create_inputs([1]))


def test_unknown_key_raises(stack, create_runner, create_inputs):
    with pytest.raises(RuntimeError, match=r"no device with the key kye.*exist are: key"):
        create_runner(stack, "kye", timeout=1).run(create_inputs([1]))


def test_unreachable_tracker_raises(create_runner, create_inputs):
    absent = types.SimpleNamespace(host="127.0.0.1", port=find_free_port())
    with pytest.raises(RuntimeError, match=f"127.0.0.1:{absent.port}: Connection refused"):
        create_runner(absent, timeout=0.2).run(create_inputs([1]))


def test_tvm_server_raises(start, create_runner, create_inputs):
    tracker = start("tracker")
    address = (tracker.host, tracker.port)
    server = rpc.Server(key="key", tracker_addr=address, **get_upstream_options())
    try:
        with pytest.raises(RuntimeError, match="needs rpcstack's own server"):
            create_runner(tracker).run(create_inputs([1]))
    finally:
        server.terminate()


def test_tvm_tracker_grants_all_devices(start, create_runner, create_inputs, calls, call_logging):
    tracker = Tracker(**get_upstream_options())
    try:
        start(
            "server", "--slots=3", "--key=key", f"--tracker=127.0.0.1:{tracker.port}", *call_logging
        )
        assert not select_errors(get_results(create_runner(tracker).run(create_inputs([30] * 9))))
        assert len(read_calls(calls)[1]) == 3
        with pytest.raises(RuntimeError, match=r"no device with the key kye.*exist are: key"):
            create_runner(tracker, "kye", timeout=1).run(create_inputs([1]))
    finally:
        tracker.terminate()
