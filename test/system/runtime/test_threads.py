"""Which processors a kernel's threads may use."""

import os

import psutil
import pytest
from harness import wait_until
from tvm.error import RPCError
from workloads import load

CPUS = sorted(os.sched_getaffinity(0))


def get_affinity_masks(worker):
    return [os.sched_getaffinity(thread.id) for thread in worker.threads()]


@pytest.mark.parametrize("slots", [1, 2])
def test_thread_pool_respects_external_affinity(start, runtime, faults, slots):
    taskset = ["taskset", "-c", str(CPUS[-1])]
    stack = start("up", "--runtime", runtime, "--slots", slots, prefix=taskset)
    remote = stack.open_session()
    module = load(remote, faults)
    assert module["barriers"]() == remote.get_function("runtime.NumThreads")() == 1
    for mode in [1, -1]:
        remote.get_function("runtime.config_threadpool")(mode, 1)
        assert get_affinity_masks(psutil.Process(module["pid"]())) == [{CPUS[-1]}]


def test_command_server_gets_thread_variables(launch, tmp_path):
    (config := tmp_path / "stack.ini").write_text(
        f"[server external]\ncommand = echo $TVM_BIND_THREADS $TVM_NUM_THREADS >{tmp_path}/seen\n"
    )
    launch("up", "--port=0", "--config", config, prefix=["taskset", "-c", str(CPUS[-1])])
    wait_until(lambda: (tmp_path / "seen").exists() and (tmp_path / "seen").read_text() == "0 1\n")


@pytest.mark.parametrize("pool_mode", [1, -1, 0, -2, -3, 7])
def test_thread_pool_runs_in_every_mode(start, runtime, faults, pool_mode):
    remote = start("up", "--runtime", runtime, "--env", "TVM_NUM_THREADS=2").open_session()
    remote.get_function("runtime.config_threadpool")(pool_mode, 2)
    assert load(remote, faults)["barriers"]() == 2


@pytest.mark.parametrize(("pool_mode", "worker_mask"), [(-2, {CPUS[0]}), (-3, {CPUS[0], CPUS[-1]})])
def test_cpu_list_sets_thread_affinity(remote, faults, pool_mode, worker_mask):
    cpus = remote.get_function("ffi.Array")(str(CPUS[-1]), str(CPUS[0]))
    remote.get_function("runtime.config_threadpool")(pool_mode, 0, cpus)
    module = load(remote, faults)
    assert module["barriers"]() == 2
    assert get_affinity_masks(psutil.Process(module["pid"]())) == [{CPUS[0], CPUS[-1]}, worker_mask]


def test_cpu_list_outside_server_cpus_is_rejected(start):
    remote = start("up", "--runtime=builtin", "--cpus", CPUS[0]).open_session()
    cpus = remote.get_function("ffi.Array")(str(CPUS[0] + 1))
    with pytest.raises(RPCError, match="not among this server's"):
        remote.get_function("runtime.config_threadpool")(-3, 0, cpus)
