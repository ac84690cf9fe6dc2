"""Kernels and a model for TVM's compiler."""

import gc
import os

import numpy as np
import tvm
from tvm import relax, te
from tvm.support import tar

# The triple of the emulated processor that the program under test was built for, if any.
CROSS = os.environ.get("RPCSTACK_CROSS")


def create_elementwise(name, dtype, operation, size=1024):
    a, b = te.placeholder((size,), dtype, "A"), te.placeholder((size,), dtype, "B")
    c = te.compute((size,), lambda i: operation(a[i], b[i]), "C")
    return te.create_prim_func([a, b, c]).with_attr("global_symbol", name)


def create_add(dtype="float32", size=1024):
    return create_elementwise("add", dtype, lambda a, b: a + b, size)


def create_matmul(size, name="matmul"):
    a, b = te.placeholder((size, size), name="A"), te.placeholder((size, size), name="B")
    k = te.reduce_axis((0, size), "k")
    c = te.compute((size, size), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), "C")
    return te.create_prim_func([a, b, c]).with_attr("global_symbol", name)


def create_parallel_matmul(size=256):
    """Parallel and vectorised, with a copy of B that is too large for the stack."""
    schedule = tvm.s_tir.Schedule(create_matmul(size))
    block = schedule.get_sblock("C")
    schedule.cache_read(block, 1, "global")
    i, j, k = schedule.get_loops(block)
    outer, inner = schedule.split(j, [None, 16])
    schedule.reorder(i, k, outer, inner)
    schedule.parallel(i)
    schedule.vectorize(inner)
    schedule.decompose_reduction(block, k)
    return schedule.mod


def export(function, path, target="llvm"):
    """Compiles to a .so, .o or .tar file, by the suffix of `path`."""
    if CROSS and target == "llvm":
        target = {"kind": "llvm", "mtriple": CROSS}
    built = tvm.compile(function, target=target)
    if path.suffix == ".o":
        built.mod.write_to_file(str(path))
    elif path.suffix == ".tar":
        built.export_library(str(path), fcompile=tar.tar)
    else:
        built.export_library(str(path), cc=f"{CROSS}-g++" if CROSS else None)
    return path


def load(remote, path):
    remote.upload(str(path))
    return remote.load_module(path.name)


def check_binary(remote, function, expected, dtype="float32", shape=(1024,), device=None):
    """Runs a kernel of two inputs and an output, and compares it with numpy."""
    device = device or remote.cpu()
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, *shape)).astype(dtype)
    tensors = [tvm.runtime.tensor(array, device) for array in (a, b, np.zeros_like(a))]
    function(*tensors)
    tolerance = 0 if expected in (np.add, np.subtract) else 1e-4
    np.testing.assert_allclose(tensors[2].numpy(), expected(a, b), rtol=tolerance, atol=tolerance)


def check_add(remote, path):
    check_binary(remote, load(remote, path)["add"], np.add)


WEIGHTS = np.random.default_rng(0).standard_normal((16, 8)).astype("float32")


def export_model(directory):
    """Exports model.tar and model.so to `directory`, and returns the latter."""
    builder = relax.BlockBuilder()
    x = relax.Var("x", relax.TensorType((4, 16), "float32"))
    with builder.function("main", [x]):
        hidden = builder.emit(relax.op.nn.relu(relax.op.matmul(x, relax.const(WEIGHTS))))
        builder.emit_func_output(builder.emit(relax.op.nn.softmax(hidden)))
    compiled = tvm.compile(builder.get(), target="llvm")
    for name in ["model.tar", "model.so"]:
        compiled.export_library(str(directory / name))
    return directory / name


def check_model(remote, model):
    run_model(remote, model)
    gc.collect()  # a VirtualMachine is in a reference cycle, which keeps the session open


def run_model(remote, model):
    vm = relax.VirtualMachine(load(remote, model), remote.cpu())
    data = np.random.default_rng(1).standard_normal((4, 16)).astype("float32")
    vm.set_input("main", tvm.runtime.tensor(data, remote.cpu()))
    vm.invoke_stateful("main")
    expected = np.exp(np.maximum(data @ WEIGHTS, 0))
    expected /= expected.sum(1, keepdims=True)
    np.testing.assert_allclose(vm.get_outputs("main").numpy(), expected, rtol=1e-4)
    assert 0 < vm.time_evaluator("invoke_stateful", remote.cpu())("main").mean < 1
