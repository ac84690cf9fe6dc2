"""Runs `rpcstack tune` with this interpreter."""

import json
import sys

import numpy as np
import pytest
from harness import run_rpcstack
from onnx_models import GraphBuilder


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    monkeypatch.setenv("RPCSTACK_PYTHON", sys.executable)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out put"


@pytest.fixture
def tune(output):
    """Returns the report of a successful run, with its standard streams added."""

    def tune(path, *flags):
        result = run_rpcstack("tune", path, "--output", output, *flags, timeout=380)
        assert result.returncode == 0, result.stderr
        report = json.loads((output / "report.json").read_text())
        return report | {"stdout": result.stdout, "stderr": result.stderr}

    return tune


@pytest.fixture
def write_classifier(tmp_path):
    """Writes a model of three small kernels, whose search converges within seconds."""

    def write(class_count=3, node_name="features", **options):
        rng, graph = np.random.default_rng(0), GraphBuilder()
        x = graph.add_input("image", [1, 4, 3, 3])
        x = graph.Conv(
            x, rng.standard_normal((4, 4, 3, 3), "float32"), pads=[1] * 4, name=node_name
        )
        x = graph.Flatten(graph.GlobalAveragePool(graph.Tanh(x)))
        x = graph.MatMul(x, rng.standard_normal((4, class_count), "float32"), name="classifier")
        return graph.save(tmp_path / "classifier.onnx", x, **options)

    return write
