"""rpcstack beside TVM's Python tracker and server, driven by the upstream client.

Arguments select rpcstack's variants by name.
"""

import contextlib
import os
import statistics
import sys
import time

import numpy as np
import tvm
import wire
import workloads
from contenders import VARIANTS, WORK_DIRECTORY, RpcstackStack, UpstreamStack
from timing import MIB, format_ratio, format_value, measure_median, print_row
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.runner import rpc_runner

BULK_SIZE = 64 * MIB


def run_trial(stack, path):
    """What MetaSchedule's RPCRunner does for one candidate, with one untimed and one timed call."""
    config = ms.runner.RPCConfig(stack.host, stack.port, "key", session_timeout_sec=10)
    evaluator = ms.runner.EvaluatorConfig(number=1, repeat=1, min_repeat_ms=0)
    session = rpc_runner.default_create_session(config)
    device = session.cpu()
    module = rpc_runner.default_upload_module(session, str(path), path.name)
    shapes = [("TENSOR", "float32", [1])] * 3
    arguments = rpc_runner.default_alloc_argument(session, device, shapes, 1)
    rpc_runner.default_run_evaluator(session, module, device, evaluator, arguments)
    rpc_runner.default_cleanup(session, path.name)


def time_trial(suffix):
    kernel = workloads.create_elementwise("main", "float32", lambda a, b: a + b, 1)
    path = workloads.export(kernel, WORK_DIRECTORY / f"empty{suffix}")
    return lambda stack: measure_median(lambda: run_trial(stack, path))


def time_round_trip(stack):
    return measure_median(tvm.rpc.connect_tracker(stack.host, stack.port).summary)


def time_to_device(stack, size=BULK_SIZE):
    array = np.ones(size, "uint8")
    tensor = tvm.runtime.empty(array.shape, "uint8", stack.open_session().cpu())
    return measure_median(lambda: tensor.copyfrom(array))


def time_from_device(stack, size=BULK_SIZE):
    return measure_median(
        tvm.runtime.tensor(np.ones(size, "uint8"), stack.open_session().cpu()).numpy
    )


def time_upload(stack, size=BULK_SIZE):
    session, data = stack.open_session(), bytearray(os.urandom(size))
    return measure_median(lambda: session.upload(data, "file"))


def time_zero_copy_write(stack):
    session, data = wire.Session.lease(stack, initialise=False), os.urandom(BULK_SIZE)
    session.initialise()
    tensor = wire.Tensor(session.allocate([BULK_SIZE]), [BULK_SIZE])
    return measure_median(lambda: session.write(tensor, data))


def time_small_call(stack):
    function = stack.open_session().get_function("runtime.NumThreads")
    return measure_median(function)


CASES = [
    ("lease, connect, release", 50, lambda stack: measure_median(stack.open_session)),
    ("one trial, empty kernel, from .so", 20, time_trial(".so")),
    ("the same from .tar", 10, time_trial(".tar")),
    ("tracker round trip", 100, time_round_trip),
    ("64 MiB to the device", 3, time_to_device),
    ("64 MiB from the device", 1.8, time_from_device),
    ("64 MiB file upload", 2, time_upload),
    ("64 MiB to the device, client without copies", 8, time_zero_copy_write),
    ("one small call", 0.9, time_small_call),
]


def time_start(factory, runs):
    durations = []
    for _ in range(runs):
        start = time.perf_counter()
        with factory():
            durations.append(time.perf_counter() - start)
    return statistics.median(durations)


def print_comparison(name, target, baseline, measured, unit="s", last=""):
    cells = [f"{format_value(value, unit)} {format_ratio(baseline / value)}" for value in measured]
    print_row(name, f"{target}x", format_value(baseline, unit), *cells, last)


def time_kernel(stack, path, name, shape, milliseconds=100):
    session = stack.open_session()
    module = workloads.load(session, path)
    tensors = [tvm.runtime.tensor(np.ones(shape, "float32"), session.cpu()) for _ in range(3)]
    return module.time_evaluator(name, session.cpu(), min_repeat_ms=milliseconds)(*tensors).mean


def compare_kernel_times():
    """Alternates between the stacks, so that the machine's drift affects each equally."""
    os.environ["TVM_NUM_THREADS"] = str(len(os.sched_getaffinity(0)))
    kernels = {
        "vector add, 4096 floats": (workloads.create_add(size=4096), "add", (4096,)),
        "matrix product, 128": (workloads.create_matmul(128), "matmul", (128, 128)),
        "the same, parallel, 256": (workloads.create_parallel_matmul(256), "matmul", (256, 256)),
    }

    print_row(
        "\nKernel times as reported (median, spread)", "TVM", "built-in", "installed", first=47
    )
    with (
        UpstreamStack() as upstream,
        RpcstackStack(*VARIANTS["built-in"]) as a,
        RpcstackStack(*VARIANTS["installed"]) as b,
    ):
        for title, (function, name, shape) in kernels.items():
            path = workloads.export(function, WORK_DIRECTORY / "kernel.tar")
            rounds = [
                [time_kernel(s, path, name, shape) for s in (upstream, a, b)] for _ in range(15)
            ]
            low, middle, high = np.percentile(rounds, [25, 50, 75], axis=0)
            spreads = (high - low) / middle
            print_row(
                title, *(f"{format_value(m)} {s:.0%}" for m, s in zip(middle, spreads, strict=True))
            )
    del os.environ["TVM_NUM_THREADS"]


def main():
    variants = sys.argv[1:] or VARIANTS
    factories = [lambda name=name: RpcstackStack(*VARIANTS[name]) for name in variants]
    print_row("Time, and how many times better than TVM", "target", "TVM", *variants, "client busy")
    starts = [time_start(factory, 30) for factory in factories]
    print_comparison("start until a device is free", 50, time_start(UpstreamStack, 3), starts)
    memory = []
    for factory in [UpstreamStack, *factories]:
        with factory() as stack:  # alone, so that it shares pages with no other
            memory.append(stack.get_memory_size())
    print_comparison("idle memory (PSS)", 10, memory[0], memory[1:], "B")
    with contextlib.ExitStack() as running:
        stacks = [running.enter_context(factory()) for factory in [UpstreamStack, *factories]]
        for name, target, measure in CASES:
            baseline = measure(stacks[0])
            start_times = time.perf_counter(), time.thread_time()
            measured = [measure(stack) for stack in stacks[1:]]
            busy = (time.thread_time() - start_times[1]) / (time.perf_counter() - start_times[0])
            print_comparison(name, target, baseline, measured, last=f"{busy:.0%}")
    compare_kernel_times()


if __name__ == "__main__":
    main()
