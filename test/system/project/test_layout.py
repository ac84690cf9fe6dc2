"""The source keeps the shape that rpcstack(7) describes."""

import graphlib
import pathlib
import re
import subprocess

from harness import PROGRAM, ROOT

SOURCE = ROOT / "src"
FILES = {
    path.relative_to(SOURCE): path.read_text()
    for path in SOURCE.rglob("*.[ch]")
    if not path.is_relative_to(SOURCE / "python")  # the example that `rpcstack tune` ships
}
LAYERS = [
    ["base"],
    ["os"],
    ["net"],
    ["config"],
    ["protocol"],
    ["protocol/tvm", "protocol/exec", "vars/protocol", "protocol/control"],
    ["vars/store"],
    ["vars/checkpoint"],
    ["client/transport", "tuning"],
    ["client/session"],
    ["client/tracker"],
    ["runtime", "runtime/loader"],
    ["runtime/builtin"],
    ["runtime/installed"],
    ["session"],
    ["session/functions"],
    ["session/measure"],
    ["session/worker"],
    ["slot"],
    ["board/link"],
    ["board/host", "board/agent"],
    ["roles", "client", "client/stack", "client/remote", "vars/client", "client/tuning"],
    [f"roles/{role}" for role in ["tracker", "server", "proxy", "web", "command"]],
    ["vars/server"],
    ["supervisor"],
    ["cli/exec"],
    ["cli", "examples"],
]
LAYER_INDICES = {directory: index for index, layer in enumerate(LAYERS) for directory in layer}


def get_includes(text):
    return map(pathlib.Path, re.findall(r'#include "(.*)"', text))


def test_includes_point_to_lower_layers():
    includes = {
        (str(path.parent), str(included.parent))
        for path, text in FILES.items()
        for included in get_includes(text)
        if included.parent != path.parent
    }
    assert ("slot", "session") in includes
    assert {
        (user, used) for user, used in includes if LAYER_INDICES[user] <= LAYER_INDICES[used]
    } == set()


def test_module_dependencies_have_no_cycle():
    """A source and its header count as one, and a symbol counts like an include."""
    dependencies = {path.with_suffix(""): set() for path in FILES}
    for path, text in FILES.items():
        dependencies[path.with_suffix("")] |= {each.with_suffix("") for each in get_includes(text)}
    objects = pathlib.Path(PROGRAM).parent / "obj/src"
    sources = [path for path in FILES if path.suffix == ".c"]
    command = ["nm", "-gP", *(path.with_suffix(".o") for path in sources)]
    listings = re.split(r"(?m)^\S+\.o:$", subprocess.check_output(command, text=True, cwd=objects))
    symbols = {path.with_suffix(""): text for path, text in zip(sources, listings[1:], strict=True)}
    definitions = {
        name: module
        for module, text in symbols.items()
        for name in re.findall(r"(\S+) [TDBR]", text)
    }
    for module, text in symbols.items():
        dependencies[module] |= {
            definitions.get(name, module) for name in re.findall(r"(\S+) U", text)
        }
    graphlib.TopologicalSorter(
        {module: others - {module} for module, others in dependencies.items()}
    ).prepare()


def test_platform_specific_code_is_in_os():
    platform_specific = re.compile(
        r'<linux/|<sys/(epoll|eventfd|prctl|sendfile|signalfd|syscall|mount)\.h>|"/(proc|sys)/'
        r"|_np\b|_NP\b|\b(cpu_set_t|memfd_create|madvise|mremap|splice|closefrom|dladdr1?|dlinfo"
        r"|basename|GLOB_BRACE|POLLRDHUP|RUSAGE_THREAD|SO_PEERCRED|TCP_[A-Z]+|MSG_MORE)\b"
    )
    found = {str(path.parent) for path, text in FILES.items() if platform_specific.search(text)}
    assert found == {"os"}


def test_source_files_start_with_comment():
    assert [path for path, text in FILES.items() if not text.startswith("/*")] == []
