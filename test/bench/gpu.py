"""A model, transfers and tuning runs on a CUDA GPU, beside TVM's tracker and server."""

import os
import statistics
import sys

import gpu_workloads
import numpy as np
import tuning_workloads
import tvm
import workloads
from contenders import VARIANTS, WORK_DIRECTORY, RpcstackStack, UpstreamStack
from timing import MIB, format_ratio, format_value, measure_median, print_row

from tuning import run_tuning, time_winners


def time_first_tensor(stack):
    return measure_median(
        lambda: tvm.runtime.empty([1], "uint8", stack.open_session().cuda()), min_count=3
    )


def time_to_gpu(stack):
    array = np.ones(64 * MIB, "uint8")
    tensor = tvm.runtime.empty(array.shape, "uint8", stack.open_session().cuda())
    return measure_median(lambda: tensor.copyfrom(array), min_count=3)


def time_from_gpu(stack):
    tensor = tvm.runtime.tensor(np.ones(64 * MIB, "uint8"), stack.open_session().cuda())
    return measure_median(tensor.numpy, min_count=3)


def print_comparison(title, baseline, measured):
    print_row(
        title,
        format_value(baseline),
        format_value(measured),
        format_ratio(baseline / measured),
        first=36,
        width=11,
    )


def compare_serving():
    os.environ[gpu_workloads.FALLBACK] = "1"
    model = gpu_workloads.export_model(
        tuning_workloads.create_network(), WORK_DIRECTORY / "model.tar"
    )
    del os.environ[gpu_workloads.FALLBACK]

    def time_loading(stack):
        return measure_median(lambda: workloads.load(stack.open_session(), model), min_count=3)

    print_row("Work", "TVM", "rpcstack", "faster", first=36, width=11)
    with UpstreamStack() as upstream, RpcstackStack(*VARIANTS["installed"]) as stack:
        for title, measure in [
            ("lease, and a first tensor", time_first_tensor),
            ("lease, and load a model's source", time_loading),
            ("64 MiB to the GPU", time_to_gpu),
            ("64 MiB from the GPU", time_from_gpu),
        ]:
            print_comparison(title, measure(upstream), measure(stack))
        rounds = [
            [gpu_workloads.run_inference(s.open_session(), model)[1] for s in (upstream, stack)]
            for _ in range(7)
        ]
    print_comparison(
        "the model's reported time", *map(statistics.median, zip(*rounds, strict=True))
    )


def compare_tuning(workload):
    baseline, measured = runs = [
        run_tuning(each, workload, 128) for each in ["upstream-rpc", "rpcstack"]
    ]
    time_winners(workload, runs)
    print_comparison(f"{workload}, tuning", baseline["seconds"], measured["seconds"])
    print_comparison(
        f"{workload}, best kernel", baseline["kernel_seconds"], measured["kernel_seconds"]
    )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["serving", *tuning_workloads.ON_GPU]:
        compare_serving() if part == "serving" else compare_tuning(part)
