"""Kernels and a model for a CUDA GPU."""

import gc
import re

import numpy as np
import tvm
import tvm_ffi
import workloads
from tvm import relax

FALLBACK = "TVM_COMPILE_FORCE_FALLBACK"  # TVM then exports source, as it does without CUDA
IMAGE = np.random.default_rng(0).uniform(-1, 1, (1, 3, 32, 32)).astype("float32")


def create_target():
    return tvm.target.Target(tvm.target.Target.from_device("cuda"), host="llvm")


def bind_threads(function):
    """One thread for each element."""
    schedule = tvm.s_tir.Schedule(function)
    blocks, threads = schedule.split(schedule.get_loops(schedule.get_sblock("C"))[0], [None, 64])
    schedule.bind(blocks, "blockIdx.x")
    schedule.bind(threads, "threadIdx.x")
    return schedule.mod


def export_adder(path, statement="", size=1024):
    """Its threads begin with a statement of CUDA's."""

    def insert(code, _):
        return re.sub(r"(__global__.*\{\n)", rf"\1{statement};\n", code)

    tvm.register_global_func("tvm_callback_cuda_postproc", insert)
    try:
        function = workloads.create_elementwise("main", "float32", lambda a, b: a + b, size)
        return workloads.export(bind_threads(function), path, create_target())
    finally:
        tvm_ffi.remove_global_func("tvm_callback_cuda_postproc")


def export_model(module, path):
    with (cuda := create_target()):
        pipeline = relax.get_default_pipeline(cuda)
        tvm.compile(module, cuda, relax_pipeline=pipeline).export_library(str(path))
    return path


def run_local_inference(module):
    machine = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    return machine["main"](tvm.runtime.tensor(IMAGE)).numpy()


def run_inference(remote, path):
    """The model's output, and its time."""

    def run():
        machine = relax.VirtualMachine(workloads.load(remote, path), device := remote.cuda())
        machine.set_input("main", tvm.runtime.tensor(IMAGE, device))
        machine.invoke_stateful("main")
        timer = machine.time_evaluator("invoke_stateful", device, min_repeat_ms=100)
        return machine.get_outputs("main").numpy(), timer("main").mean

    outcome = run()
    gc.collect()  # a virtual machine refers to itself, and would hold the session
    return outcome
