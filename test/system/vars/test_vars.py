"""The variable service, through the Python wrapper of the C client."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import wire
from harness import ROOT, suspend_process, wait_until
from rpcstack import Error
from rpcstack.vars import Vars
from trainers import (
    ReferenceOptimizer,
    fetch,
    finish_step,
    kill_shard,
    open_trainers,
    train_to_step,
)


@pytest.fixture
def start_service(start):
    return lambda *flags: start("vars", "--shards=2", *flags)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rule", ["sgd", "adagrad", "adam"])
def test_update_dense_and_sparse_matches_reference(start_service, rule, dtype):
    rng, trainers = np.random.default_rng(0), open_trainers(start_service(), 3)
    all_ids = rng.integers(-(2**63), 2**63, 40)
    first = rng.standard_normal((7, 1000)).astype(dtype)
    for trainer in trainers:
        trainer.declare("dense", first, rule, 0.1)
        trainer.declare_table("table", 3, rule, 0.1, scale=0.5, dtype=dtype)
    dense, table = (
        ReferenceOptimizer(rule, first),
        ReferenceOptimizer(rule, fetch(trainers[0], "table", all_ids)),
    )
    for _ in range(5):
        dense_sum, table_sum, updated_rows = np.zeros(first.shape), np.zeros((40, 3)), set()
        for trainer in trainers:
            rows = rng.integers(0, 40, rng.integers(0, 30))
            gradients = [rng.uniform(1, 2, s).astype(dtype) for s in (first.shape, (len(rows), 3))]
            trainer.send("dense", gradients[0])
            trainer.send("table", gradients[1], all_ids[rows])
            dense_sum += gradients[0]
            np.add.at(table_sum, rows, gradients[1])
            updated_rows.update(rows)
        finish_step(*trainers)
        dense.update(dense_sum / 3, slice(None))
        table.update(table_sum / 3, list(updated_rows))
    tolerances = {"atol": 1e-5 if dtype == "float32" else 1e-12, "rtol": 0}
    np.testing.assert_allclose(fetch(trainers[1], "dense"), dense.value, **tolerances)
    np.testing.assert_allclose(fetch(trainers[2], "table", all_ids), table.value, **tolerances)


def test_assign_any_dtype_preserves_offsets(start_service):
    first, second = open_trainers(start_service(), 2)
    for dtype in ["bool", "int16", "int64", "float16", "float32"]:
        for trainer in first, second:
            trainer.declare(dtype, np.zeros((5, 2), dtype))
        second.send(dtype, np.ones((5, 2), dtype), offsets=[[0, 1, 3], [0, 2, 2, 5]])
    first.send("float32", np.full((5, 2), 2, np.float32))
    finish_step(first, second)
    assert fetch(first, "int16").tolist() == [[1, 1]] * 5 and fetch(first, "bool").all()
    assert first.offsets("int16") == [[0, 1, 3], [0, 2, 2, 5]]
    assert (fetch(first, "float32") == 1.5).all()
    with pytest.raises(Error, match="must rise from 0 to 5"):
        first.send("int16", np.ones((5, 2), "int16"), offsets=[[0, 4]])


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 1, 0], [0, 2, 1]])
def test_gradient_sum_is_independent_of_arrival_order(start_service, order):
    trainers = open_trainers(start_service(), 3)
    for rank in order:
        trainers[rank].declare("x", np.float32(0), "sgd", 3)
        trainers[rank].send("x", np.float32([1e8, 1, -1e8][rank]))
        trainers[rank].wait()
    finish_step(*trainers)
    assert fetch(trainers[0], "x") == 0


def test_get_after_barrier_waits_for_all_trainers(start_service):
    fast, slow = open_trainers(start_service(), 2)
    fast.declare("x", np.float32(0), "sgd", 1)
    for _ in range(2):
        fast.send("x", np.float32(2))
    fast.batch_barrier()
    fast.wait()
    value = fast.get("x")
    assert fetch(slow, "x", out=np.array(9, np.float32)) == 0
    slow.send("x", np.float32(4))
    slow.batch_barrier()
    fast.wait()
    assert value == -4


def test_send_in_async_mode_applies_on_arrival(start_service):
    first, second = open_trainers(start_service("--mode=async"), 2)
    first.declare("x", np.float32(0), "sgd", 1)
    first.declare_table("t", 1, "sgd", 1)
    for _ in range(2):
        first.send("x", np.float32(2))
        first.send("t", np.ones((3, 1), np.float32), [5, 6, 5])
    first.batch_barrier()
    assert fetch(first, "x") == -4
    assert fetch(second, "t", [5, 6], out=np.empty((2, 1), np.float32)).tolist() == [[-4], [-2]]


def test_get_during_update_returns_consistent_value(start_service):
    reader, writer = open_trainers(start_service("--mode=async"), 2)
    ones = np.ones(8 << 20, np.float32)
    for trainer in reader, writer:
        trainer.declare("x", 0 * ones, "sgd", 1)
        trainer.wait()
    for _ in range(10):
        writer.send("x", ones)
    values = [reader.get("x") for _ in range(10)]
    reader.wait()
    assert all(value.min() == value.max() for value in values)


def test_initial_row_depends_only_on_seed_table_and_id(start):
    def read_initial_rows(shard_count, ids, name="t", seed=1):
        (trainer,) = open_trainers(start("vars", "--shards", shard_count))
        trainer.declare_table(name, 50, "sgd", 1, scale=2, seed=seed)
        trainer.send(name, np.zeros((len(ids) // 2, 50), np.float32), ids[::2])
        finish_step(trainer)
        return fetch(trainer, name, ids)

    ids = np.arange(-500, 500)
    expected = read_initial_rows(1, ids)
    assert np.array_equal(read_initial_rows(3, ids[::-1])[::-1], expected)
    assert (
        -2 <= expected.min() < -1.99 and 1.99 < expected.max() < 2 and abs(expected.mean()) < 0.02
    )
    assert len(np.unique(expected, axis=0)) == len(ids)
    assert (
        (read_initial_rows(1, ids, "u") != expected).mean()
        > 0.99
        < (read_initial_rows(1, ids, seed=2) != expected).mean()
    )


def test_invalid_call_fails_only_itself(start_service):
    (trainer,) = open_trainers(start_service("--memory-limit=1M"))
    trainer.declare("x", np.zeros(3, np.float32), "sgd", 1)
    trainer.declare_table("t", 2, "sgd", 1)
    for call, expected_error in [
        (
            lambda: trainer.send("y", np.zeros(10**6, np.float32)),
            "send y at 127.0.0.1.*no such variable",
        ),
        (
            lambda: trainer.send("x", np.zeros(4, np.float32)),
            r"is float32 \[4\], but .* float32 \[3\]",
        ),
        (lambda: trainer.get("x", np.zeros(3)), r"is float64 \[3\], but"),
        (lambda: trainer.get("t", np.zeros(2, np.float32)), "is a table, so it needs ids"),
        (lambda: trainer.prefetch("t", [1], np.zeros((1, 3), np.float32)), r"float32 \[rows, 2\]"),
        (
            lambda: trainer.send("t", np.ones((10**5, 2), np.float32), range(10**5)),
            "--memory-limit",
        ),
        (
            lambda: trainer.declare("x", np.zeros(3, np.float32), "adam", 1),
            "already declared with a different spec",
        ),
        (lambda: trainer.declare("i", np.zeros(3, "int32"), "sgd", 1), "need float32 or float64"),
        (lambda: trainer.declare("r", np.float32(0), "momentum", 1), "rule must be"),
        (lambda: trainer.declare("big", np.zeros(10**6, np.float32)), "--memory-limit"),
        (lambda: trainer.get("x", endpoint="127.0.0.1:1"), "not among the endpoints"),
        (lambda: trainer.checkpoint(), "without --checkpoint-dir"),
    ]:
        with pytest.raises(Error, match=expected_error):
            call()
            trainer.wait()
        trainer.send("x", np.ones(3, np.float32))
        trainer.send("t", np.ones((1, 2), np.float32), [7])
        finish_step(trainer)
    assert fetch(trainer, "x").tolist() == [-12] * 3 and fetch(trainer, "t", [7, 8]).sum() == -24


def test_named_endpoints_hold_separate_variables(start_service):
    (trainer,) = open_trainers(start_service())
    for index, endpoint in enumerate(trainer.endpoints):
        trainer.declare("x", np.int32(index), endpoint=endpoint)
    assert [fetch(trainer, "x", endpoint=endpoint) for endpoint in trainer.endpoints] == [0, 1]


def test_completed_trainer_is_excluded_from_average(start_service):
    remaining_trainer, completed_trainer = open_trainers(start_service(), 2)
    remaining_trainer.declare("x", np.float32(0), "sgd", 1)
    remaining_trainer.send("x", np.float32(2))
    remaining_trainer.batch_barrier()
    remaining_trainer.wait()
    with completed_trainer:
        completed_trainer.send("x", np.float32(100))
    assert fetch(remaining_trainer, "x") == -2


def test_dead_trainer_fails_dependent_calls_without_timeout(start_service):
    trainers = open_trainers(start_service(), 3, timeout=3600)
    trainers[0].batch_barrier()
    trainers[0].fetch_barrier()
    trainers[2].close()
    with pytest.raises(Error, match="rank 2 died in step 0"):
        trainers[0].wait()
    with pytest.raises(Error, match="rank [02] died"):  # a shard may see rank 0 disconnect first
        finish_step(trainers[1])


def test_error_after_several_deaths_names_each_rank(start_service):
    service = start_service()
    trainers = open_trainers(service, 3, timeout=3600)
    trainers[0].declare_table("table", 1)
    trainers[0].wait()
    for rank in 2, 1:
        trainers[rank].close()
        for shard in "vars.0", "vars.1":
            service.wait_for_log(f"{shard}: rank {rank} left")
    with pytest.raises(Error, match=r"rank 2 died in step 0: .*; so did rank 1$"):
        finish_step(trainers[0])


def test_timeout_error_lists_missing_ranks(start_service):
    endpoints = start_service().variables["RPCSTACK_VARS"]
    waiting_trainer, late = Vars(endpoints, 0, 4), Vars(endpoints, 2, 4)
    arrived = Vars(endpoints, 1, 4)
    for trainer in waiting_trainer, arrived:
        trainer.batch_barrier()
        trainer.wait()
    waiting_trainer.fetch_barrier(timeout=0.2)
    with pytest.raises(Error, match=r"waiting for rank 2, rank 3 \(never connected\)$"):
        waiting_trainer.wait()
    with pytest.raises(Error, match="another trainer is connected as rank 2"):
        Vars(endpoints, late.rank, 4)


def test_call_to_suspended_shard_times_out(start_service):
    service = start_service()
    (trainer,) = open_trainers(service)
    with (
        suspend_process(service.get_child("vars.1")["pid"]),
        pytest.raises(Error, match="timed out"),
    ):
        trainer.declare(
            "x", np.zeros(10**7, np.float32), endpoint=trainer.endpoints[1], timeout=0.1
        )
        trainer.wait()


def test_restarted_shard_without_checkpoint_rejects_trainers(start_service):
    service = start_service()
    (trainer,) = open_trainers(service)
    trainer.declare_table("t", 1)
    trainer.wait()
    kill_shard(service, "vars.1")
    with pytest.raises(Error, match="connection was lost"):
        fetch(trainer, "t", [1])
    trainer.close()
    with pytest.raises(Error, match="restarted and has no checkpoint"):
        open_trainers(service)


@pytest.mark.parametrize("update_mode", ["sync", "async"])
@pytest.mark.both_fork_modes
def test_restarted_shard_rolls_back_all_shards(start_service, tmp_path, update_mode):
    service = start_service("--checkpoint-dir", tmp_path / "saved", "--mode", update_mode)
    (trainer,) = open_trainers(service)
    for last_step in [1, 2, 3]:
        train_to_step(trainer, last_step)
        assert trainer.checkpoint() == last_step
    assert train_to_step(trainer, 5) == [5, 5]
    kill_shard(service, "vars.1")
    assert "vars.1: resumed from the checkpoint of step 3" in service.log
    trainer.close()
    (trainer,) = open_trainers(service)
    assert trainer.step == 3 and train_to_step(trainer, 3) == [3, 3]
    assert len(list(tmp_path.glob("saved/*.checkpoint"))) == 4


def test_resume_with_incomplete_checkpoint_uses_previous(start_service, tmp_path):
    service = start_service("--checkpoint-dir", tmp_path)
    (trainer,) = open_trainers(service)
    for last_step in [1, 2]:
        train_to_step(trainer, last_step)
        trainer.checkpoint()
    service.stop()
    (tmp_path / "vars.1.2.checkpoint").rename(tmp_path / "vars.1.draft")
    service = start_service("--checkpoint-dir", tmp_path)
    with pytest.raises(Error, match="list the endpoints as before"):
        Vars(service.variables["RPCSTACK_VARS"].split(",")[::-1])
    (trainer,) = open_trainers(service)
    assert trainer.step == 1 and train_to_step(trainer, 1) == [1, 1]


@pytest.mark.parametrize("damage", ["flip", "truncate", "empty"])
def test_resume_from_corrupt_checkpoint_names_file(start_service, launch, tmp_path, damage):
    service = start_service("--checkpoint-dir", tmp_path)
    (trainer,) = open_trainers(service)
    train_to_step(trainer, 1)
    trainer.checkpoint()
    second_service = launch("vars", "--port=0", "--checkpoint-dir", tmp_path)
    assert second_service.process.wait() == 1 and "another shard named vars.0" in second_service.log
    service.stop()
    file = tmp_path / "vars.0.1.checkpoint"
    data = file.read_bytes()
    flipped = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
    file.write_bytes({"flip": flipped, "truncate": data[:-5], "empty": b""}[damage])
    failed = launch("vars", "--port=0", "--checkpoint-dir", tmp_path)
    assert failed.process.wait() == 1 and f"{file}: the file is damaged" in failed.log


def test_format_1_checkpoint_resumes_with_optimizer_state(start, tmp_path):
    """Adam has taken one step on each variable, so the second verifies its restored state."""
    shutil.copy(ROOT / "test/fixtures/checkpoints/vars.0.1.checkpoint", tmp_path)
    (trainer,) = open_trainers(start("vars", "--checkpoint-dir", tmp_path))
    trainer.send("dense", np.full(2, 3, np.float32))
    trainer.send("table", np.full((1, 2), 3, np.float32), [-5])
    finish_step(trainer)
    expected = ReferenceOptimizer("adam", np.zeros(2))
    for gradient in [1.0, 3.0]:
        expected.update(np.full(2, gradient), slice(None))
    np.testing.assert_allclose(
        fetch(trainer, "dense", out=np.empty(2, np.float32)), expected.value, 1e-6
    )
    rows = fetch(trainer, "table", [-5], out=np.empty((1, 2), np.float32))
    np.testing.assert_allclose(rows[0], expected.value, 1e-6)
    random_rows = fetch(trainer, "random", [7], out=np.empty((1, 2), np.float32))
    assert random_rows.tobytes().hex() == "ac7b343ff863493f"


@pytest.mark.parametrize(
    "bad_bytes",
    [
        bytes(4),
        b"GET / HTTP/1.1\r\n",
        wire.encode_frame(b"\xc1"),
        wire.encode_frame(b"\x81\xa4size\xff"),
    ],
)
def test_malformed_frame_closes_only_its_connection(start_service, bad_bytes):
    service = start_service()
    (trainer,) = open_trainers(service)
    peer = wire.Connection(service.get_child("vars.0")["port"])
    peer.send(bad_bytes)
    assert peer.is_closed() and train_to_step(trainer, 1) == [1, 1]


def test_request_with_invalid_field_is_rejected_by_name(start_service):
    peer = wire.Connection(start_service().get_child("vars.0")["port"])
    peer.send(wire.encode_frame(b"\x83\xa4size\x02\xa2op\xa3get\xa4step\xa1x") + b"ab")
    peer.send(wire.encode_frame(b"\x81\xa2op\xa4oops"))
    assert b"field 'step' must be an integer" in peer.receive(*peer.unpack("<I"))
    assert b"field 'op' has the unsupported value 'oops'" in peer.receive(*peer.unpack("<I"))


@pytest.mark.skipif("RPCSTACK_SANITIZED" in os.environ, reason="sanitizers multiply memory")
def test_shard_memory_stays_near_data_size(start):
    shard = start("vars")
    (trainer,) = open_trainers(shard)
    trainer.declare_table("t", 10, "sgd", 1)
    for ids in np.arange(10**6).reshape(-1, 25000):
        trainer.send("t", np.ones((len(ids), 10), np.float32), ids)
        finish_step(trainer)
    assert (
        psutil.Process(shard.get_child("vars.0")["pid"]).memory_full_info().uss < 1.5 * 48 * 10**6
    )


@pytest.mark.skipif("RPCSTACK_SANITIZED" in os.environ, reason="sanitizers multiply memory")
@pytest.mark.parametrize("kind", ["dense", "table"])
def test_memory_limit_counts_cost_of_each_variable(start, kind):
    shard = start("vars", "--memory-limit=4M", "--mode=async", "--checkpoint-dir=none")
    (trainer,) = open_trainers(shard)
    process = psutil.Process(shard.get_child("vars.0")["pid"])

    def get_anonymous_bytes():
        memory = process.memory_info()
        return memory.rss - memory.shared

    initial_bytes = get_anonymous_bytes()
    with pytest.raises(Error, match="--memory-limit"):
        for index in range(20_000):
            if kind == "table":
                trainer.declare_table(f"t{index}", 2, "sgd", 1)
                trainer.send(f"t{index}", np.ones((1, 2), np.float32), [0])
            else:
                trainer.declare(f"w{index}", np.ones(2, np.float32), "sgd", 1)
            trainer.wait()
    assert 0.6 < (get_anonymous_bytes() - initial_bytes) / 2**22 < 1.25


def test_payload_of_any_size_round_trips_with_shared_memory(start):
    shard = start("vars", "--mode=async")
    (trainer,) = open_trainers(shard)
    rng = np.random.default_rng(0)
    sizes = [1, 4097, 20_000_001, 20_000_002, 40_000_003, 70_001]
    values = {str(size): rng.integers(0, 256, size, "uint8") for size in sizes}
    for name, value in values.items():
        trainer.declare(name, 0 * value)
        trainer.send(name, value)
    fetched = [trainer.get(name) for name in values]
    trainer.wait()
    assert all(map(np.array_equal, fetched, values.values()))
    maps = psutil.Process(shard.get_child("vars.0")["pid"]).memory_maps()
    assert any("memfd:rpcstack-vars" in mapping.path for mapping in maps)


@pytest.mark.parametrize(
    ("size", "call_count"), [(1, 1), (1, 50_000), (100_000, 9), (12_000_000, 2)]
)
def test_calls_progress_without_wait(start, size, call_count):
    computing_trainer, other = open_trainers(start("vars"), 2)
    ones = np.ones(size, np.float32)
    computing_trainer.declare("x", 0 * ones)
    computing_trainer.wait()
    before = [computing_trainer.get("x") for _ in range(call_count)]
    computing_trainer.send("x", ones)
    computing_trainer.batch_barrier()
    after = 0 * ones
    computing_trainer.get("x", after)
    other.batch_barrier()
    assert fetch(other, "x", out=0 * ones).all()
    wait_until(after.all)
    computing_trainer.wait()
    assert not any(value.any() for value in before)


def test_handle_shared_by_threads_orders_calls(start_service):
    (trainer,) = open_trainers(start_service("--mode=async"))

    def train_variable(name, size):
        ones = np.ones(size, np.float32)
        trainer.declare(name, 0 * ones, "sgd", 1)
        for index in range(1, 200):
            trainer.send(name, ones.copy())
            assert (fetch(trainer, name) == -index).all()

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(train_variable, "abcde", [1, 1, 2000, 100_000, 700_000]))
