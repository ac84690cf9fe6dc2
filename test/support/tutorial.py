"""Follows rpcstack-tutorial(7), from the point where rpcstack is installed."""

import os
import pathlib
import re
import shlex
import subprocess
import sys

import numpy as np
import onnx_models
import onnxruntime
from harness import PROGRAM, ROOT
from manual import read_examples


def follow_tutorial(directory, destination, tuning_seconds):
    """Uses a shorter sequence, and checks the printed embedding against ONNX Runtime's."""
    model_path = onnx_models.download_minilm()
    substitutions = [
        (r"curl .*", f"cp {shlex.quote(model_path)} minilm.onnx"),
        (r"(?<=1x)128|(?<=1, )128", "8"),
        ("--time 180", f"--time {tuning_seconds}"),
        ("pi@board", destination),
    ]
    _, *examples = read_examples("rpcstack-tutorial.7")
    for pattern, replacement in substitutions:
        examples = [re.sub(pattern, replacement, each) for each in examples]
    *commands, script = examples
    (directory / "embed.py").write_text(script)
    search_path = [pathlib.Path(PROGRAM).parent, pathlib.Path(sys.executable).parent]
    environment = os.environ | {
        "PATH": ":".join(map(str, [*search_path, os.environ["PATH"]])),
        "PYTHONPATH": str(ROOT / "src/python"),
    }
    *outputs, embedding = (
        subprocess.check_output(["sh", "-ec", each], cwd=directory, env=environment, text=True)
        for each in [*commands, "python embed.py"]
    )
    ids = np.array([[101, 7592, 2088, 102]])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    (states,) = onnxruntime.InferenceSession(model_path).run(None, inputs)
    actual = list(map(float, embedding.strip("[]\n").split()))
    np.testing.assert_allclose(actual, states[0].mean(axis=0)[:3], atol=1e-4)
    return outputs
