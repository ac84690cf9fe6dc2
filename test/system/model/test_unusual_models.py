"""Operators that have no layout rule or schedule of their own, and unusual graphs."""

import numpy as np
import onnx_models
import pytest
from onnx import TensorProto, helper
from rpcstack.tuning import tune_model


def create_weights(*shape, dtype="float32"):
    return (np.random.default_rng(len(shape)).standard_normal(shape) / 4).astype(dtype)


def add_conditional(graph, x):
    def create_branch(operator):
        output = helper.make_tensor_value_info(operator, TensorProto.FLOAT, None)
        return helper.make_graph(
            [helper.make_node(operator, [x], [operator])], operator, [], [output]
        )

    condition = graph.Greater(graph.ReduceSum(x, keepdims=0), np.float32(0))
    return graph.If(condition, then_branch=create_branch("Relu"), else_branch=create_branch("Neg"))


def add_half_precision(graph, x):
    x = graph.Cast(x, to=TensorProto.FLOAT16)
    x = graph.Conv(x, create_weights(8, 4, 3, 3, dtype="float16"))
    return graph.Softmax(graph.MatMul(x, create_weights(4, 20, dtype="float16")))


def add_quantization(graph, x):
    scales, zeros = np.linspace(0.02, 0.05, 4, dtype="float32"), np.zeros(4, "int8")
    x = graph.DequantizeLinear(graph.QuantizeLinear(x, scales, zeros), scales, zeros)
    x = graph.Conv(x, create_weights(8, 4, 1, 1))
    parameters = np.float32(0.1), np.uint8(128)
    return graph.DequantizeLinear(graph.QuantizeLinear(x, *parameters), *parameters)


# Each takes a graph and a tensor of 1x4x6x6.
UNUSUAL_MODELS = {
    "identity": lambda graph, x: graph.Identity(x),
    "reshape": lambda graph, x: graph.Flatten(x),
    "transposed-convolution": lambda graph, x: graph.ConvTranspose(
        x, create_weights(4, 3, 3, 3), strides=[2, 2]
    ),
    "convolution-1d": lambda graph, x: graph.Conv(
        graph.Reshape(x, np.array([1, 4, 36])), create_weights(20, 4, 3), pads=[1, 1]
    ),
    "convolution-3d": lambda graph, x: graph.Conv(
        graph.Unsqueeze(x, np.array([1])), create_weights(5, 1, 2, 3, 3)
    ),
    "variable-weights": lambda graph, x: graph.Conv(x, x, auto_pad="SAME_UPPER"),
    "vector-product": lambda graph, x: graph.MatMul(x, create_weights(6)),
    "constant-left": lambda graph, x: graph.MatMul(create_weights(5, 6), x),
    "resize": lambda graph, x: graph.Resize(
        x, "", np.array([1, 1, 2, 2], "float32"), mode="linear"
    ),
    "instance-norm": lambda graph, x: graph.InstanceNormalization(x, *create_weights(2, 4)),
    "batch-norm": lambda graph, x: graph.BatchNormalization(x, *abs(create_weights(4, 4))),
    "top-k": lambda graph, x: graph.TopK(x, np.array([2]), output_count=2)[0],
    "conditional": add_conditional,
    "half-precision": add_half_precision,
    "quantization": add_quantization,
}


@pytest.mark.parametrize("name", UNUSUAL_MODELS)
def test_unusual_model_is_tuned_and_matches(tmp_path, output, name):
    graph = onnx_models.GraphBuilder()
    result = UNUSUAL_MODELS[name](graph, graph.add_input("x", [1, 4, 6, 6]))
    report = tune_model(graph.save(tmp_path / "model.onnx", result), output, time_seconds=8)
    assert report["max_relative_error"] < (1e-2 if name == "half-precision" else 1e-5)
