"""A tracker, servers and clients on separate hosts."""

import subprocess

import pytest
import wire
from harness import PROGRAM, read_pid, wait_until
from hosts import create_network_or_skip
from tvm import rpc
from workloads import check_add


@pytest.fixture
def hosts():
    with create_network_or_skip(3) as network:
        yield network.hosts


@pytest.fixture
def start_stacks(hosts, start):
    """Returns the tracker's and the server's stack, which are on the first two hosts."""

    def start_stacks(address, *flags):
        tracker = start("tracker", "--host", "::", prefix=hosts[0].prefix)
        tracker_address = f"{address}:{tracker.port}"
        return tracker, start("up", "--tracker", tracker_address, *flags, prefix=hosts[1].prefix)

    return start_stacks


def fetch_summary(hosts, tracker):
    with hosts[0].inside():
        return wire.TrackerPeer(tracker.port).send_request([6])[1]


def get_free_count(hosts, tracker):
    return fetch_summary(hosts, tracker)["queue_info"]["key"]["free"]


@pytest.mark.parametrize("family", ["address", "address6"])
def test_server_listens_on_source_address_of_tracker_link(hosts, start_stacks, add_library, family):
    first, second = (getattr(host, family) for host in hosts[:2])
    tracker, server = start_stacks(f"[{first}]" if ":" in first else first)
    assert server.get_child("server.0")["host"] == second
    with hosts[2].inside():
        check_add(rpc.connect_tracker(first, tracker.port).request("key"), add_library)
    with hosts[1].inside(), pytest.raises(ConnectionRefusedError):
        wire.Connection(server.get_child("server.0")["port"])


def test_stack_on_wildcard_address_serves_other_hosts(hosts, start, add_library):
    stack = start("up", "--host", "0.0.0.0", prefix=hosts[0].prefix)
    assert stack.host == "127.0.0.1"
    with hosts[1].inside():
        check_add(rpc.connect_tracker(hosts[0].address, stack.port).request("key"), add_library)


@pytest.mark.parametrize("allow", [None, "203.0.113.2"])
def test_admission_defaults_to_private_addresses_unless_allow_is_set(hosts, start, allow):
    flags = ["--allow", allow] if allow else []
    tracker = start("tracker", "--host", "0.0.0.0", *flags, prefix=hosts[0].prefix)

    def run_query(address):
        command = [*hosts[1].prefix, PROGRAM, "query", "--host", address, f"--port={tracker.port}"]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    admitted, refused = (hosts[0].public, hosts[0].address)[:: 1 if allow else -1]
    assert run_query(admitted).returncode == 0
    assert "not admitted" in run_query(refused).stderr
    assert f"--allow {hosts[1].address if allow else hosts[1].public} would admit" in tracker.log


def test_server_tries_every_address_of_tracker_name(hosts, start, tmp_path):
    tracker = start("tracker", "--host", hosts[0].address, prefix=hosts[0].prefix)
    addresses = [hosts[0].address6, hosts[2].address6, hosts[0].address]
    hosts[2].unplug()
    (tmp_path / "hosts").write_text("".join(f"{address} farm.test\n" for address in addresses))
    script = f'mount --bind {tmp_path}/hosts /etc/hosts && exec "$@"'
    prefix = [*hosts[1].prefix, "sh", "-c", script, "sh"]  # in a private mount namespace
    server = start("up", "--tracker", f"farm.test:{tracker.port}", prefix=prefix)
    assert server.get_child("server.0")["host"] == hosts[1].address


def test_server_is_reoffered_once_after_network_partition(hosts, start_stacks):
    tracker, server = start_stacks(hosts[0].address)
    hosts[1].unplug()
    wait_until(lambda: get_free_count(hosts, tracker) == 0)
    hosts[1].plug_in()
    server.wait_for_log("reconnected to the tracker")
    wait_until(lambda: get_free_count(hosts, tracker) == 1)
    assert len(fetch_summary(hosts, tracker)["server_info"]) == 1
    with hosts[2].inside():
        remote = rpc.connect_tracker(hosts[0].address, tracker.port).request("key", max_retry=1)
    assert get_free_count(hosts, tracker) == 0 and remote.get_function("rpc.test.addone")(1) == 2


@pytest.mark.parametrize("state", ["idle", "in-a-call"])
def test_keep_alive_frees_device_of_unreachable_client(
    hosts, start_stacks, faults, tmp_path, state
):
    tracker, _ = start_stacks(hosts[0].address, "--keep-alive", 2)
    with hosts[2].inside():
        session = wire.Session(*wire.TrackerPeer(tracker.port, hosts[0].address).request_grant())
    if state == "in-a-call":
        session.begin(session.function(session.load(faults), "spin"), str(tmp_path / "pid"))
        read_pid(tmp_path / "pid")
    hosts[2].unplug()
    wait_until(lambda: get_free_count(hosts, tracker) == 1)


@pytest.mark.parametrize(
    ("custom_address", "host", "port"),
    [("gateway", "gateway", None), ("[fd09::9]:7", "fd09::9", 7), ("fd09::9", "fd09::9", None)],
)
def test_custom_addr_is_advertised(start, custom_address, host, port):
    stack = start("up", "--custom-addr", custom_address)
    advertised = [host, port or stack.get_child("server.0")["port"]]
    assert wire.TrackerPeer(stack.port).request_grant()[:2] == advertised
    assert stack.connect_tracker().summary()["server_info"] == [
        {"key": "server:key", "addr": advertised}
    ]


@pytest.mark.parametrize("family", ["address", "address6"])
@pytest.mark.parametrize("command", ["server", "proxy", "up"])
def test_local_custom_addr_without_listener_is_refused(hosts, launch, start, command, family):
    board, address = hosts[0], getattr(hosts[0], family)
    tracker = start("tracker", prefix=board.prefix)
    flags = ["--port=0", "--custom-addr", address]
    flags += {"server": ["--key=key"], "proxy": ["--web-port=0"], "up": []}[command]
    flags += ["--tracker", tracker.address] if command != "up" else []
    refused = launch(command, *flags, prefix=board.prefix)
    assert refused.process.wait(30) == 1 and f"--host {address}" in refused.log
    launch(command, *flags, "--host", address, prefix=board.prefix).wait_ready()
