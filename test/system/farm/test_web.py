"""The live page, the metrics and the health check."""

import html
import http.client
import json
import os
import re
import shutil
import subprocess

import pytest
import wire
from harness import ROOT
from hosts import create_network_or_skip
from test_admission import as_nobody

MARKUP_KEY = "<img/src=x/onerror=document.title='owned'>\"\\"


@pytest.fixture
def web_stack(start):
    stack = start("up", "--web=0")
    stack.web_port = stack.get_child("web")["port"]
    stack.open_session()
    stack.wait_free()
    stack.peer = wire.TrackerPeer(stack.port)
    stack.peer.offer(MARKUP_KEY, "the-secret-match-key")
    return stack


def fetch_path(stack, path, method="GET", **headers):
    connection = http.client.HTTPConnection(
        "127.0.0.1", stack.web_port, timeout=wire.TIMEOUT_SECONDS
    )
    connection.request(method, path, headers=headers)
    response = connection.getresponse()
    return response.status, response.read().decode()


def test_web_is_off_by_default(stack):
    assert not stack.get_child("web")


def test_status_lists_devices_without_match_keys(web_stack):
    assert fetch_path(web_stack, "/healthz") == (200, "ok\n")
    status, text = fetch_path(web_stack, "/status.json")
    assert status == 200 and "secret" not in text
    assert {device["key"] for device in json.loads(text)["devices"]} == {"key", MARKUP_KEY}


def test_healthz_names_child_that_is_not_ready(launch, tmp_path):
    (tmp_path / "ini").write_text("[web]\nport = 0\n[server a]\ncommand = sleep 600\n")
    stack = launch("up", "--port=0", "--config", tmp_path / "ini")
    stack.wait_for_log("web: listening")
    stack.web_port = stack.get_child("web")["port"]
    assert fetch_path(stack, "/healthz") == (503, "a.0 is starting\n")


def test_metrics_pass_promtool(web_stack):
    _, text = fetch_path(web_stack, "/metrics")
    for line in [
        'rpcstack_devices{key="key",state="free"} 1',
        'rpcstack_sessions_total{outcome="completed"} 1',
        "rpcstack_wait_seconds_count 1",
    ]:
        assert line in text.splitlines()
    assert 'rpcstack_device_failures_total{key="key",device="server.0",kind="crash"} 0' in text
    promtool = shutil.which("promtool") or ROOT / "build/tools/usr/bin/promtool"
    check = subprocess.run([promtool, "check", "metrics"], input=text.encode(), capture_output=True)
    assert (check.returncode, check.stderr) == (0, b"")


def test_metrics_include_failures_and_losses(web_stack, faults):
    session = wire.Session.lease(web_stack)
    with pytest.raises(wire.RemoteError):
        session.call(session.function(session.load(faults), "abort"))
    web_stack.peer.close()
    web_stack.wait_free()
    _, text = fetch_path(web_stack, "/metrics")
    own = 'key="key",device="server.0"'
    assert f'rpcstack_device_failures_total{{{own},kind="crash"}} 1' in text
    assert re.search(f'rpcstack_device_last_error_info{{{own},error=".*SIGABRT', text)
    assert re.search('rpcstack_devices{key="<img.*",state="lost"} 1', text)
    assert re.search('rpcstack_device_lost_seconds{key="<img.*",device="127.0.0.1:1"}', text)


def test_status_and_metrics_include_shards(start):
    stack = start("up", "--web=0", "--vars=1")
    shard = next(child for child in stack.get_status()["children"] if child["role"] == "vars")
    stack.web_port = stack.get_child("web")["port"]
    _, text = fetch_path(stack, "/metrics")
    names = {"step": "step", "rows": "rows", "bytes": "bytes", "checkpoint": "checkpoint_step"}
    assert dict(re.findall(r'rpcstack_shard_(\w+){shard="vars.0"} (\d+)', text)) == {
        name: str(shard[member]) for member, name in names.items() if member in shard
    }
    assert shard["step"] == 0
    assert re.search(
        r"step +rows +bytes +checkpoint\nvars.0 +0 ", stack.run_control("status").stdout
    )


def test_invalid_requests_are_refused(web_stack):
    assert (
        fetch_path(web_stack, "/", Host="evil.test")[0]
        == fetch_path(web_stack, "/metrics", Host="a.b:1")[0]
        == 403
    )
    assert fetch_path(web_stack, "/", Host=f"localhost:{web_stack.web_port}")[0] == 200
    assert (
        fetch_path(web_stack, "/", "POST")[0] == 405
        and fetch_path(web_stack, "/../etc/passwd")[0] == 404
    )
    connection = wire.Connection(web_stack.web_port)
    connection.send(os.urandom(99999).replace(b"\n", b""))
    if os.geteuid() == 0:
        with as_nobody(), pytest.raises(ConnectionError):
            fetch_path(web_stack, "/healthz")
    assert fetch_path(web_stack, "/healthz")[0] == 200


@pytest.mark.both_fork_modes
def test_host_header_in_allow_host_is_accepted(start):
    stack = start("tracker", "--web=0", "--allow-host=farm.example,tracker")
    stack.web_port = stack.get_child("web")["port"]
    for host in "farm.example", "FARM.example.:80", "tracker:9180":
        assert fetch_path(stack, "/metrics", Host=host)[0] == 200
    status, body = fetch_path(stack, "/metrics", Host="farm.example.other.test")
    assert status == 403 and "--allow-host" in body


@pytest.mark.parametrize(
    ("hostname", "hosts_line", "resolver_line"),
    [
        ("node7", "127.0.1.1 node7.lab.example node7", ""),
        ("node7", "127.0.1.1 node7", "search corp.example lab.example"),
        ("node7.lab.example", "127.0.1.1 node7.lab.example", ""),
    ],
    ids=["canonical-name", "search-domain", "qualified-hostname"],
)
def test_host_header_with_own_full_name_is_accepted(
    launch, tmp_path, hostname, hosts_line, resolver_line
):
    (tmp_path / "hosts").write_text(hosts_line + "\n")
    (tmp_path / "resolv.conf").write_text(resolver_line + "\n")
    setup = f"""hostname {hostname} && mount --bind {tmp_path}/hosts /etc/hosts &&
        mount --bind {tmp_path}/resolv.conf /etc/resolv.conf && exec "$@" """
    with create_network_or_skip(1) as network:
        (host,) = network.hosts
        prefix = [*host.prefix, "unshare", "--uts", "--mount", "sh", "-c", setup, "sh"]
        stack = launch("tracker", "--web=0", prefix=prefix).wait_ready()
        stack.web_port = stack.get_child("web")["port"]
        with host.inside():
            for name in "node7", "node7.lab.example:9180", "Node7.lab.example.", "node7.local":
                assert fetch_path(stack, "/metrics", Host=name)[0] == 200, name
            for name in "node7.other.test", "node7.lab.example.other.test", "node8.lab.example":
                assert fetch_path(stack, "/metrics", Host=name)[0] == 403, name


def render_page(port, profile, *flags):
    command = ["chromium", "--headless", "--no-sandbox", f"--user-data-dir={profile}"]
    # Disable name resolution, so that the browser reaches no other host.
    command += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    command += ["--virtual-time-budget=1500", *flags, f"http://127.0.0.1:{port}/"]
    environment = os.environ | {"TMPDIR": "/tmp"}  # tmp_path is too long for a socket path
    return subprocess.check_output(command, env=environment, text=True, timeout=120)


@pytest.mark.parametrize("extra_count", [0, 198])
def test_page_renders_devices_and_escapes_markup(web_stack, tmp_path, extra_count):
    peers = [wire.TrackerPeer(web_stack.port) for _ in range(extra_count)]
    for index, peer in enumerate(peers):
        peer.offer(f"board{index % 4}", f"board:{index}", 9000 + index)
    lost_server = wire.TrackerPeer(web_stack.port)
    lost_server.offer("lost", "lost:1")
    lost_server.request_grant("lost")
    lost_server.close()
    _held = web_stack.open_session()
    page = render_page(web_stack.web_port, tmp_path / "profile", "--dump-dom").split("<script>")[0]
    assert page.count('class="track"') == extra_count + 3
    assert "1 lost" in page and "lost for " in page and "was lost during a session" in page
    assert f"{extra_count + 1} free" in page and "1 busy" in page and 'title="completed, ' in page
    assert f">{html.escape(MARKUP_KEY, quote=False)}</td>" in page
    assert "<title>rpcstack</title>" in page and "secret" not in page
    assert not re.search(r'(src|href)="(?!data:)', page)
