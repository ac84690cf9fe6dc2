"""The lowering, schedules and generated code, compiled here and compared with references."""

import contextlib
import math
import os
import random
import re

import numpy as np
import onnx_models
import pytest
import tvm
import tvm_ffi
from random_graphs import write_random_graph
from rpcstack.model._check import get_relative_error
from rpcstack.model._codegen import build_kernel
from rpcstack.model._importer import import_model
from rpcstack.model._kernels import fuse_model
from rpcstack.model._layout import View
from rpcstack.model._linker import compile_bytecode
from rpcstack.model._onnx import read_model
from rpcstack.model._ranking import ParameterSearch
from rpcstack.model._schedule import Parameters, Scheduler
from rpcstack.tuning._target import describe_processor
from tvm import te

HOST_CPU = tvm.target.codegen.llvm_get_system_cpu()
TARGETS = [{"mcpu": HOST_CPU, "num-cores": 1}, {"num-cores": 2}, {"mcpu": HOST_CPU, "num-cores": 3}]


def fuse_file(path, attributes=TARGETS[0], shapes=None):
    target = tvm.target.Target({"kind": "llvm"} | attributes)
    source = import_model(read_model(path, shapes or {}, None))
    return source, fuse_model(source.module, target, describe_processor(target)), target


def choose_schedule(kernel, target, rng):
    """Walks a few random steps from the first schedule."""
    processor = describe_processor(target)
    scheduler = Scheduler(kernel.module, processor)
    search = ParameterSearch(scheduler, kernel.module["main"], processor)
    parameters = search.first
    for _ in range(rng.randrange(4)):
        parameters = rng.choice(search.propose_parameters(parameters, 100))
    return scheduler.create_schedule(
        parameters._replace(prefetches=scheduler.count_weight_bytes() > 0)
    )


def compute_errors(source, model, target, rng):
    with contextlib.ExitStack() as cleanup:
        for kernel in model.kernels:
            library = build_kernel(choose_schedule(kernel, target, rng).mod, target)
            tvm_ffi.register_global_func(kernel.name, library["main"])
            cleanup.callback(tvm_ffi.remove_global_func, kernel.name)
        machine = tvm.relax.VirtualMachine(compile_bytecode(model, target), tvm.cpu())
        result = machine["main"](*map(tvm.runtime.tensor, source.inputs.values()))
    outputs = [each.numpy() for each in ([result] if hasattr(result, "numpy") else result)]
    assert [x.shape for x in outputs] == [x.shape for x in source.expected_outputs.values()]
    return list(map(get_relative_error, outputs, source.expected_outputs.values()))


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRAPH_COUNT", 24))))
def test_random_graph_with_random_schedules_matches_onnx_runtime(tmp_path, seed):
    path = write_random_graph(tmp_path / "graph.onnx", seed)
    rng = random.Random(seed)
    assert max(compute_errors(*fuse_file(path, rng.choice(TARGETS)), rng)) < 1e-4


@pytest.mark.parametrize("opset", [9, 10, 11, 13, 21])
def test_operators_that_changed_between_opsets_match(tmp_path, opset):
    graph, scales = onnx_models.GraphBuilder(opset), np.array([1, 1, 2, 2], "float32")
    x = graph.add_input("x", [1, 3, 4, 5])
    x = (
        graph.Upsample(x, scales)
        if opset == 9
        else graph.Resize(x, *[scales[:0]] * (opset > 10), scales)
    )
    x = (
        graph.Clip(x, min=0.0, max=1.0)
        if opset < 11
        else graph.Clip(x, np.float32(0), np.float32(1))
    )
    path = graph.save(tmp_path / "model.onnx", graph.Softmax(x, axis=1))
    assert max(compute_errors(*fuse_file(path), random.Random(0))) < 1e-6


def test_view_reshape_matches_numpy():
    rng, deferred_count = np.random.default_rng(0), 0
    for _ in range(3000):
        stored = rng.permutation(np.arange(24)).reshape(rng.permutation([1, 2, 3, 4]))
        axes = tuple(rng.permutation(4).tolist())
        shape = tuple(
            rng.permutation([(24,), (6, 4), (2, 12, 1), (1, 2, 2, 2, 3)][rng.integers(4)])
        )
        if view := View(None, 0, stored.shape, axes).try_reshape(shape):
            deferred_count += 1
            actual = stored.reshape(view.stored_shape).transpose(view.axes)
            np.testing.assert_array_equal(actual, stored.transpose(axes).reshape(shape))
    assert deferred_count > 500


@pytest.mark.parametrize(
    ("operator", "reference"),
    [
        (te.exp, np.exp),
        (te.erf, np.vectorize(math.erf)),
        (te.tanh, np.tanh),
        (te.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    ],
    ids=["exp", "erf", "tanh", "sigmoid"],
)
def test_vectorizable_function_matches_float64_to_rounding(operator, reference):
    magnitudes = np.concatenate([np.geomspace(1e-30, 3e38, 4000), np.linspace(0, 100, 50000)])
    x = np.concatenate([magnitudes, -magnitudes, [np.inf, -np.inf, np.nan]]).astype("float32")
    source = te.placeholder(x.shape, "float32")
    function = te.create_prim_func([source, te.compute(x.shape, lambda i: operator(source[i]))])
    actual = tvm.runtime.empty(x.shape, "float32")
    build_kernel(tvm.IRModule({"main": function}), "llvm")["main"](tvm.runtime.tensor(x), actual)
    with np.errstate(over="ignore"):
        expected = reference(x.astype("float64")).astype("float32")
    np.testing.assert_allclose(actual.numpy(), expected, rtol=8e-7, atol=2e-38)


def list_operators(model):
    return {kernel.name.split("_")[0] for kernel in model.kernels}


def test_parallel_product_uses_no_allocator_and_only_vector_arithmetic(tmp_path):
    graph = onnx_models.GraphBuilder()
    x = graph.MatMul(graph.add_input("x", [64, 256]), np.ones((256, 96), "float32"))
    path = graph.save(tmp_path / "model.onnx", graph.Sigmoid(graph.Tanh(graph.Erf(x))))
    _, model, target = fuse_file(path, {"mtriple": "x86_64-linux-gnu", "mcpu": "skylake-avx512"})
    (kernel,), processor = model.kernels, describe_processor(target)
    parameters = Parameters((1, 8), 3, (1, 64), prefetches=True)
    schedule = Scheduler(kernel.module, processor).create_schedule(parameters)
    code = build_kernel(schedule.mod, target).inspect_source("ll")
    assert "ParallelLaunch" in code and "llvm.prefetch" in code and "AllocWorkspace" not in code
    assert set(re.findall(r"fdiv (<\d+|float)", code)) == {"<16"}


def test_resnet_has_no_separate_transpose_or_elementwise_kernel(tmp_path):
    _, model, _ = fuse_file(onnx_models.write_resnet18(tmp_path / "resnet18.onnx"))
    assert list_operators(model) == {"convolution", "winograd", "max", "mean", "matmul"}
    assert sum(len(kernel.calls) for kernel in model.kernels) == 23


def test_transformer_layer_has_eleven_kernel_calls(tmp_path):
    """Eight products, a softmax and two normalizations; the embeddings and the mask add four."""
    _, model, _ = fuse_file(tmp_path / onnx_models.download_minilm(), shapes={"input_ids": [1, 37]})
    assert sum(len(kernel.calls) for kernel in model.kernels) == 6 * 11 + 4
