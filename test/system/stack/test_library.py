"""librpcstack never ends the process that loads it."""

import os
import pathlib
import re
import subprocess

import pytest
from harness import PROGRAM, ROOT

BUILD = pathlib.Path(PROGRAM).parent


@pytest.mark.parametrize("library", ["librpcstack.so", "librpcstack.a"])
def test_library_references_no_exit_function(library):
    needed = subprocess.check_output(["nm", "-u", BUILD / library], text=True)
    assert "posix_spawnp" in needed and not re.findall(r" (_?_?exit|abort|ev_\w+)\b", needed)


@pytest.mark.skipif("RPCSTACK_SANITIZED" in os.environ, reason="sanitizers have their own malloc")
def test_library_survives_failure_of_any_allocation(start, tmp_path):
    source, program = (
        ROOT / "test/fixtures/kernels/allocation_failures.c",
        tmp_path / "allocation_failures",
    )
    flags = [f"-I{ROOT}/include", f"-L{BUILD}", "-lrpcstack", f"-Wl,-rpath,{BUILD}"]
    subprocess.run(["cc", "-std=gnu23", "-o", program, source, *flags], check=True)
    service = start("vars", "--shards=2", "--mode=async", "--silent")
    result = subprocess.run(
        [program, "--port=0", "--silent", "--slots=0"],
        env=os.environ | service.variables | start("server", "--silent").variables,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0 and int(result.stdout.split()[0]) > 100, result.stdout
