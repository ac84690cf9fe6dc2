"""`rpcstack tune` checks its flags and starts Python, and `doctor` prints a device's target."""

import json
import os
import platform
import shutil
import sys

import pytest
import tvm
from harness import PROGRAM, ROOT, run_rpcstack
from simulated_boards import write_script

MOCK_MODULE = """import json, os, sys
print(json.dumps([sys.argv[1:], os.environ["RPCSTACK_PROGRAM"]]))
sys.exit(5)"""


@pytest.fixture
def run_tune(tmp_path):
    """Runs a copy of the program in tmp_path/build, with a Python that has no packages."""
    python = write_script(tmp_path / "build/python", f'exec {sys.executable} -S "$@"')
    program = shutil.copy(PROGRAM, tmp_path / "build")

    def run_tune(*args, **variables):
        variables = {"RPCSTACK_PYTHON": str(python)} | variables
        return run_rpcstack("tune", *args, executable=program, env=variables, cwd=tmp_path)

    return run_tune


def test_module_of_checkout_gets_model_and_flags_in_order(run_tune, tmp_path):
    package = tmp_path / "src/python/rpcstack"
    (package / "model").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "model/__main__.py").write_text(MOCK_MODULE)
    (tmp_path / "json.py").write_text("raise ImportError('imported from the current directory')")
    flags = "--shape", "a=1x2", "--ssh=pi@board", "--shape=b\n=3", "--silent", "--output", "$out"
    result = run_tune("my model.onnx", *flags)
    assert result.returncode == 5, result.stderr
    assert json.loads(result.stdout) == [
        [
            "my model.onnx",
            "shape=a=1x2",
            "ssh=pi@board",
            "shape=b\n=3",
            "silent=true",
            "output=$out",
        ],
        str(tmp_path / "build/rpcstack"),
    ]


@pytest.mark.parametrize("variables", [{}, {"RPCSTACK_PYTHON": str(ROOT / "absent")}])
def test_missing_package_or_python_gives_install_advice(run_tune, variables):
    result = run_tune("model.onnx", "--output=out", **variables)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and line.endswith('pip install "rpcstack[tuning]"')


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--output=out", "usage: rpcstack tune"),
        ("a.onnx", "needs --output"),
        ("a.onnx b.onnx --output=out", "'b.onnx' is a second argument"),
        ("a.onnx --output=out --time=0", "--time: '0'"),
        ("a.onnx --output=out --threads=0", "--threads: '0'"),
        ("a.onnx --output=out --vars=1", "no flag --vars"),
    ],
)
def test_invalid_tune_command_exits_2_with_cause(arguments, cause):
    result = run_rpcstack("tune", *arguments.split())
    assert result.returncode == 2 and cause in result.stderr


def test_doctor_prints_valid_target_locally_and_on_board(start, via):
    for flags in [[], via]:
        stack = start("up", f"--cpus={max(os.sched_getaffinity(0))}", *flags)
        (device,) = json.loads(stack.run_control("doctor", "--json").stdout)["devices"]
        label, text = stack.run_control("doctor").stdout.splitlines()[-1].split(maxsplit=1)
        assert (label, json.loads(text)) == ("target", device["target"])
        attributes = tvm.target.Target(device["target"]).attrs
        assert attributes["num-cores"] == 1 and attributes["mtriple"].startswith(platform.machine())
