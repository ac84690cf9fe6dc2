"""The example trainer, and how ranks are launched."""

import os
import pathlib
import signal
import subprocess

import numpy as np
import pytest
from harness import PROGRAM, get_descendants, is_alive, read_pid, run_rpcstack

TRAIN = str(pathlib.Path(PROGRAM).parent / "examples/train")


def run_example(shard_count, ranks, *arguments, flags=()):
    result = run_rpcstack(
        "run", "--port=0", "--vars", shard_count, "--ranks", ranks, *flags, TRAIN, *arguments
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def parse_loss(lines):
    assert lines[-1].startswith("final loss ")
    return float(lines[-1].split()[-1])


def test_four_ranks_on_two_shards_match_one_process(mode):
    single_process_loss, distributed_loss = (
        parse_loss(run_example(1, 1, flags=mode)),
        parse_loss(run_example(2, 4, flags=mode)),
    )
    assert single_process_loss < 0.6 and distributed_loss == pytest.approx(
        single_process_loss, abs=1e-6
    )
    assert (
        parse_loss(run_example(1, 1, "--steps=1"))
        > 0.6
        > parse_loss(run_example(2, 3, flags=["--mode=async"]))
    )


@pytest.mark.parametrize("target_process", ["train", "rpcstack-vars"])
def test_killed_and_resumed_run_equals_uninterrupted_run(launch, tmp_path, target_process):
    def get_checkpoint_flags(name):
        return ["--checkpoint-dir", tmp_path / name]

    schedule = ["--steps=600", "--checkpoint-every=50"]
    expected = run_example(2, 3, *schedule, flags=get_checkpoint_flags("unbroken"))
    endless = ["--steps=999999", "--checkpoint-every=50"]
    interrupted = launch(
        "run", "--port=0", "--vars=2", "--ranks=3", *get_checkpoint_flags("broken"), TRAIN, *endless
    )
    assert interrupted.process.stdout.readline() == "saved step 50\n"
    next(p for p in get_descendants(interrupted.process.pid) if p.name() == target_process).kill()
    assert interrupted.process.wait() != 0

    resumed = run_example(2, 3, *schedule, flags=get_checkpoint_flags("broken"))
    resumed_step = int(resumed[0].removeprefix("resuming from step "))
    if resumed_step > 600:  # it advanced further before the kill
        expected = run_example(
            2, 3, f"--steps={resumed_step}", schedule[1], flags=get_checkpoint_flags("unbroken")
        )
    assert resumed[-1] == expected[-1]


def test_two_runs_are_bit_identical(tmp_path):
    for name in "ab":
        run_example(
            2, 1, "--steps=20", "--checkpoint-every=20", flags=["--checkpoint-dir", tmp_path / name]
        )
        run_rpcstack("export", "--checkpoint-dir", tmp_path / name, tmp_path / name / "model")
    assert (tmp_path / "a/model").read_bytes() == (tmp_path / "b/model").read_bytes()
    assert run_example(2, 4) == run_example(2, 4)


def test_libsvm_input_is_parsed_and_validated(tmp_path):
    features = np.random.default_rng(0).integers(0, 20, (3000, 2))
    lines = [f"{'+1' if a % 2 else '-1'} {a}:1 {b + 20}:0.5" for a, b in features]
    file = tmp_path / "clicks.svm"
    file.write_text("\n".join(lines))
    expected = run_example(2, 2, file)
    assert parse_loss(expected) < 0.2
    file.write_text("\ufeff# clicks\r\n\r\n" + " # note\r\n".join(lines).replace(" ", "\t "))
    assert run_example(2, 2, file) == expected
    file.write_text("1 1:1\n0 2;1\n")
    assert (
        "clicks.svm:2: '2;1' is not INDEX:VALUE"
        in run_rpcstack("run", "--vars=1", TRAIN, file).stderr
    )


@pytest.mark.parametrize(
    ("rank", "size"),
    [
        ("RANK", "WORLD_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_NTASKS"),
    ],
)
def test_rank_is_read_from_other_launchers(start, rank, size):
    environment = os.environ | start("vars", "--shards=2").variables | {size: "2"}
    trainers = [
        subprocess.Popen([TRAIN, "--steps=9"], env=environment | {rank: n}, stdout=subprocess.PIPE)
        for n in "01"
    ]
    outputs = [trainer.communicate()[0].decode().splitlines() for trainer in trainers]
    assert outputs == [run_example(2, 2, "--steps=9"), []]


def test_failing_rank_stops_all_ranks(launch, tmp_path):
    script = f"echo $$ >{tmp_path}/$RPCSTACK_RANK-of-$RPCSTACK_RANKS; exec sleep 600"
    stack = launch("run", "--port=0", "--vars=1", "--ranks=3", "sh", "-c", script)
    ranks = [read_pid(tmp_path / f"{rank}-of-3") for rank in range(3)]
    ranks[1].send_signal(signal.SIGUSR1)
    assert stack.process.wait() == 128 + signal.SIGUSR1 and not any(map(is_alive, ranks))
    assert "rank 1 ended with status 138" in stack.log


def test_default_shard_port_avoids_tracker_range():
    endpoint = run_rpcstack("run", "--vars=1", "printenv", "RPCSTACK_VARS").stdout
    assert 9290 <= int(endpoint.split(":")[1]) < 12345
