"""Random programs for TVM's client, and the trace of results that one produces on a server."""

import functools
import hashlib
import math

import numpy as np
import tvm

TYPES = [
    *(f"{kind}{bits}" for kind in ["int", "uint"] for bits in [1, 2, 4, 8, 16, 32, 64]),
    *["bool", "float16", "bfloat16", "float32", "float64", "float4_e2m1fn", "float6_e2m3fn"],
    *["float6_e3m2fn", "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn"],
    *["float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"],
    *["float32x4", "int8x3", "int4x2", "uint1x4", "float4_e2m1fnx2"],
]
MIB = 1 << 20

# The deliberate differences, which rpcstack(7) lists for users. Programs skip these fills.
DIFFERENCES = {
    "fill of narrow elements": lambda type_: type_.bits in (1, 4),  # as in TVM up to 0.24
    "fill of vectors": lambda type_: type_.lanes > 1,  # rpcstack fills every lane
}


def get_byte_count(count, dtype):
    type_ = tvm.DataType(dtype)
    return (count * type_.bits * type_.lanes + 7) // 8


@functools.cache
def get_raw_copy_functions():
    """These take any type, unlike the conversions to and from numpy."""
    return [
        tvm.get_global_func(f"runtime.TVMTensorCopy{direction}Bytes")
        for direction in ["From", "To"]
    ]


def get_address(array):
    return array.ctypes.data_as(np.ctypeslib.ctypes.c_void_p)


class Program:
    """Each step returns the data that it read. The steps depend only on the seed."""

    def __init__(self, seed, remote, library, device="cpu"):
        self.random, self.remote, self.library = np.random.default_rng(seed), remote, library
        self.tensors, self.module, self.device = [], None, remote.device(device)

    def choose(self, options):
        return options[self.random.integers(len(options))]

    def choose_size(self):
        if self.random.random() < 0.12:
            return int(self.choose([1, 1, 2, 3]) * MIB + self.random.integers(-80, 80))
        return int(self.choose([0, 1, 2, 7, 9, 64, 16383, 16385, self.random.integers(300_000)]))

    def get_tensor_size(self, tensor):
        return get_byte_count(math.prod(tensor.shape), tensor.dtype)

    def write(self, tensor):
        data = np.frombuffer(self.random.bytes(self.get_tensor_size(tensor) + 1), "uint8")
        get_raw_copy_functions()[0](tensor, get_address(data), len(data) - 1)

    def read(self, tensor):
        data = np.zeros(self.get_tensor_size(tensor) + 1, "uint8")
        get_raw_copy_functions()[1](tensor, get_address(data), len(data) - 1)
        return data[:-1]

    def create_tensor(self, shape, dtype):
        self.tensors.append(tensor := tvm.runtime.empty(shape, dtype, self.device))
        self.write(tensor)
        return tensor

    def create_view(self, tensor, dtype, size):
        type_ = tvm.DataType(dtype)
        return tensor._create_view((size * 8 // (type_.bits * type_.lanes),), dtype)

    def choose_view(self):
        tensor = self.choose(self.tensors)
        size = int(self.random.integers(self.get_tensor_size(tensor) + 1))
        return self.choose([tensor, self.create_view(tensor, self.choose(TYPES), size)])

    def allocate(self):
        type_ = tvm.DataType(dtype := self.choose(TYPES))
        count = self.choose_size() * 8 // (type_.bits * type_.lanes)
        self.create_tensor(self.choose([(count,), (count // 3, 3), (1, count, 1), ()]), dtype)

    def free(self):
        if len(self.tensors) > 2:
            return self.read(self.tensors.pop(self.random.integers(len(self.tensors))))

    def write_view(self):
        self.write(self.choose_view())

    def read_view(self):
        return self.read(self.choose_view())

    def copy(self):
        source, target = (self.tensors[i] for i in self.random.permutation(len(self.tensors))[:2])
        size = int(self.random.integers(min(map(self.get_tensor_size, [source, target])) + 1))
        dtype = self.choose(TYPES)
        self.create_view(source, dtype, size).copyto(self.create_view(target, dtype, size))
        return self.read(target)

    def clone(self):
        self.tensors.append(self.choose(self.tensors).copyto(self.device))

    def copy_between_any_two(self):
        source, target = (self.tensors[i] for i in self.random.permutation(len(self.tensors))[:2])
        source.copyto(target)

    def fill(self):
        """Each server generates different values, so only their extent is compared."""
        tensor, name = self.choose(self.tensors), self.choose(["", "_for_measure"])
        view = self.create_view(tensor, self.choose(TYPES), self.get_tensor_size(tensor) // 2)
        if any(applies(tvm.DataType(view.dtype)) for applies in DIFFERENCES.values()):
            return None
        self.remote.get_function(f"tvm.contrib.random.random_fill{name}")(view)
        self.write(view)
        return self.read(tensor)

    def upload(self):
        name, size = self.choose(["a", "b c", "é.bin"]), self.choose_size()
        self.remote.upload(bytearray(self.random.bytes(size)), name)

    def download(self):
        return bytes(self.remote.download(self.choose(["a", "b c", "é.bin"])))

    def remove(self):
        self.remote.remove(self.choose(["a", "b c", "absent"]))

    def call_kernel(self):
        if self.module is None:
            self.remote.upload(str(self.library))
            self.module = self.remote.load_module(self.library.name)
        dtype, count = (
            self.choose(["int32", "int32", "int32", "int16"]),
            self.choose_size() // 4 + 1,
        )
        tensors = [self.create_tensor((count,), dtype) for _ in range(3)]
        self.module["add"](*tensors)
        return self.read(tensors[2])

    def call_function(self):
        value = self.choose([None, -(2**63), True, 0.1, "é" * self.choose_size(), b"\0" * 9])
        return repr(self.remote.get_function("testing.echo")(value)).encode()

    def run(self, length):
        steps = [self.allocate, self.free, self.write_view, self.read_view, self.copy, self.copy]
        steps += [self.clone, self.copy_between_any_two, self.fill, self.upload, self.download]
        steps += [self.remove, self.call_kernel, self.call_function]
        self.create_tensor(
            (9,), "uint1"
        )  # shows the packing, without which a partial view is rejected
        trace = []
        for step in [self.allocate] * 3 + [self.choose(steps) for _ in range(length)]:
            try:
                result = step()
                outcome = "done" if result is None else hashlib.sha1(result).hexdigest()
            except (RuntimeError, ValueError):
                outcome = "error"
            trace.append((step.__name__, outcome))
        return trace + [("left", hashlib.sha1(self.read(t)).hexdigest()) for t in self.tensors]
