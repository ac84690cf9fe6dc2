"""Objects that rpcstack links in memory, compared with the same ones as shared libraries."""

import functools
import statistics

import numpy as np
import tvm
import workloads
from contenders import VARIANTS, WORK_DIRECTORY, RpcstackStack
from stack import run_trial
from timing import format_value, measure_once, print_row
from tvm import te


def make_copy_kernel(size):
    a, b = te.placeholder((size,), name="A"), te.placeholder((size,), name="B")

    def call(inputs, outputs):
        copy = tvm.tirx.call_extern(
            "handle", "memcpy", outputs[0].data, inputs[0].data, tvm.tirx.const(4 * size, "int64")
        )

        return tvm.tirx.Evaluate(copy)

    return te.create_prim_func([a, b, te.extern((size,), [a], call, dtype="float32")]).with_attr(
        "global_symbol", "main"
    )


def time_alternately(callables, rounds):
    """Returns each median, and the median ratio of consecutive runs, which cancels drift."""
    times = np.array([[function() for function in callables] for _ in range(rounds)])
    return *map(
        format_value, np.median(times, axis=0)
    ), f"{statistics.median(times[:, 1] / times[:, 0]):.3f}"


def export_both_formats(function):
    return [
        workloads.export(function, WORK_DIRECTORY / f"kernel{suffix}") for suffix in [".so", ".tar"]
    ]


def measure_kernel(session, path, shape):
    """Reloads the kernel each time, because its addresses change the time by a few percent."""
    tensors = [tvm.runtime.tensor(np.ones(shape, "float32"), session.cpu()) for _ in range(3)]
    return min(
        workloads.load(session, path)
        .time_evaluator("main", session.cpu(), 1, 3, 2)(*tensors)
        .results
    )


def main():
    add = functools.partial(workloads.create_elementwise, "main", "float32", lambda a, b: a + b)
    exp = functools.partial(
        workloads.create_elementwise, "main", "float32", lambda a, b: te.exp(a) + b
    )
    kernels = {
        "vector add, 4096 floats": (add(4096), (4096,)),
        "expf, 4096 floats": (exp(4096), (4096,)),
        "memcpy, 16 KiB": (make_copy_kernel(4096), (4096,)),
        "float16 add": (
            workloads.create_elementwise(
                "main",
                "float32",
                lambda a, b: (a.astype("float16") + b.astype("float16")).astype("float32"),
            ),
            (1024,),
        ),
        "matrix product, 64": (workloads.create_matmul(64, "main"), (64, 64)),
    }
    for variant in ["built-in", "installed"]:
        print_row(f"\nThe {variant} runtime", ".so", ".tar", "ratio", first=47)
        with RpcstackStack("--port=0", *VARIANTS[variant]) as stack:
            for name, function in [("one trial", add(1)), ("one trial that calls libm", exp(1))]:
                print_row(
                    name,
                    *time_alternately(
                        [
                            lambda path=path: measure_once(lambda: run_trial(stack, path))
                            for path in export_both_formats(function)
                        ],
                        300,
                    ),
                )
            for name, (function, shape) in kernels.items():
                print_row(
                    name,
                    *time_alternately(
                        [
                            lambda path=path, shape=shape: measure_kernel(
                                stack.open_session(), path, shape
                            )
                            for path in export_both_formats(function)
                        ],
                        100,
                    ),
                )


if __name__ == "__main__":
    main()
