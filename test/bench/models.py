"""Whole runs of `rpcstack tune`, whose results are timed in turns with ONNX Runtime."""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx_models
from contenders import WORK_DIRECTORY
from harness import PROGRAM
from timing import format_value, print_row

ROUND_COUNT, CALLS_PER_ROUND = 15, 5


def tune_model(path, output_directory, seconds, thread_count, shapes):
    """Returns the report, and the time of the whole process."""
    command = [PROGRAM, "tune", path, f"--output={output_directory}", f"--time={seconds}"]
    command += [f"--threads={thread_count}", *(f"--shape={each}" for each in shapes)]
    start_time = time.monotonic()
    environment = os.environ | {"RPCSTACK_PYTHON": sys.executable}
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
    seconds = time.monotonic() - start_time
    return json.loads((output_directory / "report.json").read_text()), seconds


def serve_rounds(connection, path, report):
    """Runs in a process of its own, since TVM reads its thread count once and binds its threads."""
    rng = np.random.default_rng(0)
    inputs = {
        each["name"]: np.ones(each["shape"], each["dtype"])
        if "int" in each["dtype"]
        else rng.standard_normal(each["shape"]).astype(each["dtype"])
        for each in report["inputs"]
    }
    if Path(path).suffix == ".so":
        os.environ["TVM_NUM_THREADS"] = str(report["thread_count"])
        import tvm.relax

        machine = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cpu())
        function, arguments = machine["main"], list(map(tvm.runtime.tensor, inputs.values()))
    else:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = report["thread_count"]
        options.add_session_config_entry("session.force_spinning_stop", "1")  # between its runs
        function, arguments = onnxruntime.InferenceSession(path, options).run, [None, inputs]
    while connection.recv():
        times = []
        for _ in range(CALLS_PER_ROUND):
            start_time = time.perf_counter()
            function(*arguments)
            times.append(time.perf_counter() - start_time)
        connection.send(statistics.median(times))


def time_in_turns(paths, report):
    """Returns each contender's median latency, and the median of the rounds' ratios."""
    connections = []
    for path in paths:
        connection, child_end = multiprocessing.Pipe()
        multiprocessing.Process(target=serve_rounds, args=(child_end, path, report)).start()
        connections.append(connection)
    rounds = [[x.send(True) or x.recv() for x in connections] for _ in range(ROUND_COUNT + 1)][1:]
    for connection in connections:
        connection.send(False)
    ratio = statistics.median(tuned / reference for reference, tuned in rounds)
    return *map(statistics.median, zip(*rounds, strict=True)), ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="resnet18, minilm, or a file with static shapes")
    parser.add_argument("--time", type=float, default=180)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    print_row("Model", "threads", "run", "trials", "ONNX RT", "tuned", "ratio", first=16, width=10)
    for name in options.models or ["resnet18", "minilm"]:
        path, shapes = name, []
        if name == "resnet18":
            path = onnx_models.write_resnet18(WORK_DIRECTORY / "resnet18.onnx")
        elif name == "minilm":
            path, shapes = onnx_models.download_minilm(), ["input_ids=1x128"]
        for thread_count in options.threads:
            directory = WORK_DIRECTORY / f"{Path(name).stem}-{thread_count}"
            shutil.rmtree(directory, ignore_errors=True)
            report, seconds = tune_model(path, directory, options.time, thread_count, shapes)
            *latencies, ratio = time_in_turns([path, directory / "model.so"], report)
            cells = thread_count, f"{seconds:.0f} s", report["trial_count"]
            cells += (*map(format_value, latencies), f"{ratio:.2f}")
            print_row(Path(name).stem, *map(str, cells), first=16, width=10)
        if name == "resnet18":
            path = onnx_models.write_resnet18(WORK_DIRECTORY / "resnet18-10.onnx", class_count=10)
            _, seconds = tune_model(path, directory, options.time, thread_count, shapes)
            print(f"  again with another classifier: {seconds:.0f} s")


if __name__ == "__main__":
    main()
