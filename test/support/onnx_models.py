"""ONNX models for tests and benchmarks: a graph builder, and models with published weights."""

import numpy as np
import onnx
from huggingface_hub import constants, hf_hub_download
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

# Its HTTP client passes this to epoll, which overflows above 24 days.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 86400)


class GraphBuilder:
    """builder.Relu(x) adds a node and returns its output's name. Arrays become initializers."""

    def __init__(self, opset=17):
        self.opset, self.nodes, self.inputs, self.initializers = opset, [], [], []

    def add_input(self, name, shape, dtype="float32"):
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def _get_name(self, value):
        if isinstance(value, str):
            return value
        name = f"constant{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def __getattr__(self, operator):
        def add_node(*inputs, name=None, output_count=1, **attributes):
            name = name or f"{operator}{len(self.nodes)}"
            outputs = [f"tensor{len(self.nodes)}_{index}" for index in range(output_count)]
            names = list(map(self._get_name, inputs))
            self.nodes.append(helper.make_node(operator, names, outputs, name, **attributes))
            return outputs[0] if output_count == 1 else outputs

        return add_node

    def save(self, path, *outputs, **options):
        graph = helper.make_graph(self.nodes, "graph", self.inputs, [], self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        types = {x.name: x for x in onnx.shape_inference.infer_shapes(model).graph.value_info}
        for name in outputs:
            model.graph.output.append(
                types.get(name) or helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
            )
        onnx.save(model, path, **options)
        return path


def write_resnet18(path, image_size=224, class_count=1000):
    """timm/resnet18.a1_in1k (Apache-2.0), with the first `class_count` of its classes."""
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    graph = GraphBuilder()

    def convolve(x, name, norm, stride=1):
        kernel = weights[f"{name}.weight"]
        x = graph.Conv(x, kernel, name=name, strides=[stride] * 2, pads=[kernel.shape[2] // 2] * 4)
        parts = ["weight", "bias", "running_mean", "running_var"]
        return graph.BatchNormalization(x, *(weights[f"{norm}.{part}"] for part in parts))

    x = graph.Relu(
        convolve(graph.add_input("image", [1, 3, image_size, image_size]), "conv1", "bn1", 2)
    )
    x = graph.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{layer}.{index}" for layer in range(1, 5) for index in range(2)):
        stride = 1 + (f"{block}.downsample.0.weight" in weights)
        y = graph.Relu(convolve(x, f"{block}.conv1", f"{block}.bn1", stride))
        y = convolve(y, f"{block}.conv2", f"{block}.bn2")
        if stride > 1:
            x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = graph.Relu(graph.Add(y, x))
    classifier = (weights[f"fc.{part}"][:class_count] for part in ["weight", "bias"])
    x = graph.Gemm(graph.Flatten(graph.GlobalAveragePool(x)), *classifier, name="fc", transB=1)
    return graph.save(path, x)


def download_minilm(name="model.onnx"):
    """Xenova/all-MiniLM-L6-v2 (Apache-2.0), whose batch and length are dynamic."""
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}")
