"""Objects that are linked in memory, and those that need a compiler."""

import re
import subprocess

import pytest
import workloads
from harness import ROOT
from tvm.error import RPCError
from workloads import check_add, export, load


@pytest.fixture
def mode():
    return []


@pytest.fixture
def no_compiler_session(start, runtime):
    """A session on a server that has no compiler."""
    return start("up", "--runtime", runtime, "--env", "CXX=false").open_session()


def compile_object(directory, source, *flags, name="kernel.o", language="c"):
    command = ["cc", "-c", "-O2", "-fPIC", *flags, "-x", language, "-", "-o", directory / name]
    subprocess.run(command, input=source, text=True, check=True)
    return directory / name


def make_kernel_source(value):
    head = "int __tvm_ffi_f(void *self, long *argument, int count, long *result)"
    return f"{head} {{ result[0] = 1; result[1] = {value}; return 0; }}"


def test_linked_objects_have_no_writable_executable_page(no_compiler_session, tmp_path):
    source = f'#include "{ROOT}/test/fixtures/kernels/linked.c"'
    compile_object(tmp_path, source, "-std=gnu23", name="one.o")
    compile_object(tmp_path, source, "-std=gnu23", "-DSECOND", "-mcmodel=large", name="two.o")
    subprocess.run(["tar", "cf", "linked.tar", "one.o", "two.o"], cwd=tmp_path, check=True)
    module = load(no_compiler_session, tmp_path / "linked.tar")
    assert module["failed_line"]() == 0
    maps = bytes(no_compiler_session.download("/proc/self/maps")).decode()
    assert re.search(r"(?m) r-xp 00000000 00:00 0 *$", maps) and " rwx" not in maps


def test_imported_symbols_match_dynamic_linker(no_compiler_session, tmp_path):
    source = "#include <math.h>\n#include <string.h>\n"
    source += make_kernel_source("argument[1] ? (long)expf : (long)memcpy")
    objects = compile_object(tmp_path, source)
    subprocess.run(["cc", "-shared", "-o", tmp_path / "kernel.so", objects, "-lm"], check=True)
    in_memory, dynamic = (
        load(no_compiler_session, objects)["f"],
        load(no_compiler_session, tmp_path / "kernel.so")["f"],
    )
    assert (in_memory(0), in_memory(1)) == (dynamic(0), dynamic(1))


def test_libgcc_helpers_are_resolved(no_compiler_session, tmp_path):
    source = make_kernel_source("((__int128)argument[1] << 70) / ((__int128)argument[3] << 66)")
    assert load(no_compiler_session, compile_object(tmp_path, source))["f"](6, 2) == 48


def test_modules_with_equal_symbol_names_are_isolated(no_compiler_session, tmp_path):
    modules = []
    for number in range(3):
        source = make_kernel_source(number)
        modules.append(load(no_compiler_session, compile_object(tmp_path, source)))
    assert [module["f"]() for module in modules] == [0, 1, 2]
    check_add(no_compiler_session, export(workloads.create_add(), tmp_path / "add.tar"))
    with pytest.raises(AttributeError):
        modules[0]["add"]


@pytest.mark.parametrize(
    ("language", "source", "cause"),
    [
        ("c", "_Thread_local int n; int __tvm_ffi_f() { return n++; }", "thread-local"),
        (
            "c++",
            'extern "C" int __tvm_ffi_f() { try { throw 0; } catch (int n) { return n; } }',
            "exceptions",
        ),
    ],
)
def test_unsupported_object_falls_back_to_compiler(
    remote, no_compiler_session, tmp_path, language, source, cause
):
    objects = compile_object(tmp_path, source, language=language)
    assert load(remote, objects)["f"]() is None
    with pytest.raises(RPCError, match=f"{cause}.*a compiler failed too"):
        load(no_compiler_session, objects)


def test_invalid_object_error_names_cause(no_compiler_session, tmp_path):
    def assert_rejected(path, cause):
        with pytest.raises(RPCError, match=cause):
            load(no_compiler_session, path)

    assert_rejected(
        compile_object(tmp_path, "int absent(); int f() { return absent(); }"),
        "undefined symbol: absent",
    )
    assert_rejected(
        compile_object(tmp_path, ".data; f: .word f", language="assembler"), r"type R_\w+16, which"
    )
    assert_rejected(
        compile_object(tmp_path, '.section .x,"awx"; nop', language="assembler"),
        "both writable and executable",
    )
    assert_rejected(
        compile_object(tmp_path, "char huge[1L << 31];", "-mcmodel=large"),
        "over the limit of 2 GiB",
    )
    for name in ["one.o", "two.o"]:
        object_bytes = compile_object(tmp_path, "int f;", name=name).read_bytes()
    subprocess.run(["tar", "cf", "twice.tar", "one.o", "two.o"], cwd=tmp_path, check=True)
    assert_rejected(tmp_path / "twice.tar", "f is defined twice")
    (tmp_path / "short.o").write_bytes(object_bytes[:-1])
    assert_rejected(tmp_path / "short.o", "missing or damaged")


def test_large_constant_is_loaded_completely(start, tmp_path):
    source = "const char w[64 << 20] = {[0] = 1, [40 << 20] = 2, [(64 << 20) - 1] = 3};"
    source += make_kernel_source("w[argument[1]]")
    stack = start("up")
    function = load(stack.open_session(), compile_object(tmp_path, source))["f"]
    assert [function(index) for index in (0, 1, 40 << 20, (64 << 20) - 1)] == [1, 0, 2, 3]
