"""The time that a process of its own adds to a candidate, beyond loading it in the worker."""

import pathlib
import statistics
import sys

sys.path.append(str(pathlib.Path(__file__).parents[1] / "system/measure"))

from contenders import VARIANTS, WORK_DIRECTORY, RpcstackStack
from measure_client import TIME, Device, Outcome, encode_request, prepare_modules
from operators import build_module, te, tvm
from timing import format_value, measure_once, print_row

REQUEST_COUNT = 500
SAMPLE_SECONDS = 0.5e-3  # a device's shortest


def time_isolation(session, element_count):
    """Returns the times of an isolated request and of a plain load, without the kernel's calls."""
    data = te.placeholder((element_count,))
    function = te.create_prim_func([data, te.compute((1,), lambda i: data[i])])
    build_module(module := tvm.IRModule({"main": function}), path := WORK_DIRECTORY / "copy.tar")
    device, task, archive = Device(session), prepare_modules(module), path.read_bytes()
    call_count = int(SAMPLE_SECONDS / device.measure(path, task).seconds) + 1
    request = encode_request(1, task.task_id, ".tar", mode=TIME, call_count=call_count, expected=1)
    upload, load, query = map(
        session.get_function,
        ["tvm.rpc.server.upload", "tvm.rpc.server.load_module", "rpcstack.describe_host"],
    )

    def time_isolated_request():
        replies = []
        seconds = measure_once(
            lambda: replies.append(device.call(request, task.signatures[0], archive, b""))
        )
        assert replies[0].outcome == Outcome.OK, replies
        return seconds - replies[0].sample_count * call_count * replies[0].seconds

    def time_plain_load():
        """The second round trip is subtracted, and releasing the module is not counted."""
        modules = []
        seconds = measure_once(lambda: upload(path.name, bytearray(archive)))
        seconds += measure_once(lambda: modules.append(load(path.name)))
        return seconds - measure_once(query)

    return [
        statistics.median(time_request() for _ in range(REQUEST_COUNT))
        for time_request in (time_isolated_request, time_plain_load)
    ]


def main():
    print_row("A candidate, without its calls", "isolated", "in the worker", "added", first=40)
    for name in ["built-in", "installed"]:
        with RpcstackStack("--port=0", *VARIANTS[name]) as stack:
            for count in [1 << 10, 1 << 18]:
                isolated, plain = time_isolation(stack.open_session(), count)
                cells = map(format_value, [isolated, plain, isolated - plain])
                print_row(f"{name} runtime, {count >> 8} KiB of input", *cells, first=40)


if __name__ == "__main__":
    main()
