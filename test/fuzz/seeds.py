"""Writes valid inputs, from which the fuzzers start, into a directory for each."""

import io
import json
import pathlib
import struct
import subprocess
import sys
import tarfile
import tempfile

TESTS = pathlib.Path(__file__).parents[1]
sys.path.insert(0, str(TESTS / "support"))

import wire  # noqa: E402
from exec_records import LINK, encode_directory, encode_file, encode_record  # noqa: E402
from wire import CPU, Pointer, Tensor, encode_frame, encode_packet, payload  # noqa: E402


def generate_tracker_seeds():
    report = {"id": "a", "sessions": 1, "state": "free", "last": {"outcome": "x", "seconds": 1}}
    report |= {"name": "server.0"}
    info = [5, {"key": "server:k", "addr": [None, 1], "rpcstack": report}]
    server = [info, [3, "k", [1, "k:1"], None], [7], [3, "k", ["2", "k:2"], "h"], info]
    client = [[1], [2, ""], [4, "k", "", 1], [4, "j", "", 0.5], [6]]
    client += [[1, {"devices": 1}], [1, {"visit": 1}], [1, {"key_status": "k"}]]
    client += [[1, {"watch": {"record": {"key": "server:k"}, "withhold": True}}]]
    peers = [
        wire.TRACKER_MAGIC
        + b"".join(encode_frame(json.dumps(message).encode()) for message in messages)
        for messages in [server, client, server]
    ]
    yield b"\xff".join(peers)


def generate_session_seeds():
    for dialect in [wire.FFI, wire.LEGACY]:
        start = encode_packet(wire.INIT, wire.encode_string(b"0.8.0") + dialect.sequence())
        tensor = Tensor(256, [3, 4], (2, 32, 1))
        start += encode_packet(
            wire.ALLOC_SCOPED, dialect.sequence(Tensor(0, [3, 4], (2, 32, 1)), None)
        )
        yield (
            start
            + encode_packet(wire.COPY_TO, tensor.bytes + wire.encode_string(bytes(48)))
            + encode_packet(wire.COPY_FROM, tensor.bytes + payload(48))
            + encode_packet(wire.COPY_AMONG, dialect.sequence(tensor, tensor, Pointer()))
            + encode_packet(wire.GET_ATTR, dialect.sequence(CPU, 14))
            + encode_packet(wire.FREE_DATA, dialect.sequence(CPU, Pointer(256)))
        )
        for name, *arguments in [
            ("testing.echo", tensor, 1.5, True),
            ("tvm.rpc.server.upload", "name", b"contents"),
            ("tvm.rpc.server.remove", "./name"),
            ("tvm.contrib.random.random_fill", tensor),
            ("cache_flush_cpu_non_first_arg", 0, tensor),
            ("rpc.test.strcat", "a", 0.1),
            ("rpc.test.remote_tensor_func", tensor),
            ("rpc.test.remote_return_nd", "get_arr"),
        ]:
            yield (
                start
                + encode_packet(wire.GET_GLOBAL, dialect.sequence(name))
                + encode_packet(wire.CALL, payload(512) + dialect.sequence(*arguments))
                + encode_packet(wire.CALL, payload(768) + dialect.sequence())
            )


def generate_handshake_seeds():
    yield struct.pack("<i", wire.ACCEPTED) + encode_frame(b"client:key:1 -timeout=0.5")


def generate_message_seeds():
    yield b"\x83\xa1a\x93\x01\xcd\x01\x00\xc0\xa1b\xcb" + bytes(8) + b"\xd9\x01c\xde\0\0"


def generate_config_seeds():
    yield (TESTS.parent / "etc/rpcstack.ini").read_bytes().replace(b"\n#", b"\n")
    yield b"[stack]\nallow=private,::1/128\n[server a]\nslots=2\ncpus=0-3\nenv=A='b c' ;d\r\n"


def generate_tar_seeds():
    for mode in ["w", "w:gz"]:
        data = io.BytesIO()
        with tarfile.open(fileobj=data, mode=mode) as archive:
            member = tarfile.TarInfo("directory/lib0.o")
            member.size = 5
            archive.addfile(member, io.BytesIO(b"12345"))
        yield data.getvalue()[:2048]


def encode_msgpack(value):
    """As much of msgpack as the variable service's headers use."""
    if isinstance(value, dict):
        return bytes([0x80 + len(value)]) + b"".join(
            encode_msgpack(k) + encode_msgpack(v) for k, v in value.items()
        )
    if isinstance(value, list):
        return bytes([0x90 + len(value)]) + b"".join(map(encode_msgpack, value))
    if isinstance(value, str):
        return bytes([0xA0 + len(value)]) + value.encode()
    if isinstance(value, float):
        return b"\xcb" + struct.pack(">d", value)
    return b"\xc3" if value is True else bytes([value])


def generate_vars_seeds():
    def encode_trainer(rank, ranks, rule):
        def encode_request(op, payload=b"", **more):
            header = {"op": op, "rank": rank, "size": len(payload), "serial": len(payload)}
            return encode_frame(encode_msgpack(header | more)) + payload

        dense = {"dtype": [2, 32], "shape": [2]}
        rows = {"name": "t", "dtype": [2, 32], "shape": [3, 2]}
        spec = dense | {"rule": rule, "rate": 0.1, "epsilon": 0.1, "scale": 1.0}
        return (
            encode_request("hello", version=2, ranks=ranks, shard=0, shards=1)
            + (b"" if rank else encode_request("survey") + encode_request("begin", job=1))
            + encode_request("join", job=1)
            + encode_request("declare", bytes(8), name="d", spec=spec, offsets=[[0, 2]])
            + encode_request("declare", name="t", spec=spec | {"table": True})
            + encode_request("send", bytes(8), name="d", **dense)
            + encode_request("send", bytes(48), ids=True, **rows)
            + encode_request("load", bytes(48), ids=True, joint=True, **rows)
            + encode_request("withdraw" if rank else "commit", serial=48)
            + encode_request("set_rate", name="t", rate=0.5)
            + encode_request("will_arrive")
            + encode_request("batch_barrier")
            + encode_request("ids", name="t", count=1)
            + encode_request("get", name="d", step=ranks - 1, **dense)
            + encode_request("prefetch", bytes(24), **rows)
            + b"".join(map(encode_request, ["checkpoint", "variables", "tally", "complete"]))
        )

    for rule in ["assign", "adam"]:
        yield encode_trainer(0, 1, rule)
        yield encode_trainer(0, 1, rule) + b"\0"
        yield encode_trainer(0, 2, rule) + b"\xff" * 4 + encode_trainer(1, 2, rule)


def generate_checkpoint_seeds():
    for path in sorted((TESTS / "fixtures/checkpoints").rglob("*.checkpoint")):
        yield path.read_bytes()[:-4]


def generate_loader_seeds():
    source = b"""extern int n; int g(const char *); static const char *const t[] = {"a", "b"};
        int f(int i) { return g(t[i]) + n; } __attribute__((weak)) int h() { return f(1); }"""
    with tempfile.TemporaryDirectory() as directory:
        for processor in ["x86_64", "aarch64", "riscv64"]:
            compiler = [
                "clang-22",
                f"--target={processor}-linux-gnu",
                "-O1",
                "-fPIC",
                "-c",
                "-xc",
                "-",
            ]
            subprocess.run([*compiler, "-o", "a.o"], input=source, cwd=directory, check=True)
            data = pathlib.Path(directory, "a.o").read_bytes()
            yield data
            yield data[:18] + b"\x28" + data[19:]  # ARM's relocations, in a file of this word size
        linker = ["cc", "-shared", "-nostdlib", "-fPIC", "-s", "-xc", "-", "-o", "a.so"]
        small = "-Wl,-z,noseparate-code,-z,norelro,--build-id=none"
        subprocess.run([*linker, small], input=source, cwd=directory, check=True)
        yield pathlib.Path(directory, "a.so").read_bytes()


def generate_link_seeds():
    def encode_link_frame(kind, body):
        return struct.pack("<I", kind | len(body) << 8) + body

    for dialect in [wire.FFI, wire.LEGACY]:
        handle = encode_link_frame(0, encode_packet(wire.RETURN, dialect.sequence(Pointer(256))))
        turns = [encode_packet(wire.INIT, wire.encode_string(b"0.8.0") + dialect.sequence())]
        turns += [encode_link_frame(0, encode_packet(wire.RETURN, dialect.sequence()))]
        turns += [encode_packet(wire.ALLOC_SCOPED, dialect.sequence(Tensor(0, [1]), None)), handle]
        turns += [
            encode_packet(wire.GET_GLOBAL, dialect.sequence("tvm.rpc.server.remove")),
            encode_link_frame(1, bytes(4)),
        ]
        turns += [encode_packet(wire.FREE_DATA, dialect.sequence(CPU, Pointer(256))), handle]
        turns += [b"", encode_link_frame(5, b"\x81\xa4body\x92\6\x96\xa7crashed\xa1x\1\0\xc0\xc2")]
        yield b"\xfe".join(turns)
    yield b"hello\nT full /a\nT failed 126 /b\nT send x\nT machine x86_64\nT start\n"


def generate_results_seeds():
    entries = encode_record(LINK, b"link", b"../.."), encode_file(b"file")
    tree = encode_directory(b"", encode_directory(b"a", *entries), *entries)
    yield tree + tree + encode_file()


for generate_seeds in [
    generate_results_seeds,
    generate_tracker_seeds,
    generate_session_seeds,
    generate_handshake_seeds,
    generate_message_seeds,
    generate_config_seeds,
    generate_tar_seeds,
    generate_vars_seeds,
    generate_checkpoint_seeds,
    generate_loader_seeds,
    generate_link_seeds,
]:
    directory = pathlib.Path(sys.argv[1]) / generate_seeds.__name__.split("_")[1]
    directory.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(generate_seeds()):
        (directory / f"seed{index}").write_bytes(seed)
