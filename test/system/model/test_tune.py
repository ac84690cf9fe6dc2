"""`rpcstack tune` and tune_model(), from a file to an artifact that runs without rpcstack."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import termios

import numpy as np
import onnx_models
import onnxruntime
import pytest
import tvm
from harness import PROGRAM, ROOT, run_rpcstack, wait_until
from rpcstack import Error
from rpcstack.model import _operators
from rpcstack.tuning import tune_model
from simulated_boards import create_emulated_board
from tvm import relax

EXPORTS = sorted((ROOT / "test/fixtures/models").glob("*.onnx"))
NO_TUNING = "--time=0.001"
# The recipe of rpcstack-models(7), in a process that has not imported rpcstack.
UPSTREAM_SCRIPT = """
import sys, numpy as np, tvm, tvm.relax
module = tvm.runtime.load_module(sys.argv[1])
machine = tvm.relax.VirtualMachine(module, tvm.cpu())
inputs = map(tvm.runtime.tensor, np.load(sys.argv[2]).values())
np.save(sys.argv[3], machine["main"](*inputs).numpy())
"""


def check_with_upstream_tvm(path, output, inputs):
    inputs_path, result_path = output.parent / "inputs.npz", output.parent / "result.npy"
    np.savez(inputs_path, **inputs)
    arguments = output / "model.so", inputs_path, result_path
    subprocess.run([sys.executable, "-c", UPSTREAM_SCRIPT, *arguments], check=True)
    (expected,) = onnxruntime.InferenceSession(path).run(None, inputs)
    np.testing.assert_allclose(np.load(result_path), expected, atol=1e-4)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def count_records(output):
    paths = output.glob("tuning/*/database_tuning_record.json")
    return sum(len(path.read_text().splitlines()) for path in paths)


def test_interrupted_resnet_is_tuned_checked_and_loads_in_upstream_tvm(tmp_path, output):
    path = onnx_models.write_resnet18(tmp_path / "resnet18.onnx", image_size=96)
    command = [PROGRAM, "tune", path, "--output", output, "--time=3600", "--threads=2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: count_records(output) > 24 or process.poll() is not None, 300)
        finally:
            process.send_signal(signal.SIGINT)
        summary = process.stdout.read()
    report = json.loads((output / "report.json").read_text())
    assert (process.returncode, report["stop_reason"]) == (0, "interrupted")
    assert report["tuned_kernel_count"] == report["kernel_count"] < report["trial_count"]
    assert report["max_relative_error"] < 1e-4 and report["target"]["num-cores"] == 2
    assert report["kernels"][0]["nodes"][0] in summary and len(summary.splitlines()) == 10
    assert (output / "latency.png").read_bytes().startswith(b"\x89PNG")
    image = np.random.default_rng(1).standard_normal((1, 3, 96, 96), "float32")
    check_with_upstream_tvm(path, output, {"image": image})


def test_transformer_on_board_uses_inputs_file(tune, via, tmp_path, output):
    tokens = np.array([[101, 7592, 2088, 29000, 102, 0, 0]], "int32")
    inputs = {"input_ids": tokens, "attention_mask": tokens > 0, "token_type_ids": tokens * 0}
    np.savez(tmp_path / "sentence.npz", **inputs)
    path = onnx_models.download_minilm()
    report = tune(path, *via, "--inputs", tmp_path / "sentence.npz", "--time=40")
    assert report["outputs"] == [
        {"name": "last_hidden_state", "dtype": "float32", "shape": [1, 7, 384]}
    ]
    assert report["max_relative_error"] < 1e-4 and not report["skipped_steps"]
    assert [each["last_error"] for each in report["kernels"] if each["last_error"]] == []
    assert report["stderr"] == ""
    check_with_upstream_tvm(path, output, {k: v.astype("int64") for k, v in inputs.items()})


def test_quantized_transformer_is_within_its_tolerance(tune):
    report = tune(
        onnx_models.download_minilm("model_quantized.onnx"), "--shape=input_ids=1x16", NO_TUNING
    )
    assert report["max_relative_error"] < report["tolerance"] == 0.1


@pytest.mark.parametrize("path", EXPORTS, ids=lambda path: path.stem)
def test_pytorch_export_with_dynamic_batch_matches(output, path):
    report = tune_model(path, output, shape={"image": (3, 3, 12, 12)}, time_seconds=0.001)
    assert [(each["dtype"], each["shape"]) for each in report["outputs"]] == [
        ("float32", [3, 5]),
        ("int64", [3]),
    ]
    assert report["max_relative_error"] < 1e-5


def test_later_runs_reuse_only_matching_records(tune, write_classifier, output, stack):
    farm = "--tracker", stack.address, "--key=key"
    first = tune(write_classifier(node_name="a'$(b)\x1b[2J\n"), *farm)
    assert first["stop_reason"] == "converged" and count_records(output) == first["trial_count"] > 3
    assert "\x1b" not in first["stdout"] and r"a'$(b)\x1b[2J\n" in first["stdout"]
    assert tune(write_classifier(), *farm)["trial_count"] == 0

    changed = tune(write_classifier(class_count=5), *farm)
    assert [each["nodes"] for each in changed["kernels"] if each["trial_count"]] == [["classifier"]]
    assert changed["tuned_kernel_count"] == 3

    other = tune(write_classifier(class_count=5), *farm, '--target={"kind": "llvm"}', NO_TUNING)
    assert other["tuned_kernel_count"] == 0 and len(list(output.glob("tuning/*"))) == 2

    for path in output.glob("tuning/*/database_tuning_record.json"):
        path.write_text(path.read_text().replace('"root"', '"missing"'))
    files = read_files(output)
    result = run_rpcstack("tune", write_classifier(), "--output", output, *farm)
    assert result.returncode == 1 and "a tuned schedule in" in result.stderr
    assert read_files(output) == files


def test_mismatch_names_first_wrong_kernel_and_keeps_earlier_output(
    write_classifier, output, monkeypatch
):
    tune_model(write_classifier(), output, time_seconds=0.001)
    library, pack_weights = (output / "model.so").read_bytes(), _operators.pack_weights
    monkeypatch.setattr(
        _operators, "pack_weights", lambda x, columns: pack_weights(x[::-1], columns)
    )
    with pytest.raises(Error, match=r"differs from that of ONNX Runtime.*convolution.*'features'"):
        tune_model(write_classifier(), output)
    assert (output / "model.so").read_bytes() == library
    assert not list(output.glob(".*"))


def test_index_out_of_range_gives_nan(output, tmp_path):
    graph, table = onnx_models.GraphBuilder(), np.arange(96, dtype="float32").reshape(3, 32)
    result = graph.Gather(table, graph.add_input("ids", [4], "int64"))
    tune_model(graph.save(tmp_path / "table.onnx", result), output, time_seconds=0.001)
    machine = relax.VirtualMachine(tvm.runtime.load_module(str(output / "model.so")), tvm.cpu())
    rows = machine["main"](tvm.runtime.tensor(np.array([2, -3, 3, -4]))).numpy()
    np.testing.assert_array_equal(rows, [table[2], table[0], *np.full((2, 32), np.nan)])


def test_relax_module_matches_numpy(output, tmp_path):
    weights = np.random.default_rng(0).standard_normal((20, 9), "float32")
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType([5, 20], "float32"))
    with builder.function("main", [x]):
        product = builder.emit(relax.op.matmul(x, relax.const(weights)))
        builder.emit_func_output(relax.op.cumsum(relax.op.nn.relu(product), axis=1))
    report = tune_model(builder.get(), output, time_seconds=0.001)
    assert report["kernel_count"] == 2
    data = np.random.default_rng(1).standard_normal((5, 20), "float32")
    machine = relax.VirtualMachine(tvm.runtime.load_module(str(output / "model.so")), tvm.cpu())
    expected = np.maximum(data @ weights, 0).cumsum(axis=1)
    np.testing.assert_allclose(
        machine["main"](tvm.runtime.tensor(data)).numpy(), expected, atol=1e-4
    )


def test_example_rebuilds_with_its_documented_command(write_classifier, output):
    tune_model(write_classifier(), output, time_seconds=0.001)
    (output / "run_model").unlink()
    source = (output / "run_model.c").read_text()
    command = next(line for line in source.splitlines() if " cc " in line).lstrip(" *")
    subprocess.run(f"{command} -Wall -Werror", shell=True, cwd=output, check=True)
    tidy = ["clang-tidy-22", "--quiet", f"--config-file={ROOT}/.clang-tidy", "run_model.c", "--"]
    subprocess.run([*tidy, "-isysteminclude"], cwd=output, check=True)
    printed = json.loads(subprocess.check_output(output / "run_model"))
    assert printed["outputs"] == [{"shape": [1, 3], "first_values": "0 0 0"}]
    result = subprocess.run([output / "run_model", output / "report.json"], capture_output=True)
    assert result.returncode == 1 and b"its size is not the input's" in result.stderr


def test_dask_cluster_builds_and_terminal_shows_progress(write_classifier, output):
    from distributed import LocalCluster

    terminal, child_end = pty.openpty()
    termios.tcsetwinsize(child_end, (24, 100))
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster:
        flags = "--output", output, "--build-scheduler", cluster.scheduler_address, NO_TUNING
        subprocess.run([PROGRAM, "tune", write_classifier(), *flags], stderr=child_end, check=True)
        assert cluster.scheduler.n_tasks >= 3
    os.close(child_end)
    with open(terminal, "rb", buffering=0) as file:
        assert b"compiling" in file.read(4096)


def test_aarch64_board_without_python_runs_example(tune, write_classifier, tmp_path, output):
    root, path = tmp_path / "root", write_classifier()
    via = create_emulated_board(root, "aarch64")
    shutil.copytree("/usr/aarch64-linux-gnu/lib", root / "lib")
    report = tune(path, "--via", via)
    assert report["tuned_kernel_count"] == 3 and not report["skipped_steps"]
    assert "downloading apache-tvm " in report["stderr"]
    assert "downloading" not in tune(path, "--via", via, NO_TUNING)["stderr"]

    shutil.copytree(output, root / "shipped")
    image = np.random.default_rng(1).standard_normal((1, 4, 3, 3), "float32")
    image.tofile(root / "image")
    subprocess.run(f"{via} '/shipped/run_model /image /result'", shell=True, check=True)
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"image": image})
    np.testing.assert_allclose(np.fromfile(root / "result", "float32"), expected[0], atol=1e-5)
    assert "Apache License" in (output / "licenses/tvm/LICENSE").read_text()


@pytest.mark.parametrize(
    ("machine", "artifact", "reason"),
    [("armv7l", "model.tar", "no runtime for arm"), ("x86_64", "model.so", "need glibc")],
)
def test_board_without_runtime_is_checked_kernel_by_kernel(
    tune, write_classifier, tmp_path, output, machine, artifact, reason
):
    via = create_emulated_board(tmp_path / "root", machine)
    report = tune(write_classifier(), "--via", via, NO_TUNING)
    assert [path.name for path in output.glob("model.*")] == [artifact]
    assert report["latency_seconds"] is None and report["max_relative_error"] < 1e-5
    assert reason in report["stdout"]
