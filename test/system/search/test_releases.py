"""The TVM releases that rpcstack.tuning accepts."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("version", ["0.19.0", "0.28.dev0", "0.250.0"])
def test_unsupported_release_error_names_supported_ones(tmp_path, version):
    (tmp_path / "tvm").mkdir()
    (tmp_path / "tvm/__init__.py").write_text(f"__version__ = {version!r}")
    command = [sys.executable, "-c", "import rpcstack.tuning"]
    errors = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    expected = f"rpcstack.tuning supports TVM 0.25 to 0.27, but {tmp_path}/tvm is {version};"
    assert expected in errors.splitlines()[-1]
