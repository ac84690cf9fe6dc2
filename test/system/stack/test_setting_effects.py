"""Each setting, in each command, section and environment, takes effect or is refused.

The settings come from --help, which is generated from the settings table, so a new one fails here
until it has a probe. A probe observes the running stack, and not its plan.
"""

import contextlib
import dataclasses
import json
import os
import pathlib
import pwd
import re
import select
import socket
import subprocess

import numpy as np
import psutil
import pytest
import wire
from harness import (
    PROGRAM,
    RPCSTACK_SERVER,
    TVM_LIBRARIES,
    find_free_port,
    parse_variables,
    run_rpcstack,
    suspend_process,
    wait_until,
)
from rpcstack import Error
from rpcstack.vars import Vars
from simulated_boards import write_script

STARTING_COMMANDS = ["up", "run", "tracker", "server", "proxy", "vars"]
SETTINGS = {"command", "stop-command"} | {
    name
    for command in STARTING_COMMANDS
    for name in re.findall(r"(?m)^  --([\w-]+)", run_rpcstack(command, "--help").stdout)
}
# These change how the test would have to start or stop the stack, and apply to every stack alike.
TESTED_ELSEWHERE = {"config", "name", "detach", "parent", "start-timeout", "join-timeout", "grace"}
COMMAND = f"command = {RPCSTACK_SERVER} --silent >/dev/null"
LAST_CPU = max(os.sched_getaffinity(0))
PRINT_VARIABLES = ["--", "sh", "-c", "env | grep -E '^(TVM_TRACKER|RPCSTACK)_'; exec sleep 600"]


@dataclasses.dataclass
class Context:
    command: str
    flags: tuple = ()
    section: str = ""  # where the setting goes; empty for the command line
    ini: str = ""
    inherits_tracker: bool = False


CONTEXTS = {
    **{command: Context(command) for command in STARTING_COMMANDS},
    "run with TVM_TRACKER_HOST": Context("run", inherits_tracker=True),
    "run --vars with TVM_TRACKER_HOST": Context("run", ("--vars=1",), inherits_tracker=True),
    "up --vars": Context("up", ("--vars=1",)),
    "up --slots 0": Context("up", ("--slots=0",)),
    "up with a tracker alone": Context("up", ini="[tracker]"),
    "up with a command server": Context("up", ini=f"[server a]\n{COMMAND}"),
    "[stack]": Context("up", section="stack"),
    "[stack] with TVM_TRACKER_HOST": Context("run", section="stack", inherits_tracker=True),
    "[stack] with a tracker alone": Context("up", section="stack", ini="[tracker]"),
    "[tracker]": Context("up", section="tracker"),
    "[server]": Context("up", section="server a"),
    "[server] with a command": Context("up", section="server a", ini=COMMAND),
    "[proxy]": Context("up", section="proxy"),
    "[vars]": Context("up", section="vars a"),
    "[web]": Context("up", section="web", ini="[tracker]"),
}


class Observer:
    """A ready stack, as a client sees it."""

    def __init__(self, stack, context, values):
        self.stack, self.values, self.variables = stack, values, stack.variables
        self.all_children = stack.get_status()["children"]
        role = context.section.split()[0] if context.section not in ("", "stack") else None
        self.is_whole_stack = role is None
        self.children = [c for c in self.all_children if c["port"] and role in (None, c["role"])]

    def get_children(self, role):
        return [child for child in self.all_children if child["role"] == role]

    def open_session(self):
        """Through the printed tracker if there is one, which may have other devices."""
        key = self.variables.get("TVM_TRACKER_KEY")
        if key is None:
            return wire.Session(
                self.stack.host, self.stack.port, self.get_children("server")[0]["key"]
            )
        tracker = wire.TrackerPeer(int(self.variables["TVM_TRACKER_PORT"]))
        return wire.Session(*tracker.request_grant(key))

    def call_kernel(self, name, *arguments):
        session = self.open_session()
        return session.call(session.function(session.load(self.values["faults"]), name), *arguments)

    def run_in_session(self, command):
        return self.call_kernel("shell", command.format(**self.values)) == 0

    def get_info_lines(self):
        """Those of the children that are observed."""
        names = [child["name"] for child in self.children] + ["supervisor"] * self.is_whole_stack
        pattern = "|".join(rf'info {name}:|"info", ?"source": ?"{name}"' for name in names)
        return [line for line in self.stack.log.splitlines() if re.search(pattern, line)]

    def exists(self, pattern):
        return bool(list(self.values["directory"].glob(pattern)))


def admits_other_user(observer):
    for child in observer.children:
        os.seteuid(pwd.getpwnam("nobody").pw_uid)
        try:
            connection = wire.Connection(child["port"])
        finally:
            os.seteuid(0)
        with contextlib.suppress(OSError):
            connection.send(b"\xff" * 64 + b"\r\n\r\n")
            connection.socket.shutdown(socket.SHUT_WR)
            while connection.socket.recv(4096):
                pass
    observer.stack.get_status()  # each child has logged its refusal by now
    return observer.children and "would admit" not in observer.stack.log


def has_long_keep_alive(observer):
    port = observer.children[0]["port"]
    connection = wire.Connection(port)
    row = rf":{port:04X} \w+:{connection.socket.getsockname()[1]:04X} 01 \S+ 02:(\w+)"
    timer = wait_until(lambda: re.search(row, pathlib.Path("/proc/net/tcp").read_text()))
    return int(timer[1], 16) > 100 * os.sysconf("SC_CLK_TCK")


def uses_tracker(observer):
    tracker = observer.values["outer"]
    for proxy in observer.get_children("proxy"):
        waiting_server = wire.HandshakeClient(proxy["port"], "server:behind")
        return wait_until(lambda: tracker.get_queue("behind")["free"]) and waiting_server
    if observer.get_children("server"):
        return tracker.get_queue("chosen")["free"] == 1
    return observer.variables.get("TVM_TRACKER_PORT") == str(tracker.port)


def advertises_address(observer):
    tracker = wire.TrackerPeer(observer.values["outer"].port)
    for proxy in observer.get_children("proxy"):
        waiting_server = wire.HandshakeClient(proxy["port"], "server:chosen")
        return tracker.request_grant("chosen")[0] == "192.0.2.1" and waiting_server
    return tracker.request_grant("chosen")[0] == "192.0.2.1"


def ends_session(observer):
    session = observer.open_session()
    return (
        wait_until(lambda: re.search("SessionTimeout|max-session", observer.stack.log)) and session
    )


def keeps_crashed_session(observer):
    with contextlib.suppress(wire.RemoteError, EOFError, OSError):
        observer.call_kernel("abort")
    return wait_until(lambda: observer.exists("kept/session-*/faults.so"))


def keeps_completed_session(observer):
    observer.call_kernel("pid")
    return wait_until(lambda: observer.exists("kept/session-*/faults.so"))


def accepts_upload(observer):
    path = observer.values["directory"] / "data/file"
    observer.open_session().call("tvm.rpc.server.upload", str(path), b"x")
    return path.exists()


def recovers_lost_device(observer):
    address = f"127.0.0.1:{observer.get_children('tracker')[0]['port']}"
    flags = ["--port=0", "--key=lost", "--silent", "--tracker", address]
    with subprocess.Popen([PROGRAM, "server", *flags], stdout=subprocess.PIPE) as server:
        server.stdout.read()
        server.kill()
    return wait_until(lambda: observer.exists("recovered"))


def accepts_origin(observer):
    connection = wire.Connection(observer.get_children("gateway")[0]["port"])
    connection.send(
        b"GET /ws HTTP/1.1\r\nHost: localhost\r\nOrigin: http://page.test\r\n"
        b"Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
        b"Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n"
    )
    return connection.receive(12) == b"HTTP/1.1 101"


def accepts_host_name(observer):
    connection = wire.Connection(observer.get_children("web")[0]["port"])
    connection.send(b"GET /metrics HTTP/1.1\r\nHost: alias.test\r\n\r\n")
    return connection.receive(12) == b"HTTP/1.1 200"


def restarts_hung_child(observer):
    children = observer.children or observer.all_children
    with suspend_process(children[0]["pid"]):
        return wait_until(lambda: "has not answered for 0.4 s" in observer.stack.log)


def executes_children(observer):
    return all(
        "--entry" in psutil.Process(c["pid"]).cmdline()
        for c in observer.children or observer.all_children
    )


def saves_checkpoint(observer):
    return observer.get_children("vars") and observer.exists("saved")


def runs_stop_command(observer):
    observer.stack.stop()
    return observer.exists("stopped")


def is_on_board(observer):
    return observer.run_in_session('test "$HOME" = {directory}/board')


def applies_gradient_at_once(observer):
    service = Vars(observer.variables["RPCSTACK_VARS"], 0, 1)
    service.declare("w", np.zeros(1, "f"), "sgd", rate=1)
    service.send("w", np.ones(1, "f"))
    service.wait()
    value = service.get("w")
    service.wait()
    service.close()
    return value[0] == -1


def refuses_large_variable(observer):
    service = Vars(observer.variables["RPCSTACK_VARS"], 0, 1)
    with pytest.raises(Error, match="limit"):
        service.declare("w", np.zeros(1 << 20, "f"))
        service.wait()
    service.close()
    return True


TRACKER = {"tracker": "{outer.address}", "key": "chosen"}
RECOVERY = {"recover-command": "touch {directory}/recovered", "recover-after": "0.01"}
KEEP = {"keep": "{directory}/kept"}
# For each setting: its value and those of the settings that it needs, and the probe.
PROBES = {
    "host": ({"host": "127.0.0.2"}, lambda o: {c["host"] for c in o.children} == {"127.0.0.2"}),
    "port": ({"port": "{port}"}, lambda o: o.values["port"] in [c["port"] for c in o.children]),
    "port-end": (
        {"port": "{busy_port}", "port-end": "{port_end}"},
        lambda o: o.values["busy_port"] + 1 in [c["port"] for c in o.children],
    ),
    "allow": ({"allow": "user:nobody"}, admits_other_user),
    "keep-alive": ({"keep-alive": "3000"}, has_long_keep_alive),
    "tracker": (TRACKER, uses_tracker),
    "key": (
        {"key": "chosen"},
        lambda o: (o.variables.get("TVM_TRACKER_KEY") or o.children[0]["key"]) == "chosen",
    ),
    "slots": ({"slots": "3"}, lambda o: len(o.get_children("server")) == 3),
    "custom-addr": (TRACKER | {"custom-addr": "192.0.2.1"}, advertises_address),
    "through-proxy": (
        {"through-proxy": "true", "port": "{proxy.port}", "key": "chosen"},
        lambda o: wire.Session("127.0.0.1", o.values["proxy"].port, "chosen"),
    ),
    "via": ({"via": "env HOME={directory}/board sh -c"}, is_on_board),
    "ssh": ({"ssh": "board"}, is_on_board),
    "adb": ({"adb": "board"}, is_on_board),
    "runtime": (
        {"runtime": "{runtime}"},
        lambda o: o.run_in_session("grep -q libtvm /proc/$PPID/maps"),
    ),
    "work-dir": (
        {"work-dir": "{directory}/chosen"},
        lambda o: o.run_in_session("ls {directory}/chosen/*/faults.so"),
    ),
    "data-dir": ({"data-dir": "{directory}/data"}, accepts_upload),
    "keep": (KEEP, keeps_crashed_session),
    "keep-all": (KEEP | {"keep-all": "true"}, keeps_completed_session),
    "load-library": (
        {"load-library": "{driver}"},
        lambda o: o.run_in_session("grep -q {driver} /proc/$PPID/maps"),
    ),
    "cpus": (
        {"cpus": str(LAST_CPU)},
        lambda o: o.run_in_session(f"grep -qP 'allowed_list:\\t{LAST_CPU}$' /proc/$$/status"),
    ),
    "env": ({"env": "CHOSEN=1"}, lambda o: o.call_kernel("getenv", "CHOSEN") == "1"),
    "max-session": ({"max-session": "0.1"}, ends_session),
    "idle-timeout": ({"idle-timeout": "0.1"}, ends_session),
    "command": (
        {"command": "CHOSEN=1 {our_server}"},
        lambda o: o.call_kernel("getenv", "CHOSEN") == "1",
    ),
    "stop-command": ({"stop-command": "touch {directory}/stopped"}, runs_stop_command),
    "recover-command": (RECOVERY, recovers_lost_device),
    "web-port": (
        {"web-port": "{port}"},
        lambda o: o.get_children("gateway")[0]["port"] == o.values["port"],
    ),
    "example-rpc": ({"example-rpc": "1"}, lambda o: False),
    "allow-origin": ({"allow-origin": "http://page.test", "web-port": "{port}"}, accepts_origin),
    "web": ({"web": "{port}"}, lambda o: o.get_children("web")[0]["port"] == o.values["port"]),
    "allow-host": ({"allow-host": "alias.test"}, accepts_host_name),
    "vars": ({"vars": "2"}, lambda o: len(o.get_children("vars")) == 2),
    "shards": ({"shards": "2"}, lambda o: len(o.get_children("vars")) == 2),
    "ranks": ({"ranks": "2"}, lambda o: len(o.get_children("command")) == 2),
    "mode": ({"mode": "async"}, applies_gradient_at_once),
    "memory-limit": ({"memory-limit": "1M"}, refuses_large_variable),
    "checkpoint-dir": ({"checkpoint-dir": "{directory}/saved"}, saves_checkpoint),
    "log-file": (
        {"log-file": "{directory}/log"},
        lambda o: "ready after" in (o.values["directory"] / "log").read_text(),
    ),
    "no-fork": ({"no-fork": "true"}, executes_children),
    "silent": ({"silent": "true"}, lambda o: not o.get_info_lines()),
    "log-format": ({"log-format": "json"}, lambda o: all(map(json.loads, o.get_info_lines()))),
    "hang-timeout": ({"hang-timeout": "0.4"}, restarts_hung_child),
}


def build_arguments(context, settings, ini_path):
    """Every listener that the settings do not place gets a port from the kernel."""
    defaults = {} if "port" in settings and context.section in ("", "stack") else {"port": "0"}
    if "proxy" in (context.command, context.section) and "web-port" not in settings:
        settings = settings | {"web-port": "0"}
    if not context.section:
        flags = [f"--{name}={value}" for name, value in (defaults | settings).items()]
        ini = context.ini
    else:
        flags, ini = [], "[stack]\n" + "".join(f"{k} = {v}\n" for k, v in defaults.items())
        ini += "" if context.section == "stack" else f"[{context.section}]\n"
        ini += "".join(f"{name} = {value}\n" for name, value in settings.items()) + context.ini
    ini_path.write_text(ini)
    flags += ["--config", ini_path] if ini else []
    return [*context.flags, *flags, *(PRINT_VARIABLES if context.command == "run" else [])]


def test_every_setting_has_probe():
    assert {
        name for settings, _ in PROBES.values() for name in settings
    } == SETTINGS - TESTED_ELSEWHERE


@pytest.mark.parametrize("name", PROBES)
def test_setting_takes_effect_or_is_refused(
    name, launch, start, handwritten, tmp_path, monkeypatch
):
    if name == "allow" and os.geteuid() != 0:
        pytest.skip("only root can act as another user")
    templates, probe = PROBES[name]
    outer = start("up")  # it has a device with the default key, which no program may get
    busy_ports = [find_free_port() for _ in range(4)] if name == "port-end" else [0]
    busy_listener = socket.create_server(("127.0.0.1", busy_ports[0]))
    values = {
        "outer": outer,
        "proxy": start("proxy", "--web-port=0") if name == "through-proxy" else None,
        "port": find_free_port() if "{port}" in templates.values() else 0,
        "busy_port": busy_ports[0],
        "port_end": busy_ports[0] + 8,
        "faults": handwritten("faults"),
        "driver": handwritten("driver"),
        "runtime": TVM_LIBRARIES,
        "our_server": RPCSTACK_SERVER,
    }
    for transport in ["ssh", "adb"]:
        login = 'for line; do :; done; HOME=$BOARD_HOME exec sh -c "$line"'
        write_script(tmp_path / "bin" / transport, login)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    applied = []
    for index, (title, context) in enumerate(CONTEXTS.items()):
        if name == "through-proxy" and ("--vars=1" in context.flags or context.ini == "[tracker]"):
            continue  # the shard or the tracker would try to listen on the proxy's port
        directory = values["directory"] = tmp_path / f"context{index}"
        (directory / "board").mkdir(parents=True)
        settings = {key: template.format(**values) for key, template in templates.items()}
        if "proxy" in (context.command, context.section) and "tracker" in settings:
            del settings["key"]
        environment = os.environ | {"BOARD_HOME": str(directory / "board")}
        environment |= outer.variables if context.inherits_tracker else {}
        arguments = build_arguments(context, settings, directory / "stack.ini")
        stack = launch(context.command, *arguments, env=environment)
        wait_until(lambda s=stack: select.select([s.process.stdout], [], [], 0.05)[0])
        stack.variables = parse_variables(os.read(stack.process.stdout.fileno(), 65536).decode())
        if not stack.variables:
            assert stack.process.wait(wire.TIMEOUT_SECONDS) == 2, f"{title}: {stack.log}"
            assert any(key in stack.log for key in settings), f"{title}: {stack.log}"
        elif f"--{name} has no effect" in stack.log:  # a flag that TVM's program ignores too
            assert context.command in ("tracker", "server", "proxy"), title
        else:
            assert probe(Observer(stack, context, values)), f"{title}: {stack.log}"
            applied.append(title)
        stack.close()
        if "tracker" in settings:
            wait_until(
                lambda: outer.get_queue("chosen")["free"] == outer.get_queue("behind")["free"] == 0
            )
    busy_listener.close()
    assert applied or name == "example-rpc"
