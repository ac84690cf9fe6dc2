"""Input that `rpcstack tune` refuses, by name and before it creates anything."""

import numpy as np
import pytest
from harness import ROOT, run_rpcstack
from onnx_models import GraphBuilder

DYNAMIC_MODEL = ROOT / "test/fixtures/models/torchscript-opset17.onnx"


@pytest.fixture
def get_error(output):
    def get_error(path, *flags):
        result = run_rpcstack("tune", path, "--output", output, *flags)
        assert result.returncode in (1, 2) and "Traceback" not in result.stderr, result.stderr
        assert not output.exists()
        return result.stderr

    return get_error


@pytest.mark.parametrize(
    "contents", [b"", b"version https://git-lfs\n", b"PK\3\4" * 99, b"\x08\x07"]
)
def test_file_that_is_not_onnx_is_named(get_error, tmp_path, contents):
    (tmp_path / "a $b.onnx").write_bytes(contents)
    assert "a $b.onnx is not an ONNX model" in get_error(tmp_path / "a $b.onnx")


def test_missing_or_truncated_external_weights_are_named(get_error, write_classifier, tmp_path):
    path = write_classifier(save_as_external_data=True, location="weights.bin", size_threshold=0)
    (tmp_path / "weights.bin").write_bytes(b"short")
    assert "cannot read the external weights" in get_error(path)
    (tmp_path / "weights.bin").unlink()
    assert "weights.bin' are missing" in get_error(path)


@pytest.mark.parametrize("operator", ["Det", "NonZero"])
def test_unsupported_operator_is_named_with_its_node(get_error, tmp_path, operator):
    graph = GraphBuilder()
    path = graph.save(
        tmp_path / "det.onnx",
        getattr(graph, operator)(graph.add_input("x", [2, 2]), name="\x1bnode"),
    )
    assert rf"cannot import the operator '{operator}' (node '\x1bnode')" in get_error(path)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "input 'image' has the dynamic shape batchx3x12x12; fix it with --shape"),
        (["--shape=imag=1"], "no input 'imag'; its inputs are ['image', 'tokens']"),
        (["--shape=tokens=2x5"], "has the shape batchx4, which does not match 2x5"),
        (["--shape=tokens=0x4"], "'tokens=0x4' is not a name and extents above 0"),
        (["--shape=tokens=2x4", "--target=cuda"], "the target's kind is 'cuda'"),
        (["--inputs", DYNAMIC_MODEL], "is not an .npz file"),
    ],
)
def test_bad_flag_is_named(get_error, flags, expected):
    assert expected in get_error(DYNAMIC_MODEL, *flags)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ({}, "no array for ['tokens']"),
        ({"tokens": np.full((1, 4), 0.5)}, "float64 values that are not int64 values"),
        ({"tokens": np.full((1, 4), 99)}, "ONNX Runtime cannot run the model on its inputs"),
    ],
)
def test_bad_inputs_file_is_named(get_error, tmp_path, tokens, expected):
    np.savez(tmp_path / "inputs.npz", image=np.zeros((1, 3, 12, 12)), **tokens)
    assert expected in get_error(DYNAMIC_MODEL, "--inputs", tmp_path / "inputs.npz")


def test_interpreter_without_extra_gets_install_command(get_error, tmp_path, monkeypatch):
    (tmp_path / "onnx.py").write_text("raise ModuleNotFoundError(name='onnx')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "needs the module onnx: pip install 'rpcstack[tuning]'" in get_error(DYNAMIC_MODEL)
