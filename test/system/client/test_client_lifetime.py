"""How a session and its objects end: crashes, signals, close(), threads and fork()."""

import copy
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rpcstack
from harness import is_alive, read_pid, wait_until


@pytest.fixture
def executor():
    with ThreadPoolExecutor(4) as pool:
        yield pool


@pytest.fixture
def spin(session, faults, tmp_path, executor):
    """Calls a kernel that never returns. Once it runs, another thread calls `action`."""

    def run_action(action):
        worker = read_pid(tmp_path / "pid")
        action()
        return worker

    def spin(action):
        future = executor.submit(run_action, action)
        try:
            session.load_module(faults)["spin"](str(tmp_path / "pid"))
        finally:
            wait_until(lambda: not is_alive(future.result()))

    return spin


@pytest.fixture
def set_signal_handler():
    previous = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, lambda *_: handler())
    signal.signal(signal.SIGUSR1, previous)


def signal_main_thread(number=signal.SIGUSR1):
    signal.pthread_kill(threading.main_thread().ident, number)


def test_crash_raises_error_with_backtrace(session, handwritten):
    tensor = session.create_tensor(np.ones(2))
    expected = r"(?s)SIGSEGV.*#0 store_row.*#1 __tvm_ffi_blur_rows\S* in \S*crashes.so"
    with pytest.raises(rpcstack.Error, match=expected):
        session.load_module(handwritten("crashes"))["blur_rows"](24)
    with pytest.raises(rpcstack.Error, match="SIGSEGV|closed the connection"):
        tensor.numpy()


def test_crash_on_upstream_server_raises_error(open_session, faults):
    module = open_session("upstream").load_module(faults)
    with pytest.raises(rpcstack.Error, match="closed the connection"):
        module["exit"](1)
    with pytest.raises(rpcstack.Error, match="an earlier error has ended the session"):
        module["pid"]


def test_session_timeout_ends_call(stack, connect, faults):
    with pytest.raises(rpcstack.Error, match="RPCSessionTimeoutError"):
        connect(stack, session_timeout=1).load_module(faults)["sleep_ms"](60_000)


@pytest.mark.parametrize("send_signal", [signal_main_thread, signal.raise_signal])
def test_ctrl_c_in_any_thread_interrupts_call_and_frees_device(stack, session, spin, send_signal):
    with pytest.raises(KeyboardInterrupt):
        spin(lambda: send_signal(signal.SIGINT))
    stack.wait_free()
    with pytest.raises(rpcstack.Error, match="a call was interrupted"):
        session.get_function("testing.echo")


def test_ctrl_c_interrupts_wait_for_device(stack, session, connect, executor):
    executor.submit(
        lambda: (
            wait_until(lambda: stack.get_queue()["pending"]) and signal_main_thread(signal.SIGINT)
        )
    )
    with pytest.raises(KeyboardInterrupt):
        connect(stack)
    wait_until(lambda: stack.get_queue()["pending"] == 0)
    session.close()
    stack.wait_free()


def test_signal_handler_runs_during_call_and_cannot_reenter(session, spin, set_signal_handler):
    errors = []

    def use_and_close_session():
        with pytest.raises(rpcstack.Error) as caught:
            session.get_function("testing.echo")
        errors.append(str(caught.value))
        session.close()

    set_signal_handler(use_and_close_session)
    with pytest.raises(rpcstack.Error, match="the session is closed"):
        spin(signal_main_thread)
    assert errors == ["a signal handler cannot use a busy session"]


def test_signal_handler_that_returns_lets_call_finish(
    session, faults, tmp_path, executor, set_signal_handler
):
    set_signal_handler((tmp_path / "handled").touch)
    executor.submit(lambda: read_pid(tmp_path / "pid") and signal_main_thread())
    script = f"cd {tmp_path}; echo $$ >pid; until [ -e handled ]; do sleep 0.01; done"
    assert session.load_module(faults)["shell"](script) == 0


def test_close_in_other_thread_interrupts_call(session, spin):
    with pytest.raises(rpcstack.Error, match="the session is closed"):
        spin(session.close)


def test_objects_of_closed_session_raise_error(stack, session, faults):
    module = session.load_module(faults)
    function, tensor = module["pid"], session.create_tensor(np.ones(2))
    session.create_tensor(np.ones(2))
    session.close()
    session.close()
    for operation in [
        tensor.numpy,
        lambda: tensor.copy_from(np.ones(2)),
        function,
        function.benchmark,
        lambda: module["pid"],
        lambda: session.create_tensor(np.ones(2)),
    ]:
        with pytest.raises(rpcstack.Error, match="the session is closed"):
            operation()
    stack.wait_for_log("completed")


def test_object_of_other_session_is_refused(start, connect):
    stack = start("up", "--slots=2")
    first, second = connect(stack), connect(stack)
    tensor, echo = first.create_tensor(np.ones(2)), second.get_function("testing.echo")
    for _ in ["open", "closed"]:
        with pytest.raises(rpcstack.Error, match="argument 1 belongs to another session"):
            echo(0, tensor)
        first.close()
    for value in [tensor, second]:
        with pytest.raises(TypeError, match="cannot be copied"):
            copy.copy(value)


def test_session_lasts_until_its_last_object_is_collected(stack, faults):
    session = rpcstack.connect(stack.host, stack.port, "key")
    function = session.load_module(faults)["count_calls"]
    del session
    assert function.benchmark(sample_count=1, min_sample_seconds=0) and function() == 3
    del function
    stack.wait_free()


@pytest.mark.parametrize("is_on_board", [False, True])
def test_many_deferred_frees_keep_replies_in_order(start, connect, via, is_on_board):
    session = connect(start("up", *(via if is_on_board else [])))
    echo = session.get_function("testing.echo")
    for count in [1, 2, 500]:
        tensors = [session.allocate_tensor(1, "int8") for _ in range(count)]
        del tensors
        assert echo(count) == count


@pytest.mark.skipif("RPCSTACK_SANITIZED" in os.environ, reason="sanitizers multiply memory")
def test_collected_tensors_return_their_memory(stack, session):
    array = np.ones(64 << 20, "uint8")
    tensor = session.create_tensor(array)
    worker, echo = stack.get_worker(), session.get_function("testing.echo")
    view, size = echo(tensor), worker.memory_info().rss
    del tensor
    assert echo(0) == 0 and worker.memory_info().rss > size - array.nbytes / 2
    del view
    assert echo(0) == 0 and worker.memory_info().rss < size - array.nbytes / 2


def test_threads_sharing_session_get_their_own_results(session, executor):
    echo = session.get_function("testing.echo")

    def run_operations(number):
        for index in range(200):
            text, array = f"{number}:{index}" * 9, np.full(index, number)
            assert echo(text) == text
            assert np.array_equal(session.create_tensor(array).numpy(), array)

    list(executor.map(run_operations, range(4)))


def test_forked_child_cannot_use_or_end_parent_session(faults, tmp_path, executor):
    with rpcstack.connect(runtime="builtin") as session:
        tensor, shell = session.create_tensor(np.ones(2)), session.load_module(faults)["shell"]
        os.mkfifo(tmp_path / "fifo")
        call = executor.submit(shell, f"cat {tmp_path}/fifo")
        with (tmp_path / "fifo").open("w"):  # the other thread now holds the session's lock
            if (pid := os.fork()) == 0:
                try:
                    tensor.numpy()
                except rpcstack.Error as error:
                    session.close()
                    os._exit(0 if "belongs to the parent process" in str(error) else 2)
                finally:
                    os._exit(1)
            assert os.waitpid(pid, 0)[1] == 0
        assert call.result() == 0 and tensor.numpy().tolist() == [1, 1]
