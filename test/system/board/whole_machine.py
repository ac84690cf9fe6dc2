"""For `make test-machine`: an aarch64 machine with Debian's kernel, BusyBox and Dropbear."""

import os
import shutil
import subprocess
import sys

import pytest
from harness import PROGRAM, ROOT, find_free_port, wait_until
from simulated_boards import write_script
from tutorial import follow_tutorial

MACHINE = ROOT / "build/machine"
TARGET = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "num-cores": 1}
INIT_SCRIPT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir -p /proc /dev /tmp /etc/dropbear
mount -t proc none /proc
mount -t devtmpfs none /dev
for round in 1 2 3; do for module in /*.ko; do insmod $module 2>&-; done; done
ifconfig eth0 10.0.2.15 up
echo root::0:0::/root:/bin/sh >/etc/passwd
chmod 700 / /root
exec /usr/sbin/dropbear -FERs
"""
TUNING_SCRIPT = f"""
import pathlib, sys
sys.path.insert(0, "{ROOT}/test/support")
import numpy as np, rpcstack.tuning, tvm, workloads
from tvm.s_tir import meta_schedule as ms

target, function = tvm.target.Target({TARGET}), workloads.create_matmul(32, "main")
with rpcstack.tuning.as_default():
    database = ms.tune_tir(function, target, "tuned", 64, num_trials_per_iter=16)
times = [float(record.run_secs[0]) for record in database.get_all_tuning_records()]
print(sum(time < 1 for time in times), "of", len(times), "trials were measured")
best = ms.tir_integration.compile_tir(database, function, target)
remote = ms.runner.RPCConfig._normalized(None).connect_server()
module = workloads.load(remote, workloads.export(best.mod, pathlib.Path("a.tar"), target))
workloads.check_binary(remote, module["main"], np.matmul, shape=(32, 32))
"""


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("machine"), find_free_port()
    root = shutil.copytree(MACHINE / "root", directory / "root", symlinks=True)
    (root / "init").write_text(INIT_SCRIPT)
    (root / "init").chmod(0o755)
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", directory / "key"], check=True)
    (root / "root/.ssh").mkdir(parents=True)
    shutil.copy(directory / "key.pub", root / "root/.ssh/authorized_keys")
    subprocess.run(
        "find . | cpio -oH newc -R 0:0 --quiet >../initrd", shell=True, cwd=root, check=True
    )
    # Dropbear creates a new host key at each boot.
    options = (
        f"-F none -i {directory}/key -p {port} -l root -o HostName=127.0.0.1 -o LogLevel=error"
    )
    options += " -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o IdentityAgent=none"
    ssh = write_script(directory / "bin/ssh", f'exec /usr/bin/ssh {options} "$@"')
    command = f"""qemu-system-aarch64 -M virt -cpu cortex-a53 -m 1G
        -display none -serial file:console
        -kernel {next(MACHINE.glob("kernel/boot/vmlinuz-*"))} -initrd initrd -append quiet
        -device virtio-net-device,netdev=n
        -netdev user,id=n,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:22"""
    with (
        subprocess.Popen(command.split(), cwd=directory) as qemu,
        pytest.MonkeyPatch.context() as patch,
    ):
        try:
            patch.setenv("PATH", f"{ssh.parent}:{os.environ['PATH']}")
            wait_until(
                lambda: subprocess.call([ssh, "-qoConnectTimeout=3", "board", "true"]) == 0, 120
            )
            yield
        finally:
            qemu.kill()


@pytest.mark.timeout(900)
def test_tutorial_runs_on_emulated_machine(machine, tmp_path):
    findings, _, _ = follow_tutorial(tmp_path, "board", tuning_seconds=120)
    assert "aarch64-linux-gnu" in findings


@pytest.mark.timeout(900)
def test_tuning_continues_across_reboot(machine, tmp_path):
    (tmp_path / "tune.py").write_text(TUNING_SCRIPT)
    command = [
        PROGRAM,
        "run",
        "--port=0",
        "--log-file=log",
        "--ssh=board",
        "--",
        sys.executable,
        "tune.py",
    ]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as tuner:
        records = tmp_path / "tuned/database_tuning_record.json"
        wait_until(lambda: records.exists() and records.read_text().count("\n") >= 32, 600)
        subprocess.run(["ssh", "board", "reboot -f >&- 2>&- &"], check=False, timeout=30)
        output = tuner.communicate()[0]
    log = (tmp_path / "log").read_text()
    assert tuner.returncode == 0 and "64 of 64 trials were measured" in output, output + log
    assert "the board was lost" in log and "the board is back" in log
