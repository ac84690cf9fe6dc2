"""Builder(executor=...), with a real Dask cluster and with a thread pool."""

import concurrent.futures
import contextlib
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import tvm
import workloads
from rpcstack.tuning import Builder
from tvm.s_tir import meta_schedule as ms

# The worker gets a private tmpfs over the directory that holds the tuner's temporary files.
WORKER_SCRIPT = 'mount -t tmpfs none "$TMPDIR" && exec "$@"'


def create_inputs(*names):
    function = workloads.create_add().with_attr("global_symbol", "main")
    modules = [tvm.IRModule({"main": function}, attrs={"name": name}) for name in names]
    return [ms.builder.BuilderInput(module, tvm.target.Target("llvm")) for module in modules]


@pytest.fixture
def dask_client(work, monkeypatch):
    from distributed import Client, LocalCluster

    monkeypatch.setattr("tempfile.tempdir", str(work))
    with contextlib.ExitStack() as cleanup:
        cluster = cleanup.enter_context(
            LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0")
        )
        for _ in range(2):
            worker = subprocess.Popen(
                [
                    *["unshare", "-rm", "sh", "-c", WORKER_SCRIPT, "sh", sys.executable, "-m"],
                    *["distributed.cli.dask_worker", cluster.scheduler_address, "--nthreads=1"],
                    *["--host=127.0.0.1", "--no-nanny", "--no-dashboard"],
                    "--dashboard-address=127.0.0.1:0",
                ]
            )
            cleanup.callback(worker.wait)
            cleanup.callback(worker.kill)
        client = cleanup.enter_context(Client(cluster))
        client.wait_for_workers(2, timeout=120)
        yield client


@pytest.mark.tuning_script
def test_dask_workers_build_with_isolation_and_survive_worker_loss(dask_client, tmp_path):
    worker_pids = set(dask_client.run(os.getpid).values())
    log_path, loss_path = tmp_path / "servers", tmp_path / "lost"

    def build(module, target, _):
        import psutil

        server = psutil.Process().parent()
        with log_path.open("a") as log:
            print(server.pid, file=log)
        name = module.attrs["name"]
        if name == "crash":
            os.abort()
        if name == "hang":
            time.sleep(600)
        if name == "lose worker" and not loss_path.exists():
            loss_path.touch()
            assert server.ppid() in worker_pids
            os.kill(server.ppid(), signal.SIGKILL)
            time.sleep(600)
        return tvm.tirx.build(module, target)

    executor = dask_client.get_executor()
    with contextlib.closing(Builder(executor=executor, f_build=build, timeout_sec=5)) as builder:
        first = builder.build(create_inputs("a", "crash", "hang", "b"))
        second = builder.build(create_inputs("c", "lose worker", "d"))
    assert "SIGABRT" in first[1].error_msg and "after 5 seconds" in first[2].error_msg
    for result in [first[0], first[3], *second]:
        kernel = tvm.runtime.load_module(result.artifact_path)["main"]
        workloads.check_binary(None, kernel, np.add, device=tvm.cpu())
    assert loss_path.exists() and len(set(log_path.read_text().split())) == 2

    dask_client.run(lambda: setattr(sys.modules["tvm"], "__version__", "0.1.other"))
    with pytest.raises(RuntimeError, match=r"worker on \S+ \(PID \d+\) has TVM 0.1.other"):
        builder.build(create_inputs("e"))
    builder.close()


def test_executor_failure_is_retried_and_then_reported():
    class FailingExecutor(concurrent.futures.Executor):
        call_count = 0

        def submit(self, *_):
            self.call_count += 1
            future = concurrent.futures.Future()
            future.set_exception(ConnectionResetError("planted"))
            return future

    executor = FailingExecutor()
    builder = Builder(executor=executor)
    with contextlib.closing(builder), pytest.raises(RuntimeError, match=r"3 times.*planted"):
        builder.build(create_inputs("a"))
    assert executor.call_count == 3
