"""The commands, the C library and the Python package, at usual sizes and at ten times those."""

import contextlib
import pathlib
import subprocess

import harness
import numpy as np
import psutil
import rpcstack
from contenders import VARIANTS, WORK_DIRECTORY, UpstreamStack
from rpcstack._program import Process
from rpcstack.vars import Vars
from timing import (
    MIB,
    format_ratio,
    format_size,
    format_value,
    measure_median,
    measure_once,
    print_row,
    time_bare_socket,
)

LIBRARY = pathlib.Path(harness.PROGRAM).parent / "test/bench/library"


def run_command(*arguments):
    harness.run_rpcstack(*arguments, check=True, timeout=None)


def benchmark_start():
    upstream_seconds = measure_median(lambda: UpstreamStack().__exit__(), min_count=3)
    print_row(
        f"Start and stop, which takes TVM {format_value(upstream_seconds)}", *VARIANTS, first=40
    )
    variants = {
        "run true": lambda flags: measure_median(lambda: run_command("run", *flags, "true")),
        "up --detach, down": lambda flags: measure_median(
            lambda: (
                run_command("up", "--detach", "--name=bench", *flags),
                run_command("down", "--name=bench"),
            )
        ),
        "C": lambda flags: float(subprocess.check_output([LIBRARY, "start", "--silent", *flags])),
        "Python": lambda flags: measure_median(
            lambda: rpcstack.LocalRPC(
                silent=True, no_fork="--no-fork" in flags, runtime=flags[0].split("=")[1]
            ).terminate()
        ),
    }
    for name, measure in variants.items():
        durations = map(measure, VARIANTS.values())
        print_row(
            name,
            *(
                f"{format_value(duration)} {format_ratio(upstream_seconds / duration)}"
                for duration in durations
            ),
            first=40,
        )


def benchmark_commands():
    columns = {}
    for slots in 1, 6, 64:
        (file := WORK_DIRECTORY / "stack.ini").write_text(f"[server key]\nslots = {slots}\n")
        with rpcstack.LocalRPC(config=file, name="bench", runtime="builtin", silent=True) as stack:
            variants = {
                name: [name, "--name=bench"] for name in ["status", "env", "reload", "resume"]
            }
            variants |= {name: [name, "--port", stack.tracker_port] for name in ["query", "doctor"]}
            variants["check"] = ["check", "--config", file]
            columns[slots] = [
                measure_median(lambda w=arguments: run_command(*w), 0.3)
                for arguments in variants.values()
            ]
    print_row("\nCommand, by slots", *columns, first=41)
    for name, *durations in zip(variants, *columns.values(), strict=True):
        print_row(name, *map(format_value, durations), first=40)


@contextlib.contextmanager
def start_shard(**flags):
    with Process("vars", port=0, silent=True, **{"checkpoint_dir": "none"} | flags) as process:
        yield process._variables["RPCSTACK_VARS"], psutil.Process(process.pid).children()[0]


def benchmark_transfers():
    print_row(
        "\nVariables", "C send", "C get", "Python send", "Python get", "bare socket", first=24
    )
    for size in 8, 3001, 700_003, 7_000_003, 70_000_003, 1024 * MIB:
        arguments = [
            "run",
            "--silent",
            "--vars=1",
            "--mode=async",
            "--checkpoint-dir=none",
            LIBRARY,
            "vars",
            size,
        ]
        durations = [float(line) for line in harness.run_rpcstack(*arguments).stdout.split()]
        with start_shard(mode="async") as (endpoint, _), Vars(endpoint) as trainer:
            value = np.ones(size, "uint8")
            trainer.declare("value", value)
            for call in trainer.send, trainer.get:
                durations.append(
                    measure_median(lambda c=call, v=value: (c("value", v), trainer.wait()), 0.5, 3)
                )
        print_row(
            format_size(size), *map(format_value, [*durations, time_bare_socket(size)]), first=23
        )


def fill_table(trainer, row_count):
    gradient = np.ones((25000, 10), "float32")
    trainer.declare_table("table", 10, "adagrad", 0.1)
    for ids in np.arange(row_count).reshape(-1, len(gradient)):
        trainer.send("table", gradient, ids)
        trainer.batch_barrier()
        trainer.wait()


def benchmark_table(row_count):
    directory, ids = (
        WORK_DIRECTORY / f"saved-{row_count}",
        np.random.default_rng(0).integers(0, row_count, (200, 26000)),
    )
    with start_shard(checkpoint_dir=directory) as (endpoint, process), Vars(endpoint) as trainer:
        durations = [
            measure_once(lambda: fill_table(trainer, row_count)),
            measure_once(trainer.checkpoint),
        ]
        lookup_durations = [
            measure_once(lambda i=i: (trainer.prefetch("table", i), trainer.wait())) for i in ids
        ]
        memory = process.memory_info().rss
    durations.append(
        measure_once(
            lambda: Process("vars", port=0, silent=True, checkpoint_dir=directory).terminate()
        )
    )
    print_row(
        f"{row_count:,}",
        *map(format_value, [*durations, np.median(lookup_durations)]),
        format_value(memory, "B"),
        first=23,
    )


if __name__ == "__main__":
    benchmark_start()
    benchmark_commands()
    benchmark_transfers()
    print_row("\nTable, by rows", "fill", "checkpoint", "resume", "look-up", "memory", first=24)
    for row_count in 10**6, 10**7:
        benchmark_table(row_count)
