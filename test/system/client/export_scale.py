"""Exports the manual's kernel with tvm_tirx, which cannot share a process with TVM 0.27."""

import sys

from tvm_tirx import tirx
from tvm_tirx.script import tirx as T


@T.function
def scale(x: T.Tensor((4,), "float32"), y: T.Tensor((4,), "float32"), factor: T.int32):
    for i in T.parallel(4):
        y[i] = x[i] * T.Cast("float32", factor)


if __name__ == "__main__":
    for suffix in [".so", ".tar"]:
        tirx.compile(scale, target="llvm").export_library(f"{sys.argv[1]}/scale{suffix}")
