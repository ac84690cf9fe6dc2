"""etc/tune.sbatch, with scripts in place of Slurm's commands. test/slurm.sh uses the real ones."""

import os
import pathlib
import subprocess

import pytest
from harness import PROGRAM, ROOT
from simulated_boards import write_script

SCONTROL = 'case $2 in hostnames) echo node;; *) echo "NodeAddr=127.0.0.1";; esac'
SRUN = """
count=${1#--ntasks=}
while [ "${1#--}" != "$1" ]; do shift; done
trap 'kill $tasks; wait' TERM
for task in $(seq "$count"); do "$@" >/dev/null & tasks="$tasks $!"; done
wait
"""


@pytest.mark.parametrize(
    ("variables", "server_count"),
    [({}, 2), ({"SLURM_NTASKS": "3"}, 3), ({"SLURM_NTASKS_PER_NODE": "2"}, 4)],
)
def test_job_waits_for_one_server_per_task(tmp_path, variables, server_count):
    write_script(tmp_path / "bin/scontrol", SCONTROL)
    write_script(tmp_path / "bin/srun", SRUN)
    environment = os.environ | variables
    environment |= {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURMD_NODENAME": "node"}
    environment["PATH"] = f"{tmp_path}/bin:{pathlib.Path(PROGRAM).parent}:{os.environ['PATH']}"
    command = ["bash", ROOT / "etc/tune.sbatch", "rpcstack", "query"]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=60)
    assert output.count("server:key") == server_count
