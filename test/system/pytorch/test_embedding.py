"""Runs the checks of rpcstack.torch in the interpreter $TORCH_PYTHON, which has PyTorch."""

import os
import pathlib
import re
import subprocess

import pytest
from harness import PROGRAM
from manual import read_examples

DIRECTORY = pathlib.Path(__file__).parent
# torchrun listens on every interface.
NAMESPACE_PREFIX = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
TORCHRUN = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]


def run_with_service(*arguments):
    command = [PROGRAM, "run", "--vars=2", "--checkpoint-dir=none", "--"]
    command += [os.path.abspath(os.environ["TORCH_PYTHON"]), *arguments]
    result = subprocess.run(
        [*NAMESPACE_PREFIX, *command],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("name", ["embedding_checks.py", "tensor_input_checks.py"])
def test_one_rank_matches_local_pytorch(name):
    options = ["-q", "--tb=short", "--noconftest", f"--config-file={os.devnull}", "-Werror"]
    options += ["--show-capture=no", "-p", "no:cacheprovider"]
    run_with_service("-m", "pytest", *options, DIRECTORY / name)


def test_two_ranks_under_torchrun_match_local_embedding():
    assert run_with_service(*TORCHRUN, DIRECTORY / "train_two_ranks.py").count("matched") == 2


def test_manual_example_under_torchrun_reduces_loss(tmp_path):
    (script := tmp_path / "train.py").write_text(read_examples("rpcstack-torch.7")[0])
    losses = re.findall(r"loss (\d\.\d{3})", run_with_service(*TORCHRUN, script))
    assert len(losses) == 2 and max(map(float, losses)) < 0.05
