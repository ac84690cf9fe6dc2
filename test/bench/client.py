"""rpcstack.connect() beside TVM's client and a bare socket, on rpcstack's server."""

import numpy as np
import rpcstack
import tvm
import workloads
from contenders import VARIANTS, WORK_DIRECTORY, RpcstackStack
from timing import MIB, format_ratio, format_value, measure_median, print_row, time_bare_socket

ARRAY = np.ones(64 * MIB, "uint8")
SMALL_ARRAY = np.ones(1, "float32")


def time_operations(add_one, kernel, create_tensor, copy_from, copy_to):
    tensor, output = create_tensor(ARRAY), np.zeros_like(ARRAY)
    arguments = [create_tensor(SMALL_ARRAY) for _ in range(3)]
    return {
        "a call with an integer": measure_median(lambda: add_one(1), 0.5),
        "a kernel with three tensors": measure_median(lambda: kernel(*arguments), 0.5),
        "64 MiB to the device": measure_median(lambda: copy_from(tensor, ARRAY), 0.5, 3),
        "64 MiB from the device": measure_median(lambda: copy_to(tensor, output), 0.5, 3),
        "64 MiB to a new tensor": measure_median(lambda: create_tensor(ARRAY), 0.5, 3),
        "64 MiB from the device to a new array": measure_median(tensor.numpy, 0.5, 3),
    }


def time_upstream_client(stack, library):
    session = tvm.rpc.connect_tracker(stack.host, stack.port).request("key")
    return time_operations(
        session.get_function("rpc.test.addone"),
        workloads.load(session, library)["add"],
        lambda array: tvm.runtime.tensor(array, session.cpu()),
        tvm.runtime.Tensor.copyfrom,
        lambda tensor, _: tensor.numpy(),  # it cannot fill an existing array
    )


def time_rpcstack_client(stack, library):
    with rpcstack.connect(stack.host, stack.port, "key") as session:
        return time_operations(
            session.get_function("rpc.test.addone"),
            session.load_module(library)["add"],
            session.create_tensor,
            rpcstack.Tensor.copy_from,
            rpcstack.Tensor.copy_to,
        )


def main():
    library = workloads.export(workloads.create_add(size=1), WORK_DIRECTORY / "add.so")
    with RpcstackStack("--port=0", *VARIANTS["built-in"]) as stack:
        upstream_seconds = time_upstream_client(stack, library)
        rpcstack_seconds = time_rpcstack_client(stack, library)
    socket_seconds = time_bare_socket(ARRAY.nbytes)
    print_row("", "TVM's client", "rpcstack", "speedup", "of a bare socket")
    for name, seconds in rpcstack_seconds.items():
        print_row(
            name,
            format_value(upstream_seconds[name]),
            format_value(seconds),
            format_ratio(upstream_seconds[name] / seconds),
            f"{socket_seconds / seconds:.0%}" if "MiB" in name else "",
        )
    print_row("64 MiB through a bare socket", "", format_value(socket_seconds))


if __name__ == "__main__":
    main()
