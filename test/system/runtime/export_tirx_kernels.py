"""Exports kernels with tvm_tirx into a directory. It cannot share a process with TVM 0.27."""

import sys

from tvm_tirx import tirx
from tvm_tirx.script import tirx as T


@T.function
def add_one(A: T.Tensor((32,), "float32"), B: T.Tensor((32,), "float32")):
    for i in T.parallel(32):
        B[i] = A[i] + T.float32(1)


@T.function
def halve(A: T.Tensor((32,), "float32"), B: T.Tensor((32,), "float32")):
    T.device_entry(launch=T.cuda.LaunchConfig(grid=1, block=32))
    x = T.cuda.thread_idx("x")
    B[x] = A[x] * T.float32(0.5)


def main(directory):
    for suffix in [".so", ".tar"]:
        tirx.compile(add_one, target="llvm").export_library(f"{directory}/cpu{suffix}")
    for name, options in {"cuda": {"ptxas": ["-O1"]}, "nvcc": {"compiler": "nvcc"}}.items():
        target = {"kind": "cuda", "backend_config": {"cuda": {"arch": "sm_86"} | options}}
        tirx.compile(halve, target=target).export_library(f"{directory}/{name}.tar")


if __name__ == "__main__":
    main(sys.argv[1])
