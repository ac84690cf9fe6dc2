"""Random programs produce identical bytes on TVM's server and on rpcstack's, by every route."""

import os

import pytest
import workloads
from differential import Program
from harness import find_free_port
from tvm import rpc, te
from tvm.rpc.proxy import Proxy

PROGRAMS = int(os.environ.get("DIFFERENTIAL_PROGRAMS", 2))
FIRST_SEED = int(os.environ.get("DIFFERENTIAL_SEED", 0))
STEPS = 60
ROUTES = ["direct", "tracker", "rpcstack-proxy", "upstream-proxy"]
ROUTES += [
    "upstream,rpcstack",
    "rpcstack,upstream",
    "rpcstack,upstream,rpcstack",
    "rpcstack,rpcstack",
    "board",
]

pytestmark = [pytest.mark.xdist_group("differential"), pytest.mark.timeout(400 + 10 * PROGRAMS)]


@pytest.fixture
def mode():
    return []


@pytest.fixture(scope="module")
def library(built):
    return workloads.export(workloads.create_add("int32", te.var("n")), built / "add_any_size.so")


@pytest.fixture(scope="module")
def upstream():
    server = rpc.Server("127.0.0.1", (port := find_free_port()), port + 1, silent=True)
    yield server
    server.terminate()


@pytest.fixture
def connect(request, start, runtime, upstream, via):
    """Opens a session by the route."""
    route, runtime_flag = request.param, f"--runtime={runtime}"
    if route == "tracker":
        return start("up", runtime_flag).open_session
    if route == "board":
        return start("up", runtime_flag, *via).open_session
    if route.endswith("proxy"):
        if route == "rpcstack-proxy":
            proxy = start("proxy", "--web-port=0")
        else:
            proxy = Proxy("127.0.0.1", (port := find_free_port()), port + 1, web_port=0)
            request.addfinalizer(proxy.terminate)
        start("server", runtime_flag, "--through-proxy", "--key=key", "--port", proxy.port)
        return lambda: rpc.connect("127.0.0.1", proxy.port, "key")
    first, *rest = (
        upstream.port if name == "upstream" else start("server", runtime_flag).port
        for name in route.split(",")
    )
    hops = [word for port in rest for word in ["rpc.Connect", "127.0.0.1", port, "", False]]
    return lambda: rpc.connect("127.0.0.1", first, session_constructor_args=hops)


@pytest.mark.parametrize("connect", ROUTES, indirect=True)
def test_random_program_matches_upstream_server(request, connect, upstream, library, runtime):
    variant = 2 * ROUTES.index(request.node.callspec.params["connect"]) + (runtime == "builtin")
    for index in range(FIRST_SEED, FIRST_SEED + PROGRAMS):
        seed = [index, variant]
        expected = Program(seed, rpc.connect("127.0.0.1", upstream.port), library).run(STEPS)
        assert sum(outcome == "error" for _, outcome in expected) < STEPS / 2
        assert Program(seed, connect(), library).run(STEPS) == expected, f"seed {index}"
