"""Flags, help and the manual's completeness."""

import re
import subprocess

import pytest
from harness import PROGRAM, ROOT, find_free_port, run_rpcstack

COMMANDS = re.findall(r"^  (\w+) ", run_rpcstack("--help").stdout, re.MULTILINE)


def list_flags(command):
    return re.findall(r"^  --([\w-]+)", run_rpcstack(command, "--help").stdout, re.MULTILINE)


def test_manual_documents_every_command_and_flag():
    manual = (ROOT / "man/rpcstack.1").read_text()
    command_pages = "".join(path.read_text() for path in (ROOT / "man").glob("*.[17]"))
    documented = set(re.findall(r"^\.It Fl -([\w-]+)", command_pages, re.MULTILINE))
    assert {flag for command in COMMANDS for flag in list_flags(command)} == documented
    assert {"up", "run", "export"} <= set(COMMANDS)
    assert [command for command in COMMANDS if f"\n.It Cm {command}" not in manual] == []


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("tracker", "host port port-end silent"),
        ("server", "host port port-end tracker key custom-addr through-proxy load-library"),
        ("server", "no-fork silent work-dir"),
        ("proxy", "host port port-end web-port tracker"),
        ("query", "host port"),
    ],
)
def test_upstream_flags_exist(command, flags):
    assert set(flags.split()) <= set(list_flags(command))


def test_empty_flag_value_means_unset(start):
    server = start("server", "--host=", "--tracker=", "--key=", "--custom-addr=", "--work-dir=")
    assert server.host == "127.0.0.1"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("frob", "unknown command 'frob'"),
        ("up --frob=1", "up has no flag --frob"),
        ("up -x", "up has no flag -x"),
        ("tracker --slots 2", "tracker has no flag --slots"),
        ("up extra", "no argument such as 'extra'"),
        ("up --port", "--port needs a value"),
        ("up --key --silent", "--key needs a value"),
        ("up --port 70000", "--port: '70000' is not an integer from 0 to 65535"),
        ("up --port 9000 --port-end 9000", "port-end 9000 must be above port 9000"),
        ("up --join-timeout soon", "--join-timeout: 'soon' is not a number of seconds"),
        ("up --key=", "needs a key"),
        ("up --key=a\nb", "a\\x0ab"),
        ("up --allow 10.0.0.0/33", "'10.0.0.0/33' is not an address"),
        ("up --allow user:no-such-user", "no user 'no-such-user'"),
        ("up --name a/b", "no '/'"),
        ("up --slots 3 --cpus 0-1", "3 slots cannot share 2 CPUs"),
        ("up --ssh a --ssh b", "--ssh names two boards"),
        ("up --grace 1", "--grace has no effect"),
        ("vars --shards 2 --port 65535", "2 listeners do not fit"),
        ("server --tracker host", "lacks a port"),
        ("server --tracker host:1", "needs a key"),
        ("vars --memory-limit 8X", "not a size"),
        ("run", "usage: rpcstack run"),
        ("kick", "usage: rpcstack kick"),
        ("check", "check needs --config"),
    ],
)
def test_invalid_command_line_exits_2_with_cause(arguments, cause):
    result = run_rpcstack(*arguments.split(" "))
    assert (result.returncode, result.stdout) == (2, "") and cause in result.stderr


@pytest.mark.parametrize(
    ("line", "expected"),
    [("dr", "drain"), ("up --sl", "--slots"), ("exe", "exec"), ("exec --f", "--fetch")],
)
def test_bash_completion_offers_commands_and_flags(line, expected):
    script = f"""source {ROOT}/etc/rpcstack.bash; COMP_WORDS=(rpcstack {line})
        COMP_CWORD={len(line.split())}; _rpcstack {PROGRAM}; echo "${{COMPREPLY[@]}}" """
    assert subprocess.check_output(["bash", "-c", script], text=True) == f"{expected}\n"


@pytest.mark.parametrize("command", ["vars --shards=2", "up --vars=2", "server --slots=2"])
def test_single_port_with_several_listeners_uses_consecutive_ports(launch, command):
    port = find_free_port()
    stack = launch(*command.split(), "--port", port).wait_ready()
    assert [child["port"] for child in stack.get_status()["children"]] == [port, port + 1]
