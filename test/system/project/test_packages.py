"""Each installation and package works outside the checkout."""

import json
import os
import pathlib
import re
import shlex
import subprocess
import sys
import urllib.request
import zipfile

import numpy as np
import onnx
import pytest
import websocket
from harness import ROOT, find_free_port, get_descendants, is_alive, parse_variables, wait_until
from simulated_boards import write_script
from tvm import rpc
from workloads import check_add

CLIENT = f"""import os, pathlib, sys
sys.path.insert(0, "{ROOT}/test/support")
import workloads
from tvm import rpc
tracker = rpc.connect_tracker(os.environ["TVM_TRACKER_HOST"], int(os.environ["TVM_TRACKER_PORT"]))
workloads.check_add(tracker.request("key"), pathlib.Path(sys.argv[1]))
"""
TUNER = f"""import sys
sys.path.insert(0, "{ROOT}/test/support")
import rpcstack.tuning, tvm, workloads
from tvm.s_tir import meta_schedule as ms
assert not rpcstack.__file__.startswith("{ROOT}/src")
target = tvm.target.Target({{"kind": "llvm", "num-cores": 2}})
for name, flags in [("local", {{}}), ("board", {{"via": f"env HOME={{sys.argv[1]}} sh -c"}})]:
    with rpcstack.tuning.as_default(**flags):
        database = ms.tune_tir(workloads.create_matmul(32, "main"), target, name, 8)
    assert [float(each.run_secs[0]) < 1 for each in database.get_all_tuning_records()] == [True] * 8
"""


@pytest.fixture(autouse=True, scope="module")
def clean_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in ["MAKEFLAGS", "MAKELEVEL", "MFLAGS", "PYTHONPATH", "RPCSTACK_PROGRAM"]:
            patch.delenv(name, raising=False)
        for name in ["CROSS", "AGENTS_FROM"]:  # which `make boards` has built from this source
            patch.setenv(name, str(ROOT / "build/cross"))
        yield


def run_command(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def run_make(*arguments, directory=ROOT):
    return run_command("make", "-s", "-j2", "-C", directory, *arguments)


def run_kernel(program, library):
    run_command(program, "run", "--port=0", "--", sys.executable, "-c", CLIENT, library, cwd="/")


def run_exec(program, directory):
    """Sends a program to a stack that `up` started, and fetches its result."""
    write_script(directory / "job", 'echo "$1" >result; echo done')
    stack = "--name=package"
    run_command(program, "up", "--port=0", "--detach", stack, cwd="/")
    try:
        command = [program, "exec", stack, "--send=job", "--fetch=result", "--", "./job", "a b"]
        assert run_command(*command, cwd=directory) == "done\n"
    finally:
        run_command(program, "down", stack)
    assert (directory / "result").read_text() == "a b\n"


def run_tune(program, directory):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        dense (float[8, 64] x) => (float[8, 32] y) { product = MatMul(x, w) y = Relu(product) }""")
    weights = np.random.default_rng(0).standard_normal((64, 32), dtype="float32")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, directory / "dense.onnx")
    run_command(program, "tune", "dense.onnx", "--output=out", "--time=60", cwd=directory)
    report = json.loads((directory / "out/report.json").read_text())
    assert report["trial_count"] > 0 and report["max_relative_error"] < 1e-4
    assert (directory / "out/model.so").read_bytes().startswith(b"\x7fELF")


def check_manual(program):
    page = run_command(program, "help", "tutorial", env=os.environ | {"PATH": "/absent"}, cwd="/")
    assert page.startswith("RPCSTACK-TUTORIAL(7)")


def run_tuning(python, directory, **variables):
    run_command(python, "-c", TUNER, directory, cwd=directory, env=os.environ | variables)
    assert list(directory.glob(".cache/rpcstack-*/agent-*"))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree as a separate repository, with nothing built."""
    copy = tmp_path_factory.mktemp("source")
    top = ["Makefile", "README.md", "LICENSE", ".gitignore", "src", "include", "etc", "test", "man"]
    run_command("cp", "-a", *top, copy, cwd=ROOT)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in [["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "All"]]:
        run_command("git", *command, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def unpacked(source, tmp_path_factory):
    """The release archive."""
    run_make("dist", directory=source)
    directory = tmp_path_factory.mktemp("unpacked")
    (archive,) = source.glob("build/rpcstack-*.tar.gz")
    run_command("tar", "-xf", archive, "-C", directory, "--strip-components=1")
    return directory


@pytest.fixture(scope="module")
def prefix(unpacked, tmp_path_factory):
    directory = tmp_path_factory.mktemp("prefix")
    run_make("boards", directory=unpacked)
    run_make("install", f"PREFIX={directory}", directory=unpacked)
    yield directory
    run_make("uninstall", f"PREFIX={directory}", directory=unpacked)
    assert [path for path in directory.rglob("*") if not path.is_dir()] == []


@pytest.mark.xdist_group("prefix")
def test_make_install_runs_kernel(prefix, add_library):
    exported = run_command("nm", "-Dj", "--defined-only", prefix / "lib/librpcstack.so").split()
    # Only rpcstack.tuning calls these.
    public = [name for name in exported if not re.match("rpcstack_(measurer|tuning)_", name)]
    assert [name for name in public if not (prefix / f"share/man/man3/{name}.3").exists()] == []
    assert len(list(prefix.glob("libexec/rpcstack/agent-*"))) == 6
    run_kernel(prefix / "bin/rpcstack", add_library)
    assert (prefix / "share/man/man1/rpcstack.1").exists()
    assert (
        f"={prefix}/bin/rpcstack up" in (prefix / "lib/systemd/system/rpcstack.service").read_text()
    )


@pytest.fixture(scope="module", params=["shared", "static"])
def host_program(prefix, request, tmp_path_factory):
    program = tmp_path_factory.mktemp("host") / "host"
    link_flags = ["--static"] if request.param == "static" else []
    environment = os.environ | {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig"}
    flags = run_command(
        "pkg-config", *link_flags, "--cflags", "--libs", "rpcstack", env=environment
    )
    flags = flags.replace("-lrpcstack", "-l:librpcstack.a") if link_flags else flags
    source = ROOT / "test/fixtures/kernels/host.c"
    run_command("cc", "-std=gnu23", "-o", program, source, *shlex.split(flags))
    return program


@pytest.mark.xdist_group("prefix")
@pytest.mark.both_fork_modes
@pytest.mark.parametrize("stop_method", ["stop", "kill"])
def test_library_in_threaded_host_leaves_no_process(host_program, mode, add_library, stop_method):
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([host_program, "--port=0", "--key=c", *mode], **streams) as host:
        address, port, key = host.stdout.readline().split()
        check_add(rpc.connect_tracker(address, int(port)).request(key), add_library)
        status = pathlib.Path(f"/proc/{host.pid}/status").read_text()
        masks = re.findall(r"Sig(?:Blk|Cgt):\s*(\w+)", status)
        assert [int(mask, 16) & 0x7FFFFFFF for mask in masks] == [0, 0]
        processes = get_descendants(host.pid)
        if stop_method == "kill":
            host.kill()
            wait_until(lambda: not any(map(is_alive, processes)))
    assert len(processes) >= 3 and not any(map(is_alive, processes))


@pytest.mark.xdist_group("prefix")
@pytest.mark.parametrize("flag", ["--frob", "--load-library=absent.so"])
def test_library_start_failure_names_cause(host_program, flag):
    result = subprocess.run([host_program, flag], capture_output=True, text=True, check=False)
    assert result.returncode == 1 and flag.split("=")[-1] in result.stdout


@pytest.mark.xdist_group("prefix")
def test_deb_runs_kernel_and_program_and_tunes(unpacked, tmp_path, add_library):
    run_make("deb", directory=unpacked)
    (package,) = unpacked.glob("build/*.deb")
    run_command("dpkg-deb", "--raw-extract", package, tmp_path / "root")
    for path in [
        "lib/systemd/system/rpcstack@.service",
        "share/man/man5/rpcstack.ini.5.gz",
        "share/bash-completion/completions/rpcstack",
        "../etc/rpcstack/rpcstack.ini",
    ]:
        assert (tmp_path / "root/usr" / path).exists()
    assert "libev4" in run_command("dpkg-deb", "--field", package, "Depends")
    assert not re.search("start|enable", (tmp_path / "root/DEBIAN/postinst").read_text())
    run_command("lintian", "--allow-root", "--fail-on=error", package)
    program = str(tmp_path / "root/usr/bin/rpcstack")
    run_kernel(program, add_library)
    run_exec(program, tmp_path)
    check_manual(program)
    run_tuning(
        sys.executable,
        tmp_path,
        RPCSTACK_PROGRAM=program,
        PYTHONPATH=str(unpacked / "src/python"),
        LD_LIBRARY_PATH=str(tmp_path / "root/usr/lib"),
    )


def check_wheel(wheel):
    assert "manylinux_2_28" in wheel.name
    assert "PASSED" in run_command(sys.executable, "-m", "twine", "check", "--strict", wheel)
    report = " ".join(run_command(sys.executable, "-m", "auditwheel", "show", wheel).split())
    assert int(re.search(r'following platform tag: "manylinux_2_(\d+)', report)[1]) <= 28, report
    names = {pathlib.PurePath(name).name for name in zipfile.ZipFile(wheel).namelist()}
    assert {"LICENSE", "libev", "jansson", "musl", "libmicrohttpd", "agent-armv7-static"} <= names
    assert "build-agent" not in names


def check_bundled_libraries(program, native):
    command = [
        program,
        "proxy",
        "--port=0",
        f"--web-port={find_free_port()}",
        f"--web={(port := find_free_port())}",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as proxy:
        try:
            address = parse_variables(proxy.stdout.read())["RPCSTACK_WEBSOCKET_PORT"]
            websocket.create_connection(
                f"ws://127.0.0.1:{address}/ws", suppress_origin=True
            ).close()
            assert (
                b"rpcstack_child_up"
                in urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read()
            )
            mapped = {
                each.path for child in get_descendants(proxy.pid) for each in child.memory_maps()
            }
        finally:
            proxy.terminate()
    others = {
        path
        for path in mapped
        if ".so" in path and not re.search(r"/(ld-|lib[cm]\.|libdl|libpthread)", path)
    }
    assert {pathlib.Path(path).parent for path in others} == {native} and len(others) == 3


def install_wheel(wheel, venv):
    """With only the dependencies that it declares, and pytest."""
    run_command(sys.executable, "-m", "venv", "--without-pip", venv)
    run_command(ROOT / "etc/pip-install", venv / "bin/python", f"{wheel}[tuning]", "pytest")
    (site,) = venv.glob("lib/python*/site-packages")
    assert list(site.glob("nvidia*")) == []
    return site


def check_installed_package(venv, directory, add_library):
    program = venv / "bin/rpcstack"
    run_kernel(program, add_library)
    run_exec(program, directory)
    check_manual(program)
    run_tuning(venv / "bin/python", directory)
    run_tune(program, directory)
    (directory / "test_it.py").write_text(
        "import rpcstack.vars, rpcstack.tuning\n"
        "def test(rpc_session): assert rpc_session.get_function('ffi.Shape')(1, 2)\n"
    )
    assert "1 passed" in run_command(
        venv / "bin/python", "-m", "pytest", "test_it.py", cwd=directory
    )


@pytest.mark.timeout(900)
def test_portable_wheel_works_without_compiling_agents(source, tmp_path, add_library):
    run_make("wheel", f"PYTHON={sys.executable}", directory=source)
    (wheel,) = source.glob("build/rpcstack-*.whl")
    check_wheel(wheel)
    native = install_wheel(wheel, tmp_path / "venv") / "rpcstack/native"
    check_bundled_libraries(tmp_path / "venv/bin/rpcstack", native)
    assert " memcpy@GLIBC" in run_command("nm", "-Du", native / "rpcstack")
    check_installed_package(tmp_path / "venv", tmp_path, add_library)
    assert not (tmp_path / "cache/rpcstack/agents").exists()


@pytest.mark.timeout(900)
def test_install_from_git_url_works_and_compiles_one_agent(source, tmp_path, add_library):
    url = f"git+file://{source}#subdirectory=src/python"
    run_command(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, url)
    (wheel,) = tmp_path.glob("rpcstack-*.whl")
    install_wheel(wheel, tmp_path / "venv")
    check_installed_package(tmp_path / "venv", tmp_path, add_library)
    agents = [path.name for path in tmp_path.glob("cache/rpcstack/agents/*/*")]
    assert agents == [f"agent-{os.uname().machine}-gnu"]
