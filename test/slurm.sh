#!/bin/sh
# usage: test/slurm.sh PYTHON
# Runs etc/tune.sbatch on a Slurm of one node, in namespaces that vanish with it. It takes root.
set -eu
if [ $$ != 1 ]; then exec unshare --pid --fork --mount-proc --net --uts sh "$0" "$@"; fi

python=$PWD/$1 root=$PWD directory=$(mktemp -d)
trap 'rm -rf "$directory"' EXIT
ip link set lo up
hostname localhost
export SLURM_CONF="$directory/slurm.conf" PATH="$root/build:$PATH" XDG_RUNTIME_DIR="$directory"
cd "$directory"
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthType=auth/none
CredType=cred/none
SlurmUser=root
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation=$directory
SlurmdSpoolDir=$directory
SlurmctldPidFile=$directory/slurmctld.pid
SlurmdPidFile=$directory/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
END
# Slurm's look-ups want an address besides loopback, and this one leads nowhere.
ip link add nowhere up type bridge
ip address add 10.9.2.1/32 dev nowhere
slurmctld -D >slurmctld.log 2>&1 &
slurmd -D >slurmd.log 2>&1 &

PYTHONPATH=$root/test/support timeout 300 sbatch --wait --ntasks=2 --output=job.log "$root/etc/tune.sbatch" \
    sh -c "rpcstack query && $python $root/test/support/tune.py $directory/tuning >tuning.log 2>&1" ||
    { tail ./*.log; exit 1; }
test "$(grep -c server:key job.log)" = 2
grep 'trials measured; the best is right' tuning.log
if pgrep rpcstack; then exit 1; fi
echo "1 passed, 0 failed"
