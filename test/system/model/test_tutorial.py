"""rpcstack-tutorial(7), with this machine as the board."""

import json
import os

import pytest
from simulated_boards import write_script
from tutorial import follow_tutorial


@pytest.mark.timeout(380)
def test_tutorial_on_local_board_prints_embedding(tmp_path, monkeypatch):
    ssh = write_script(
        tmp_path / "bin/ssh", f'for line; do :; done; HOME={tmp_path} exec sh -c "$line"'
    )
    monkeypatch.setenv("PATH", f"{ssh.parent}:{os.environ['PATH']}")
    findings, summary, example_output = follow_tutorial(tmp_path, "pi@board", tuning_seconds=1)
    assert "mtriple" in findings and "out/model.so" in summary
    assert json.loads(example_output)["outputs"][0]["shape"] == [1, 8, 384]
