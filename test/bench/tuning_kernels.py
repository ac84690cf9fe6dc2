"""The tuning benchmark's workloads and targets, and the timing of a run's winner."""

import time

import numpy as np
import tuning_workloads
import tvm
from tuning_workloads import ON_GPU, create_dense, create_product
from tvm import relax, te, topi
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.testing import te_workload

PROCESSORS = {"sse2": "x86-64", "avx2": "haswell", "avx512": "skylake-avx512"}


def describe_product(tensors, row_count, column_count, depth):
    return tensors, ("MatMul", (row_count, depth), (depth, column_count), {})


def describe_convolution(layout, size, input_channels, channels, window=3, stride=1):
    """In NHWC, a candidate may rewrite the weight's layout, as ONNX Runtime does."""
    data_shape, weight_shape = (
        (1, input_channels, size, size),
        (channels, input_channels, window, window),
    )
    if layout == "nchw":
        tensors = [te.placeholder(data_shape), te.placeholder(weight_shape)]
        tensors.append(topi.nn.conv2d_nchw(*tensors, stride, window // 2, 1))
    else:
        tensors = te_workload.conv2d_nhwc(
            1, size, size, input_channels, channels, window, stride, window // 2
        )
    attributes = {"pads": [window // 2] * 4, "strides": [stride] * 2}
    return tensors, ("Conv", data_shape, weight_shape, attributes)


# Each returns the tensors, and the ONNX operator for the same arithmetic or None.
KERNELS = {
    "product": lambda: describe_product(create_product(512, 512, 512), 512, 512, 512),
    "dense": lambda: describe_product(create_dense(128, 1536, 384), 128, 1536, 384),
    "nhwc-28": lambda: describe_convolution("nhwc", 28, 128, 128),
    "nhwc-7": lambda: describe_convolution("nhwc", 7, 512, 512),
    "nchw-56": lambda: describe_convolution("nchw", 56, 64, 64),
    "depthwise": lambda: (te_workload.depthwise_conv2d_nhwc(1, 56, 56, 64, 3, 1, 1), None),
    "norm": lambda: (te_workload.norm_bmn(4, 512, 512), None),
    # The search was not adjusted on the following.
    "batched": lambda: (te_workload.batch_matmul_nkkm(12, 96, 96, 64), None),
    "nhwc-strided": lambda: describe_convolution("nhwc", 56, 48, 96, stride=2),
    "nchw-pointwise": lambda: describe_convolution("nchw", 28, 192, 320, window=1),
}


def create_function(workload):
    tensors = ON_GPU[workload]() if workload in ON_GPU else KERNELS[workload]()[0]
    function = te.create_prim_func(list(tensors))
    return (
        function.with_attr("layout_free_buffers", [1]) if workload.startswith("nhwc") else function
    )


def create_target(workload, processor):
    if workload in ON_GPU:
        import gpu_workloads

        return gpu_workloads.create_target()
    return tvm.target.Target({"kind": "llvm", "mcpu": PROCESSORS[processor], "num-cores": 1})


def create_timer(function, *arguments):
    """Returns a function that returns the thread CPU time of the fastest of a few calls."""

    def time_call():
        start_time = time.thread_time()
        function(*arguments)
        return time.thread_time() - start_time

    return lambda: min(time_call() for _ in range(3))


def create_winner_timer(workload, processor, work_directory):
    """Builds a run's best schedule with TVM alone."""
    database = ms.database.JSONDatabase(work_dir=str(work_directory))
    rng, target = np.random.default_rng(0), create_target(workload, processor)
    if workload == "network":
        with target, database:
            tuned = relax.transform.MetaScheduleApplyDatabase()(tuning_workloads.create_network())
        machine = relax.VirtualMachine(tvm.compile(tuned, target), tvm.cpu())
        return create_timer(
            machine["main"], tvm.runtime.tensor(rng.random((1, 3, 32, 32), "float32"))
        )
    record = min(database.get_all_tuning_records(), key=lambda each: float(each.run_secs[0]))
    remove_rewrite = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)
    module = tvm.tirx.build(remove_rewrite(record.as_measure_candidate().sch.mod), target)
    device = tvm.cuda() if workload in ON_GPU else tvm.cpu()
    tensors = [
        tvm.runtime.tensor(rng.random(shape).astype(dtype), device)
        for _, dtype, shape in (each.as_json() for each in record.args_info)
    ]
    if workload in ON_GPU:
        return lambda: module.time_evaluator("main", device, 1, min_repeat_ms=30)(*tensors).mean
    return create_timer(module["main"], *tensors)


def create_onnx_runtime_timer(workload):
    """Returns None if the workload has no single operator. The weight is a constant."""
    if workload not in KERNELS or not (operator := KERNELS[workload]()[1]):
        return None
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    kind, data_shape, weight_shape, attributes = operator
    rng = np.random.default_rng(0)
    graph = helper.make_graph(
        [helper.make_node(kind, ["data", "weight"], ["output"], **attributes)],
        workload,
        [helper.make_tensor_value_info("data", TensorProto.FLOAT, data_shape)],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(rng.random(weight_shape, "float32"), "weight")],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return create_timer(session.run, None, {"data": rng.random(data_shape, "float32")})
