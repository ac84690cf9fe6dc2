"""How building scales over Dask workers, with builds that sleep: [WORKER_COUNT]."""

import contextlib
import os
import sys
import tempfile
import time

import tvm
import workloads
from distributed import Client, LocalCluster
from rpcstack.tuning import Builder
from tvm.s_tir import meta_schedule as ms

BUILD_SECONDS, BUILDS_PER_WORKER = 0.5, 8


def export_artifact(_):
    path = os.path.join(tempfile.gettempdir(), "artifact.tar")
    with open(path, "wb") as file:
        file.write(bytes(20_000))
    return path


def main(worker_count=8):
    build_input = ms.builder.BuilderInput(
        tvm.IRModule({"main": workloads.create_add()}), tvm.target.Target("llvm")
    )
    cluster = LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    )
    with cluster, Client(cluster) as client:
        builder = Builder(
            executor=client.get_executor(),
            f_build=lambda *_: time.sleep(BUILD_SECONDS),
            f_export=export_artifact,
        )
        with contextlib.closing(builder):
            for title in ["first batch, with the workers' imports", "second batch", "third batch"]:
                start_time = time.perf_counter()
                results = builder.build([build_input] * worker_count * BUILDS_PER_WORKER)
                seconds = time.perf_counter() - start_time
                assert not any(result.error_msg for result in results), results[0].error_msg
                efficiency = BUILDS_PER_WORKER * BUILD_SECONDS / seconds
                print(
                    f"{worker_count} workers, {title}: {seconds:.2f} s, {efficiency:.0%} of linear"
                )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
