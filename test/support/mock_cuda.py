"""Builds the mock of CUDA's driver and runtime."""

import functools
import subprocess

from harness import ROOT


@functools.cache
def build_mock_driver(parent_directory):
    """Returns the directory for LD_LIBRARY_PATH."""
    (directory := parent_directory / "cuda").mkdir()
    (directory / "versions").write_text("libcudart.so.13 { cuda*; };")
    source = ROOT / "test/fixtures/kernels/cuda.c"
    for name in ["libcuda.so.1", "libcudart.so.13"]:
        linking = f"-Wl,-soname,{name},--version-script,versions"
        subprocess.run(
            ["cc", "-std=gnu23", "-shared", "-fPIC", linking, "-o", name, source],
            cwd=directory,
            check=True,
        )
    return directory
