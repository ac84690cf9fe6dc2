"""Real operators with small shapes, and random MetaSchedule candidates for them."""

import rpcstack.tuning  # noqa: F401  (keeps TuneContext from importing every tensor intrinsic)
import tvm
from tvm import te, topi
from tvm.s_tir import meta_schedule as ms

TARGET = tvm.target.Target({"kind": "llvm", "num-cores": 2})


def define_dense(dtype, depth=96, sum_dtype=None, activation=None):
    data, weight = te.placeholder((12, depth), dtype), te.placeholder((20, depth), dtype)
    bias = te.placeholder((20,), sum_dtype or dtype)
    product = topi.nn.dense(data, weight, bias, sum_dtype or dtype)
    return [data, weight, bias, activation(product) if activation else product]


def define_long_dense(dtype):
    return define_dense(dtype, depth=2048)


def define_dense_relu(dtype):
    return define_dense(dtype, activation=topi.nn.relu)


def define_dense_sigmoid(dtype):
    return define_dense(dtype, activation=topi.sigmoid)


def define_dense_gelu(dtype):
    def apply_gelu(x):
        half, one, root_half = (tvm.tirx.const(value, dtype) for value in (0.5, 1, 0.5**0.5))
        return x * half * (topi.erf(x * root_half) + one)

    return define_dense(dtype, activation=apply_gelu)


def define_widening_dense(dtype):
    return define_dense(dtype, sum_dtype="int32" if "int" in dtype else "float32")


def define_requantized_dense(dtype):
    def requantize(x):
        shifted = topi.right_shift(x, tvm.tirx.const(9, "int32"))
        return topi.cast(topi.clip(shifted, -128, 127), dtype)

    return define_dense(dtype, sum_dtype="int32", activation=requantize)


def define_narrowing_dense(dtype):
    data, weight = te.placeholder((12, 64), dtype), te.placeholder((20, 64), dtype)
    return [data, weight, topi.cast(topi.nn.dense(data, weight, None, "float32"), dtype)]


def define_batch_matmul(dtype):
    left, right = te.placeholder((3, 10, 32), dtype), te.placeholder((3, 12, 32), dtype)
    return [left, right, topi.nn.batch_matmul(left, right)]


def define_convolution_relu6(dtype):
    data, weight = te.placeholder((1, 7, 7, 8), dtype), te.placeholder((3, 3, 8, 12), dtype)
    return [data, weight, topi.clip(topi.nn.conv2d_nhwc(data, weight, 1, 1, 1, dtype), 0.0, 6.0)]


def define_depthwise_convolution(dtype):
    data, weight = te.placeholder((1, 6, 10, 10), dtype), te.placeholder((6, 1, 3, 3), dtype)
    return [data, weight, topi.nn.depthwise_conv2d_nchw(data, weight, 2, 1, 1)]


def define_transposed_convolution(dtype):
    data, weight = te.placeholder((1, 4, 5, 5), dtype), te.placeholder((4, 3, 3, 3), dtype)
    return [data, weight, topi.nn.conv2d_transpose_nchw(data, weight, (2, 2), 1, dtype, (0, 0))]


def define_attention(dtype):
    query, key = te.placeholder((2, 6, 16), dtype), te.placeholder((2, 10, 16), dtype)
    value = te.placeholder((2, 16, 10), dtype)
    weights = topi.nn.softmax(topi.nn.batch_matmul(query, key) * tvm.tirx.const(0.25, dtype))
    return [query, key, value, topi.nn.batch_matmul(weights, value)]


def define_unary(shape, function):
    def define(dtype):
        data = te.placeholder(shape, dtype)
        return [data, function(data)]

    return define


def define_binary(function):
    def define(dtype):
        left, right = te.placeholder((12, 40), dtype), te.placeholder((40,), dtype)
        return [left, right, function(left, right)]

    return define


def pool(kind):
    return lambda x: topi.nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), kind)


def define_layer_norm(dtype):
    data = te.placeholder((6, 384), dtype)
    gamma, beta = te.placeholder((384,), dtype), te.placeholder((384,), dtype)
    return [data, gamma, beta, topi.nn.layer_norm(data, gamma, beta, [1])]


def define_rms_norm(dtype):
    data, weight = te.placeholder((6, 384), dtype), te.placeholder((384,), dtype)
    return [data, weight, topi.nn.rms_norm(data, weight, [1])]


def define_group_norm(dtype):
    data = te.placeholder((2, 8, 6, 6), dtype)
    gamma, beta = te.placeholder((8,), dtype), te.placeholder((8,), dtype)
    return [data, gamma, beta, topi.nn.group_norm(data, gamma, beta, 2, 1, [2, 3])]


def define_batch_norm(dtype):
    data = te.placeholder((2, 8, 6, 6), dtype)
    parameters = [te.placeholder((8,), dtype) for _ in range(4)]
    return [data, *parameters, topi.nn.batch_norm(data, *parameters)[0]]


def define_gather(dtype):
    table, indices = te.placeholder((11, 24), dtype), te.placeholder((30,), "int64")
    return [table, indices, te.compute((30, 24), lambda i, j: table[indices[i], j])]


def define_where(dtype):
    mask = te.placeholder((12, 40), "bool")
    left, right = te.placeholder((12, 40), dtype), te.placeholder((12, 40), dtype)
    return [mask, left, right, topi.where(mask, left, right)]


FLOATS = ["float32", "float16"]
OPERATORS = {
    "dense": (define_dense, [*FLOATS, "float64", "bfloat16", "int32", "int64", "uint32"]),
    "long_dense": (define_long_dense, [*FLOATS, "bfloat16"]),
    "dense_relu": (define_dense_relu, FLOATS),
    "dense_sigmoid": (define_dense_sigmoid, FLOATS),
    "dense_gelu": (define_dense_gelu, ["float32"]),
    "widening_dense": (define_widening_dense, ["int8", "uint8", "int16", "float16"]),
    "requantized_dense": (define_requantized_dense, ["int8"]),
    "narrowing_dense": (define_narrowing_dense, ["float8_e4m3fn", "float8_e5m2", "bfloat16"]),
    "batch_matmul": (define_batch_matmul, FLOATS),
    "convolution_relu6": (define_convolution_relu6, FLOATS),
    "depthwise_convolution": (define_depthwise_convolution, ["float32"]),
    "transposed_convolution": (define_transposed_convolution, ["float32"]),
    "attention": (define_attention, FLOATS),
    "softmax": (define_unary((4, 1000), topi.nn.softmax), [*FLOATS, "float64"]),
    "long_softmax": (define_unary((1, 4096), topi.nn.softmax), ["float16"]),
    "log_softmax": (define_unary((6, 120), topi.nn.log_softmax), FLOATS),
    "layer_norm": (define_layer_norm, FLOATS),
    "rms_norm": (define_rms_norm, FLOATS),
    "group_norm": (define_group_norm, ["float32"]),
    "batch_norm": (define_batch_norm, FLOATS),
    "long_sum": (define_unary((2, 1 << 16), lambda x: topi.sum(x, 1)), FLOATS),
    "l2_norm": (define_unary((4, 1024), lambda x: topi.sqrt(topi.sum(x * x, 1))), FLOATS),
    "max_pool": (define_unary((1, 4, 12, 12), pool("max")), ["float32", "int8"]),
    "average_pool": (define_unary((1, 4, 12, 12), pool("avg")), FLOATS),
    "argmax": (define_unary((64, 10), lambda x: topi.argmax(x, 1)), ["float32"]),
    "tanh": (define_unary((12, 40), topi.tanh), FLOATS),
    "transpose": (define_unary((6, 10, 12), lambda x: topi.transpose(x, (2, 0, 1))), ["uint16"]),
    "add": (define_binary(topi.add), ["bfloat16", "uint64", "int16"]),
    "divide": (define_binary(topi.divide), ["float32", "int32"]),
    "less": (define_binary(topi.less), ["float32", "int32"]),
    "gather": (define_gather, ["float32"]),
    "where": (define_where, ["float16"]),
}
TASK_NAMES = [f"{name}-{dtype}" for name, (_, dtypes) in OPERATORS.items() for dtype in dtypes]


def create_module(task_name):
    name, dtype = task_name.split("-")
    return tvm.IRModule({"main": te.create_prim_func(OPERATORS[name][0](dtype))})


def sample_schedules(module, count, seed):
    """Returns up to `count` scheduled modules from MetaSchedule's default search space."""
    context = ms.TuneContext(
        module,
        target=TARGET,
        space_generator="post-order-apply",
        search_strategy="replay-trace",
        rand_state=seed,
        num_threads=1,
    )
    context.pre_tuning(count, count, context.generate_design_space())
    return [candidate.sch.mod for candidate in context.generate_measure_candidates() or []]


def build_module(module, path):
    """Builds as MetaSchedule's builder does, so a packed weight stays packed."""
    packed = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module)
    tvm.tirx.build(packed, TARGET).export_library(str(path))
