"""Workloads for the tuning tests and benchmarks."""

import numpy as np
import tvm
from tvm import relax, te, topi
from tvm.s_tir.meta_schedule.testing import te_workload

TARGET = tvm.target.Target({"kind": "llvm", "num-cores": 2})
tensor_type = getattr(relax, "TensorType", None) or relax.TensorStructInfo  # its name in TVM 0.25


def create_product(row_count, column_count, depth):
    return te_workload.matmul(row_count, column_count, depth)


def create_dense(row_count, column_count, depth, dtype="float32", is_layout_free=True):
    """A layer with a transposed weight, whose layout a candidate may rewrite if it is free."""
    data = te.placeholder((row_count, depth), dtype, "data")
    weight = te.placeholder((column_count, depth), dtype, "weight")
    k = te.reduce_axis((0, depth), "k")
    product = te.compute(
        (row_count, column_count),
        lambda i, j: te.sum(data[i, k] * weight[j, k], axis=k),
        "product",
        attrs={"layout_free_placeholders": [weight]} if is_layout_free else None,
    )
    return [data, weight, topi.nn.relu(product)]


def read_task_logs(work_directory):
    return "".join(path.read_text() for path in work_directory.glob("logs/*.task_[0-9]*.log"))


ON_GPU = {
    "gpu-product": lambda: te_workload.matmul(1024, 1024, 1024),
    "gpu-convolution": lambda: te_workload.conv2d_nhwc(1, 28, 28, 128, 128, 3, 1, 1),
    "gpu-float16": lambda: te_workload.matmul(1024, 1024, 1024, "float16", "float16"),
}


def create_network():
    """A residual CNN for 32x32 images, fused as for deployment. It has ten tasks."""
    rng = np.random.default_rng(0)
    builder, op = relax.BlockBuilder(), relax.op

    def create_weight(*shape):
        scale = np.prod(shape[1:]) ** -0.5
        return relax.const(rng.normal(0, scale, shape).astype("float32"))

    def convolve(x, input_channels, channels, size=3, stride=1):
        x = op.nn.conv2d(
            x,
            create_weight(channels, input_channels, size, size),
            strides=stride,
            padding=size // 2,
        )
        return op.add(x, create_weight(1, channels, 1, 1))

    image = relax.Var("image", tensor_type((1, 3, 32, 32), "float32"))
    with builder.function("main", [image]):
        with builder.dataflow():
            x = builder.emit(op.nn.relu(convolve(image, 3, 32)))
            for input_channels, channels in [(32, 64), (64, 128)]:
                y = op.nn.relu(convolve(x, input_channels, channels, stride=2))
                y = op.add(
                    convolve(y, channels, channels), convolve(x, input_channels, channels, 1, 2)
                )
                x = builder.emit(op.nn.relu(y))
            x = op.matmul(op.mean(x, axis=[2, 3]), create_weight(128, 100))
            output = builder.emit_output(op.nn.softmax(x))
        builder.emit_func_output(output)
    with TARGET:
        return relax.get_pipeline("zero")(builder.get())
