"""A command line that one of TVM's programs takes means the same to its replacement."""

import argparse
import runpy
import warnings

import pytest
import wire
from harness import find_free_port, run_rpcstack

PROGRAMS = {
    "server": "rpc_server",
    "tracker": "rpc_tracker",
    "proxy": "rpc_proxy",
    "query": "query_rpc_tracker",
}


class ParserCaptured(Exception):
    pass


def capture_parser(program, monkeypatch):
    def raise_parser(parser):
        raise ParserCaptured(parser)

    with (
        monkeypatch.context() as patch,
        pytest.raises(ParserCaptured) as caught,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        patch.setattr(argparse.ArgumentParser, "parse_args", raise_parser)
        runpy.run_module(f"tvm.exec.{program}", run_name="__main__")
    return caught.value.args[0]


@pytest.mark.parametrize("command", PROGRAMS)
def test_flag_abbreviations_match_tvm(command, monkeypatch):
    parser = capture_parser(PROGRAMS[command], monkeypatch)
    checked_count = 0
    for flag, action in parser._option_string_actions.items():
        for short in (flag[:length] for length in range(3, len(flag) + 1)):
            if short != flag and len(parser._get_option_tuples(short)) != 1:
                continue
            checked_count += 1
            if flag == "--help":
                assert run_rpcstack(command, short).stdout.startswith("usage:")
            elif action.nargs == 0:
                assert f"{flag}: 'perhaps'" in run_rpcstack(command, f"{short}=perhaps").stderr
            elif (command, short) != ("proxy", "--web"):  # --web is a flag of its own
                assert f"{flag} needs a value" in run_rpcstack(command, short).stderr
    assert checked_count > 6


def test_flag_values_accept_tvm_formats(launch, start):
    tracker, port = start("tracker", "--host=::1"), find_free_port()
    flags = ["--port", f" {port:_} ", "--port-e=99999", f"--tra=::1:{tracker.port}", "--k=a"]
    server = launch("server", *flags, "--custom-addr=", "--work-dir=", "--host=").wait_ready()
    assert server.port == port and tracker.get_queue("a")["free"] == 1
    assert launch("server", "--port=0", "--port-end=").wait_ready()


def test_flags_that_tvm_ignores_log_warning(start, launch):
    proxy = start("proxy", "--web-port=0", "--example-rpc", "1")
    flags = ["--port", proxy.port, "--port-end=1", "--tracker", f"127.0.0.1:{find_free_port()}"]
    server = launch("server", "--through-proxy", "--key=key", *flags).wait_ready()
    assert wire.Session(proxy.host, proxy.port, "key").call("rpc.test.addone", 1) == 2
    assert proxy.log.count("--example-rpc has no effect") == 1
    assert server.log.count("--tracker has no effect") == 1
