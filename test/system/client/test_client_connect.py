"""How connect() finds a device, and the examples in the manual."""

import contextlib
import os
import pathlib
import random
import socket
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import rpcstack
import tvm_ffi
import wire
from harness import PROGRAM, ROOT, find_free_port, get_upstream_options, wait_until
from manual import read_examples
from simulated_boards import boot_ssh_board
from tvm.rpc.tracker import Tracker


def add_one(session):
    return session.get_function("rpc.test.addone")(1)


def run_with_only_packages(packages, script, directory, **options):
    """Runs Python without site-packages, and so without TVM."""
    (directory := directory / "packages").mkdir()
    for package in packages:
        path = pathlib.Path(package.__file__).parent
        for each in path.parent.glob(f"{path.name}*"):
            (directory / each.name).symlink_to(each)
    environment = os.environ | {"PYTHONPATH": f"{ROOT}/src/python:{directory}"}
    command = [sys.executable, "-S", "-c", script]
    return subprocess.check_output(command, env=environment, text=True, **options)


def test_python_example_runs_through_ssh_with_numpy_alone(tmp_path, monkeypatch, scale_library):
    example = read_examples("rpcstack-client.7")[0]
    with boot_ssh_board(tmp_path, monkeypatch) as board:
        output = run_with_only_packages([np], example, tmp_path, cwd=scale_library.parent)
        assert "Accepted publickey for pi" in board.log
    values, seconds = output.rsplit(" ", 1)
    assert values == "[0. 3. 6. 9.]" and float(seconds) > 0


def compile_c_program(source, directory, standard):
    build = pathlib.Path(PROGRAM).parent
    flags = [f"-I{ROOT}/include", f"-L{build}", "-lrpcstack", f"-Wl,-rpath,{build}"]
    flags += ["-fsanitize=address,undefined"] if "RPCSTACK_SANITIZED" in os.environ else []
    subprocess.run(["cc", f"-std={standard}", source, *flags], cwd=directory, check=True)
    return directory / "a.out"


def test_c_example_prints_result(tmp_path, scale_library):
    (tmp_path / "example.c").write_text(read_examples("rpcstack_session.3")[0])
    program = compile_c_program("example.c", tmp_path, "c11")
    assert subprocess.check_output([program], cwd=scale_library.parent, text=True) == "3 6 9 12\n"


def test_c_interface_rejects_misuse_and_is_interruptible(start, tmp_path, faults):
    program = compile_c_program(pathlib.Path(__file__).with_name("c_client.c"), tmp_path, "gnu23")
    stack = start("up", "--slots=2")
    subprocess.run([program, str(stack.port), faults], check=True)
    stack.wait_free(2)


def test_private_stack_finds_tvm_ffi_without_tvm(tmp_path, cpp_library):
    script = (
        f"import rpcstack; print(rpcstack.connect().load_module({cpp_library!r})['greet']('x'))"
    )
    assert run_with_only_packages([np, tvm_ffi], script, tmp_path) == "hello, x\n"


def test_package_is_imported_without_numpy(tmp_path):
    script = "from rpcstack import *; import rpcstack; print('connect' in dir(rpcstack))"
    assert run_with_only_packages([], script, tmp_path) == "True\n"


def test_private_stack_gets_flags_and_stops_with_session(faults):
    children = set(psutil.Process().children())
    with rpcstack.connect(runtime="builtin", env={"NAME": "a b"}) as session:
        assert session.load_module(faults)["getenv"]("NAME") == "a b"
    assert set(psutil.Process().children()) == children


def test_environment_names_tracker_unless_flag_names_device(stack, monkeypatch, via):
    for name, value in stack.variables.items():
        monkeypatch.setenv(name, value)
    for flags, free_count in [({"via": via[1]}, 1), ({}, 0)]:
        with rpcstack.connect(**flags) as session:
            assert add_one(session) == 2 and stack.get_queue()["free"] == free_count


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"key": "pi"}, "tracker_key=pi: also set tracker_host"),
        ({"server": ("127.0.0.1", 1), "slots": 2}, "server cannot be combined with slots"),
        ({"server": ("127.0.0.1", 2**32 + 1)}, "port 4294967297 is not from 1 to 65535"),
        ({"timeout": 0}, "timeout must be positive"),
        ({"priority": 2**31}, "priority must be from"),
        ({"absent_flag": 1}, "absent-flag"),
    ],
)
def test_invalid_option_is_named(options, expected):
    with pytest.raises(rpcstack.Error, match=expected):
        rpcstack.connect(**options)


def test_failure_to_get_device_names_cause(stack, session):
    for port, key, expected in [
        (find_free_port(), "key", "Connection refused"),
        (stack.port, "typo", "has no device with the key typo.*the keys that exist are: key"),
        (stack.port, "key", "no device after .*1 in service, 0 free"),
    ]:
        with pytest.raises(rpcstack.Error, match=expected):
            rpcstack.connect("127.0.0.1", port, key, timeout=0.3)


def test_waiting_clients_are_served_by_priority(stack, session):
    served = []

    def use_device(priority):
        with rpcstack.connect(stack.host, stack.port, "key", priority=priority):
            served.append(priority)

    with ThreadPoolExecutor(3) as executor:
        for count, priority in enumerate([-1, 0, 1], 1):
            executor.submit(use_device, priority)
            wait_until(lambda count=count: stack.get_queue()["pending"] == count)
        session.close()
    assert served == [1, 0, -1]


def test_grant_of_unreachable_server_is_replaced(start):
    tracker = start("tracker")
    with contextlib.closing(wire.TrackerPeer(tracker.port)) as peer:
        peer.offer("key", "key:lost", find_free_port())
        start("server", "--key=key", "--tracker", tracker.address)
        with rpcstack.connect(tracker.host, tracker.port, "key") as session:
            assert add_one(session) == 2 and tracker.get_queue()["free"] == 0


def test_upstream_tracker_grants_device(start):
    tracker = Tracker(**get_upstream_options())
    try:
        start("server", "--key=key", f"--tracker=127.0.0.1:{tracker.port}")
        with rpcstack.connect("127.0.0.1", tracker.port, "key") as session:
            assert add_one(session) == 2
    finally:
        tracker.terminate()


def forward_bytes(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


def serve_one_version(listener, server_port, version):
    """Rejects any other version as TVM's server does, and then relays to a real server."""
    server = wire.HandshakeClient(server_port, "client:")
    with listener.accept()[0] as client, contextlib.closing(server):
        assert isinstance(server.read_handshake_reply(), str)
        _, size = struct.unpack("<ii", client.recv(8, socket.MSG_WAITALL))
        client.recv(size, socket.MSG_WAITALL)
        client.sendall(struct.pack("<ii", wire.ACCEPTED, 0))
        while version not in (request := client.recv(65536)):
            if request[8:12] != struct.pack("<i", wire.INIT):
                return
            text = struct.pack("<ii", 1, 8) + wire.encode_string(b"protocol version mismatch")
            client.sendall(wire.encode_packet(wire.EXCEPTION, text))
        server.send(request)
        thread = threading.Thread(target=forward_bytes, args=(server.socket, client))
        thread.start()
        forward_bytes(client, server.socket)
        thread.join()


@pytest.mark.parametrize("version", [b"0.9.0", b"1.0.0"])
def test_server_of_one_protocol_version_is_used_if_version_is_known(start, version):
    server = start("server")
    with ThreadPoolExecutor(1) as executor, socket.create_server(("127.0.0.1", 0)) as listener:
        future = executor.submit(serve_one_version, listener, server.port, version)
        if version == b"0.9.0":
            with rpcstack.connect(server=listener.getsockname()) as session:
                assert session.create_tensor([1, 2]).numpy().tolist() == [1, 2]
        else:
            with pytest.raises(rpcstack.Error, match="protocol version mismatch"):
                rpcstack.connect(server=listener.getsockname())
        future.result()


def has_mailboxes(process):
    return any("rpcstack-mailbox" in each.path for each in process.memory_maps())


def test_mailboxes_are_used_only_on_direct_connection(stack, start, connect, via):
    with connect(start("up", *via)) as session:
        assert add_one(session) == 2 and not has_mailboxes(psutil.Process())
    proxy = start("proxy", "--web-port=0")
    start("server", "--through-proxy", "--key=key", "--port", proxy.port)
    with rpcstack.connect(server=(proxy.host, proxy.port), key="key") as session:
        assert add_one(session) == 2 and not has_mailboxes(psutil.Process())
    with connect(stack):
        assert has_mailboxes(psutil.Process()) and has_mailboxes(stack.get_worker())
    assert not has_mailboxes(psutil.Process())


def test_replies_match_requests_whichever_path_each_takes(session, faults):
    """The sizes straddle a mailbox's capacity, and the delays the time for which a side polls."""
    echo, sleep_ms = session.get_function("testing.echo"), session.load_module(faults)["sleep_ms"]
    raise_error, rng = session.get_function("rpc.test.except"), random.Random(0)
    for index in range(20_000):
        value = rng.choice([index, index, rng.randbytes(rng.randrange(4020, 4090))])
        assert echo(value) == value
        match rng.randrange(40):
            case 0:
                assert sleep_ms(0) is None
            case 1:
                time.sleep(rng.uniform(0, 100e-6))
            case 2:
                assert session.create_tensor([index]).numpy() == index
            case 3:
                with pytest.raises(rpcstack.Error, match=f"ValueError: {index}\n"):
                    raise_error(str(index))
