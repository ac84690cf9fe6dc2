"""Checkpoints on a disk that fills up or changes, and saves without --checkpoint-dir."""

import os
import pathlib
import re
import shutil
import signal
import subprocess

import numpy as np
import pytest
import safetensors.numpy
from harness import PROGRAM, make_tmpfs_prefix, run_rpcstack, wait_until
from rpcstack import Error
from rpcstack.vars import Vars
from trainers import finish_step, open_trainers, train_to_step

SHARD_FILE_SIZE = 1 << 20


@pytest.fixture
def state_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


def get_autosave_directory(service):
    (directory,) = set(re.findall(r"saved step \d+ in (.*); to resume", service.log))
    return pathlib.Path(directory)


def train_and_stop(start, last_step, *flags, **options):
    service = start("vars", "--shards=2", *flags, **options)
    with open_trainers(service)[0] as trainer:
        first_step = trainer.step
        assert train_to_step(trainer, last_step) == [last_step, last_step]
    assert service.stop() == 0
    return service, first_step


def train_large_step(trainer):
    gradient = np.ones(SHARD_FILE_SIZE // 4, np.float32)
    for index, endpoint in enumerate(trainer.endpoints):
        trainer.declare(f"w{index}", gradient, "sgd", 1, endpoint=endpoint)
        trainer.send(f"w{index}", gradient, endpoint=endpoint)
    finish_step(trainer)


@pytest.mark.parametrize("cause", ["disk is full", "shard is killed"])
@pytest.mark.parametrize("update_mode", ["sync", "async"])
def test_checkpoint_after_incomplete_save_has_disk_space(start, tmp_path, update_mode, cause):
    """The disk holds three checkpoints and not one file more."""
    (disk := tmp_path / "disk").mkdir()
    prefix = make_tmpfs_prefix(disk, f"size={int(6.6 * SHARD_FILE_SIZE)}")
    flags = ["--shards=2", "--mode", update_mode, "--checkpoint-dir", disk]
    service = start("vars", *flags, prefix=prefix)
    disk = pathlib.Path(f"/proc/{service.process.pid}/root{disk}")
    (trainer,) = open_trainers(service)
    for _ in range(3):
        train_large_step(trainer)
        trainer.checkpoint()
    train_large_step(trainer)
    if cause == "disk is full":
        (disk / "filler").write_bytes(bytes(int(1.2 * SHARD_FILE_SIZE)))
        for _ in range(3):
            with pytest.raises(Error, match="No space left"):
                trainer.checkpoint()
            assert len(list(disk.glob("*.checkpoint"))) == 4
        (disk / "filler").unlink()
    else:
        shard_pid = service.get_child("vars.0")["pid"]
        os.kill(shard_pid, signal.SIGTERM)
        wait_until(lambda: (c := service.get_child("vars.0"))["restarts"] and c["state"] == "ready")
        os.kill(service.get_child("vars.1")["pid"], signal.SIGKILL)
        wait_until(lambda: (c := service.get_child("vars.1"))["restarts"] and c["state"] == "ready")
        trainer.close()
        (trainer,) = open_trainers(service)
        assert len(list(disk.glob("*.checkpoint"))) == 5
    for _ in range(3):
        saved_step = trainer.checkpoint()
        assert len(list(disk.glob(f"*.{saved_step}.*"))) >= 2
        train_large_step(trainer)
    assert service.stop() == 0


@pytest.mark.parametrize("shard_count", [1, 2])
@pytest.mark.parametrize("has_job", [True, False])
@pytest.mark.parametrize("loss", ["one file", "directory"])
def test_stop_after_checkpoint_is_lost_saves_again(start, tmp_path, shard_count, has_job, loss):
    directory = tmp_path / "saved"
    flags = ["--shards", shard_count, "--checkpoint-dir", directory]
    service = start("vars", *flags)
    with open_trainers(service)[0] as trainer:
        train_to_step(trainer, 3)
        trainer.checkpoint()
    if not has_job:
        service.stop()
        service = start("vars", *flags)
    if loss == "directory":
        directory.rename(tmp_path / "moved")
    else:
        (directory / "vars.0.3.checkpoint").unlink()
    assert service.stop() == 0
    assert train_to_step(*open_trainers(start("vars", *flags)), 0) == [3, 3]


def test_export_during_pruning_writes_one_step(start, tmp_path, handwritten):
    directory, model = tmp_path / "saved", tmp_path / "model"
    (trainer,) = open_trainers(start("vars", "--shards=2", "--checkpoint-dir", directory))
    train_to_step(trainer, 1)
    trainer.checkpoint()
    environment = os.environ | {
        "LD_PRELOAD": str(handwritten("slow_disk")),
        "SLOW_DISK": "-2",
        "ASAN_OPTIONS": "verify_asan_link_order=0",
    }
    command = [PROGRAM, "export", "--checkpoint-dir", directory, model]
    with subprocess.Popen(command, env=environment) as process:
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        for last_step in [2, 3]:
            train_to_step(trainer, last_step)
            trainer.checkpoint()
        is_pruned = not list(directory.glob("*.1.checkpoint"))
        process.send_signal(signal.SIGCONT)
    assert is_pruned and process.returncode == 0
    assert safetensors.numpy.load_file(model)["t.rows"].tolist() == [[1], [1]]


@pytest.mark.both_fork_modes
def test_stop_without_checkpoint_dir_saves_in_state_home(start, state_home):
    service, _ = train_and_stop(start, 3)
    directory = get_autosave_directory(service)
    assert directory.parent == state_home / "rpcstack/vars"
    assert directory.stat().st_mode & 0o077 == 0
    assert train_and_stop(start, 1)[1] == 0
    assert train_and_stop(start, 4, "--checkpoint-dir", directory, "--shards=3")[1] == 3


def test_autosave_retains_last_three_and_adopted_directories(start, state_home):
    adopted = get_autosave_directory(train_and_stop(start, 1)[0])
    train_and_stop(start, 2, "--checkpoint-dir", adopted)
    directories = [get_autosave_directory(train_and_stop(start, 1)[0]) for _ in range(5)]
    untrained = start("vars", "--shards=2")
    open_trainers(untrained)[0].complete()
    assert untrained.stop() == 0
    assert set((state_home / "rpcstack/vars").iterdir()) == {adopted, *directories[-3:]}


def test_autosave_of_concurrent_services_retains_all(start, state_home):
    services = [start("vars") for _ in range(5)]
    for service in services:
        train_to_step(*open_trainers(service), 1)
        assert service.stop() == 0
    assert len(list(state_home.glob("rpcstack/vars/*/*.checkpoint"))) == 5


def test_autosave_of_several_stacks_shares_one_directory(start, state_home, tmp_path):
    services = [start("vars") for _ in range(2)]
    with Vars([service.variables["RPCSTACK_VARS"] for service in services]) as trainer:
        train_to_step(trainer, 2)
    assert [service.stop() for service in services] == [0, 0]
    directory = get_autosave_directory(services[0])
    assert run_rpcstack("export", "--checkpoint-dir", directory, tmp_path / "model").returncode == 0
    assert safetensors.numpy.load_file(tmp_path / "model")["t.rows"].tolist() == [[2], [2]]


def test_autosave_with_unusable_state_home_uses_temporary_directory(start, state_home, work):
    state_home.parent.joinpath("file").touch()
    environment = os.environ | {"XDG_STATE_HOME": str(state_home.parent / "file")}
    directory = get_autosave_directory(train_and_stop(start, 2, env=environment)[0])
    assert directory.is_relative_to(work) and len(list(directory.glob("*.checkpoint"))) == 2

    shutil.rmtree(directory.parent)
    directory.parent.touch()
    service = start("vars", env=environment)
    train_to_step(*open_trainers(service), 1)
    assert service.stop() == 1 and "has not saved its variables: cannot create" in service.log


def test_checkpoint_dir_none_discards(start, state_home, tmp_path):
    service, _ = train_and_stop(start, 1, "--checkpoint-dir=none", cwd=tmp_path)
    assert "discarding 1 variable and 1 row at step 1" in service.log
    assert not list(state_home.glob("rpcstack/vars")) and not (tmp_path / "none").exists()
