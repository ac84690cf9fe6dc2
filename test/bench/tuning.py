"""Whole tuning processes, TVM's default script beside rpcstack's, with one-thread kernels.

Finished runs are kept under build/bench/tuning and not repeated. TVM's runs take hours in all.
"""

import argparse
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import tuning_kernels
from harness import ROOT
from timing import format_value, print_row

RUNS_DIRECTORY = ROOT / "build/bench/tuning"
ROUND_COUNT = 15


def get_children_cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def run_tuning(contender, workload, trial_count, processor="avx2", seed=1):
    """Returns the run's wall and CPU seconds, those until its first build, and its directory."""
    arguments = list(map(str, [contender, workload, processor, seed, trial_count]))
    directory = RUNS_DIRECTORY / "-".join(arguments)
    summary_path = directory / "summary.json"
    if not summary_path.exists():
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        command = [sys.executable, Path(__file__).with_name("tuning_run.py"), *arguments, directory]
        start_time, start_cpu_seconds = time.time(), get_children_cpu_seconds()
        with (directory / "output").open("w") as output:
            subprocess.run(command, stdout=output, stderr=output, check=True)
        summary = {
            "seconds": time.time() - start_time,
            "cpu_seconds": get_children_cpu_seconds() - start_cpu_seconds,
            "startup_seconds": float((directory / "first_build_time").read_text()) - start_time,
        }
        summary_path.write_text(json.dumps(summary))
    return json.loads(summary_path.read_text()) | {"directory": directory}


def time_winners(workload, runs, processor="avx2"):
    """Sets each run's kernel_seconds, and returns ONNX Runtime's or None. All take turns."""
    timers = [
        tuning_kernels.create_winner_timer(workload, processor, each["directory"]) for each in runs
    ]
    reference_timer = tuning_kernels.create_onnx_runtime_timer(workload) or (lambda: 0)
    rounds = [[timer() for timer in [*timers, reference_timer]] for _ in range(ROUND_COUNT)]
    *medians, reference_seconds = map(statistics.median, zip(*rounds, strict=True))
    for run, seconds in zip(runs, medians, strict=True):
        run["kernel_seconds"] = seconds
    return reference_seconds or None


def get_geometric_mean(runs, figure):
    return statistics.geometric_mean(each[figure] for each in runs)


def compare_contenders(workload, processor, options, ratios):
    """Prints a row for each contender, and adds the ratios to TVM's run to `ratios`."""
    groups = {}
    if "upstream" in options.contender:
        groups["upstream", 256] = [run_tuning("upstream", workload, 256, processor)]
    for trial_count in options.trials if "rpcstack" in options.contender else []:
        groups["rpcstack", trial_count] = [
            run_tuning("rpcstack", workload, trial_count, processor, seed) for seed in options.seeds
        ]
    reference_seconds = time_winners(
        workload, [run for runs in groups.values() for run in runs], processor
    )
    upstream = groups.get(("upstream", 256))
    for (contender, trial_count), runs in groups.items():
        figures = ["seconds", "cpu_seconds", "startup_seconds", "kernel_seconds"]
        kernel_seconds = get_geometric_mean(runs, "kernel_seconds")
        row = {
            "speed-up": upstream
            and get_geometric_mean(upstream, "seconds") / get_geometric_mean(runs, "seconds"),
            "kernel/TVM": upstream
            and kernel_seconds / get_geometric_mean(upstream, "kernel_seconds"),
            "kernel/ORT": reference_seconds and kernel_seconds / reference_seconds,
        }
        print_row(
            f"{workload} {processor} {contender} {trial_count}",
            *(format_value(get_geometric_mean(runs, figure)) for figure in figures),
            *(f"{ratio:.3f}" if ratio else "" for ratio in row.values()),
            first=36,
            width=11,
        )
        for name, ratio in row.items():
            if ratio and contender == "rpcstack":
                ratios.setdefault(f"{name} after {trial_count} trials", []).append(ratio)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    kernels, processors = list(tuning_kernels.KERNELS), list(tuning_kernels.PROCESSORS)
    contenders = ["upstream", "rpcstack"]
    parser.add_argument("--workload", nargs="+", choices=[*kernels, "network"], default=kernels)
    parser.add_argument("--contender", nargs="+", choices=contenders, default=contenders)
    parser.add_argument("--processor", nargs="+", choices=processors, default=["avx2", "avx512"])
    parser.add_argument("--trials", nargs="+", type=int, default=[32, 128], help="rpcstack's")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="rpcstack's")
    options = parser.parse_args()
    os.environ["TVM_NUM_THREADS"] = "1"
    print("ONNX Runtime (ORT) uses this machine's widest vectors, whatever --processor is.")
    headings = ["wall", "CPU", "start-up", "kernel", "speed-up", "kernel/TVM", "kernel/ORT"]
    print_row("", *headings, first=36, width=11)
    ratios = {}
    for processor in options.processor:
        for workload in options.workload:
            compare_contenders(workload, processor, options, ratios)
    for name, values in ratios.items():
        mean = statistics.geometric_mean(values)
        print(f"{name}: geometric mean {mean:.3f}, from {min(values):.3f} to {max(values):.3f}")


if __name__ == "__main__":
    main()
