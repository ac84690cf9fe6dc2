"""Costs of the variable service that must not grow faster than the number of variables.

The arguments are the variable counts, by default 10,000 and 100,000.
"""

import resource
import subprocess
import sys
import tempfile
import types

import numpy as np
import psutil
from rpcstack._program import Process, find_program
from rpcstack.vars import Vars
from timing import format_value, measure_median, print_row
from trainers import InterceptedTrainer, finish_step

GRADIENT = np.ones(2, np.float32)


def call_for_each_variable(trainer, variable_count, function):
    for index in range(variable_count):
        function(f"w{index}")
        if index % 1000 == 999:
            trainer.wait()
    trainer.wait()


def measure_step(endpoints, variable_count):
    """Returns the time of a step that updates one variable."""
    with Vars(endpoints) as trainer:
        call_for_each_variable(
            trainer, variable_count, lambda name: trainer.declare(name, GRADIENT, "sgd", 1)
        )
        return measure_median(lambda: (trainer.send("w0", GRADIENT), finish_step(trainer)), 0.5)


def leave_second_shard_one_step_behind(endpoints, variable_count):
    trainer = InterceptedTrainer(types.SimpleNamespace(variables={"RPCSTACK_VARS": endpoints}))
    call_for_each_variable(trainer, variable_count, lambda name: trainer.send(name, GRADIENT))
    with trainer.die_during("batch_barrier", missed_shards=[1]):
        trainer.batch_barrier()


def measure_export_cpu_time(directory):
    def get_children_cpu_time():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start_time = get_children_cpu_time()
    command = [find_program(), "export", "--checkpoint-dir", directory, f"{directory}/model"]
    subprocess.run(command, check=True)
    return get_children_cpu_time() - start_time


def measure_costs(variable_count):
    with tempfile.TemporaryDirectory() as directory:
        with Process("vars", port=0, shards=2, silent=True, checkpoint_dir=directory) as process:
            endpoints = process._variables["RPCSTACK_VARS"]
            step_seconds = measure_step(endpoints, variable_count)
            shards = psutil.Process(process.pid).children()
            memory = sum(shard.memory_full_info().uss for shard in shards)
            leave_second_shard_one_step_behind(endpoints, variable_count)
        return (
            format_value(step_seconds),
            format_value(measure_export_cpu_time(directory)),
            format_value(memory, "B"),
        )


if __name__ == "__main__":
    print_row("Variables on 2 shards", "step of one", "replaying export", "memory", first=24)
    for count in map(int, sys.argv[1:] or [10_000, 100_000]):
        print_row(f"{count:,}", *measure_costs(count), first=24)
