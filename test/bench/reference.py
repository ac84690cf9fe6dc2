"""The cost of checking outputs, for the kinds of task in ResNet-18, BERT and ViT.

Arguments select parts by name.
"""

import pathlib
import statistics
import sys
import time

sys.path.append(str(pathlib.Path(__file__).parents[1] / "system/measure"))

import rpcstack.tuning
from contenders import WORK_DIRECTORY, RpcstackStack
from measure_client import Device, Outcome, prepare_modules
from operators import build_module, ms, te, topi, tvm
from timing import format_size, format_value, measure_once, print_row

TRIAL_COUNT = 16


def define_convolution(size, channel_count, filter_count, window, stride):
    data = te.placeholder((1, size, size, channel_count))
    weight = te.placeholder((window, window, channel_count, filter_count))
    bias = te.placeholder((filter_count,))
    result = topi.nn.conv2d_nhwc(data, weight, stride, window // 2, 1)
    return [data, weight, bias, topi.nn.relu(result + bias)]


def define_winograd(size, channel_count):
    """Includes the transform of the weight, since TOPI no longer accepts a transformed one."""
    data = te.placeholder((1, size, size, channel_count))
    weight = te.placeholder((3, 3, channel_count, channel_count))
    bias = te.placeholder((channel_count,))
    result = topi.nn.conv2d_winograd_nhwc(data, weight, 1, 1, 1, "float32")
    return [data, weight, bias, topi.nn.relu(result + bias)]


def define_dense(row_count, column_count, depth, activation=lambda x: x):
    data, weight = te.placeholder((row_count, depth)), te.placeholder((column_count, depth))
    bias = te.placeholder((column_count,))
    return [data, weight, bias, activation(topi.nn.dense(data, weight, bias))]


def apply_gelu(x):
    return x * 0.5 * (topi.erf(x * 0.5**0.5) + 1.0)


def define_unary(shape, function):
    data = te.placeholder(shape)
    return [data, function(data)]


def define_batch_matmul(shape):
    left, right = te.placeholder(shape), te.placeholder(shape)
    return [left, right, topi.nn.batch_matmul(left, right) * 0.125]


def define_layer_norm(shape):
    data, gamma, beta = te.placeholder(shape), te.placeholder(shape[1:]), te.placeholder(shape[1:])
    return [data, gamma, beta, topi.nn.layer_norm(data, gamma, beta, [1])]


def apply_max_pool(x):
    return topi.nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), "max", layout="NHWC")


TASKS = {
    "convolution 224x224x3, ReLU": lambda: define_convolution(224, 3, 64, 7, 2),
    "convolution 56x56x64, ReLU": lambda: define_convolution(56, 64, 64, 3, 1),
    "convolution 7x7x512, ReLU": lambda: define_convolution(7, 512, 512, 3, 1),
    "Winograd 56x56x64, ReLU": lambda: define_winograd(56, 64),
    "Winograd 14x14x256, ReLU": lambda: define_winograd(14, 256),
    "max pool 112x112x64": lambda: define_unary((1, 112, 112, 64), apply_max_pool),
    "dense 128x1536x384": lambda: define_dense(128, 1536, 384),
    "dense 197x768x3072": lambda: define_dense(197, 768, 3072),
    "dense 197x3072x768, GELU": lambda: define_dense(197, 3072, 768, apply_gelu),
    "batch matmul 12x197x197x64": lambda: define_batch_matmul((12, 197, 64)),
    "softmax 12x197x197": lambda: define_unary((12, 197, 197), topi.nn.softmax),
    "layer norm 197x768": lambda: define_layer_norm((197, 768)),
}


def create_task(name):
    return tvm.IRModule({"main": te.create_prim_func(TASKS[name]())})


def measure_references():
    print_row("Reference", "CPU time", "size", first=32)
    for name in TASKS:
        module, start_time = create_task(name), time.process_time()
        data = prepare_modules(module)
        seconds = time.process_time() - start_time
        assert data.has_reference, name
        print_row(name, format_value(seconds), format_size(len(data.task)), first=32)


def time_check(module, records):
    """Returns the time of the reference, and what checking adds to screening all `records`."""
    candidates = [record.as_measure_candidate().sch.mod for record in records]
    tasks = []
    reference_seconds = measure_once(lambda: tasks.append(prepare_modules(module, candidates)))
    tasks.append(prepare_modules(module, candidates, check_outputs=False))
    index = len(records) // 2  # of a typical candidate
    build_module(candidates[index], path := WORK_DIRECTORY / "candidate.tar")

    def time_screening(device, task):
        replies = [device.measure(path, task, index)]  # sends the task, as once in a run
        seconds = measure_once(lambda: replies.append(device.measure(path, task, index, False)))
        assert replies[1].outcome == Outcome.OK, replies
        return seconds

    with RpcstackStack("--port=0") as stack:
        device = Device(stack.open_session())
        turns = [[time_screening(device, task) for task in tasks] for _ in range(9)]
    return reference_seconds, statistics.median(a - b for a, b in turns) * len(records)


def measure_share():
    print_row(f"Tuning with {TRIAL_COUNT} trials", "run", "reference", "devices", "share", first=32)
    target = tvm.target.Target({"kind": "llvm", "mcpu": "haswell", "num-cores": 1})
    for index, name in enumerate(["dense 128x1536x384", "convolution 56x56x64, ReLU"]):
        module, start_time = create_task(name), time.perf_counter()
        with rpcstack.tuning.as_default():
            database = ms.tune_tir(module, target, str(WORK_DIRECTORY / str(index)), TRIAL_COUNT)
        seconds = time.perf_counter() - start_time
        parts = time_check(module, database.get_all_tuning_records())
        share = f"{sum(parts) / seconds:.1%}"
        print_row(name, *map(format_value, [seconds, *parts]), share, first=32)


if __name__ == "__main__":
    for part in [measure_references, measure_share]:
        if part.__name__.removeprefix("measure_") in sys.argv or len(sys.argv) == 1:
            part()
