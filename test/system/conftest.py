"""The fixtures that every test shares."""

import itertools
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
import workloads
from harness import PROGRAM, ROOT, TVM_LIBRARIES, Stack, is_alive, wait_until
from simulated_boards import ZIG
from workloads import CROSS

CLEARED_VARIABLES = ["TVM_TRACKER_HOST", "TVM_TRACKER_PORT", "TVM_TRACKER_KEY", "TVM_HOME"]
CLEARED_VARIABLES += [
    "TVM_LIBRARY_PATH",
    "VIRTUAL_ENV",
    "CONDA_PREFIX",
    "CC",
    "CXX",
    "NOTIFY_SOCKET",
]


# Any other skip fails a run in CI, where it would hide a part of the product from its tests.
EXPECTED_SKIPS = {
    "sanitizers have their own malloc",
    "sanitizers multiply memory",
}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and "RPCSTACK_NO_SKIPS" in os.environ:
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in EXPECTED_SKIPS:
            report.outcome, report.longrepr = "failed", f"unexpected skip: {reason}"
    return report


def pytest_configure():
    # nohup, and a shell for its background jobs, leave these ignored, and children inherit that.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in CLEARED_VARIABLES:
        os.environ.pop(name, None)
    directories = os.environ["PATH"].split(":")  # or `auto` would find the TVM of these tests
    os.environ["PATH"] = ":".join(each for each in directories if not each.startswith(sys.prefix))
    os.environ.update(PYTHONPATH=str(ROOT / "src/python"), RPCSTACK_PROGRAM=PROGRAM)
    if CROSS:
        os.environ.update(CXX=f"{CROSS}-g++")


def find_marked_processes(marker):
    def is_marked(process):
        try:
            is_rpcstack = process.exe() == PROGRAM or "/agent-" in process.exe()
            return is_rpcstack and process.environ().get("XDG_RUNTIME_DIR") == marker
        except psutil.Error:
            return False

    return [p for p in psutil.process_iter() if is_marked(p) and is_alive(p)]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Gives each test private directories, and fails it if it leaks a process or a directory."""
    for variable, directory in [
        ("XDG_RUNTIME_DIR", "run"),
        ("TMPDIR", "work"),
        ("XDG_CACHE_HOME", "cache"),
        ("XDG_STATE_HOME", "state"),
    ]:
        (tmp_path / directory).mkdir(mode=0o700)
        monkeypatch.setenv(variable, str(tmp_path / directory))
    for sanitizer in ["ASAN", "UBSAN"]:
        options = f"log_path={tmp_path}/sanitizer:allocator_may_return_null=1:print_stacktrace=1"
        monkeypatch.setenv(f"{sanitizer}_OPTIONS", options)
    yield
    try:
        wait_until(lambda: not find_marked_processes(str(tmp_path / "run")), 10)
    finally:
        for process in find_marked_processes(str(tmp_path / "run")):
            process.kill()
    reports = "".join(path.read_text() for path in tmp_path.glob("sanitizer.*"))
    # Some tests request too much memory, and a stop may kill a process in its leak check.
    expected = r".*(failed to allocate|Unable to get registers|was not suspended).*\n"
    assert not re.sub(expected, "", reports), reports
    assert not list(tmp_path.glob("work/rpcstack-session-*"))


@pytest.fixture
def work(tmp_path):
    """The parent of the sessions' work directories."""
    return tmp_path / "work"


def pytest_generate_tests(metafunc):
    if (
        metafunc.definition.get_closest_marker("both_fork_modes")
        and "mode" in metafunc.fixturenames
    ):
        metafunc.parametrize("mode", [[], ["--no-fork"]], ids=["fork", "no-fork"], indirect=True)


@pytest.fixture
def mode(request):
    """The flags that select the fork mode: the default, unless the test has both_fork_modes."""
    # The emulator has no socket diagnostics, so it cannot identify a peer's user.
    return getattr(request, "param", []) + (["--allow=127.0.0.1"] if CROSS else [])


@pytest.fixture(params=["builtin", TVM_LIBRARIES], ids=["builtin", "installed"])
def runtime(request):
    return request.param


@pytest.fixture
def launch(tmp_path, mode):
    """Runs a starting command, and does not wait for it."""
    stacks = []
    numbers = itertools.count()

    def launch(command, *args, **options):
        name = f"stack{next(numbers)}"
        stacks.append(Stack(name, tmp_path, [command, *mode, *args], **options))
        return stacks[-1]

    yield launch
    for stack in reversed(stacks):
        stack.close()


@pytest.fixture
def start(launch):
    """Runs a starting command on ephemeral ports, and waits until the stack is ready."""
    return lambda command, *args, **options: launch(
        command, "--port", 0, *args, **options
    ).wait_ready()


@pytest.fixture
def stack(start):
    return start("up")


@pytest.fixture
def via(tmp_path):
    """The flags for a board that is this machine, with a separate HOME."""
    (tmp_path / "home").mkdir()
    return "--via", f"env HOME={tmp_path}/home sh -c"


@pytest.fixture
def any_stack(start, runtime):
    """A stack with each runtime."""
    return start("up", "--runtime", runtime)


@pytest.fixture
def remote(any_stack):
    return any_stack.open_session()


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    return tmp_path_factory.mktemp("built")


@pytest.fixture(scope="session")
def handwritten(built):
    """Compiles a file of kernels/ once."""

    def compile_once(name, macro=""):
        library = built / f"{name}{macro}.so"
        source = ROOT / "test/fixtures/kernels" / f"{name}.c"
        if not library.exists():
            flags = ["-std=gnu23", "-D_GNU_SOURCE", "-shared", "-fPIC", "-O1"]
            flags += [f"-D{macro}"] if macro else []
            compiler = [ZIG, "cc", "-target", CROSS] if CROSS else ["cc"]
            subprocess.run([*compiler, *flags, "-o", library, source], check=True)
        return library

    return compile_once


@pytest.fixture(scope="session")
def faults(handwritten):
    return handwritten("faults")


@pytest.fixture(scope="session")
def add_library(built):
    return workloads.export(workloads.create_add(), built / "add.so")


@pytest.fixture(scope="session")
def model(built):
    return workloads.export_model(built)


@pytest.fixture
def config(tmp_path):
    """Writes a configuration file, and returns the flags that select it."""

    def write(text):
        (tmp_path / "stack.ini").write_bytes(text if isinstance(text, bytes) else text.encode())
        return "--config", tmp_path / "stack.ini"

    return write
