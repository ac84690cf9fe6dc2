"""The semantics and the argument validation of each call of the variable service."""

import os
import pathlib
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import ml_dtypes
import numpy as np
import pytest
from harness import PROGRAM, ROOT, run_rpcstack, suspend_process
from rpcstack import Error
from rpcstack.vars import Variable, Vars
from trainers import (
    InterceptedTrainer,
    fetch,
    finish_step,
    get_endpoints,
    open_trainers,
    train_to_step,
)

both_update_modes = pytest.mark.parametrize("update_mode", ["sync", "async"])


@pytest.fixture
def start_service(start):
    return lambda *flags: start("vars", "--shards=2", *flags)


def make_column(*values):
    return np.array(values, np.float32).reshape(-1, 1)


def test_repeated_send_adds_gradients_and_replaces_assignments(start_service):
    first, second = open_trainers(start_service(), 2)
    for name, *rule in [("sum", "sgd", 2), ("last", "assign")]:
        first.declare_table(name, 1, *rule)
        first.declare(f"dense {name}", np.float32(0), *rule)
        first.send(name, make_column(1, 2), [0, 1])
        first.send(name, make_column(4, 8, 16), [1, 2, 2])
        first.send(f"dense {name}", np.float32(1))
        first.send(f"dense {name}", np.float32(4))
        first.wait()
        second.send(name, make_column(32), [1])
    finish_step(first, second)
    assert fetch(first, "sum", [0, 1, 2]).ravel().tolist() == [-1, -38, -24]
    assert fetch(first, "last", [0, 1, 2]).ravel().tolist() == [1, 18, 12]
    assert (fetch(first, "dense sum"), fetch(first, "dense last")) == (-5, 4)


@both_update_modes
def test_initial_value_of_late_rank_0_wins(start_service, update_mode):
    late, early = open_trainers(start_service("--mode", update_mode), 2)
    early.declare("w", np.float32(1), "sgd", 1)
    early.get("w", timeout=0.05)
    with pytest.raises(Error, match="waiting for rank 0 to declare variable 'w'"):
        early.wait()
    value = early.get("w")
    late.declare("w", np.float32(7), "sgd", 1)
    early.wait()
    assert value == fetch(late, "w") == 7

    early.declare("own", np.float32(3))
    value = early.get("own")
    late.batch_barrier()
    early.wait()
    assert value == 3


def test_invalid_argument_is_rejected(start_service):
    service = start_service()
    (trainer,) = open_trainers(service)
    trainer.declare("assigned", np.float32(0))
    trainer.declare("w", np.float32(0), "sgd", 1)
    for call, expected_error in [
        (lambda: trainer.declare("x", np.float32(0), rate=0.1), "a rate needs a rule"),
        (lambda: trainer.declare_table("x", 1, rate=0.1), "a rate needs a rule"),
        (lambda: trainer.declare("x", np.float32(0), "sgd"), "sgd needs a rate"),
        (lambda: trainer.declare("x", np.float32(0), "sgd", -1), "must not be negative"),
        (
            lambda: trainer.declare("x", np.float32(0), "sgd", 1, beta1=0.9),
            "for adam, and not for sgd",
        ),
        (lambda: trainer.declare("x", np.float32(0), "sgd", 1, epsilon=0), "epsilon is for"),
        (
            lambda: trainer.declare("w", np.float32(0), "sgd", 2),
            "already declared with a different spec",
        ),
        (lambda: trainer.declare("w\0x", np.float32(0)), "NUL"),
        (lambda: trainer.declare("x", np.float32(0), "sgd\0", 1), "NUL"),
        (lambda: trainer.declare_table("x", 1, scale=-1), "scale must not be negative"),
        (lambda: trainer.declare_table("x", 1, seed=2**64), "seed is out of range"),
        (lambda: trainer.set_rate("assigned", 1), "has no rate"),
        (lambda: trainer.set_rate("w", float("nan")), "must be finite"),
        (lambda: trainer.set_rate("x", 1), "no such variable"),
        (lambda: trainer.batch_barrier(timeout=-1), "timeout -1 must be"),
        (lambda: trainer.export("w"), "dense variable"),
        (lambda: Vars(get_endpoints(service), 0, -1), "cannot have -1 ranks"),
        (lambda: Vars(get_endpoints(service), 2**32, 1), "out of range"),
        (lambda: Vars(trainer.endpoints[:1] * 2), "listed twice"),
    ]:
        with pytest.raises(Error, match=expected_error):
            call()
            trainer.wait()
    assert list(trainer.variables()) == ["assigned", "w"] and trainer.step == 0


def test_explicit_zero_parameter_is_not_defaulted(start_service):
    (trainer,) = open_trainers(start_service())
    trainer.declare("frozen", np.float32([1, 1]), "sgd", 0)
    trainer.declare("sign", np.float32([0, 0]), "adam", 1, beta1=0, beta2=0, epsilon=0)
    for gradient in [[2**-30, 0], [-8, 0], [-4, 0]]:
        trainer.send("frozen", np.float32(gradient))
        trainer.send("sign", np.float32(gradient))
        finish_step(trainer)
    assert fetch(trainer, "frozen").tolist() == [1, 1] and fetch(trainer, "sign").tolist() == [1, 0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [1, 2_000_000])
def test_result_before_wait_cannot_be_computed_with(start_service, size):
    (trainer,) = open_trainers(start_service("--mode=async"))
    trainer.declare("w", np.ones(size, np.float32), "sgd", 1)
    trainer.declare_table("t", 1)
    results = trainer.get("w"), trainer.prefetch("t", [1])
    for use in [np.sum, np.isnan, lambda r: r * 2, lambda r: np.array(r) == 0, np.float32]:
        for result in results:
            with pytest.raises((TypeError, ValueError)):
                use(result)
    trainer.wait()
    value = results[0]
    assert type(value) is np.ndarray and value.dtype == np.float32 and (value == 1).all()
    value *= 3
    trainer.send("w", value)
    assert fetch(trainer, "w", out=value) is value and (value == -2).all()


@pytest.mark.parametrize("shard_count", [1, 2])
@pytest.mark.parametrize("size", [1, 100_000, 9_000_000])
def test_input_changed_after_call_is_applied_as_at_call(start, shard_count, size):
    service = start("vars", "--shards", shard_count, "--checkpoint-dir=none")
    (trainer,) = open_trainers(service)
    values, ids = np.ones(size, np.float32), np.arange(min(size, 1000))
    trainer.declare_table("t", 1, "sgd", 1)
    with suspend_process(service.get_child("vars.0")["pid"]):
        trainer.declare("w", values, "sgd", 1, endpoint=trainer.endpoints[0])
        values[:] = 3
        trainer.send("w", values, endpoint=trainer.endpoints[0])
        trainer.send("t", values[: len(ids), None], ids)
        trainer.batch_barrier()
        rows = trainer.prefetch("t", ids)
        values[:], ids[:] = 100, -1
    assert (fetch(trainer, "w", endpoint=trainer.endpoints[0]) == -2).all() and (rows == -3).all()


def test_async_set_rate_with_skewed_clocks_applies_latest_call(start_service, tmp_path):
    source, library = tmp_path / "skew.c", tmp_path / "skew.so"
    source.write_text("""#include <sys/syscall.h>
        #include <time.h>
        #include <unistd.h>
        int clock_gettime(clockid_t clock, struct timespec *time)
        {
            long status = syscall(SYS_clock_gettime, clock, time);
            time->tv_sec += clock == CLOCK_REALTIME ? 3600 : 0;
            return status;
        }""")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    service = start_service("--mode=async")
    trainer = Vars(get_endpoints(service), 1, 2)
    trainer.declare_table("t", 1, "sgd", 1)
    trainer.wait()
    script = "from rpcstack.vars import Vars\nwith Vars(None, 0, 2) as v: v.set_rate('t', 100)"
    preload = f"{os.environ.get('LD_PRELOAD', '')} {library}"
    environment = os.environ | service.variables | {"LD_PRELOAD": preload}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    for rate in [8, 2]:
        trainer.set_rate("t", rate)
        trainer.send("t", make_column(1, 1), [0, 1])
    assert fetch(trainer, "t", [0, 1]).ravel().tolist() == [-10, -10]


def test_ctrl_c_interrupts_open():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:

        def interrupt_after_connect():
            connection, _ = listener.accept()
            os.kill(os.getpid(), signal.SIGINT)
            return connection

        with pytest.raises(KeyboardInterrupt):
            connection = pool.submit(interrupt_after_connect)
            Vars(f"127.0.0.1:{listener.getsockname()[1]}", 0, 1, 3600)
        connection.result().close()


@both_update_modes
@pytest.mark.parametrize("call", ["send", "load"])
def test_change_rejected_by_one_shard_modifies_none(start_service, update_mode, call):
    service = start_service("--mode", update_mode, "--memory-limit=4M")
    (trainer,) = open_trainers(service)
    trainer.declare_table("t", 16, "sgd", 1)
    ids = np.r_[0, 2, 2 * np.arange(40000) + 1]
    trainer.send("t", np.ones((1, 16), np.float32), [4])
    getattr(trainer, call)("t", np.ones((len(ids), 16), np.float32), ids)
    trainer.send("t", np.ones((1, 16), np.float32), [3])
    trainer.batch_barrier()
    with pytest.raises(Error, match="--memory-limit"):
        trainer.wait()
    stored_ids, rows = trainer.export("t")
    assert stored_ids.tolist() == [3, 4] and (rows == -1).all()
    assert service.get_child("vars.1")["bytes"] < 20000


def test_set_rate_applies_from_next_step_on_all_shards(start_service):
    first, second = trainers = open_trainers(start_service(), 2)
    first.declare_table("t", 1, "sgd", 2)
    for _ in range(2):
        first.send("t", make_column(1, 1), [0, 1])
        first.batch_barrier()
        first.set_rate("t", 8)  # while the step before is still open
        second.batch_barrier()
    second.set_rate("t", 100)
    first.send("t", make_column(1, 1), [0, 1])
    finish_step(*trainers)
    assert fetch(second, "t", [0, 1]).ravel().tolist() == [-9, -9]


def test_loaded_table_exports_unchanged(start_service):
    (trainer,) = open_trainers(start_service())
    values = np.random.default_rng(0).standard_normal((70_000, 3))
    trainer.declare_table("t", 3, "adam", 0.5, dtype="float64")
    trainer.declare_table("empty", 2, endpoint=trainer.endpoints[1])
    trainer.declare("w", np.zeros((2, 2), np.float32), "sgd", 1)
    trainer.load("t", values)
    trainer.load("t", values[:2], [-5, -5])
    trainer.load("w", np.eye(2, dtype=np.float32))
    ids, rows = trainer.export("t")
    assert np.array_equal(ids, np.r_[-5, 0:70_000])
    assert np.array_equal(rows, np.r_[values[1:2], values])
    assert [part.shape for part in trainer.export("empty")] == [(0,), (0, 2)]
    assert np.array_equal(fetch(trainer, "w"), np.eye(2))
    assert list(trainer.variables().values()) == [
        Variable("empty", True, np.dtype(np.float32), (2,), 0, "assign", 0, trainer.endpoints[1]),
        Variable("t", True, np.dtype("float64"), (3,), 70_001, "adam", 0.5, None),
        Variable("w", False, np.dtype(np.float32), (2, 2), 0, "sgd", 1, None),
    ]


@pytest.mark.skipif("RPCSTACK_SANITIZED" in os.environ, reason="sanitizers have their own malloc")
def test_c_interface_loads_lists_and_exports(tmp_path):
    source, build = ROOT / "test/fixtures/kernels/table_lifecycle.c", pathlib.Path(PROGRAM).parent
    flags = [f"-I{ROOT}/include", f"-L{build}", "-lrpcstack", f"-Wl,-rpath,{build}"]
    subprocess.run(["cc", "-o", tmp_path / "life", source, *flags], check=True)
    result = run_rpcstack("run", "--port=0", "--vars=2", tmp_path / "life")
    assert result.stdout == "1 t 2 adam 0.5 0 0.999 -2:20.5 7:9.5", result.stderr


@both_update_modes
def test_observer_reads_without_joining_job(start_service, update_mode):
    service = start_service("--mode", update_mode)
    before = Vars(get_endpoints(service), observer=True)
    (trainer,) = open_trainers(service)
    train_to_step(trainer, 2)
    with Vars(get_endpoints(service), observer=True) as during:
        assert during.step == 2 and fetch(during, "t", [0, 1]).ravel().tolist() == [2, 2]
        for call in [during.batch_barrier, lambda: during.set_rate("t", 0), during.checkpoint]:
            with pytest.raises(Error, match="an observer only reads"):
                call()
                during.wait()
    assert train_to_step(trainer, 3) == [3, 3]
    trainer.close()
    assert train_to_step(*open_trainers(service), 4) == [4, 4]
    assert before.export("t")[1].ravel().tolist() == [4, 4] and before.step == 4


@pytest.mark.parametrize(
    ("call", "first"), [("checkpoint", "tally"), ("complete", "will_complete")]
)
@pytest.mark.parametrize("closes", [False, True])
def test_ctrl_c_interrupts_blocking_call(start_service, tmp_path, call, first, closes):
    service = start_service("--checkpoint-dir", tmp_path)
    trainer = InterceptedTrainer(service, timeout=3600)
    train_to_step(trainer, 1)
    trainer.proxies[1].intercept(first, drops=False)

    def interrupt_blocked_call():
        trainer.proxies[1].wait()
        os.kill(os.getpid(), signal.SIGINT)

    with suspend_process(service.get_child("vars.1")["pid"]), ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyboardInterrupt):
            pool.submit(interrupt_blocked_call)
            getattr(trainer, call)()
        if closes:
            Vars.close(trainer)
    assert closes or fetch(trainer, "t", [0, 1]).ravel().tolist() == [1, 1]


def test_handle_in_forked_child_is_rejected_and_stays_usable(start_service):
    service = start_service()
    script = """if 1:
        import os
        import numpy as np
        from rpcstack import Error
        from rpcstack.vars import Vars
        with Vars() as trainer:
            trainer.declare("w", np.float32(3))
            if os.fork() == 0:
                for call in trainer.batch_barrier, trainer.wait:
                    try:
                        call()
                    except Error as error:
                        print(error, flush=True)
                trainer.close()
                os._exit(0)
            os.wait()
            value = trainer.get("w")
            trainer.wait()
            print(value)
    """
    environment = os.environ | service.variables
    lines = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert lines.count("a forked child must open its own") == 2 and lines.endswith("3.0\n")


@both_update_modes
def test_checkpoint_from_several_threads_succeeds(start_service, tmp_path, update_mode):
    """Python serializes blocking calls, so this calls the library directly."""
    service = start_service("--mode", update_mode, "--checkpoint-dir", tmp_path)
    (trainer,) = open_trainers(service)
    train_to_step(trainer, 1)
    with ThreadPoolExecutor(4) as pool:
        steps = set(pool.map(lambda _: trainer._call("checkpoint", 0), range(12)))
    assert steps == ({1} if update_mode == "sync" else set(range(1, 13)))


@pytest.mark.parametrize("rule", ["sgd", "adagrad", "adam"])
def test_frozen_table_adopts_rule_until_first_update(start_service, rule):
    trainers = open_trainers(start_service(), 2)
    ids = np.arange(3000) * 7
    rows = np.random.default_rng(0).standard_normal((3000, 3)).astype("float32")
    for name, declarations in {"early": [(rule, 0.1)], "late": [("sgd", 0), (rule, 0.1)]}.items():
        trainers[0].declare_table(name, 3, *declarations[0])
        trainers[0].load(name, rows, ids)
        trainers[0].wait()
        for trainer in trainers:
            trainer.declare_table(name, 3, *declarations[-1])
            trainer.wait()
    trainers[0].declare_table("frozen", 3, "sgd", 0)
    for _ in range(2):
        for name in ["early", "late", "frozen"]:
            trainers[0].send(name, rows[::2], ids[::2] + 7 * 1000)
        finish_step(*trainers)
    np.testing.assert_array_equal(*(trainers[1].export(name)[1] for name in ["early", "late"]))
    trainers[0].declare_table("frozen", 3, rule, 0.1)
    with pytest.raises(Error, match="already declared with a different spec"):
        trainers[0].wait()


def test_rule_whose_state_exceeds_one_shard_is_adopted_by_none(start_service):
    (trainer,) = open_trainers(start_service("--memory-limit=4M"))
    trainer.declare_table("t", 256, "sgd", 0)
    for ids in 2 * np.arange(2000).reshape(10, -1):
        trainer.load("t", np.ones((len(ids), 256), np.float32), ids)
    trainer.wait()
    trainer.declare_table("t", 256, "adam", 1)
    with pytest.raises(Error, match="--memory-limit"):
        trainer.wait()
    trainer.declare_table("t", 256, "sgd", 1)
    trainer.send("t", np.ones((2, 256), np.float32), [0, 1])
    finish_step(trainer)
    assert fetch(trainer, "t", [0, 1])[:, 0].tolist() == [0, -1]


@pytest.mark.parametrize("gradient_dtype", [ml_dtypes.bfloat16, np.float16])
def test_16_bit_gradient_is_widened_to_variable_dtype(start_service, gradient_dtype):
    (trainer,) = open_trainers(start_service())
    trainer.declare("dense", np.ones(1), "sgd", 1)
    trainer.declare_table("table", 1, "sgd", 1)
    trainer.send("dense", np.array([2**-12], gradient_dtype))
    trainer.send("table", np.full((2, 1), 1.5, gradient_dtype), [4, 4])
    finish_step(trainer)
    assert fetch(trainer, "dense").item() == 1 - 2**-12
    assert fetch(trainer, "table", [4]).item() == -3


@pytest.mark.parametrize("is_suspended", [False, True], ids=["reading", "stalled"])
def test_send_over_32_mib_does_not_borrow_input(start, is_suspended):
    (trainer,) = open_trainers(service := start("vars", "--mode=async"))
    ids = np.arange(40 << 10)
    expected = np.random.default_rng(0).random((len(ids), 256), np.float32)
    trainer.declare_table("t", 256)
    trainer.wait()
    rows, sent_ids = expected.copy(), ids.copy()
    with suspend_process(service.get_child("vars.0")["pid"]) if is_suspended else nullcontext():
        trainer.send("t", rows, sent_ids)
        rows[:], sent_ids[:] = 0, 0
    assert np.array_equal(fetch(trainer, "t", ids), expected)
