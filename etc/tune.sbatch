#!/bin/bash
# A tracker, and one server for each task, for the length of a tuning run:
#
#     sbatch --ntasks=8 --cpus-per-task=4 tune.sbatch python tune.py
#
# The command runs on the first node, with TVM_TRACKER_HOST, TVM_TRACKER_PORT and TVM_TRACKER_KEY.
# Whoever is admitted can run code as you. That is every user of the job's own nodes, unless
# RPCSTACK_ALLOW gives another --allow list, so on a cluster that you share, ask for --exclusive.
#SBATCH --job-name=tune
set -euo pipefail

export TVM_TRACKER_KEY=${TVM_TRACKER_KEY:-key}
get_address() { getent ahostsv4 "$(scontrol show node "$1" | grep -oP 'NodeAddr=\K\S+')" | awk 'NR == 1 { print $1 }'; }
if [ -z "${RPCSTACK_ALLOW-}" ]; then
    RPCSTACK_ALLOW=$(for node in $(scontrol show hostnames); do get_address "$node"; done | paste -sd,)
fi
name=job-$SLURM_JOB_ID
# Slurm sets SLURM_NTASKS only on request. With --nodes alone, each node runs one task.
task_count=${SLURM_NTASKS:-$((SLURM_JOB_NUM_NODES * ${SLURM_NTASKS_PER_NODE:-1}))}

trap 'kill $(jobs -p) 2>/dev/null; wait; rpcstack down --name "$name"' EXIT
variables=$(rpcstack tracker --detach --name "$name" --host "$(get_address "$SLURMD_NODENAME")" --port 0 \
    --allow "$RPCSTACK_ALLOW" --log-file "rpcstack-$name.log")
while IFS= read -r line; do export "${line?}"; done <<<"$variables"

# srun does not inherit --cpus-per-task.
srun --ntasks="$task_count" ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} \
    --output="rpcstack-$name.log" --open-mode=append \
    rpcstack server --port 0 --key "$TVM_TRACKER_KEY" --allow "$RPCSTACK_ALLOW" \
    --tracker "$TVM_TRACKER_HOST:$TVM_TRACKER_PORT" &

# Tuners size their pool of runners by the servers that they find at their start.
until [ "$(rpcstack query | grep -cF "server:$TVM_TRACKER_KEY")" -ge "$task_count" ]; do
    kill -0 $!
    sleep 0.2
done
"$@"
