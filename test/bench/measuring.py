"""The speed and accuracy of rpcstack.tuning.Runner. Arguments select parts by name."""

import contextlib
import os
import random
import statistics
import subprocess
import sys
import time

import numpy as np
import tvm
import wire
import workloads
from candidates import create_candidates, get_results
from contenders import WORK_DIRECTORY, RpcstackStack
from harness import ROOT, TVM_LIBRARIES
from rpcstack.tuning import Runner
from slow_link import create_delayed_link
from timing import format_value, measure_median, print_row
from tvm.s_tir import meta_schedule as ms

LIBRARY, DELAY_SECONDS = WORK_DIRECTORY / "candidate.o", 0.02
TURN_COUNT = 25


def create_runner(stack):
    return contextlib.closing(Runner(ms.runner.RPCConfig(stack.host, stack.port, "key")))


def time_batch(stack, inputs):
    with create_runner(stack) as runner:
        return measure_median(lambda: min(get_results(runner.run(inputs))), 3, 3)


def create_sleepers(count, min_milliseconds, max_milliseconds):
    rng = random.Random(0)
    durations = [rng.uniform(min_milliseconds, max_milliseconds) for _ in range(count)]
    return create_candidates(LIBRARY, WORK_DIRECTORY, durations)


def measure_scaling():
    print_row("Candidates of 20 to 60 ms", "1 device", "4 devices", "16 devices", first=28)
    inputs, seconds = create_sleepers(64, 20, 60), {}
    for slots in [1, 4, 16]:
        with RpcstackStack("--port=0", "--slots", slots, "--runtime=builtin") as stack:
            seconds[slots] = time_batch(stack, inputs)
    cells = (
        f"{format_value(each)} {seconds[1] / each / slots:.0%}" for slots, each in seconds.items()
    )
    print_row("a batch of 64", *cells, first=28)


def measure_cpu_time():
    inputs = create_sleepers(64, 20, 60)
    for slots, key_count in [(5, 0), (150, 0), (5, 10_000)]:
        with (
            RpcstackStack("--port=0", "--slots", slots, "--runtime=builtin") as stack,
            create_runner(stack) as runner,
        ):
            peer = wire.TrackerPeer(stack.port)
            for index in range(key_count):
                peer.offer(f"other{index}", f"other{index}:0")
            samples = []
            for _ in range(3):
                start = time.process_time()
                min(get_results(runner.run(inputs)))
                samples.append(time.process_time() - start)
        title = f"CPU time of a batch of 64, {slots} devices, {key_count} other keys"
        print_row(title, format_value(statistics.median(samples)), first=60)


def measure_small_batches():
    """Close candidates on a noisy machine are the most work, since all are timed in rounds."""
    with RpcstackStack("--port=0", "--runtime=builtin") as stack:
        for count in [1, 4, 8]:
            specs = [(3 + index / 50, "busy") for index in range(count)]
            seconds = time_batch(stack, create_candidates(LIBRARY, WORK_DIRECTORY, specs))
            print_row(f"a batch of {count}, kernels of 3 ms", format_value(seconds), first=60)


def compare_with_evaluator(runner, size):
    """Returns the median ratios of the runner, and of a second evaluator, to TVM's evaluator.

    Only adjacent times compare, since the machine's speed drifts. All run the same file, since the
    address of a loop changes its speed, and each turn has new tensors, whose pages do so too.
    """
    path = workloads.export(workloads.create_matmul(size, "main"), WORK_DIRECTORY / f"{size}.so")
    arguments = [ms.arg_info.TensorInfo("float32", [size, size])] * 3
    inputs = [ms.runner.RunnerInput(str(path), "cpu", arguments)]
    evaluator = tvm.runtime.load_module(str(path)).time_evaluator(
        "main", tvm.cpu(), number=1, repeat=5, min_repeat_ms=5
    )
    retained_tensors = []

    def evaluate():
        tensors = [tvm.runtime.tensor(np.ones((size, size), "float32")) for _ in range(3)]
        retained_tensors.append(tensors)
        return evaluator(*tensors).median

    turns = [
        (get_results(runner.run(inputs))[0] / 1e3, evaluate(), evaluate(), evaluate())
        for _ in range(TURN_COUNT)
    ]
    # The first evaluation overlaps the start of the server's next worker.
    recorded, _, evaluated, repeated = np.transpose(turns)
    return np.median(recorded / evaluated), np.median(repeated / evaluated)


@contextlib.contextmanager
def use_one_cpu():
    """Two CPUs can differ in speed for minutes, as when they share cores with other machines."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(allowed)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def measure_accuracy():
    print_row("Time / TVM's evaluator", "recorded", "the evaluator", first=40)
    for name, runtime in [("built-in", "builtin"), ("installed", TVM_LIBRARIES)]:
        with (
            use_one_cpu(),
            RpcstackStack("--port=0", f"--runtime={runtime}") as stack,
            create_runner(stack) as runner,
        ):
            for size in [16, 96, 160]:
                ratios = (f"{each:.3f}" for each in compare_with_evaluator(runner, size))
                print_row(f"{name} runtime, a product of {size}", *ratios, first=40)


def measure_round_trips():
    if os.geteuid() != 0:
        print("Round trips are not measured, since the slow link needs root.", file=sys.stderr)
        return
    with create_delayed_link(DELAY_SECONDS) as (local, remote), contextlib.ExitStack() as stacks:
        with remote.inside():
            stack = stacks.enter_context(
                RpcstackStack("--host", remote.address, "--runtime=builtin")
            )
        for count in [16, 64]:
            inputs = create_sleepers(count, 1, 3)
            with remote.inside():
                direct_seconds = time_batch(stack, inputs)
            with local.inside():
                added_seconds = time_batch(stack, inputs) - direct_seconds
            title = f"round trips for each candidate, a batch of {count}"
            print_row(title, f"{added_seconds / (2 * DELAY_SECONDS) / count:.2f}", first=60)


if __name__ == "__main__":
    source = ROOT / "test/fixtures/kernels/candidate.c"
    subprocess.run(["cc", "-std=gnu23", "-O2", "-c", "-fPIC", source, "-o", LIBRARY], check=True)
    parts = [measure_scaling, measure_cpu_time, measure_small_batches, measure_accuracy]
    for part in [*parts, measure_round_trips]:
        if part.__name__.removeprefix("measure_") in sys.argv or len(sys.argv) == 1:
            part()
