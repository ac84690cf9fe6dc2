"""The loader on each processor, in the static agent, with no C library or linker on the board."""

import math
import subprocess

import numpy as np
import pytest
import tvm
import workloads
from harness import ROOT
from simulated_boards import PROCESSORS, ZIG, create_emulated_board
from tvm import te
from tvm.error import RPCError
from workloads import create_elementwise, export, load

pytestmark = pytest.mark.static_agent

SIZE = 64
# Name: the inputs' type, the kernel's operation, numpy's, and the relative tolerance.
KERNELS = {
    "libm": (
        "float32",
        lambda a, b: te.exp(a / 9) + te.power(te.abs(b), 0.3) + te.erf(a) + te.log(te.abs(b)),
        lambda a, b: np.exp(a / 9) + abs(b) ** 0.3 + np.vectorize(math.erf)(a) + np.log(abs(b)),
        1e-4,
    ),
    "half": ("float16", lambda a, b: te.tanh(a) * b + a, lambda a, b: np.tanh(a) * b + a, 2e-2),
    "narrow": (
        "float64",
        lambda a, b: (a / b).astype("float16"),
        lambda a, b: (a / b).astype("float16"),
        0,
    ),
    "bfloat16": (
        "float32",
        lambda a, b: (a.astype("bfloat16") * b.astype("bfloat16")).astype("float32"),
        np.multiply,
        2e-2,
    ),
    "divide": (
        "int64",
        lambda a, b: (a << 35) // b + a % b,
        lambda a, b: (a << 35) // b + a % b,
        0,
    ),
    "truncate": (
        "float64",
        lambda a, b: (a * b * 1e12).astype("int64"),
        lambda a, b: (a * b * 1e12).astype("int64"),
        0,
    ),
}
VARIANTS = {
    "android": ("aarch64", {"mtriple": "aarch64-linux-android"}),
    "thumb": ("armv7l", {"mtriple": "thumbv7a-linux-gnueabihf"}),
}
TARGETS = {machine: (machine, {}) for machine in PROCESSORS} | VARIANTS


def open_board_session(start, tmp_path, machine):
    stack = start(
        "up",
        "--via",
        create_emulated_board(tmp_path / "root", machine),
        "--env",
        "TVM_NUM_THREADS=3",
    )
    return stack.open_session()


def get_target(machine, **overrides):
    return {"kind": "llvm"} | PROCESSORS[machine][1] | overrides


def create_kernels():
    functions = {
        name: create_elementwise(name, dtype, operation, SIZE)
        for name, (dtype, operation, _, _) in KERNELS.items()
    }
    return tvm.IRModule(functions | {"matmul": workloads.create_parallel_matmul(32)["main"]})


def check_kernels(remote, module):
    for name, (dtype, _, expected, tolerance) in KERNELS.items():
        rng = np.random.default_rng(0)
        a, b = (rng.uniform(1, 30, (2, SIZE)) * rng.choice([-1, 1], (2, SIZE))).astype(dtype)
        expected_values = expected(a, b)
        output = np.zeros(SIZE, dtype if tolerance else expected_values.dtype)
        tensors = [tvm.runtime.tensor(array, remote.cpu()) for array in (a, b, output)]
        module[name](*tensors)
        np.testing.assert_allclose(
            tensors[2].numpy(), expected_values, tolerance, tolerance * 2, err_msg=name
        )
    workloads.check_binary(remote, module["matmul"], np.matmul, shape=(32, 32))
    with pytest.raises(RPCError, match="Expected 3 arguments"):
        module["libm"]()


@pytest.mark.parametrize("name", TARGETS)
def test_tvm_kernels_match_numpy(start, tmp_path, name):
    machine, overrides = TARGETS[name]
    remote = open_board_session(start, tmp_path, machine)
    objects = export(create_kernels(), tmp_path / "all.o", get_target(machine, **overrides))
    assert b"__TVMBackendAllocWorkspace" in objects.read_bytes()
    packing = {
        "android": ["--pack-dyn-relocs=android+relr", "--use-android-relr-tags"],
        "thumb": ["--pack-dyn-relocs=android"],
    }
    subprocess.run(
        [ZIG, "ld.lld", "-shared", *packing.get(name, []), "-o", tmp_path / "all.so", objects],
        check=True,
    )
    subprocess.run(["tar", "czf", "all.tar", "all.o"], cwd=tmp_path, check=True)
    for suffix in [".o", ".tar", ".so"]:
        check_kernels(remote, load(remote, objects.with_suffix(suffix)))
    remote.upload(bytearray(remote.get_function("rpcstack.sample_module")()), "sample.o")
    assert remote.load_module("sample.o")["rpcstack_sample"]() == 42


@pytest.mark.parametrize("machine", PROCESSORS)
def test_c_objects_and_libraries_load_with_correct_relocations(start, tmp_path, machine):
    remote = open_board_session(start, tmp_path, machine)
    compiler = [ZIG, "cc", "-target", PROCESSORS[machine][2], "-std=gnu23", "-fPIC", "-O2", "-g0"]
    source = ROOT / "test/fixtures/kernels/linked.c"
    thumb_flags = ["-mcpu=generic+v7a+vfp3+thumb_mode"] if machine == "armv7l" else []
    subprocess.run([*compiler, "-c", source, "-o", tmp_path / "one.o"], check=True)
    subprocess.run(
        [*compiler, *thumb_flags, "-c", "-DSECOND", source, "-o", tmp_path / "two.o"], check=True
    )
    subprocess.run(["tar", "cf", "linked.tar", "one.o", "two.o"], cwd=tmp_path, check=True)
    for packing in ["none", "relr", "android"]:
        link = [ZIG, "ld.lld", "-shared", f"--pack-dyn-relocs={packing}", "one.o", "two.o"]
        subprocess.run([*link, "-o", f"{packing}.so"], cwd=tmp_path, check=True)
    for name in ["linked.tar", "none.so", "relr.so", "android.so"]:
        module = load(remote, tmp_path / name)
        assert module["failed_line"]() == 0, name
    with pytest.raises(
        RPCError,
        match=r"(?s)SIGSEGV.*crash of android.so.*address 0x8\n.*#0 store\+0x\w+ in android.so",
    ):
        module["crash"](8)


@pytest.mark.parametrize(
    ("machine", "overrides", "message"),
    [
        (
            "armv7l",
            {"mtriple": "armv7a-linux-gnueabi", "mfloat-abi": "soft"},
            "soft float ABI, but this server has the hard one.*mfloat-abi to hard",
        ),
        (
            "riscv64",
            {"mabi": "lp64"},
            "soft float ABI, but this server has the hard one.*mabi to lp64d",
        ),
        (
            "armv7l",
            {"mtriple": "aarch64-linux-gnu"},
            "for aarch64, but this server is arm;.*mtriple to armv7a-linux-gnueabihf",
        ),
        (
            "riscv64",
            {"mtriple": "riscv32-linux-gnu", "mabi": "ilp32d"},
            "for riscv32, but this server is riscv64",
        ),
        (
            "x86_64",
            {"mtriple": "arm64-apple-darwin"},
            "for macOS or iOS, but this server is x86_64",
        ),
    ],
)
def test_module_for_another_target_is_refused(start, tmp_path, machine, overrides, message):
    module = export(workloads.create_add(), tmp_path / "add.tar", get_target(machine, **overrides))
    with pytest.raises(RPCError, match=message):
        load(open_board_session(start, tmp_path, machine), module)
