"""Jobs and saved states of the variable service: stops, deaths, resuming and exporting."""

import os
import shutil
import signal
import subprocess
import sys
import zlib

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from harness import PROGRAM, ROOT, run_rpcstack, wait_until
from rpcstack import Error
from rpcstack.vars import Vars
from trainers import (
    InterceptedTrainer,
    ReferenceOptimizer,
    fetch,
    finish_step,
    get_endpoints,
    kill_shard,
    open_trainers,
    train_to_step,
)

CHECKPOINT_FIXTURES = ROOT / "test/fixtures/checkpoints"
both_update_modes = pytest.mark.parametrize("update_mode", ["sync", "async"])
needs_preload = pytest.mark.skipif(
    "RPCSTACK_SANITIZED" in os.environ, reason="sanitizers have their own malloc"
)


@pytest.fixture
def checkpoint_directory(tmp_path):
    return tmp_path / "saved"


@pytest.fixture
def start_service(start, checkpoint_directory):
    return lambda shard_count=2, *flags, **options: start(
        "vars", "--shards", shard_count, "--checkpoint-dir", checkpoint_directory, *flags, **options
    )


def export_tensors(checkpoint_directory):
    result = run_rpcstack(
        "export", "--checkpoint-dir", checkpoint_directory, checkpoint_directory.parent / "model"
    )
    assert result.returncode == 0, result.stderr
    return safetensors.numpy.load_file(checkpoint_directory.parent / "model")


def get_rows_by_id(tensors, name):
    return dict(zip(tensors[f"{name}.ids"].tolist(), tensors[f"{name}.rows"].tolist(), strict=True))


def list_saved_steps(checkpoint_directory):
    return sorted(
        {int(path.name.split(".")[2]) for path in checkpoint_directory.glob("*.checkpoint")}
    )


@pytest.mark.parametrize("ending", ["dies", "completes", "completes under another launch"])
def test_relaunched_trainer_does_not_join_previous_job(start, monkeypatch, ending):
    endpoints = get_endpoints(start("vars"))
    old = Vars(endpoints, 0, 2)
    old.declare("w", np.float32(0), "sgd", 1)
    old.send("w", np.float32(1000))
    old.batch_barrier()
    old.wait()
    if ending != "dies":
        old.complete()
    if ending == "completes under another launch":
        monkeypatch.setenv("RPCSTACK_JOB", "second")
    old.close()
    trainers = Vars(endpoints, 1, 2), Vars(endpoints, 0, 2)
    for trainer in trainers:
        trainer.send("w", np.float32(1))
    finish_step(*trainers)
    assert fetch(trainers[0], "w") == -1


@pytest.mark.parametrize("has_label", [True, False])
def test_late_rank_after_all_left_needs_label_to_join(start, monkeypatch, has_label):
    endpoints = get_endpoints(start("vars"))
    if has_label:
        monkeypatch.setenv("RPCSTACK_JOB", "launch")
    with Vars(endpoints, 0, 2) as early:
        early.declare("w", np.float32(0), "sgd", 1)
    late = Vars(endpoints, 1, 2)
    late.send("w", np.float32(1))
    late.batch_barrier()
    if has_label:
        assert fetch(late, "w", out=np.empty((), np.float32)) == -1
    else:
        with pytest.raises(Error, match=r"rank 0 \(never connected\).*the same RPCSTACK_JOB"):
            fetch(late, "w", out=np.empty((), np.float32), timeout=0.05)


def test_run_gives_each_launch_one_unique_id():
    command = ["run", "--port=0", "--vars=1", "--ranks=2", "printenv", "RPCSTACK_LAUNCH_ID"]
    first, second = (set(run_rpcstack(*command).stdout.split()) for _ in range(2))
    assert len(first) == len(second) == 1 and first != second


@pytest.mark.parametrize("dies", ["between endpoints", "after last endpoint"])
def test_barrier_per_endpoint_is_applied_on_all_shards_or_none(start_service, dies):
    service = start_service()
    trainer = InterceptedTrainer(service)
    train_to_step(trainer, 1)
    trainer.send("t", np.full((2, 1), -1, np.float32), [0, 1])
    trainer.batch_barrier(endpoint=trainer.endpoints[0])
    trainer.wait()
    if dies == "between endpoints":
        for call in trainer.fetch_barrier, trainer.batch_barrier:
            with pytest.raises(Error, match="not yet to every endpoint"):
                call(endpoint=trainer.endpoints[0])
        trainer.close()
    else:
        with trainer.die_during("batch_barrier", missed_shards=[1]):
            trainer.batch_barrier(endpoint=trainer.endpoints[1])
    expected = 1 if dies == "between endpoints" else 2
    assert train_to_step(*open_trainers(service), 0) == [expected, expected]


def test_rejected_open_leaves_shards_consistent(start_service):
    service = start_service(2, "--mode=async")
    (trainer,) = open_trainers(service)
    train_to_step(trainer, 1)
    trainer.checkpoint()
    trainer.close()
    reconnecting_trainer, connected_trainer = open_trainers(service, 2)
    train_to_step(connected_trainer, 5)
    kill_shard(service, "vars.1")
    reconnecting_trainer.close()
    with pytest.raises(Error, match="earlier job"):
        Vars(get_endpoints(service), 0, 2, 0.05)
    connected_trainer.close()
    assert train_to_step(*open_trainers(service), 0) == [1, 1]


@pytest.mark.parametrize("recovery", ["reopen", "restart", "reshard"])
@pytest.mark.parametrize(("update_mode", "last"), [("sync", "batch_barrier"), ("async", "commit")])
def test_step_applied_on_one_shard_is_recovered_on_all(
    start_service, checkpoint_directory, update_mode, last, recovery
):
    service = start_service(2, "--mode", update_mode)
    trainer = InterceptedTrainer(service)
    train_to_step(trainer, 2)
    with trainer.die_during(last, missed_shards=[1]):
        trainer.send("t", np.full((4, 1), -1, np.float32), [0, 1, 2, 3])
        if update_mode == "sync":
            trainer.batch_barrier()
    service.wait_for_log("vars.0: rank 0 left")
    if recovery != "reopen":
        assert service.stop() == 0
        assert get_rows_by_id(export_tensors(checkpoint_directory), "t") == {
            0: [3],
            1: [3],
            2: [1],
            3: [1],
        }
        service = start_service(2 if recovery == "restart" else 3, "--mode", update_mode)
    assert fetch(*open_trainers(service), "t", range(4)).ravel().tolist() == [3, 3, 1, 1]


def test_rank_rejoining_async_job_commits_its_last_send(start_service):
    service = start_service(2, "--mode=async")
    remaining_trainer, trainer = (
        Vars(get_endpoints(service), 0, 2),
        InterceptedTrainer(service, 1, 2),
    )
    train_to_step(trainer, 1)
    with trainer.die_during("commit", missed_shards=[0]):
        trainer.send("t", np.full((2, 1), -1, np.float32), [0, 1])
    wait_until(lambda: service.log.count("rank 1 left") == 2)
    Vars(get_endpoints(service), 1, 2).complete()
    assert train_to_step(remaining_trainer, 0) == [2, 2]


@pytest.mark.parametrize("restarts", [False, True])
def test_interrupted_open_preserves_state(start_service, restarts):
    service = start_service()
    with open_trainers(service)[0] as trainer:
        train_to_step(trainer, 3)
    with pytest.raises(Error, match="timed out"):
        InterceptedTrainer(service, dropped=("begin", [1]), timeout=0.1)
    if restarts:
        service.stop()
        service = start_service()
    assert train_to_step(*open_trainers(service), 0) == [3, 3]


@both_update_modes
@pytest.mark.parametrize("stop", ["term", "down", "each shard"])
def test_orderly_stop_saves_last_complete_step(start_service, update_mode, stop):
    service = start_service(2, "--mode", update_mode)
    (trainer,) = open_trainers(service)
    train_to_step(trainer, 3)
    if update_mode == "sync":
        trainer.send("t", np.ones((2, 1), np.float32), [0, 1])
        trainer.wait()
    if stop == "each shard":
        kill_shard(service, "vars.1", signal.SIGTERM)
        trainer.close()
    else:
        assert (service.stop() if stop == "term" else service.run_control("down").returncode) == 0
        service = start_service(2, "--mode", update_mode)
    (trainer,) = open_trainers(service)
    assert trainer.step == 3 and train_to_step(trainer, 0) == [3, 3]


def test_run_saves_when_command_ends(checkpoint_directory):
    script = """if 1:
        from rpcstack.vars import Vars
        with Vars() as service:
            service.declare_table("t", 1, "sgd", 1, dtype="float64")
            service.send("t", [[-1.0]], [4])
            service.batch_barrier()
    """
    run = ["run", "--port=0", "--vars=1"]
    for _ in range(4):
        assert (
            run_rpcstack(
                *run, "--checkpoint-dir", checkpoint_directory, sys.executable, "-c", script
            ).returncode
            == 0
        )
    assert get_rows_by_id(export_tensors(checkpoint_directory), "t") == {
        4: [4]
    } and list_saved_steps(checkpoint_directory) == [2, 3, 4]


@pytest.fixture
def start_slow_service(start_service, handwritten):
    def start_and_fill(delay, *flags):
        slow_disk_variables = {"LD_PRELOAD": str(handwritten("slow_disk")), "SLOW_DISK": str(delay)}
        service = start_service(1, *flags, env=os.environ | slow_disk_variables)
        (trainer,) = open_trainers(service)
        for index in range(60):
            trainer.declare(f"w{index}", np.float32(index))
        finish_step(trainer)
        return service, trainer

    return start_and_fill


@needs_preload
@pytest.mark.parametrize("when", ["checkpoint", "stop"])
def test_save_to_slow_disk_is_not_killed_as_hung(start_slow_service, checkpoint_directory, when):
    service, trainer = start_slow_service(15000, "--hang-timeout=1")
    assert when == "stop" or trainer.checkpoint() == 1
    assert service.stop() == 0 and "hangs" not in service.log
    assert export_tensors(checkpoint_directory)["w59"] == 59


@needs_preload
@pytest.mark.parametrize("limit", ["a second signal", "the hang timeout"])
def test_stop_with_blocked_save_terminates(start_slow_service, checkpoint_directory, limit):
    service, _ = start_slow_service(-1, "--hang-timeout", 0 if limit == "a second signal" else 0.5)
    service.process.terminate()
    wait_until((checkpoint_directory / "vars.0.draft").exists)
    if limit == "a second signal":
        wait_until(lambda: service.process.terminate() or service.process.poll() is not None)
    assert service.process.wait() == 1 and "vars.0 has not saved its variables" in service.log


def test_stop_with_failed_save_exits_with_error(start_service, checkpoint_directory):
    service = start_service(1)
    train_to_step(*open_trainers(service), 1)
    (checkpoint_directory / "vars.0.draft").mkdir()
    result = service.run_control("down")
    assert result.returncode == 1 and "has not saved its variables: cannot write" in result.stderr
    assert service.process.wait() == 1


def test_pruning_retains_two_complete_steps(start_service, checkpoint_directory):
    service = start_service()
    (trainer,) = open_trainers(service)
    for last, expected_steps in [(1, [1]), (2, [1, 2]), (2, [1, 2]), (3, [2, 3])]:
        train_to_step(trainer, last)
        trainer.checkpoint()
        assert list_saved_steps(checkpoint_directory) == expected_steps
    train_to_step(trainer, 4)
    (checkpoint_directory / "vars.1.draft").mkdir()
    with pytest.raises(Error, match="cannot write"):
        trainer.checkpoint()
    (checkpoint_directory / "vars.1.draft").rmdir()
    assert (
        list_saved_steps(checkpoint_directory) == [2, 3]
        and service.get_child("vars.0")["checkpoint"] == 3
    )
    trainer.checkpoint()
    (checkpoint_directory / "vars.1.4.checkpoint").unlink()
    assert (
        "partial: vars.0.4.checkpoint"
        in run_rpcstack("export", "--checkpoint-dir", checkpoint_directory).stdout
    )


def test_shard_status_has_step_rows_and_checkpoint(start_service):
    service = start_service()
    (trainer,) = open_trainers(service)
    train_to_step(trainer, 1)
    assert "checkpoint" not in service.get_child("vars.0")
    trainer.checkpoint()
    train_to_step(trainer, 2)
    report = service.get_child("vars.0")
    assert [report[key] for key in ["step", "rows", "checkpoint"]] == [2, 1, 1] and report["bytes"]


def test_two_saves_of_one_step_are_not_mixed(start_service, checkpoint_directory):
    service = start_service()
    with open_trainers(service)[0] as trainer:
        train_to_step(trainer, 1)
        trainer.checkpoint()
        trainer.load("t", np.full((2, 1), 9, np.float32))
        trainer.checkpoint()
    service.stop()
    assert get_rows_by_id(export_tensors(checkpoint_directory), "t") == {0: [9], 1: [9]}
    (checkpoint_directory / "vars.1.1.r2.checkpoint").unlink()
    assert train_to_step(*open_trainers(start_service()), 0) == [1, 1]


def test_unmodified_shard_does_not_rewrite_variables(start_service, checkpoint_directory):
    for value in range(6):
        service = start_service()
        with open_trainers(service)[0] as trainer:
            trainer.declare("w", np.float32(-1), endpoint=trainer.endpoints[0])
            assert fetch(trainer, "w", endpoint=trainer.endpoints[0]) == value - 1
            trainer.load("w", np.float32(value), endpoint=trainer.endpoints[0])
        service.stop()
    assert len(list(checkpoint_directory.glob("vars.1.*.checkpoint"))) <= 1


def test_incomplete_state_is_rejected_and_retained(start_service, checkpoint_directory):
    service = start_service()
    train_to_step(*open_trainers(service), 1)
    service.stop()
    (checkpoint_directory / "vars.0.1.checkpoint").unlink()
    with pytest.raises(Error, match="no complete checkpoint"):
        open_trainers(start_service(1))
    result = run_rpcstack(
        "export", "--checkpoint-dir", checkpoint_directory, checkpoint_directory / "model"
    )
    assert result.returncode == 1 and "files of all its shards" in result.stderr
    assert list_saved_steps(checkpoint_directory) == [1]


def test_open_with_subset_of_endpoints_is_rejected(start_service):
    service = start_service()
    with open_trainers(service)[0] as trainer:
        finish_step(trainer)
    with pytest.raises(Error, match="shard 0 of 2, but is listed as 0 of 1"):
        Vars(trainer.endpoints[0])


def test_resharding_resumes_bit_exactly(start_service, checkpoint_directory):
    def train(counts):
        shutil.rmtree(checkpoint_directory, ignore_errors=True)
        rng = np.random.default_rng(0)
        for count in counts:
            service = start_service(count)
            with open_trainers(service)[0] as trainer:
                trainer.declare_table("t", 3, "adam", 0.1, scale=1)
                trainer.send(
                    "t", rng.random((9000, 3), np.float32), rng.integers(-9000, 9000, 9000)
                )
                for name in "abcd":
                    trainer.declare(name, np.zeros(70_001, np.float32), "adam", 0.1)
                    trainer.send(name, rng.random(70_001, np.float32))
                if trainer.step == 1:
                    trainer.set_rate("t", 0.01)
                trainer.batch_barrier()
            assert service.stop() == 0
        tensors = export_tensors(checkpoint_directory)
        return get_rows_by_id(tensors, "t"), [tensors[name].tobytes() for name in "abcd"]

    assert train([2, 3, 1, 4, 2]) == train([1] * 5)
    assert not list(checkpoint_directory.glob("vars.*.[12].checkpoint"))


def test_redeclaration_sets_rate_only_if_declared_rate_differs(start_service):
    for declared, new_rate, expected in [(1, 4, 4), (1, None, 4), (2, None, 2), (2, None, 2)]:
        service = start_service()
        with open_trainers(service)[0] as trainer:
            trainer.declare_table("t", 1, "sgd", declared)
            if new_rate:
                trainer.set_rate("t", new_rate)
            before = fetch(trainer, "t", [0, 1])
            trainer.send("t", np.ones((2, 1), np.float32), [0, 1])
            finish_step(trainer)
            assert (before - fetch(trainer, "t", [0, 1]) == expected).all()
        service.stop()


def test_service_of_several_stacks_resumes_on_more_stacks(start, checkpoint_directory, tmp_path):
    def start_stacks(count):
        stacks = [start("vars", "--checkpoint-dir", tmp_path / f"host{n}") for n in range(count)]
        return stacks, ",".join(map(get_endpoints, stacks))

    for last in [1, 2]:
        stacks, endpoints = start_stacks(2)
        assert train_to_step(Vars(endpoints), last) == [last, last]
        assert [stack.stop() for stack in stacks] == [0, 0]
    stacks, endpoints = start_stacks(3)
    with pytest.raises(Error, match="each needs the files of all"):
        Vars(endpoints)
    for source in range(2):
        for target in set(range(3)) - {source}:
            copy = tmp_path / f"host{target}/host{source}.0.2.checkpoint"
            shutil.copy(tmp_path / f"host{source}/vars.0.2.checkpoint", copy)
    assert train_to_step(Vars(endpoints), 3) == [3, 3]


def test_resharding_preserves_pinned_variables(start_service, checkpoint_directory):
    service = start_service()
    with open_trainers(service)[0] as trainer:
        for index, endpoint in enumerate(trainer.endpoints):
            trainer.declare("x", np.int32(index), endpoint=endpoint)
    service.stop()
    assert export_tensors(checkpoint_directory) == {"x@0": 0, "x@1": 1}
    result = run_rpcstack(
        "run", "--port=0", "--vars=1", "--checkpoint-dir", checkpoint_directory, "true"
    )
    assert result.returncode == 1 and "a separate variable 'x'" in result.stderr
    (trainer,) = open_trainers(start_service(3))
    assert [fetch(trainer, "x", endpoint=endpoint) for endpoint in trainer.endpoints[:2]] == [0, 1]
    trainer.declare("x", np.int32(5), endpoint=trainer.endpoints[2])
    with pytest.raises(Error, match="belongs to shard 1"):
        trainer.wait()


def test_format_1_exports_and_resumes_on_more_shards(start_service, checkpoint_directory):
    checkpoint_directory.mkdir()
    shutil.copy(CHECKPOINT_FIXTURES / "vars.0.1.checkpoint", checkpoint_directory)
    tensors = export_tensors(checkpoint_directory)
    assert tensors["table.ids"] == [-5] and tensors["random.rows"].shape == (0, 2)
    (trainer,) = open_trainers(start_service(3))
    trainer.declare_table("table", 2, "adam", 0.1)
    trainer.send("table", np.full((1, 2), 3, np.float32), [-5])
    finish_step(trainer)
    expected = ReferenceOptimizer("adam", np.zeros(2))
    for gradient in [1.0, 3.0]:
        expected.update(np.full(2, gradient), slice(None))
    np.testing.assert_allclose(fetch(trainer, "table", [-5])[0], expected.value, 1e-6)


def test_format_2_checkpoint_resumes_with_pending_step(start_service, checkpoint_directory):
    """Adam has taken two steps, the second at a new rate. On shard 1 that step is pending."""
    shutil.copytree(CHECKPOINT_FIXTURES / "format-2", checkpoint_directory)
    (trainer,) = open_trainers(start_service())
    assert trainer.step == 2
    trainer.send("dense", np.full(2, 5, np.float32))
    trainer.send("table", np.full((2, 2), 5, np.float32), [-5, 4])
    finish_step(trainer)
    expected = ReferenceOptimizer("adam", np.zeros(2))
    for gradient, expected.rate in [(1.0, 0.1), (3.0, 0.5), (5.0, 0.5)]:
        expected.update(np.full(2, gradient), slice(None))
    for value in fetch(trainer, "dense"), *fetch(trainer, "table", [-5, 4]):
        np.testing.assert_allclose(value, expected.value, 1e-6)


def test_checksum_matches_zlib_crc32(start_service, checkpoint_directory):
    service, rng = start_service(1), np.random.default_rng(0)
    with open_trainers(service)[0] as trainer:
        for size in [1, 63, 64, 65, 128, 1000, 300_001]:
            trainer.declare(str(size), rng.integers(0, 256, size, "uint8"))
    service.stop()
    data = (checkpoint_directory / "vars.0.0.checkpoint").read_bytes()
    assert zlib.crc32(data[:-4]).to_bytes(4, "little") == data[-4:]


def test_export_writes_and_lists_every_dtype(start_service, checkpoint_directory):
    service = start_service()
    types = ["bool", "int8", "uint16", "float16", "int32", "float64", "complex64"]
    values = {dtype: np.arange(3).astype(dtype) for dtype in types} | {"scälar": np.float32(2)}
    with open_trainers(service)[0] as trainer:
        for name, value in values.items():
            trainer.declare(name, value)
        train_to_step(trainer, 7)
    service.stop()
    tensors = export_tensors(checkpoint_directory)
    assert get_rows_by_id(tensors, "t") == {0: [7], 1: [7]} and len(tensors) == len(values) + 2
    for name, value in values.items():
        np.testing.assert_array_equal(tensors[name], value, strict=True)
    with safetensors.safe_open(checkpoint_directory.parent / "model", "np") as file:
        assert file.metadata() == {"step": "7"}
    lines = [
        line.split()
        for line in run_rpcstack("export", "--checkpoint-dir", checkpoint_directory).stdout.split(
            "\n"
        )
    ]
    assert ["7", "2", "complete"] in lines and ["t.rows", "F32", "[2,", "1]"] in lines


@pytest.mark.parametrize("corrupt_offset", [25, -9])
def test_export_of_corrupt_file_preserves_previous_output(
    start_service, checkpoint_directory, corrupt_offset
):
    service = start_service()
    (trainer,) = open_trainers(service)
    for last in [1, 2]:
        train_to_step(trainer, last)
        trainer.checkpoint()
    export_tensors(checkpoint_directory)
    model, file = (
        checkpoint_directory.parent / "model",
        checkpoint_directory / "vars.1.2.checkpoint",
    )
    previous_output, data = model.read_bytes(), bytearray(file.read_bytes())
    data[corrupt_offset] ^= 1
    file.write_bytes(data)
    result = run_rpcstack("export", "--checkpoint-dir", checkpoint_directory, model)
    assert result.returncode == 1 and f"{file}: the file is damaged" in result.stderr
    assert model.read_bytes() == previous_output and list(
        checkpoint_directory.parent.glob("model*")
    ) == [model]


@needs_preload
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_killed_export_leaves_no_file(checkpoint_directory, handwritten, signal_number):
    shutil.copytree(CHECKPOINT_FIXTURES / "format-2", checkpoint_directory)
    slow_disk_variables = {"LD_PRELOAD": str(handwritten("slow_disk")), "SLOW_DISK": "-2"}
    command = [
        PROGRAM,
        "export",
        "--checkpoint-dir",
        checkpoint_directory,
        checkpoint_directory.parent / "model",
    ]
    with subprocess.Popen(command, env=os.environ | slow_disk_variables) as process:
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        process.send_signal(signal_number)
        process.send_signal(signal.SIGCONT)
    assert process.returncode == -signal_number and not any(
        checkpoint_directory.parent.glob("model*")
    )


def test_export_over_file_size_limit_leaves_no_file(checkpoint_directory):
    shutil.copytree(CHECKPOINT_FIXTURES / "format-2", checkpoint_directory)
    command = [
        PROGRAM,
        "export",
        "--checkpoint-dir",
        checkpoint_directory,
        checkpoint_directory.parent / "model",
    ]
    limited_command = ["sh", "-c", 'ulimit -f 0 && exec "$@"', "sh", *command]
    result = subprocess.run(limited_command, capture_output=True, text=True, check=False)
    assert result.returncode == 1 and "File too large" in result.stderr
    assert not any(checkpoint_directory.parent.glob("model*"))


@pytest.mark.skipif("RPCSTACK_SANITIZED" in os.environ, reason="sanitizers multiply memory")
def test_export_uses_less_memory_than_one_variable(start_service, checkpoint_directory):
    service = start_service(1)
    with open_trainers(service)[0] as trainer:
        trainer.declare("w", np.ones(6 << 20, np.float32))
        trainer.declare_table("t", 64)
        trainer.load("t", np.ones((100_000, 64), np.float32))
    service.stop()
    command = [
        PROGRAM,
        "export",
        "--checkpoint-dir",
        checkpoint_directory,
        checkpoint_directory / "model",
    ]
    subprocess.run(["sh", "-c", 'ulimit -d 8000 && exec "$@"', "sh", *command], check=True)
    assert all(
        safetensors.numpy.load_file(checkpoint_directory / "model")[n].all()
        for n in ["w", "t.rows"]
    )


COUNTING_TRAINER = """if 1:
    import numpy as np
    from rpcstack.vars import Vars
    service = Vars()
    service.declare_table("t", 1, "sgd", 1)
    print(flush=True)
    while True:
        service.send("t", np.full((6, 1), -1, "f"), range(6))
        service.batch_barrier()
        if service.step % 20 == 0:
            service.wait()
"""


@both_update_modes
def test_stop_during_training_saves_one_complete_step(launch, checkpoint_directory, update_mode):
    flags = [
        "--port=0",
        "--vars=3",
        "--ranks=2",
        "--mode",
        update_mode,
        "--checkpoint-dir",
        checkpoint_directory,
    ]
    resumed_step = 0
    for _ in range(2):
        run = launch("run", *flags, sys.executable, "-c", COUNTING_TRAINER)
        assert run.process.stdout.readline() and run.process.stdout.readline()
        wait_until(
            lambda run=run, target_step=resumed_step + 50: (
                run.get_child("vars.0")["step"] > target_step
            )
        )
        observed_step = min(run.get_child(f"vars.{shard}")["step"] for shard in range(3))
        run.stop()
        (count,) = set(export_tensors(checkpoint_directory)["t.rows"].ravel())
        assert count >= observed_step > resumed_step
        resumed_step = count if update_mode == "sync" else observed_step
